"""Models and files for the tests of `trioflow predict`."""

import json
import struct
from pathlib import Path

import numpy as np

import scheduler
from devices.dtypes import FLOAT32, INT64, STRING
from devices.shapes import Shape
from scheduler.formats.wire import checksum
from tests.graphs import Graph

ROWS = (None,)


def model_of(build, **inputs):
    """A model with a placeholder for each `name=(dtype, shape)`. `build` gives its outputs."""
    g = Graph()
    tensors = {name: g.placeholder(name, np.dtype(t), shape) for name, (t, shape) in inputs.items()}
    g.signature("serving_default", tensors, build(g, **tensors))
    return g.model()


def echo(**inputs):
    return model_of(lambda g, **xs: {f"{k}_out": g.Identity(x) for k, x in xs.items()}, **inputs)


def parser(g, examples):
    """Give back `age`, which is required, `count`, which has a default, and the list `tags`."""
    none = np.array([], STRING)
    age, count, tags, splits = g.ParseExampleV2(
        *(examples, none, none, np.array([b"age", b"count"], STRING), np.array([b"tags"], STRING)),
        *(np.array([], FLOAT32), np.array(7, INT64)),
        num_sparse=0,
        sparse_types=(),
        Tdense=(FLOAT32, INT64),
        ragged_value_types=(STRING,),
        ragged_split_types=(INT64,),
        dense_shapes=(Shape(()), Shape(())),
    )
    shape, empty = np.int64([-1, 3]), np.array(b"", STRING)
    padded = g.RaggedTensorToTensor(
        shape,
        tags,
        empty,
        splits,
        num_row_partition_tensors=1,
        row_partition_types=(b"ROW_SPLITS",),
    )
    joined = g.ReduceJoin(padded, np.int32(1), separator=b"|")
    return {"a": age, "c": count, "t": joined}


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def write_records(name, rows):
    with Path(name).open("wb") as file:
        for record in scheduler.make_examples(rows):
            length = struct.pack("<Q", len(record))
            for part in (length, record):
                file.write(part + struct.pack("<I", checksum(part)))
    return name


def read_lines(name="out.jsonl"):
    return [*map(json.loads, Path(name).read_text().splitlines())]
