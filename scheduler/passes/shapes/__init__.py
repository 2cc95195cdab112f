"""Shape inference: one abstract interpreter, for tracing, automatic placement and plans.

abstract_values   what is known of a value before the run, and how two of those are joined
rules, lists      from a node's abstract inputs to its abstract outputs
inference         the walk through a graph, its calls and its loops
"""
