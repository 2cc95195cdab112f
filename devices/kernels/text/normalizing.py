"""Unicode's case folding and normal forms, by ICU, and the way back to offsets in the source."""

import re
from functools import cache
from typing import Any

import numpy as np
from attrs import frozen

from devices.dtypes import INDICES, INT64, Variant
from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.characters import Characters, CharacterTable, is_malformed
from devices.kernels.operands import Ints
from devices.kernels.text import library
from devices.kernels.texts import checked_splits, lengths, listed, splits_of, strings
from devices.kernels.type_attrs import Tsplits

_FORMS = ("NFC", "NFD", "NFKC", "NFKD")
_FOLDED = "NFKCCasefold"
_WELL_FORMED = re.compile("[^\udc80-\udcff]+")
_KNOWN, _BOUNDARY_BEFORE, _BOUNDARY_AFTER, _OVERLAY = 1, 2, 4, 8


@kernel("CaseFoldUTF8", shaped_by="")
def case_fold(input: Tensor[bytes], /) -> Tensor[bytes]:
    return strings(_normalized(listed(input), _FOLDED), input.shape)


@kernel("NormalizeUTF8", shaped_by="")
def normalize(input: Tensor[bytes], /, *, normalization_form: str) -> Tensor[bytes]:
    return strings(_normalized(listed(input), _form(normalization_form)), input.shape)


def _form(name: str) -> str:
    if name.upper() not in _FORMS:
        raise invalid(f"The normalization form {name!r:.80} is none of {', '.join(_FORMS)}.")
    return name.upper()


@cache
def _normalizer(form: str) -> Any:
    return getattr(library("icu").Normalizer2, f"get{form}Instance")()


def _normalized(items: list[bytes], form: str) -> list[bytes]:
    normalize = _normalizer(form).normalize

    def beyond_ascii(item: bytes) -> bytes:
        try:
            string: str = normalize(item.decode())
        except UnicodeDecodeError:  # Malformed bytes stay, and nothing combines across them.
            escaped = item.decode(errors="surrogateescape")
            string = _WELL_FORMED.sub(lambda match: normalize(match[0]), escaped)
        return string.encode(errors="surrogateescape")

    if form == _FOLDED:
        return [item.lower() if item.isascii() else beyond_ascii(item) for item in items]
    return [item if item.isascii() else beyond_ascii(item) for item in items]


@frozen(eq=False)
class OffsetsMaps(Variant):
    """A tensor of maps. It keeps only the strings, since few callers ask where anything went."""

    sources: Any
    form: str

    @property
    def shape(self) -> Ints:  # type: ignore[override]
        return tuple(self.sources.shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def size(self) -> int:  # type: ignore[override]
        return int(self.sources.size)

    def reshape(self, shape: Ints) -> "OffsetsMaps":
        return OffsetsMaps(self.sources.reshape(shape), self.form)


@kernel("NormalizeUTF8WithOffsetsMap", outputs="output offsets_map")
def normalize_with_offsets_map(
    input: Tensor[bytes], /, *, normalization_form: str
) -> tuple[Tensor[bytes], OffsetsMaps]:
    form = _form(normalization_form)
    return normalize(input, normalization_form=form), OffsetsMaps(np.array(input), form)


@kernel("FindSourceOffsets", outputs="output_offsets_values", Tsplits=INDICES)
def find_source_offsets(
    offsets_map: OffsetsMaps,
    input_offsets_values: Tensor[np.int64],
    input_offsets_splits: Tensor[Tsplits],
    /,
) -> Tensor[np.int64]:
    """An offset inside a changed part gives the end of that part in the source."""
    if not isinstance(offsets_map, OffsetsMaps):
        raise invalid("The variant does not hold the offsets maps of a normalization.")
    counts = checked_splits(input_offsets_splits, input_offsets_values.size, "input_offsets_splits")
    if len(counts := counts[counts > 0]) != offsets_map.size:
        raise invalid(f"There are {offsets_map.size} maps, but {len(counts)} rows with offsets.")
    characters = Characters(listed(offsets_map.sources))
    old_edges, new_edges, is_changed = _changes(characters, offsets_map.form)
    new_splits = new_edges[old_edges.searchsorted(characters.byte_splits)]
    sizes = (new_splits[1:] - new_splits[:-1]).repeat(counts)
    offsets = input_offsets_values.ravel().clip(0, sizes) + new_splits[:-1].repeat(counts)
    parts = new_edges.searchsorted(offsets, "right") - 1
    within = offsets - new_edges[parts]
    found = old_edges[parts] + within
    is_inside = (within > 0) & np.append(is_changed, False)[parts]
    found[is_inside] = old_edges[parts[is_inside] + 1]
    return found - characters.byte_splits[:-1].repeat(counts)


def _changes(characters: Characters, form: str) -> tuple[Any, Any, Any]:
    """The edges of the parts that normalize apart, before and after; and which parts change."""
    flags = _boundaries(form)[characters.points]
    is_edge = np.append(flags & _BOUNDARY_BEFORE > 0, True)
    # A mark of the lowest class never moves past its base, so ICU ends a part where the base would.
    bases = np.maximum.accumulate(np.where(flags & _OVERLAY, 0, np.arange(len(flags))))
    is_edge[1:] |= flags[bases] & _BOUNDARY_AFTER > 0
    is_edge[characters.splits] = True
    edges = characters.offsets[is_edge]
    sizes = edges[1:] - edges[:-1]
    wide = (sizes > 1).nonzero()[0]  # A single byte is ASCII or malformed, and so stays.
    old = characters.cut(edges[wide], edges[wide + 1])
    distinct = list(set(old))
    new = list(map(dict(zip(distinct, _normalized(distinct, form), strict=True)).__getitem__, old))
    is_changed = np.zeros(len(sizes), bool)
    sizes[wide], is_changed[wide] = lengths(new), strings(old) != strings(new)
    return edges, splits_of(sizes, INT64), is_changed


@cache
def _boundaries(form: str) -> CharacterTable:
    normalizer = _normalizer(form)

    def flags_of(point: int) -> int:
        if is_malformed(np.int32(point)):
            return _KNOWN | _BOUNDARY_BEFORE | _BOUNDARY_AFTER
        if form.endswith("D") and library("icu").Char.getCombiningClass(point) == 1:
            return _KNOWN | _OVERLAY
        before = _BOUNDARY_BEFORE * bool(normalizer.hasBoundaryBefore(chr(point)))
        return _KNOWN | before | _BOUNDARY_AFTER * bool(normalizer.hasBoundaryAfter(chr(point)))

    return CharacterTable(flags_of)
