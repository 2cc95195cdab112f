import os
import shutil
import struct

import cramjam
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from devices import dtypes
from devices.kernels import Context, find_op
from scheduler.formats import messages, write_bundle
from scheduler.formats.files import File
from scheduler.formats.table import MAGIC, SSTable, encode_block, encode_table
from scheduler.formats.wire import checksum, varints
from tests.formats.samples import DATA, fails, restore, restore_all
from tests.kernels.calling import call

WHOLE, SLICED = DATA / "whole", DATA / "sliced"
MATRIX = np.arange(400, dtype=np.int16).reshape(200, 2)
STRINGS = np.array([[b"", b"a\0"], [b"\xff", b"x" * 200]], object)


@pytest.fixture
def prefix(tmp_path):
    """A checkpoint with the one tensor `v`."""
    write_bundle(tmp_path / "c", {"v": np.arange(4.0)})
    return tmp_path / "c"


def shard_of(prefix):
    return prefix.with_suffix(".data-00000-of-00001")


def entries_of(prefix, *names):
    table = SSTable(File(prefix.with_suffix(".index")))
    return {key: table.get(key) for key in (b"", *names)}


def test_the_op_is_stateful():
    assert find_op("RestoreV2").stateful


@pytest.mark.parametrize("dtype", sorted(dtypes.NUMBERS | {dtypes.BOOL}, key=str), ids=str)
def test_numbers_from_tensorflow(dtype):
    array = restore(WHOLE, dtype.name.encode(), dtype)
    assert_array_equal(array, np.arange(6).reshape(2, 3).astype(dtype), strict=True)
    assert array.flags.aligned
    assert not array.flags.writeable


def test_strings_scalars_and_empty_tensors_from_tensorflow():
    assert_array_equal(restore(WHOLE, b"strings", object), STRINGS, strict=True)
    assert_array_equal(restore(WHOLE, b"string", object), np.array(b"one", object), strict=True)
    assert restore(WHOLE, b"empty", "float32").shape == (0, 3)
    assert [restore(WHOLE, b"layer/%02d" % n, "int32") for n in range(40)] == list(range(40))


@pytest.mark.parametrize(
    ("spec", "index"),
    [
        (b"", np.s_[:]),
        (b"200 2 -:-", np.s_[:]),
        (b"200 2 0,70:-", np.s_[:70]),
        (b"200 2 69,2:-", np.s_[69:71]),
        (b"200 2 5,190:1,1", np.s_[5:195, 1:]),
    ],
)
def test_any_box_of_a_sliced_or_whole_tensor(tmp_path, spec, index):
    write_bundle(tmp_path / "c", {"matrix": MATRIX})
    for prefix in (SLICED, tmp_path / "c"):
        assert_array_equal(restore(prefix, b"matrix", "int16", spec), MATRIX[index], strict=True)


def test_other_sliced_tensors():
    assert restore(SLICED, b"words", object).tolist() == [b"a", b"bb", b"ccc"]
    assert restore(SLICED, b"odd\0\xff", "float32").tolist() == [1.5, 2.5]
    assert restore(SLICED, b"partial", "int32", b"4 1,1").tolist() == [2]


def test_only_the_needed_shards_are_read(tmp_path):
    for name in ("sliced.index", "sliced.data-00000-of-00002"):
        shutil.copy(DATA / name, tmp_path)
    prefix = tmp_path / "sliced"
    assert_array_equal(restore(prefix, b"matrix", "int16", b"200 2 0,9:-"), MATRIX[:9])
    with fails("NOT_FOUND", "sliced.data-00001-of-00002"):
        restore(prefix, b"matrix", "int16")


@pytest.mark.parametrize(
    ("name", "dtype", "spec", "code", "fragment"),
    [
        (b"absent", "int16", b"", "NOT_FOUND", "'absent'"),
        (b"zzz", "int16", b"", "NOT_FOUND", "'zzz'"),
        (b"", "int16", b"", "NOT_FOUND", "no tensor"),
        (b"matrix", "int32", b"", "INVALID_ARGUMENT", "int16, not int32"),
        (b"matrix", "int16", b"200 3 -:-", "INVALID_ARGUMENT", "[200, 2]"),
        (b"matrix", "int16", b"200 2 -", "INVALID_ARGUMENT", "does not fit"),
        (b"matrix", "int16", b"200 2 199,2:-", "INVALID_ARGUMENT", "does not fit"),
        (b"matrix", "int16", b"all", "INVALID_ARGUMENT", "not a shape"),
        (b"partial", "int32", b"", "INVALID_ARGUMENT", "leave part"),
    ],
)
def test_bad_requests(name, dtype, spec, code, fragment):
    with fails(code, fragment):
        restore(SLICED, name, dtype, spec)


