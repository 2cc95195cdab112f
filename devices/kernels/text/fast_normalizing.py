"""The fast BERT normalizer, whose model holds the replacement of each character that has one."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from devices.dtypes import INT32, INT64, UINT32
from devices.kernels import Tensor, kernel
from devices.kernels.characters import Characters, CharacterTable
from devices.kernels.operands import check_rank
from devices.kernels.text.models import Table, model_reader, trie_entries
from devices.kernels.texts import lengths, runs, splits_of, strings

_IS_CHANGED, _LENGTH_BITS = 1 << 30, 6
_UNCHANGED = 1


class _Normalizer(NamedTuple):
    numbers: CharacterTable  # Of each character's replacement.
    replacements: Any
    ascii: Callable[[bytes], bytes]  # A quick first pass, which replaces ASCII by ASCII.


@model_reader("fast BERT normalizer")
def _normalizer(model: Table) -> _Normalizer:
    pool = model.string(3)
    entries = trie_entries(model.vector(1, UINT32)) | {b"\0": model.number(2, "i")}
    numbers: dict[int, int] = {}
    known: dict[bytes, int] = {}
    for character, value in entries.items():
        if value & _IS_CHANGED:
            start, size = divmod(value & _IS_CHANGED - 1, 1 << _LENGTH_BITS)
            if len(new := pool[start : start + size]) < size:
                raise ValueError("a replacement is outside its pool")
            numbers[ord(character.decode())] = known.setdefault(new, len(known) + _UNCHANGED + 1)
    replacements = strings([b"", b"", *known])
    simple = {p: replacements[n] for p, n in numbers.items() if p < 128}
    # What the first pass leaves must be final, or the second would replace it again.
    final = {bytes([point]) for point in range(128) if point not in simple}
    simple = {point: new for point, new in simple.items() if new in final}
    table = bytes.maketrans(bytes(simple), b"".join(simple.values()))
    return _Normalizer(
        CharacterTable(lambda point: numbers.get(point, _UNCHANGED), INT32),
        replacements,
        methodcaller("translate", table),
    )


@kernel("FastBertNormalize", outputs="output_values output_offsets output_row_splits")
def fast_bert_normalize(
    input_values: Tensor[bytes],
    fast_bert_normalizer_model: Tensor[np.uint8],
    /,
    *,
    get_offsets: bool = False,
) -> tuple[Tensor[bytes], Tensor[np.int64], Tensor[np.int64]]:
    """Each row of offsets has the source of each byte, and then the source's length."""
    check_rank(input_values, 1, "input_values")
    normalizer = _normalizer(fast_bert_normalizer_model)
    characters = Characters(list(map(normalizer.ascii, input_values.tolist())))
    numbers = normalizer.numbers[characters.points]
    changed = (numbers != _UNCHANGED).nonzero()[0]
    starts, ends = characters.offsets[changed], characters.offsets[changed + 1]
    new = normalizer.replacements[numbers[changed]].tolist()
    normalized = characters.replaced(starts, ends, new)
    if not get_offsets:
        return normalized, np.zeros(0, INT64), np.zeros(len(normalized) + 1, INT64)
    # A byte is the source of one byte, unless its character is replaced: then its first is of all.
    counts = np.ones(len(characters.whole), INT64)
    counts[runs(starts, ends - starts)] = 0
    counts[starts] = lengths(new)
    counts = np.insert(counts, characters.byte_splits[1:], 1)
    offsets = runs(0, np.diff(characters.byte_splits) + 1).repeat(counts)
    return normalized, offsets, splits_of(lengths(normalized) + 1)
