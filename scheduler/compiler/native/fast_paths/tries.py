"""A vocabulary as a trie, which native code can walk.

It is a hash table of edges. Each entry has the parent's number and a byte, and then one more than
the id of the key that ends there, or 0. The root is number 1, and the others follow by their slots.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from devices.dtypes import INT64, UINT8
from scheduler.compiler.native.codegen.ir import Local, Value
from scheduler.compiler.native.fast_paths.arrays import Array
from scheduler.compiler.native.fast_paths.indexing import hashed

NONE, ROOT = -1, 1
_ID_BITS = 24  # The limits on a tokenizer's model keep its ids within these.


def trie_of(ids: Mapping[bytes, int], prefix: bytes = b"") -> tuple[Any, int]:
    """The table, and the node of a prefix."""
    paths = sorted({key[: n + 1] for key in ids for n in range(len(key))})
    table, nodes = [0] * (3 * len(paths) + 1), {b"": ROOT}
    for path in paths:
        edge = nodes[path[:-1]] << 8 | path[-1]
        slot = hashed(edge, len(table))
        while table[slot]:
            slot = (slot + 1) % len(table)
        table[slot], nodes[path] = edge << _ID_BITS | ids.get(path, NONE) + 1, ROOT + 1 + slot
    return np.array(table, INT64), nodes.get(prefix, NONE)


@contextmanager
def matches(
    trie: Array, root: Value, text: Array, start: Value, limit: Value
) -> Iterator[tuple[Value, Value]]:
    """Visit the id and the end of each key below `root` that is at `start`, the shortest first."""
    table, frame, code = trie.of_dtype(INT64), text.frame, text.frame.code
    node, end = Local(root), Local(start)
    with code.while_(lambda: (node.value >= 0) & (end.value < limit)):
        frame.charge(1)
        edge = node.value << 8 | text.read(end.value, UINT8).convert("zext", "i64")
        slot = Local(hashed(edge, table.size))

        def is_another() -> Value:
            return table[slot.value].differs(0) & (table[slot.value] >> _ID_BITS).differs(edge)

        with code.while_(is_another):
            slot.value = (slot.value + 1 < table.size).choose(slot.value + 1, 0)
        entry = table[slot.value]
        node.value = entry.equals(0).choose(NONE, ROOT + 1 + slot.value)
        end.value += 1
        with code.when((id := (entry & (1 << _ID_BITS) - 1) - 1) >= 0):
            yield id, end.value
