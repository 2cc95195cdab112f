"""Export Keras's layers and models, tokenizers and other ops, and run each beside TensorFlow.

`python -m sweep --help` lists the options. `recording` and the groups' modules need TensorFlow;
`checking` needs only the cache that they fill.
"""