@pytest.mark.parametrize("inputs", [([b"a", b"b"], [b"v"], [b""]), (b"a", [b"v", b"w"], [b""])])
def test_inputs_of_the_wrong_shape(inputs):
    arrays = (np.array(value, object) for value in inputs)
    with fails("INVALID_ARGUMENT", "must"):
        call("RestoreV2", *arrays, dtypes=(dtypes.INT32,), context=Context({}, "", DATA))


def test_the_writer_stores_what_tensorflow_does(tmp_path):
    theirs = messages.BundleEntryProto.FromString(entries_of(WHOLE, b"strings")[b"strings"])
    write_bundle(tmp_path / "c", {"strings": STRINGS})
    stored = shard_of(WHOLE).read_bytes()[theirs.offset :][: theirs.size]
    assert shard_of(tmp_path / "c").read_bytes() == stored
    theirs.offset = 0
    expected = entries_of(WHOLE) | {b"strings": theirs.SerializeToString()}
    assert entries_of(tmp_path / "c", b"strings") == expected


def test_an_index_of_many_blocks(tmp_path):
    write_bundle(tmp_path / "c", {f"v{n}": np.array(n, np.int64) for n in range(300)})
    names = [b"v%d" % n for n in range(300)]
    values = restore_all(tmp_path / "c", names, [dtypes.INT64] * 300, [b""] * 300)
    assert values == list(range(300))


def test_writing_where_there_is_no_folder(tmp_path):
    with fails("NOT_FOUND", "Cannot write"):
        write_bundle(tmp_path / "missing/c", {})


def compress_index(prefix, compress):
    table, entries = bytearray(), list(entries_of(prefix, b"v").items())

    def append(entries):
        block = bytes(compress(encode_block(entries))) + b"\x01"
        handle = varints(len(table), len(block) - 1)
        table.extend(block + struct.pack("<I", checksum(block)))
        return handle

    handles = append([]) + append([(b"w", append(entries))])
    prefix.with_suffix(".index").write_bytes(table + handles.ljust(40, b"\0") + MAGIC)


def test_a_snappy_index(prefix):
    compress_index(prefix, cramjam.snappy.compress_raw)
    assert restore(prefix, b"v", "float64").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("size", [9, 2**32 - 1])
def test_a_snappy_block_that_lies(prefix, size):
    compress_index(prefix, lambda _: varints(size) + b"\xff\xff")
    with fails("DATA_LOSS", "compressed block"):
        restore(prefix, b"v", "float64")


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_checksums_are_verified(prefix, suffix):
    file = prefix.with_suffix(suffix)
    data = bytearray(file.read_bytes())
    data[10] ^= 1
    file.write_bytes(data)
    with fails("DATA_LOSS", file, "checksum"):
        restore(prefix, b"v", "float64")


@pytest.mark.parametrize(
    ("suffix", "code"), [(".index", "DATA_LOSS"), (".data-00000-of-00001", "OUT_OF_RANGE")]
)
def test_a_truncated_file(prefix, suffix, code):
    os.truncate(prefix.with_suffix(suffix), 20)
    with fails(code, prefix.with_suffix(suffix), "truncated"):
        restore(prefix, b"v", "float64")


@pytest.mark.parametrize(("size", "code"), [(2**53, "OUT_OF_RANGE"), (32, "DATA_LOSS")])
def test_sizes_are_checked_against_the_file(prefix, size, code):
    entry = messages.BundleEntryProto(
        dtype="DT_DOUBLE", shape={"dim": [{"size": 2**50}]}, size=size
    )
    index = encode_table(entries_of(prefix) | {b"v": entry.SerializeToString()})
    prefix.with_suffix(".index").write_bytes(index)
    with fails(code):
        restore(prefix, b"v", "float64")


def test_a_prefix_outside_the_folder_is_refused(prefix):
    with fails("PERMISSION_DENIED"):
        restore(prefix, b"v", "float64", folder=prefix.parent / "model")


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_a_link_that_leaves_the_folder_is_refused(prefix, suffix):
    inner = prefix.parent / "model/c"
    inner.parent.mkdir()
    write_bundle(inner, {"v": np.arange(4.0)})
    inner.with_suffix(suffix).unlink()
    inner.with_suffix(suffix).symlink_to(prefix.with_suffix(suffix))
    with fails("PERMISSION_DENIED", suffix):
        restore(inner, b"v", "float64")
