"""Tokenizers beside TensorFlow Text's, and MiniLM from strings."""

import hashlib
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import scheduler
from benchmarks.bench import Bench, run
from benchmarks.processes import EngineProcess
from benchmarks.report import Cell, Figure, Table
from benchmarks.rounds import Reading, Rounds, interleave
from benchmarks.targets import TARGETS
from benchmarks.text import CALLS, EMBEDDINGS_FILE, MINILM, TOKENIZERS, batches
from benchmarks.workloads import OUTPUT, SIGNATURE

OURS, PEER = "trioflow", "tf.function"


def measure(bench: Bench) -> list[Table]:
    cache = bench.cache / "text"
    if missing := [name for name in (*TOKENIZERS, MINILM) if not (cache / name).exists()]:
        cache.mkdir(parents=True, exist_ok=True)
        run(bench.text_peers, "-m", "benchmarks.text.export", cache, *missing)
    return [_tokenizers(bench, cache), _embeddings(cache / MINILM)]


def _tokenizers(bench: Bench, cache: Path) -> Table:
    checksums: dict[Path, float] = {}

    def turn(process: EngineProcess, request: Path) -> Reading:
        reading = process.turn(request)
        if process is peer:
            checksums[request] = reading["checksum"]
        elif checksums.pop(request, None) != reading["checksum"]:
            raise ValueError("The answers are not TensorFlow's.")
        return reading

    with (
        EngineProcess([bench.text_peers, "-m", "benchmarks.text", PEER]) as peer,
        EngineProcess([sys.executable, "-m", "benchmarks.text", OURS]) as ours,
    ):
        turns = {
            (name, size, engine): partial(turn, process, cache / name / str(size))
            for name in TOKENIZERS
            for size in CALLS
            for engine, process in ((PEER, peer), (OURS, ours))
        }
        results = interleave(turns, bench.rounds)

    def cells(name: str, size: int) -> list[Cell]:
        unit = "µs" if size == 1 else "ms"
        our, their = (results[name, size, engine].best("median", unit) for engine in (OURS, PEER))
        return [our, their, our.over(their).against(TARGETS["text"]["tokenizer / tf.function"])]

    return Table(
        "Tokenizers",
        ["tokenizer", *(title for size in CALLS for title in (f"{size:,}: {OURS}", PEER, "ratio"))],
        [[name, *(cell for size in CALLS for cell in cells(name, size))] for name in TOKENIZERS],
        f"The median call, on one text and on 1,000; best of {bench.rounds}. No text is used "
        "twice, and the answers must be equal.",
    )


def _embeddings(folder: Path) -> Table:
    forms: dict[str, Callable[[Path], Path]] = {
        "a folder": lambda _: folder,
        "Hugging Face's cache": partial(_as_snapshot, folder),
        "a .tar.gz": lambda to: Path(shutil.make_archive(str(to / MINILM), "gztar", folder)),
        "a .zip": lambda to: Path(
            shutil.make_archive(str(to / MINILM), "zip", folder.parent, folder.name)
        ),
    }
    rows: list[list[Cell]] = []
    for form, make in forms.items():
        with TemporaryDirectory() as scratch:
            (rounds := Rounds()).take(partial(_error, folder, make(Path(scratch))))
        error: Figure = rounds.worst("error", "ppm")
        rows.append([form, error.against(TARGETS["text"]["embeddings, ppm"])])
    note = (
        "The largest difference from TensorFlow's embeddings of 32 texts, of their largest value."
    )
    return Table("MiniLM from strings", ["loaded from", "error"], rows, note)


def _as_snapshot(folder: Path, repository: Path) -> Path:
    """Lay a model out as `huggingface_hub` does: each file is a link to a blob."""
    snapshot, blobs = repository / "snapshots" / ("0" * 40), repository / "blobs"
    blobs.mkdir()
    for file in filter(Path.is_file, folder.rglob("*")):
        name, data = file.relative_to(folder), file.read_bytes()
        (blob := blobs / hashlib.sha256(data).hexdigest()).write_bytes(data)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(Path(*[".."] * (len(name.parts) + 1), "blobs", blob.name))
    return snapshot


def _error(folder: Path, source: Path) -> Reading:
    right = np.load(folder / EMBEDDINGS_FILE)
    with scheduler.open_blocking_runtime() as runtime:
        embed = runtime.instantiate(scheduler.load(source).signatures[SIGNATURE])
        answer = embed(x=next(batches(folder, len(right))))[OUTPUT]
    return {"error": float(np.abs(answer - right).max() / np.abs(right).max())}
