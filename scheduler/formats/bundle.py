"""The tensor bundle, TensorFlow's checkpoint: an index, and the data files that it points to."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import STRING, DType, name_of
from devices.errors import Code, Error, invalid
from devices.shapes import Shape, checked_shape
from scheduler.formats import messages, slices
from scheduler.formats.files import File, accessing, parsing
from scheduler.formats.slices import Box
from scheduler.formats.table import SSTable, encode_table
from scheduler.formats.tensors import (
    array_dtype_number,
    array_shape,
    decode_dtype,
    encode_shape,
    from_bytes,
    split_strings,
    strings_of,
)
from scheduler.formats.wire import Malformed, checksum, checksum_of, read_varints, varints

_VERSION = 1
_HEADER_KEY = b""
_CHUNK_ITEMS = 1 << 18  # Copying holds the GIL, which an event loop may be waiting for.


class Bundle:
    """Reads a checkpoint. `check_path` may refuse or replace the path of each file."""

    def __init__(self, prefix: Path, check_path: Callable[[Path], Path]) -> None:
        self._prefix = prefix
        self._check_path = check_path
        self._shards: dict[int, File] = {}
        self._index = File(check_path(_index_path(prefix)))
        with parsing(str(self._index)):
            self._table = SSTable(self._index)
            header = messages.BundleHeaderProto.FromString(self._table.get(_HEADER_KEY) or b"")
            if header.num_shards < 1:
                raise Malformed("it has no header")
        if header.endianness != header.LITTLE or header.version.min_consumer > _VERSION:
            raise Error(
                Code.UNIMPLEMENTED,
                f"{self._index} is big-endian, or of a later version than {_VERSION}.",
            )
        self._shard_count: int = header.num_shards

    def check_shards(self) -> int:
        """Fail unless every data file is there. Return their size."""
        return sum(self._shard(number).size for number in range(self._shard_count))

    def read(self, name: bytes, dtype: DType, slice_spec: bytes = b"") -> NDArray[Any]:
        """The tensor saved as `name`, or the box of it that `slice_spec` gives. It is read-only."""
        with parsing(f"The entry {_shown(name)} of {self._index}"):
            if not name or (entry := self._entry(name)) is None:
                raise Error(Code.NOT_FOUND, f"{self._index} has no tensor {_shown(name)}.")
            if (saved := decode_dtype(entry.dtype)) != dtype:
                raise invalid(
                    f"{self._index} has {_shown(name)} as {name_of(saved)}, not {name_of(dtype)}."
                )
            shape = array_shape(entry.shape)
            whole = slices.requested_box(b"", shape)
            box = slices.requested_box(slice_spec, shape)
            if entry.slices:
                array = self._assemble(name, dtype, box, self._pieces(name, entry, shape, box))
            elif box == whole:
                array = self._load(name, entry, dtype, shape)
            else:  # The checksum covers the whole tensor, so all of it is read.
                array = self._load(name, entry, dtype, shape)[slices.within(box, whole)].copy()
        array.flags.writeable = False
        return array

    def _entry(self, key: bytes) -> Any:
        value = self._table.get(key)
        return None if value is None else messages.BundleEntryProto.FromString(value)

    def _pieces(
        self, name: bytes, entry: Any, shape: tuple[int, ...], box: Box
    ) -> list[tuple[Box, Any]]:
        """The box and the entry of each saved slice that has elements in `box`."""
        pieces = []
        for proto in entry.slices:
            key, piece_box = slices.saved_slice(name, proto, shape)
            if all(slices.overlap(piece_box, box)):
                if (piece := self._entry(key)) is None:
                    raise Malformed("one of its slices has no entry")
                pieces.append((piece_box, piece))
        return pieces

    def _assemble(
        self, name: bytes, dtype: DType, box: Box, pieces: Sequence[tuple[Box, Any]]
    ) -> NDArray[Any]:
        shape = slices.shape_of(box)
        incomplete = invalid(
            f"The slices of {_shown(name)} in {self._index} overlap, or leave part of it out."
        )
        overlaps = [slices.overlap(piece_box, box) for piece_box, _ in pieces]
        if sum(math.prod(slices.shape_of(part)) for part in overlaps) != math.prod(shape):
            raise incomplete
        self._check_stored(name, dtype, pieces)
        array, filled = np.empty(checked_shape(shape, dtype), dtype), np.zeros(shape, bool)
        for (piece_box, piece), part in zip(pieces, overlaps, strict=True):
            values = self._load(name, piece, dtype, slices.shape_of(piece_box))
            array[slices.within(part, box)] = values[slices.within(part, piece_box)]
            filled[slices.within(part, box)] = True
        if not filled.all():
            raise incomplete
        return array

    def _check_stored(self, name: bytes, dtype: DType, pieces: Sequence[tuple[Box, Any]]) -> None:
        """Fail unless the data files have room for these slices, each with bytes of its own."""
        shards = {self._locate(name, piece) for _, piece in pieces}
        count = sum(math.prod(slices.shape_of(piece_box)) for piece_box, _ in pieces)
        least = count * (1 if dtype == STRING else dtype.itemsize)
        if not least <= sum(piece.size for _, piece in pieces) <= sum(s.size for s in shards):
            raise Malformed("the sizes of its slices do not fit their shapes and files")

    def _load(self, name: bytes, entry: Any, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
        shard, count = self._locate(name, entry), math.prod(shape)
        data = shard.read(entry.offset, entry.size)
        with parsing(f"The tensor {_shown(name)} in {shard}"):
            if dtype == STRING:
                lengths, end = read_varints(data, count)
                values = split_strings(data, end + 4, lengths)
                actual = checksum(_checked_lengths(lengths), data[end:])
            else:
                values, actual = from_bytes(data, dtype, count), checksum(data)
            if actual != entry.crc32c:
                raise Malformed("it does not match its checksum")
        return values.reshape(shape)

    def _locate(self, name: bytes, entry: Any) -> File:
        """The data file of an entry, provided that it holds the entry's bytes."""
        if not 0 <= entry.shard_id < self._shard_count or min(entry.offset, entry.size) < 0:
            raise Malformed("it points to no data")
        shard, end = self._shard(entry.shard_id), entry.offset + entry.size
        if end > shard.size:
            raise Error(
                Code.OUT_OF_RANGE,
                f"{shard} is truncated: it has {shard.size} bytes, but {_shown(name)} ends at "
                f"byte {end}. Copy or export it again.",
            )
        return shard

    def _shard(self, number: int) -> File:
        if number not in self._shards:
            path = _shard_path(self._prefix, number, self._shard_count)
            self._shards[number] = File(self._check_path(path))
        return self._shards[number]


