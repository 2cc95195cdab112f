"""The LevelDB table that is a checkpoint's index: sorted keys and values, in checked blocks.

A block is its entries, then the offsets of those that spell out their whole key (the restarts),
then the number of restarts. The index block leads from a key to the data block that may hold it.
"""

import bisect
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence

from scheduler.formats.files import File
from scheduler.formats.wire import Malformed, checksum, read_varint, read_varints, varints

MAGIC = bytes.fromhex("57fb808b247547db")

_FOOTER_BYTES = 48
_TRAILER = struct.Struct("<BI")  # How the block is compressed, and a checksum.
_RAW, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 22  # At best, three bytes stand for 64.
_ENTRIES_PER_BLOCK = 128


class SSTable:
    """A sorted table in a file. A lookup reads only the block that its key leads to."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._blocks: dict[bytes, _Block] = {}
        footer = file.read(max(file.size - _FOOTER_BYTES, 0), _FOOTER_BYTES)
        if len(footer) < _FOOTER_BYTES or not footer.endswith(MAGIC):
            raise Malformed("it does not end as a checkpoint's index does")
        _, after_meta_handle = read_varints(footer, 2)
        self._index = self._block(footer[after_meta_handle:])

    def get(self, key: bytes) -> bytes | None:
        if not (pointer := self._index.seek(key)):
            return None
        entry = self._block(pointer[1]).seek(key)
        return entry[1] if entry and entry[0] == key else None

    def _block(self, handle: bytes) -> "_Block":
        if handle not in self._blocks:
            (offset, size), _ = read_varints(handle, 2)
            self._blocks[handle] = _Block(self._read(offset, size))
        return self._blocks[handle]

    def _read(self, offset: int, size: int) -> bytes:
        stored = self._file.read(offset, size + _TRAILER.size)
        if len(stored) != size + _TRAILER.size:
            raise Malformed("a block lies past its end")
        compression, expected = _TRAILER.unpack_from(stored, size)
        if checksum(stored[: size + 1]) != expected:
            raise Malformed("a block does not match its checksum")
        if compression not in (_RAW, _SNAPPY):
            raise Malformed(f"a block has the unknown compression {compression}")
        return stored[:size] if compression == _RAW else _decompress(stored[:size])


def _decompress(data: bytes) -> bytes:
    import cramjam

    if read_varint(data, 0)[0] > _MAX_SNAPPY_RATIO * len(data):
        raise Malformed("a compressed block claims an impossible size")
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError:
        raise Malformed("a compressed block does not decompress") from None


class _Block:
    def __init__(self, data: bytes) -> None:
        count = int.from_bytes(data[-4:], "little")
        end = len(data) - 4 * (count + 1)
        if end < 0:
            raise Malformed("a block is too short")
        self._entries = data[:end]
        self._restarts = struct.unpack_from(f"<{count}I", data, end)

    def seek(self, key: bytes) -> tuple[bytes, bytes] | None:
        """The first entry whose key is not less than `key`."""
        after = bisect.bisect_right(self._restarts, key, key=self._key_at)
        start = self._restarts[after - 1] if after else 0
        return next((entry for entry in self._scan(start) if entry[0] >= key), None)

    def _key_at(self, restart: int) -> bytes:
        return next(self._scan(restart), (b"", b""))[0]

    def _scan(self, position: int) -> Iterator[tuple[bytes, bytes]]:
        entries, key = self._entries, b""
        while position < len(entries):
            (shared, unshared, value_size), key_start = read_varints(entries, 3, position)
            value_start = key_start + unshared
            position = value_start + value_size
            if shared > len(key) or position > len(entries):
                raise Malformed("an entry overruns its block")
            key = key[:shared] + entries[key_start:value_start]
            yield key, entries[value_start:position]


def encode_table(entries: Mapping[bytes, bytes]) -> bytes:
    table = bytearray()

    def append_block(block_entries: Sequence[tuple[bytes, bytes]]) -> bytes:
        block = encode_block(block_entries)
        handle = varints(len(table), len(block))
        table.extend(block + _TRAILER.pack(_RAW, checksum(block, bytes([_RAW]))))
        return handle

    ordered = sorted(entries.items())
    starts = range(0, len(ordered), _ENTRIES_PER_BLOCK)
    groups = (ordered[start : start + _ENTRIES_PER_BLOCK] for start in starts)
    index = [(group[-1][0], append_block(group)) for group in groups]
    handles = append_block([]) + append_block(index)  # The first is the unused meta block.
    return bytes(table) + handles.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def encode_block(entries: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Encode a block in which every entry is a restart."""
    encoded = [varints(0, len(key), len(value)) + key + value for key, value in entries]
    restarts = list(itertools.accumulate(map(len, encoded[:-1]), initial=0))
    return b"".join(encoded) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
