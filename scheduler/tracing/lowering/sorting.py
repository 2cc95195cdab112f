"""Sorting and searching. Every sort puts NaNs last, and `argsort` is stable."""

from typing import Any

import numpy as np

from devices.dtypes import BOOL, FLOAT64, FLOATS, INT8, INT32, INT64, INTEGERS, UINT8
from devices.shapes import checked_shape
from scheduler.ops.sorts import Sort
from scheduler.tracing.lowering.casts import cast, cast_safely, convert, promote
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Array, Operand, Result, implements, only
from scheduler.tracing.lowering.primitives import (
    count_of,
    flat_unless_axis,
    flatten,
    required,
    reshape,
    size_of,
    sizes_of,
)
from scheduler.tracing.lowering.taking import pick
from scheduler.tracing.lowering.ufuncs import bits_of, unordered
from scheduler.tracing.tensors import as_tracer, emit, may_be_equal
from scheduler.tracing.tracer import Tracer


def _keys(x: Any) -> Any:
    """Integers in the order of NumPy's sort, as TensorFlow's has no place for a NaN."""
    if x.dtype.kind == "c":
        unordered()
    if x.dtype not in FLOATS:
        return cast(x, INT8) if x.dtype == BOOL else x
    size = bits_of(abs(x))
    return np.where(np.isnan(x), np.iinfo(size.dtype).max, np.where(x < 0, -size, size))


def _order(rows: Tracer) -> Any:
    # TopKV2 puts the largest first, and equals from left to right. Negating could overflow.
    keys, count = ~_keys(rows), cast(as_tracer(size_of(rows, -1)), INT32)
    return emit("TopKV2", keys, count, dims=rows.dims)[1]


def _sorted(a: Tracer, axis: int | None, name: str, **options: Any) -> Any:
    """NumPy leaves the order on either side of a partition open, so a sort is one answer."""
    gives_indices = name.startswith("arg")
    if axis is not None and not a.ndim and not gives_indices:
        raise ValueError("a 0-d array has no axis to sort")
    x, along = flat_unless_axis(a, axis)
    if "kth" in options:
        x = _with_places(x, along, options["kth"])
        options["kth"] = tuple(np.ravel(options["kth"]).tolist())

    @stands_for(Sort(along, gives_indices, **options), name)
    def lower(x: Any) -> Any:
        order = _order(rows := np.moveaxis(x, along, -1))
        return np.moveaxis(cast(order, INT64) if gives_indices else pick(rows, order), -1, along)

    return lower(x)


def _with_places(x: Tracer, axis: int, kth: Any) -> Any:
    """`x`, whose axis must have all the places that `kth` names."""
    if np.ndim(kth) > 1 or np.asarray(kth).dtype.kind not in "iu":
        raise TypeError("`kth` must be an integer, or a sequence of them")
    least = max((max(k, ~k) + 1 for k in np.ravel(kth).tolist()), default=0)
    fits = (size := size_of(x, axis)) >= least
    if isinstance(size, Tracer):
        return required(fits | (size == 0), f"`kth` is {kth}, which is outside the axis.", x)
    if not fits and size:
        raise ValueError(f"`kth` is {kth}, which is outside an axis of size {size}")
    return x


