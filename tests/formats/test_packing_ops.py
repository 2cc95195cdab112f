"""The ops that read and write sparse tensors, compressed strings and Examples in JSON."""

import gzip
import zlib

import numpy as np
import pytest

import scheduler
from devices.dtypes import INT32, STRING, VARIANT
from devices.errors import Code
from devices.kernels.texts import strings
from devices.shapes import max_tensor_bytes
from tests.kernels.calling import call
from tests.kernels.samples import assert_all_same, assert_same, ints, refused, too_large

SPARSE = np.int64([[0, 1], [2, 0], [2, 3]]), ints([5, 6, 7]), np.int64([4, 5])


@pytest.mark.parametrize("out_type", [STRING, VARIANT], ids=str)
@pytest.mark.parametrize("op", ["SerializeSparse", "SerializeManySparse"])
def test_a_sparse_tensor_comes_back(op, out_type):
    packed = call(op, *SPARSE, out_type=out_type)
    assert packed.shape == ((4, 3) if "Many" in op else (3,))
    assert_all_same(call("DeserializeSparse", packed, dtype=INT32), SPARSE)
    with refused("string"):
        call("DeserializeSparse", packed, dtype=STRING)


def test_packed_rows_go_through_a_list():
    rows = call(
        "TensorListFromTensor", call("SerializeManySparse", *SPARSE, out_type=VARIANT), ints([3])
    )
    third = call("TensorListGetItem", rows, ints(2), ints(-1), element_dtype=VARIANT)
    assert call("DeserializeSparse", third, dtype=INT32)[1].tolist() == [6, 7]
    stacked = call("TensorListStack", rows, ints(-1), element_dtype=VARIANT)
    assert_all_same(call("DeserializeSparse", stacked, dtype=INT32), SPARSE)


@pytest.mark.parametrize(("kind", "compress"), [("ZLIB", zlib.compress), ("GZIP", gzip.compress)])
def test_compressed_strings(kind, compress):
    def decode(data):
        return call("DecodeCompressed", strings([data], ()), compression_type=kind).item()

    data = np.random.default_rng(0).bytes(40_000)
    assert decode(compress(data) + compress(b"more")) == data + b"more"
    for damaged in compress(data)[:-9], data:
        with refused(f"Item 0 is not {kind}", Code.DATA_LOSS):
            decode(damaged)
    limit = max_tensor_bytes.set(1000)
    try:
        with too_large():
            decode(compress(bytes(1001)))
    finally:
        max_tensor_bytes.reset(limit)


def test_an_example_in_json():
    text = b"""{"features": {"feature": {
        "n": {"int64List": {"value": ["3", 4]}}, "s": {"bytes_list": {"value": ["YWI="]}}}}}"""
    want = scheduler.make_examples([{"n": [3, 4], "s": "ab"}])
    assert_same(call("DecodeJSONExample", strings([text])), want)


@pytest.mark.parametrize("text", [b"{", b"[]", b'{"feature": {}}', b"\xff", b"[" * 100_000])
def test_json_that_is_no_example(text):
    with refused("is not an Example in JSON"):
        call("DecodeJSONExample", strings([text]))
