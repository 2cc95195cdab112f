"""precision="int8" beside float32 and ONNX Runtime's dynamic int8: time, error and memory."""

import gc
import tracemalloc
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import scheduler
from benchmarks.bench import Bench
from benchmarks.processes import in_fresh_process
from benchmarks.report import NOT_RUN, Cell, Figure, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.targets import TARGETS
from benchmarks.workloads import INPUTS_FILE, SIGNATURE
from scheduler.runtime.executable import Precision

WORKLOADS = ("minilm", "vit", "gpt2", "distilbert", "mpnet", "resnet_sizes")
WITH_TARGETS = ("minilm", "vit")
FLOAT_PEERS = ("onnxruntime", "openvino")
ITS_INT8 = "onnxruntime int8"


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    header = ["workload", "int8", "over float32", "over the fastest peer", f"over {ITS_INT8}"]
    header += ["1 - cosine", f"the same for {ITS_INT8}", "memory over float32"]
    note = (
        "The cosine is the worst of any request, to TensorFlow's float32 answer. The memory is all "
        "that Python and NumPy hold for the model after a call. No peer here can load gpt2."
    )
    return [Table("int8", header, [_row(bench, f) for f in bench.build(*WORKLOADS)], note)]


def _row(bench: Bench, folder: Path) -> list[Cell]:
    peers = [] if folder.name == "gpt2" else bench.picked(FLOAT_PEERS)
    engines = ["int8", "trioflow", *peers, *[ITS_INT8] * ("onnxruntime" in peers)]
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(bench.process(engine)) for engine in engines}
        turns = {engine: partial(process.turn, folder) for engine, process in processes.items()}
        results = interleave(turns, bench.rounds)
    times = {engine: rounds.best("mean", "ms") for engine, rounds in results.items()}
    targets = TARGETS["int8"] if folder.name in WITH_TARGETS else {}

    def error(engine: str) -> Figure:
        cosine = results[engine].best("cosine", "").value if peers and engine in results else None
        return NOT_RUN if cosine is None else Figure(1 - cosine)

    ours, held = times["int8"], partial(in_fresh_process, _held, folder)
    fastest = min(map(times.__getitem__, peers), key=lambda t: t.value or np.inf, default=NOT_RUN)
    return [
        folder.name,
        ours,
        ours.over(times["trioflow"]).against(TARGETS["int8"].get(folder.name)),
        ours.over(fastest).against(targets.get("fastest peer")),
        ours.over(times.get(ITS_INT8, NOT_RUN)).against(targets.get("its int8")),
        error("int8").against(targets.get("1 - cosine")),
        error(ITS_INT8),
        Figure(held("int8")["bytes"] / held(None)["bytes"]).against(TARGETS["int8"]["memory"]),
    ]


def _held(folder: Path, precision: Precision) -> Reading:
    """The bytes of arrays and of buffers that a loaded model keeps, its scratch included."""
    x = min(np.load(folder / INPUTS_FILE).values(), key=np.size)
    function = scheduler.load(folder).signatures[SIGNATURE]
    tracemalloc.start()
    with scheduler.open_blocking_runtime() as runtime:
        runtime.instantiate(function, precision=precision)(x=x)
        gc.collect()
        return {"bytes": sum(t.size for t in tracemalloc.take_snapshot().traces if t.size >= 1024)}
