"""The XLA ops that have plain meanings. Text generators update their caches with them."""

from typing import Any, TypeVar

import numpy as np

from devices.dtypes import ANY, ARRAYS, INDICES, NUMBERS, REALS
from devices.errors import invalid
from devices.kernels import Mixed, T, Tensor, Trait, kernel
from devices.kernels.einsum import einsum
from devices.kernels.numerics import widened
from devices.kernels.operands import (
    Ints,
    check_min_rank,
    check_same_shape,
    check_shape,
    filled,
    integer,
    scalar,
)
from devices.kernels.type_attrs import Tindices

K = TypeVar("K")
V = TypeVar("V")


@kernel("XlaDynamicSlice", shaped_by="size_indices", T=ARRAYS, Tindices=INDICES)
def dynamic_slice(
    input: Tensor[T], start_indices: Tensor[Tindices], size_indices: Tensor[Tindices], /
) -> Tensor[T]:
    sizes = _for_each_axis(input, size_indices, "size_indices")
    return input[_window(input, _for_each_axis(input, start_indices, "start_indices"), sizes)]


@kernel("XlaDynamicUpdateSlice", shaped_by="", T=ARRAYS, Tindices=INDICES)
def dynamic_update_slice(
    input: Tensor[T], update: Tensor[T], indices: Tensor[Tindices], /
) -> Tensor[T]:
    window = _window(input, _for_each_axis(input, indices, "indices"), update.shape)
    output = np.array(input, order="C")
    output[window] = update
    return output


def _for_each_axis(input: Any, numbers: Any, name: str) -> Ints:
    check_shape(numbers, (input.ndim,), name)
    return tuple(numbers.tolist())


def _window(input: Any, starts: Ints, sizes: Ints) -> tuple[Any, ...]:
    """A window that would stick out is moved back in."""
    axes = list(zip(starts, sizes, input.shape, strict=False))
    if len(sizes) != input.ndim or not all(0 <= size <= limit for _, size, limit in axes):
        raise invalid(f"A slice of shape {list(sizes)} does not fit in {list(input.shape)}.")
    firsts = [min(max(start, 0), limit - size) for start, size, limit in axes]
    return *(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True)), ...


@kernel("XlaPad", shaped_by="padding_low padding_high padding_interior", T=ARRAYS, Tindices=INDICES)
def pad(
    input: Tensor[T],
    padding_value: Tensor[T],
    padding_low: Tensor[Tindices],
    padding_high: Tensor[Tindices],
    padding_interior: Tensor[Tindices],
    /,
) -> Tensor[T]:
    """A negative margin cuts elements off."""
    lows = _for_each_axis(input, padding_low, "padding_low")
    highs = _for_each_axis(input, padding_high, "padding_high")
    gaps = _for_each_axis(input, padding_interior, "padding_interior")
    if min(gaps, default=0) < 0:
        raise invalid(f"Input 'padding_interior' must not be negative, but is {list(gaps)}.")
    sizes, sources, targets = [], [], []
    for size, low, high, gap in zip(input.shape, lows, highs, gaps, strict=True):
        sizes.append(total := low + size + max(size - 1, 0) * gap + high)
        first = max(-(low // (gap + 1)), 0)
        last = max(min(-((low - total) // (gap + 1)), size), first)
        sources.append(slice(first, last))
        targets.append(slice(low + first * (gap + 1), low + last * (gap + 1), gap + 1))
    output = filled(sizes, scalar(padding_value, "padding_value"))
    output[*targets, ...] = input[*sources, ...]
    return output


@kernel("XlaEinsum", Trait.CONTRACTION, outputs="product", shaped_by="", T=NUMBERS)
def xla_einsum(a: Tensor[T], b: Tensor[T], /, *, equation: str) -> Tensor[T]:
    return einsum([a, b], equation=equation)


@kernel("XlaSort", shaped_by="", T=REALS)
def sort(input: Tensor[T], /) -> Tensor[T]:
    return key_value_sort(input, input)[0]


@kernel("XlaKeyValueSort", outputs="sorted_keys sorted_values", shaped_by="", K=REALS, V=ARRAYS)
def key_value_sort(keys: Tensor[K], values: Tensor[V], /) -> tuple[Tensor[K], Tensor[V]]:
    check_min_rank(keys, 1, "keys")
    check_same_shape(keys, values)
    ranks = widened(keys)
    if ranks.dtype.kind == "f":  # XLA's order is total: -NaN, -inf, -0, 0, inf, NaN.
        bits = ranks.view(f"i{ranks.itemsize}")
        ranks = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    order = ranks.argsort(-1, stable=True)
    return np.take_along_axis(keys, order, -1), np.take_along_axis(values, order, -1)


# The rest are hints for XLA's compiler, and give their inputs back.


@kernel("XlaOptimizationBarrier", T=ANY)
def optimization_barrier(input: Mixed[T], /) -> Mixed[T]:
    return input


@kernel("XlaSharding", shaped_by="", T=ARRAYS)
def sharding(
    input: Tensor[T], /, *, sharding: bytes = b"", unspecified_dims: tuple[int, ...] = ()
) -> Tensor[T]:
    return input


@kernel("XlaSetBound", shaped_by="")
def set_bound(input: Tensor[np.int32], bound: Tensor[np.int32], /) -> Tensor[np.int32]:
    integer(bound, "bound")
    return scalar(input, "input")