def _declare_sort(function: Any, partial_function: Any) -> None:
    @implements(function)
    def sort(a: AnySize, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
        is_stable = bool(stable) or kind in ("stable", "mergesort")
        return _sorted(a, axis, function.__name__, is_stable=is_stable)

    @implements(partial_function)
    def partition(a: AnySize, kth: Any, axis: int | None = -1, kind: Any = None) -> Any:
        return _sorted(a, axis, partial_function.__name__, kth=kth)


_declare_sort(np.sort, np.partition)
_declare_sort(np.argsort, np.argpartition)


@implements(np.lexsort)
def lexsort(keys: Operand, axis: int = -1) -> Any:
    first, *others = (as_tracer(key) for key in keys)
    order = np.argsort(first, axis)
    for key in others:
        order = np.take_along_axis(
            order, np.argsort(np.take_along_axis(key, order, axis), axis), axis
        )
    return order


@implements(np.searchsorted)
def searchsorted(a: AnySize, v: AnySize, side: str = "left", sorter: Operand = None) -> Any:
    only("side", side, "left", "right")
    if a.ndim != 1:
        raise ValueError("the sorted array must be a vector")
    return _search(*promote([a if sorter is None else a[sorter], v]), side=side)


@stands_for(np.searchsorted)
def _search(table: Any, values: Any, *, side: str) -> Any:
    op = "LowerBound" if side == "left" else "UpperBound"
    rows = [_keys(flatten(x))[None] for x in (table, values)]
    return reshape(emit(op, *rows, dims=rows[1].dims, out_type=INT64), sizes_of(values))


@implements(np.digitize)
def digitize(x: AnySize, bins: Array, right: bool = False) -> Any:
    rises, falls = np.all(bins[1:] >= bins[:-1]), np.all(bins[1:] <= bins[:-1])
    bins = required(rises | falls, "The bins of np.digitize must be in order.", bins)
    places = searchsorted(np.where(rises, bins, bins[::-1]), x, "left" if right else "right")
    return np.where(rises, places, len(bins) - places)


@implements(np.isin, returns=Result.NEW_ARRAY)
def isin(
    element: AnySize, test_elements: AnySize, assume_unique: bool = False, invert: bool = False
) -> Any:
    found = _isin(element, test_elements)
    return ~found if invert else found


@stands_for(np.isin)
def _isin(element: Any, test_elements: Any) -> Any:
    table = np.sort(test_elements, None)
    found = searchsorted(table, element, "right") > searchsorted(table, element, "left")
    return found & ~np.isnan(element)


@implements(np.unique)
def unique(
    ar: AnySize,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    flags = {"return_index": return_index, "return_inverse": return_inverse}
    return _unique(ar, **flags, return_counts=return_counts)


@stands_for(np.unique)
def _unique(ar: Any, *, return_index: bool, return_inverse: bool, return_counts: bool) -> Any:
    flat = flatten(ar)
    order = np.argsort(flat)
    keys = _keys(ordered := flat[order])
    is_first = np.concatenate([np.ones_like(keys[:1], BOOL), keys[1:] != keys[:-1]])
    starts = np.flatnonzero(is_first)
    results = [np.take(ordered, starts)]
    if return_index:
        results.append(np.take(order, starts))
    if return_inverse:
        results.append(reshape(np.take(np.cumsum(is_first) - 1, np.argsort(order)), sizes_of(ar)))
    if return_counts:
        results.append(np.diff(np.append(starts, count_of(flat))))
    return tuple(results) if results[1:] else results[0]


@implements(np.bincount)
def bincount(x: AnySize, weights: Operand = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.dtype not in INTEGERS | {BOOL} or minlength < 0:
        raise ValueError("it takes a vector of integers, and a `minlength` of 0 or more")
    data = [] if weights is None else [cast_safely(as_tracer(weights), FLOAT64)]
    return _bincount(cast(x, INT64), *data, minlength=minlength)


def _count_by_numpy(bins: Any, weights: Any = None, *, minlength: int) -> Any:
    checked_shape([max(int(bins.max(initial=0)) + 1, minlength)], INT64)
    return np.bincount(bins, weights, minlength)


@stands_for(_count_by_numpy, "bincount")
def _bincount(bins: Any, weights: Any = None, *, minlength: int) -> Any:
    bins = required(bins >= 0, "np.bincount takes no negative numbers.", bins)
    data = np.ones_like(bins) if weights is None else weights
    length = convert(np.max(bins + 1, initial=minlength), INT64)
    return emit("UnsortedSegmentSum", data, bins, length, dims=(None,))


@implements(np.histogram)
def histogram(
    a: AnySize, bins: Operand = 10, range: Any = None, *, weights: Operand = None
) -> tuple[Any, Any]:
    x = flatten(cast(a, UINT8) if a.dtype == BOOL else a)
    edges = _bin_edges(x, bins, range)
    if weights is None:
        return _count_between(*promote([x, edges])), edges
    weights = as_tracer(weights)
    if not may_be_equal(weights.dims, a.dims):
        raise ValueError("`weights` must have the shape of `a`")
    return cast(_totals(x, edges, flatten(weights)), weights.dtype), edges


def _totals(x: Any, edges: Any, weights: Any = None) -> Any:
    count = len(edges) - 1
    # Values outside the edges, NaNs among them, go to a bin at either end that is then dropped.
    places = np.where(x == edges[-1], count, searchsorted(edges, x, "right"))
    return np.bincount(places, weights, count + 2)[np.arange(count) + 1]


def _counts_by_numpy(x: Any, edges: Any) -> Any:
    return np.histogram(x, edges)[0]


_count_between = stands_for(_counts_by_numpy, "histogram")(_totals)


def _bin_edges(x: Any, bins: Any, limits: Any) -> Any:
    if isinstance(bins, str) or (isinstance(bins, Tracer) and not bins.ndim):
        raise ValueError("`bins` must be edges, or a number that is known while tracing")
    if np.ndim(edges := as_tracer(bins)):
        if edges.ndim != 1:
            raise ValueError("the edges must be a vector")
        return required(edges[1:] >= edges[:-1], "The bins of np.histogram must rise.", edges)
    edges = as_tracer(np.histogram_bin_edges(np.zeros(0, x.dtype), bins, limits))
    if limits is not None or x.shape == (0,):
        return edges
    least, most = cast(x.min(), edges.dtype), cast(x.max(), edges.dtype)
    margin = cast(least == most, edges.dtype) / 2
    edges = np.linspace(least - margin, most + margin, bins + 1)
    return required(edges[1:] > edges[:-1], "np.histogram can't divide this range.", edges)
