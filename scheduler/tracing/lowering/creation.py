"""New arrays: copies, conversions, the `_like` functions, and those that take `like=`."""

from typing import Any

import numpy as np

from devices.dtypes import FLOAT64, INT64, INTEGERS, STRING
from scheduler.functions.values import as_dtype
from scheduler.tracing.lowering.casts import cast, cast_safely, common_dtype, convert, operand
from scheduler.tracing.lowering.dispatch import AnySize, Operand, Result, implements
from scheduler.tracing.lowering.primitives import broadcast, broadcast_like, filled, filled_like
from scheduler.tracing.lowering.shapes import as_sizes, nonnegative
from scheduler.tracing.tensors import as_tracer, emit, has_tracer
from scheduler.tracing.tracer import Tracer, ValueForm
from scheduler.tracing.views import local_copy, make_view


@implements(np.copy, returns=Result.NEW_ARRAY)
def copy(a: AnySize, order: Any = "K") -> Any:
    return a


@implements(np.astype, returns=Result.AS_RETURNED)
def astype(
    x: Operand, dtype: Any, order: Any = "K", casting: Any = "unsafe", *, copy: bool | None = True
) -> Any:
    if not copy and x.is_array and x.dtype == as_dtype(dtype):
        return x if order in ("K", "A", None) else make_view(x, x, None, None)
    converted = cast_safely(x, as_dtype(dtype), casting)
    return local_copy(converted, ValueForm.ARRAY if x.is_array else None)


@implements(np.array, returns=Result.AS_RETURNED)
def array(object: Operand, dtype: Any = None, *, copy: bool | None = True, order: Any = "K") -> Any:
    if isinstance(object, Tracer | np.ndarray) and (x := as_tracer(object)).is_array:
        return astype(x, x.dtype if dtype is None else dtype, order, copy=copy)
    x = as_tracer(object) if dtype is None else convert(operand(object), as_dtype(dtype))
    return local_copy(x, ValueForm.ARRAY)


@implements(np.asarray, np.asanyarray, returns=Result.AS_RETURNED)
def asarray(a: Operand, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.full, returns=Result.NEW_ARRAY)
def full(shape: Operand, fill_value: Operand, dtype: Any = None, order: Any = "C") -> Any:
    value = local_copy(array(fill_value, dtype))
    sizes = nonnegative(as_sizes(shape))
    return broadcast(value, sizes) if value.ndim else filled(sizes, value)


@implements(np.full_like, returns=Result.NEW_ARRAY)
def full_like(
    a: AnySize, fill_value: Operand, dtype: Any = None, order: Any = "K", *, shape: Operand = None
) -> Any:
    dtype = a.dtype if dtype is None else dtype
    if shape is not None:
        return full(shape, fill_value, dtype)
    value = convert(operand(fill_value), as_dtype(dtype))
    return broadcast_like(value, a) if value.ndim else filled_like(a, value)


def _declare_uniform(function: Any, function_like: Any, number: int) -> None:
    @implements(function, returns=Result.NEW_ARRAY)
    def uniform(shape: Operand, dtype: Any = None, order: Any = "C") -> Any:
        return full(shape, number, FLOAT64 if dtype is None else dtype)

    @implements(function_like, returns=Result.NEW_ARRAY)
    def like(a: AnySize, dtype: Any = None, order: Any = "K", *, shape: Operand = None) -> Any:
        is_text = (a.dtype if dtype is None else dtype) == STRING
        return full_like(a, b"1" * number if is_text else number, dtype, shape=shape)


_declare_uniform(np.zeros, np.zeros_like, 0)
_declare_uniform(np.empty, np.empty_like, 0)
_declare_uniform(np.ones, np.ones_like, 1)


def _declare_constant(function: Any) -> None:
    @implements(function)
    def make(*args: Any, **options: Any) -> Any:
        return function(*args, **options)


for _function in (np.eye, np.identity, np.tri):
    _declare_constant(_function)


@implements(np.arange)
def arange(start: Operand, stop: Operand = None, step: Operand = 1, dtype: Any = None) -> Any:
    if not has_tracer(ends := (0, start, step) if stop is None else (start, stop, step)):
        return np.arange(*ends, dtype=dtype)
    if common_dtype(*map(operand, ends)) not in INTEGERS:
        raise TypeError("traced ends must be integers; use np.linspace for floats")
    start, stop, step = (convert(operand(end), INT64) for end in ends)
    stop = np.where(step > 0, np.maximum(start, stop), np.minimum(start, stop))
    return cast(emit("Range", start, stop, step, dims=(None,)), INT64 if dtype is None else dtype)


@implements(np.linspace)
def linspace(
    start: Operand, stop: Operand, num: int = 50, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    first, last = operand(start), operand(stop)
    working = common_dtype(first, last, 1.0)
    first, last = np.broadcast_arrays(convert(first, working), convert(last, working))
    if num < 0:
        raise ValueError("`num` can't be negative")
    steps = np.arange(num, dtype=working).reshape(-1, *(1,) * first.ndim)
    points = steps * ((last - first) / max(num - endpoint, 1)) + first
    if endpoint and num > 1:
        points = np.concatenate([points[:-1], last[None]])
    dtype = working if dtype is None else as_dtype(dtype)
    return cast(np.floor(points) if dtype in INTEGERS else points, dtype)
