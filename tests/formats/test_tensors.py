import tracemalloc

import numpy as np
import pytest

from devices import dtypes
from devices.errors import Code
from scheduler.formats import messages, read_model
from scheduler.formats.tensors import PaddingBudget, decode_tensor, encode_tensor
from scheduler.graph.attributes import Unreadable
from tests.formats.samples import attr, binary, fails


def tensor_text(dtype, shape, values=""):
    dims = " ".join(f"dim {{ size: {size} }}" for size in shape)
    return f"tensor {{ dtype: {dtype} tensor_shape {{ {dims} }} {values} }}"


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("data_type", "shape", "values", "dtype", "expected"),
    [
        ("DT_FLOAT", [], "float_val: 1.5", "float32", 1.5),
        ("DT_DOUBLE", [2, 2], "double_val: [0.1, 2]", "float64", [[0.1, 2], [2, 2]]),
        ("DT_INT32", [2], "int_val: [1, 2, 3]", "int32", [1, 2]),
        ("DT_INT64", [2], "", "int64", [0, 0]),
        ("DT_INT8", [2], "int_val: [-1, 200]", "int8", [-1, -56]),
        ("DT_UINT16", [2], "int_val: [-1, 7]", "uint16", [65535, 7]),
        ("DT_UINT32", [1], "uint32_val: 4294967295", "uint32", [2**32 - 1]),
        ("DT_UINT64", [2], "uint64_val: [18446744073709551615, 1]", "uint64", [2**64 - 1, 1]),
        ("DT_BOOL", [3], "bool_val: [false, true]", "bool", [False, True, True]),
        ("DT_HALF", [2], "half_val: [15360, 49152]", "float16", [1, -2]),
        ("DT_BFLOAT16", [2], "half_val: [16256, 49152]", dtypes.BFLOAT16, [1, -2]),
        ("DT_COMPLEX64", [3], "scomplex_val: [1, 2, 3, 4]", "complex64", [1 + 2j, 3 + 4j, 3 + 4j]),
        ("DT_COMPLEX128", [2], "dcomplex_val: [1, 2, 3]", "complex128", [1 + 2j, 1 + 2j]),
        ("DT_STRING", [], r'string_val: "a\000"', object, b"a\0"),
        ("DT_STRING", [3], 'string_val: ["a", "b"]', object, [b"a", b"b", b"b"]),
        ("DT_STRING", [2], "", object, [b"", b""]),
        ("DT_STRING", [3], r'tensor_content: "\002\000\001abc"', object, [b"ab", b"", b"c"]),
        ("DT_INT16", [2], r'tensor_content: "\001\002\377\377" int_val: 9', "int16", [513, -1]),
        ("DT_BOOL", [2], r'tensor_content: "\002\000"', "bool", [True, False]),
        ("DT_FLOAT", [2, 0], "float_val: 1", "float32", [[], []]),
    ],
)
def test_values(data_type, shape, values, dtype, expected):
    array = attr(tensor_text(data_type, shape, values))
    np.testing.assert_array_equal(array, np.array(expected, dtype), strict=True)
    assert isinstance(array, np.ndarray)
    assert array.flags.aligned
    assert not array.flags.writeable


@pytest.mark.parametrize(
    "text",
    [
        tensor_text("DT_FLOAT", [2], 'tensor_content: "12345"'),
        tensor_text("DT_FLOAT", [-1]),
        tensor_text("DT_FLOAT", [1] * 65),
        tensor_text("DT_FLOAT", [0, 2**62, 2**62]),
        tensor_text("DT_FLOAT", [2**29 + 1], "float_val: [1, 2]"),
        tensor_text("DT_STRING", [2**27], 'tensor_content: "a"'),
        tensor_text("DT_STRING", [1], r'tensor_content: "\005ab"'),
        tensor_text("DT_INVALID", []),
        tensor_text("99", []),
        "tensor { dtype: DT_FLOAT tensor_shape { unknown_rank: true } }",
        f"list {{ {tensor_text('DT_FLOAT', [-1])} }}",
    ],
)
def test_a_malformed_or_oversized_tensor_is_unreadable(text, peak_memory):
    value = attr(text)
    assert isinstance(value, Unreadable)
    assert value.code is Code.INVALID_ARGUMENT
    assert peak_memory() < 1 << 20


def test_a_type_that_no_array_has_is_unimplemented():
    assert attr(tensor_text("DT_INT4", [], "int_val: 1")).code is Code.UNIMPLEMENTED


def test_one_repeated_value_takes_no_memory(peak_memory):
    array = attr(tensor_text("DT_FLOAT", [2**14, 2**15], "float_val: 3"))
    assert (array.shape, array[-1, -1]) == ((2**14, 2**15), 3)
    assert list(encode_tensor(array).float_val) == [3]
    assert peak_memory() < 1 << 20


def test_padded_constants_share_one_budget(monkeypatch):
    monkeypatch.setattr("scheduler.formats.tensors.MAX_PADDING_BYTES", 1 << 20)
    graph = "".join(
        f'node {{ name: "c{number}" op: "Const" attr {{ key: "value" value {{'
        f"{tensor_text('DT_INT32', [size], f'int_val: [7, {number}]')} }} }} }}"
        for number, size in enumerate([2**17, 2**17, 2**17, 100])
    )
    first, second, third, small = (n.attrs["value"] for n in read_model(binary(graph)).nodes)
    assert (first[-1], second[-1], small[-1]) == (0, 1, 3)
    assert third.code is Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("dtype", sorted(dtypes.ARRAYS, key=str), ids=str)
def test_tensors_round_trip(dtype):
    items = [b"", b"a\0", b"\xff", b"b", b"c", b"d"] if dtype == dtypes.STRING else range(6)
    matrix = np.array(items).astype(dtype) if dtype != dtypes.STRING else np.array(items, dtype)
    matrix = matrix.reshape(2, 3)
    for array in (matrix.T, matrix[0, 1, ...], matrix[:0], np.broadcast_to(matrix[0, 1:2], (2, 2))):
        proto = messages.TensorProto.FromString(encode_tensor(array).SerializeToString())
        np.testing.assert_array_equal(decode_tensor(proto, PaddingBudget()), array, strict=True)


@pytest.mark.parametrize("array", [np.array(["a"]), np.array([1], object), np.zeros(1, ">f4")])
def test_arrays_that_tensorflow_lacks_are_refused(array):
    with fails("INVALID_ARGUMENT", "saved"):
        encode_tensor(array)
