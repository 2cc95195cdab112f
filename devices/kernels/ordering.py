"""Quick ways to put rows in the order of a stable sort, or to find just one end of that order."""

import math
from typing import Any

import numpy as np

from devices.dtypes import INT64
from devices.kernels.numerics import widened

# With no more elements than this, or with narrower rows, NumPy's own stable sort is the quickest.
FEW = 512
_MIN_WIDTH = 8
_MIN_SURPLUS = 128  # How many times as long as the wanted end a row must be.
_PILES_EACH = 8  # With so many piles for each element that is wanted, few share a pile.
# So many elements stay in the cache from one pass to the next.
_SORT_CHUNK = 1 << 16
_SCAN_CHUNK = 1 << 18


def stable_argsort(x: Any, axis: int = -1) -> Any:
    """The order along an axis, with NaNs last and equals as they stand."""
    x, width = widened(x), x.shape[axis]
    if x.size <= FEW or x.itemsize <= 2 or width < _MIN_WIDTH:
        return x.argsort(axis, stable=True)
    rows = x.swapaxes(axis, -1)
    order = np.empty(rows.shape, INT64)
    source, target = rows.reshape(-1, width), order.reshape(-1, width)
    step = max(_SORT_CHUNK // width, 1)
    for start in range(0, len(source), step):
        _sort_with_columns(_keys(source[start : start + step]), target[start : start + step])
    return order if axis in (-1, x.ndim - 1) else order.swapaxes(axis, -1)


def _keys(rows: Any) -> Any:
    """Signed integers that are in the order of the elements, and equal where those are."""
    signed = np.dtype(f"i{rows.itemsize}")
    most = np.iinfo(signed).max
    if rows.dtype.kind != "f":
        return rows if rows.dtype.kind == "i" else rows.view(signed) ^ ~most
    keys = np.add(rows, 0, order="C").view(signed)  # The sum makes 0.0 of -0.0.
    is_nan = np.isnan(keys.view(rows.dtype))
    keys ^= (keys >> (8 * rows.itemsize - 1)) & most
    keys[is_nan] = most
    return keys


def _sort_with_columns(keys: Any, out: Any) -> None:
    """Sort each key with its column in its low bits, as NumPy's unstable sort is far quicker."""
    width = keys.shape[1]
    if (keys[:, 1:] >= keys[:, :-1]).all():
        out[...] = np.arange(width)
        return
    column_bits = (width - 1).bit_length()
    key_bits = 32 if keys.itemsize == 4 else max(int(keys.max()), ~int(keys.min())).bit_length() + 1
    dropped = max(key_bits + column_bits - 64, 0)
    np.left_shift(keys >> dropped if dropped else keys, column_bits, out, dtype=INT64)
    out |= np.arange(width)
    out.sort()
    is_close = (out[:, 1:] ^ out[:, :-1]).view(np.uint64) < 1 << column_bits if dropped else False
    out &= (1 << column_bits) - 1
    if np.any(is_close):
        _settle(keys, out, is_close)


def _settle(keys: Any, order: Any, is_close: Any) -> None:
    """Reorder the neighbours whose keys differ only in the bits that were dropped."""
    is_unsure = np.zeros(order.shape, bool)
    is_unsure[:, 1:] = is_close
    is_unsure[:, :-1] |= is_close
    places = np.flatnonzero(is_unsure)
    row, column = places // order.shape[1], order.take(places)
    whole = keys[row, column]
    if ((whole[1:] < whole[:-1]) & (row[1:] == row[:-1])).any():
        order.put(places, column[np.lexsort((whole, row))])


def is_worth_narrowing(width: int, count: int) -> bool:
    """Whether `best_columns` finds so many of a row's elements sooner than a partition would."""
    return width >= _MIN_SURPLUS * count and width > FEW


def best_columns(
    rows: Any, count: int, *, largest: bool, nans_first: bool, from_the_right: bool = False
) -> Any:
    """The columns of the largest or the smallest elements in each row of a matrix, best first.

    Equals are taken from the left, or else from the right. The rows must be worth narrowing.
    """
    height, width = rows.shape
    step, found = max(_SCAN_CHUNK // width, 1), []
    for start in range(0, height, step):
        chunk = np.ascontiguousarray(widened(rows[start : start + step]))
        found.append(_contenders(chunk, count, largest, from_the_right) + start * width)
    row, column = np.divmod(np.concatenate(found)[:: -1 if from_the_right else 1], width)
    values = widened(rows[row, column])
    is_float = values.dtype.kind == "f"
    keys = [(-values if is_float else ~values) if largest else values]
    keys += [~np.isnan(values)] if nans_first and is_float else []
    order = np.lexsort((*keys, row))
    firsts = row[order].searchsorted(np.arange(height))
    return column[order[firsts[:, None] + np.arange(count)]]


def _contenders(rows: Any, count: int, largest: bool, from_the_right: bool) -> Any:
    """The flat positions of a few elements that include each row's best, and of all its NaNs.

    Each row is dealt into piles. At least `count` of its elements are as good as the best of the
    pile that comes in place `count`, so that is a bar which the others can't pass.
    """
    height, width = rows.shape
    piles = max(_PILES_EACH * count, 4 * math.isqrt(width))
    dealt = rows[:, : width - width % piles].reshape(height, -1, piles)
    best = (np.fmax if largest else np.fmin).reduce(dealt, 1)
    if rows.dtype.kind == "f":
        best[np.isnan(best)] = -math.inf if largest else math.inf
    best.partition(place := piles - count if largest else count - 1)
    bar = best[:, place, None]
    passes = ~(rows < bar if largest else rows > bar)
    if np.count_nonzero(passes) > best.size:  # Of the many that tie with it, only some are needed.
        direction = -1 if from_the_right else 1
        for kept, ties in zip(passes[:, ::direction], (rows == bar)[:, ::direction], strict=True):
            if len(places := np.flatnonzero(ties)) > count:
                kept[places[count] :] ^= ties[places[count] :]
    return np.flatnonzero(passes)
