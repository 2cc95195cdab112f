"""The ops that Trioflow will never run: why not, and the way out."""


class RefusedOps:
    """Ops that we refuse to run. `patterns` are names, in which `*` is any start or any end."""

    def __init__(self, patterns: str, advice: str, but: str = "") -> None:
        self._exceptions = but.split()
        self._names = patterns.split()
        self._starts = tuple(name[:-1] for name in self._names if name.endswith("*"))
        self._ends = tuple(name[1:] for name in self._names if name.startswith("*"))
        self.advice = advice

    def covers(self, op: str) -> bool:
        matches = op in self._names or op.startswith(self._starts) or op.endswith(self._ends)
        return matches and op not in self._exceptions


REFUSALS = (
    RefusedOps(
        "Xla*",
        "Only the XLA compiler runs this. Export a Keras model with KERAS_BACKEND=tensorflow, or "
        "call jax2tf.convert with native_serialization=False and enable_xla=False, which takes "
        "JAX 0.4.35 or older.",
        but="XlaDynamicSlice XlaDynamicUpdateSlice XlaEinsum XlaKeyValueSort "
        "XlaOptimizationBarrier XlaPad XlaSetBound XlaSharding XlaSort",
    ),
    RefusedOps(
        "PyFunc PyFuncStateless EagerPyFunc",
        "The Python function that this calls stayed in the process that exported the model. "
        "Replace tf.py_function or tf.numpy_function with TensorFlow ops, or supply the code with "
        "@scheduler.op(name=...).",
    ),
    RefusedOps(
        "*Dataset *DatasetV2 *DatasetV3 *DatasetV4 DatasetTo* DatasetFromGraph *DatasetCardinality "
        "Iterator* *Iterator AnonymousIterator* MultiDeviceIterator* AnonymousMultiDeviceIterator* "
        "DatasetFingerprint *DatasetVariant *DatasetReader DummySeedGenerator DummyMemoryCache",
        "A tf.data pipeline is not run. Export a function that takes the batch as an input, or "
        "feed the outputs of IteratorGetNext with model.subgraph().",
    ),
    RefusedOps(
        "*FIFOQueue *FIFOQueueV2 RandomShuffleQueue* PriorityQueue* QueueEnqueue* QueueDequeue* "
        "QueueClose* QueueSize* QueueIsClosed* ReaderRead* ReaderNum* "
        "ReaderReset* ReaderRestoreState* ReaderSerializeState* TFRecordReader* "
        "TextLineReader* WholeFileReader* FixedLengthRecordReader* IdentityReader* LMDBReader",
        "Input queues and readers need TensorFlow's queue runners to fill them. Feed the outputs "
        "of the dequeue with model.subgraph(), or export with placeholders in their place.",
    ),
    RefusedOps(
        "Save SaveV2 SaveSlices MergeV2Checkpoints WriteFile",
        "A model may write no file. Fetch the tensors, and write them yourself; runtime.save() "
        "writes a model with its variables.",
    ),
    RefusedOps(
        "*Summary AudioSummaryV2 TensorSummaryV2 *SummaryWriter CreateSummaryFileWriter "
        "CreateSummaryDbWriter ImportEvent",
        "Summaries are for TensorBoard's files, and a model may write no file. Fetch the tensors "
        "themselves, or export without tf.summary.",
    ),
    RefusedOps(
        "CudnnRNN*",
        "Only NVIDIA's cuDNN runs this. Build the LSTM and GRU layers with use_cudnn=False, or "
        "export with the GPUs hidden by CUDA_VISIBLE_DEVICES=-1.",
    ),
    RefusedOps(
        "Collective* Nccl* CrossReplicaSum AllToAll",
        "This exchanges tensors with the other replicas of a tf.distribute strategy. Build the "
        "model outside the strategy's scope, load its weights, and export that.",
    ),
    RefusedOps(
        "TPU* ConfigureDistributedTPU ShutdownDistributedTPU EnqueueTPU* LoadTPU* RetrieveTPU* "
        "RecvTPU* SendTPU* ConfigureTPU* DynamicEnqueueTPU* IsTPU* Infeed* Outfeed*",
        "This needs a TPU. Load the meta graph without the tag 'tpu', if the model has one, or "
        "export the model outside TPUStrategy.",
    ),
)


def refusal_of(op: str) -> RefusedOps | None:
    return next((refusal for refusal in REFUSALS if refusal.covers(op)), None)
