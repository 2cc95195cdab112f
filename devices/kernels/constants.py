"""Ops that make a tensor from little or nothing, or pass one on."""

import math
from typing import Any

import numpy as np

from devices.dtypes import (
    ANY,
    ARRAYS,
    BOOL,
    FLOATS,
    INDICES,
    INT32,
    NUMBERS,
    REALS,
    VARIANT,
    DType,
    Variant,
    name_of,
)
from devices.errors import invalid
from devices.kernels import Many, Mixed, N, T, Tensor, Trait, kernel
from devices.kernels.operands import filled, integer, integers, scalar, zeros
from devices.kernels.type_attrs import Tidx, dtype, index_type, out_type
from devices.shapes import Shape, checked_shape


@kernel("Const", Trait.INSTANT, dtype=ARRAYS)
def const(*, value: np.ndarray[Any, Any], dtype: DType) -> Tensor[dtype]:
    return value


@kernel(
    "Identity",
    Trait.FORWARDS,
    Trait.REMOVABLE,
    Trait.VIEW,
    Trait.BROADCASTS,
    Trait.INSTANT,
    Trait.FOLLOWS_INPUT,
    T=ANY,
)
@kernel("Snapshot", Trait.FORWARDS, T=ANY)
@kernel("StopGradient", Trait.FORWARDS, Trait.REMOVABLE, Trait.BROADCASTS, T=ANY)
@kernel("GuaranteeConst", Trait.FORWARDS, T=ANY)
def identity(input: Tensor[T], /) -> Tensor[T]:
    return input


@kernel("IdentityN", Trait.FORWARDS, Trait.REMOVABLE, Trait.INSTANT, Trait.FOLLOWS_INPUT, T=ANY)
def identity_n(input: Mixed[T], /) -> Mixed[T]:
    return input


@kernel("PreventGradient", Trait.FORWARDS, T=ANY)
def prevent_gradient(input: Tensor[T], /, *, message: bytes = b"") -> Tensor[T]:
    return input


@kernel("PlaceholderWithDefault", Trait.FORWARDS, Trait.REMOVABLE, dtype=ANY)
def placeholder_with_default(input: Tensor[dtype], /, *, shape: Shape) -> Tensor[dtype]:
    return input


@kernel("DeepCopy", Trait.FORWARDS, outputs="y", T=ANY)
def deep_copy(x: Tensor[T], /) -> Tensor[T]:
    return x  # No kernel writes to an input, so nothing could tell it from a copy.


@kernel("NoOp", Trait.INSTANT, Trait.FOLLOWS_INPUT)
def no_op() -> None:
    pass


@kernel(
    "Shape",
    Trait.MEASURES,
    Trait.INSTANT,
    Trait.FOLLOWS_INPUT,
    shaped_by="",
    T=ANY,
    out_type=INDICES,
)
def shape_of(input: Tensor[T], /, *, out_type: DType = INT32) -> Tensor[out_type]:
    return _sizes(input.shape, out_type)


@kernel("ShapeN", Trait.MEASURES, Trait.FOLLOWS_INPUT, shaped_by="", T=ANY, out_type=INDICES)
def shape_n(input: Many[N, T], /, *, out_type: DType = INT32) -> Many[N, out_type]:
    return [_sizes(tensor.shape, out_type) for tensor in input]


@kernel("Size", Trait.MEASURES, Trait.FOLLOWS_INPUT, shaped_by="", T=ANY, out_type=INDICES)
def size(input: Tensor[T], /, *, out_type: DType = INT32) -> Tensor[out_type]:
    return _sizes(input.size, out_type)


@kernel("Rank", Trait.MEASURES, Trait.FOLLOWS_INPUT, shaped_by="", T=ANY)
def rank(input: Tensor[T], /) -> Tensor[np.int32]:
    return np.array(input.ndim, INT32)


def _sizes(sizes: int | tuple[int, ...], dtype: DType) -> Any:
    try:
        return np.array(sizes, dtype)
    except OverflowError:
        raise invalid(f"{sizes} does not fit in {name_of(dtype)}. Use out_type=int64.") from None


@kernel("ZerosLike", Trait.BROADCASTS, outputs="y", shaped_by="", T=ARRAYS | {VARIANT}, gpu=ARRAYS)
def zeros_like(x: Tensor[T], /) -> Tensor[T]:
    return x.zeros_like() if isinstance(x, Variant) else zeros(x.shape, x.dtype)


@kernel("OnesLike", outputs="y", elementwise=True, T=NUMBERS | {BOOL}, gpu=ARRAYS)
def ones_like(x: Tensor[T], /) -> Tensor[T]:
    return np.ones(x.shape, x.dtype)


@kernel("Fill", shaped_by="dims", T=ARRAYS, index_type=INDICES, gpu=ARRAYS)
def fill(dims: Tensor[index_type], value: Tensor[T], /) -> Tensor[T]:
    sizes = integers(dims, "dims") if dims.ndim else [int(dims)]
    return filled(sizes, loose_scalar(value, "value"))


def loose_scalar(tensor: Any, name: str) -> Any:
    """Old graphs give some ops a vector of one element for a scalar."""
    return tensor.reshape(()) if tensor.shape == (1,) else scalar(tensor, name)


@kernel("Empty", shaped_by="shape", dtype=ARRAYS)
def empty(shape: Tensor[np.int32], /, *, dtype: DType, init: bool = False) -> Tensor[dtype]:
    # Zeros even without `init`: stale memory may hold another caller's data.
    return zeros(integers(shape, "shape"), dtype)


@kernel("Range", shaped_by="start limit delta", Tidx=REALS)
def range_(start: Tensor[Tidx], limit: Tensor[Tidx], delta: Tensor[Tidx], /) -> Tensor[Tidx]:
    start, limit = loose_scalar(start, "start"), loose_scalar(limit, "limit")
    delta = loose_scalar(delta, "delta")
    first, end, step = start.item(), limit.item(), delta.item()
    if step == 0 or (first > end if step > 0 else first < end):
        raise invalid(f"A range cannot go from {first} to {end} in steps of {step}.")
    dtype = start.dtype
    if dtype.kind in "iu":
        count = -((first - end) // step)
    elif math.isfinite(steps := abs((limit - start) / delta)):
        count = math.ceil(steps)
    else:
        raise invalid(f"The range from {first} to {end} in steps of {step} has no finite size.")
    checked_shape([count], dtype)
    if step == 1 and dtype.kind == "i":
        return np.arange(first, end, dtype=dtype)
    return start + np.arange(count, dtype=dtype) * delta


@kernel("LinSpace", shaped_by="num", T=FLOATS, Tidx=INDICES)
def lin_space(start: Tensor[T], stop: Tensor[T], num: Tensor[Tidx], /) -> Tensor[T]:
    first, last = float(scalar(start, "start")), float(scalar(stop, "stop"))
    if (count := integer(num, "num")) <= 0:
        raise invalid(f"Input 'num' must be positive, not {count}.")
    checked_shape([count], start.dtype)
    points = np.linspace(first, last, count).astype(start.dtype, copy=False)
    points[0] = first  # This holds even if the step is not finite.
    return points
