"""`trioflow predict` on a million rows, beside a batch loop that is written for the one table."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import scheduler
from benchmarks.bench import Bench
from benchmarks.engines.turns import check_answer
from benchmarks.processes import in_fresh_process
from benchmarks.report import Cell, Table
from benchmarks.rounds import Reading, interleave
from benchmarks.system import peak_bytes
from benchmarks.targets import TARGETS
from scheduler.cli.command import execute

ROWS, BATCH_SIZE, ROWS_IN_A_GROUP = 1_000_000, 1024, 1 << 16
FEATURES = [f"x_{n}" for n in range(16)]
FORMATS = {"csv": "CSV", "parquet": "Parquet", "jsonl": "JSON Lines"}

_random = np.random.default_rng(0)
WEIGHTS = [
    _random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)
    for rows, columns in ((len(FEATURES), 128), (128, 128), (128, 1))
]


def network(x: Any) -> dict[str, Any]:
    for weights in WEIGHTS[:-1]:
        x = np.maximum(x @ weights, 0)
    return {"score": (x @ WEIGHTS[-1])[:, 0]}


def measure(bench: Bench) -> list[Table]:
    if "trioflow" not in bench.engines:
        return []
    rows: list[list[Cell]] = []
    time_target, peak_target = TARGETS["predict"].values()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        with scheduler.open_blocking_runtime() as runtime:
            rows_of_features = scheduler.Spec("float32", (None, len(FEATURES)))
            runtime.save(scheduler.function(network), model, x=rows_of_features)
        for suffix, name in FORMATS.items():
            whole, quarter = (Path(folder, f"{n}.{suffix}") for n in (ROWS, ROWS // 4))
            for path in whole, quarter:
                in_fresh_process(_make_table, path)
            ways = [(_by_hand, whole), (_predict, whole), (_predict, quarter)]
            turns = {way: partial(in_fresh_process, _timed, model, *way) for way in ways}
            loop, ours, less = interleave(turns, bench.rounds).values()
            theirs, time = loop.best("time", "s"), ours.best("time", "s")
            early, peak = less.best("peak", "MiB"), ours.best("peak", "MiB")
            speed = [theirs, time, time.over(theirs).against(time_target)]
            rows.append([name, *speed, early, peak, peak.over(early).against(peak_target)])
    header = ["", "by hand", "predict", "ratio", "peak, a quarter", "peak, all", "ratio"]
    return [Table(f"Scoring {ROWS:,} rows", header, rows)]


def _features(count: int) -> np.ndarray:
    return np.random.default_rng(1).normal(size=(count, len(FEATURES))).round(4)


def _make_table(path: Path) -> None:
    import pyarrow as pa

    x = _features(int(path.stem))
    ids = [f"{n:08}" for n in range(len(x))]
    table = pa.table({"id": ids, **dict(zip(FEATURES, x.T, strict=True))})
    with ExitStack() as stack:
        write = _writer(path, table.schema, stack)
        for batch in table.to_batches(ROWS_IN_A_GROUP):
            write(batch)


def _timed(model: Path, way: Callable[[Path, Path, Path], None], source: Path) -> Reading:
    """The time includes importing pyarrow, and loading and compiling the model."""
    output = source.with_stem("scores")
    start = perf_counter()
    way(model, source, output)
    reading = {"time": perf_counter() - start, "peak": peak_bytes()}
    scores = np.concatenate([batch["score"] for batch in _batches(output)])
    x = _features(int(source.stem)).astype(np.float32)
    check_answer(scores[::97].astype(np.float32), network(x[::97])["score"])
    return reading


def _predict(model: Path, source: Path, output: Path) -> None:
    arguments = "predict", model, "--input", source, "--output", output, "--keep", "id"
    if status := execute([*map(str, arguments)]):
        raise RuntimeError(f"The command ended with status {status}.")


def _by_hand(model: Path, source: Path, output: Path) -> None:
    import pyarrow as pa

    schema = pa.schema({"id": pa.string(), "score": pa.float32()})
    with scheduler.open_blocking_runtime() as runtime, ExitStack() as stack:
        call = runtime.instantiate(scheduler.load(model).signatures["serving_default"])
        write = _writer(output, schema, stack)
        for rows in _batches(source):
            x = np.stack([rows[name] for name in FEATURES], axis=1, dtype=np.float32)
            scores = [call(x=x[n : n + BATCH_SIZE])["score"] for n in range(0, len(x), BATCH_SIZE)]
            write(pa.record_batch([rows["id"], np.concatenate(scores)], schema=schema))


def _batches(path: Path) -> Iterator[Any]:
    """Arrow's own streaming readers."""
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    if path.suffix == ".csv":
        options = pyarrow.csv.ConvertOptions(column_types={"id": pyarrow.string()})
        yield from pyarrow.csv.open_csv(path, convert_options=options)
    elif path.suffix == ".parquet":
        yield from pyarrow.parquet.ParquetFile(path).iter_batches()
    else:
        yield from pyarrow.json.open_json(path)


def _writer(path: Path, schema: Any, stack: ExitStack) -> Any:
    import pyarrow.csv
    import pyarrow.parquet

    if path.suffix == ".jsonl":
        file = stack.enter_context(path.open("w"))
        return lambda rows: file.writelines(f"{json.dumps(row)}\n" for row in rows.to_pylist())
    kind = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    return stack.enter_context(kind(path, schema)).write_batch