def write_bundle(prefix: str | os.PathLike[str], tensors: Mapping[str, NDArray[Any]]) -> None:
    """Write a checkpoint of one shard, in a folder that exists."""
    if "" in tensors:
        raise invalid("A tensor in a checkpoint needs a name.")
    header = messages.BundleHeaderProto(num_shards=1, version={"producer": _VERSION})
    index = {_HEADER_KEY: header.SerializeToString()}
    shard_path, index_path = _shard_path(Path(prefix), 0, 1), _index_path(Path(prefix))
    with accessing(shard_path, "write"), shard_path.open("wb") as shard:
        for name, array in tensors.items():
            dtype, offset = array_dtype_number(array), shard.tell()
            crc = (_write_strings if array.dtype == STRING else _write_numbers)(array, shard)
            entry = messages.BundleEntryProto(
                dtype=dtype,
                shape=encode_shape(Shape(array.shape)),
                offset=offset,
                size=shard.tell() - offset,
                crc32c=crc,
            )
            index[name.encode()] = entry.SerializeToString()
    with accessing(index_path, "write"):
        index_path.write_bytes(encode_table(index))


def _write_numbers(array: NDArray[Any], shard: IO[bytes]) -> int:
    """Write an array of numbers, and return its checksum."""

    def written_chunks() -> Iterator[bytes]:
        items = array.reshape(-1)
        for start in range(0, items.size, _CHUNK_ITEMS):
            shard.write(chunk := items[start : start + _CHUNK_ITEMS].tobytes())
            yield chunk

    return checksum_of(written_chunks())


def _write_strings(array: NDArray[Any], shard: IO[bytes]) -> int:
    """Write an array of strings, and return its checksum."""
    strings = strings_of(array)
    lengths = [len(string) for string in strings]
    checked = _checked_lengths(lengths)
    rest = b"".join([checksum(checked).to_bytes(4, "little"), *strings])
    shard.write(varints(*lengths) + rest)
    return checksum(checked, rest)


def _checked_lengths(lengths: Sequence[int]) -> bytes:
    """Strings' lengths as checksums cover them, which is not as the varints that are stored."""
    return b"".join(length.to_bytes(8 if length >> 32 else 4, "little") for length in lengths)


def _index_path(prefix: Path) -> Path:
    return Path(f"{prefix}.index")


def _shard_path(prefix: Path, number: int, count: int) -> Path:
    return Path(f"{prefix}.data-{number:05d}-of-{count:05d}")


def _shown(name: bytes) -> str:
    return f"{name.decode(errors='replace')!r:.300}"
