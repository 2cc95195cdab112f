"""The formats of `trioflow predict`, by their suffixes. The command line needs no pyarrow."""

from collections.abc import Collection
from pathlib import Path

OUTPUT_FORMATS = ("csv", "jsonl", "parquet")
INPUT_FORMATS = (*OUTPUT_FORMATS, "tsv", "tfrecord", "npy", "npz")

_ALIASES = {"ndjson": "jsonl", "pq": "parquet", "tab": "tsv", "tfrecords": "tfrecord"}
_MAY_BE_GZIPPED = ("csv", "tsv", "jsonl", "tfrecord")


def format_of(path: Path, formats: Collection[str]) -> str | None:
    """The one of these formats that a file's name shows."""
    name = path.name.lower()
    suffix = name.removesuffix(".gz").rpartition(".")[2]
    format = _ALIASES.get(suffix, suffix)
    if name.endswith(".gz") and (formats is OUTPUT_FORMATS or format not in _MAY_BE_GZIPPED):
        return None
    return format if format in formats else None
