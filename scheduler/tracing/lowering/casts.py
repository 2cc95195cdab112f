"""Changes of dtype: those that the user asks for, promotion, and a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devices.dtypes import BOOL, FLOAT64, INEXACT, INT32, INT64, INTEGERS, DType, name_of
from devices.errors import invalid
from scheduler.functions.values import Spec, as_dtype, kind_of
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.primitives import Tensor, elementwise, required, scalar
from scheduler.tracing.scope import unsupported
from scheduler.tracing.tensors import (
    NUMERIC,
    WEAK_DTYPES,
    as_tensor,
    as_tracer,
    constant,
    emit,
    has_tracer,
    may_be_equal,
)
from scheduler.tracing.tracer import Tracer, ValueForm
from scheduler.tracing.views import local_copy

_PYTHON_TYPES = {dtype: kind for kind, dtype in WEAK_DTYPES.items()}


def operand(value: Any) -> Any:
    """Make a value a tracer, a Python number or an ndarray. A constant gets its node later."""
    if type(value) in WEAK_DTYPES:
        return value
    return as_tracer(value) if has_tracer(value) else as_tensor(value, "An operand")


def python_type(x: Any) -> type | None:
    """Which kind of Python number an operand is, if it is one."""
    if isinstance(x, Tracer):
        return _PYTHON_TYPES.get(x.dtype) if x.form is ValueForm.WEAK else None
    return type(x) if type(x) in WEAK_DTYPES else None


def common_dtype(*operands: Any) -> DType:
    """np.result_type, in which a Python number's value doesn't count."""
    return np.result_type(*(kind() if (kind := python_type(x)) else x.dtype for x in operands))


def promote(values: Sequence[Any]) -> list[Any]:
    operands = [operand(value) for value in values]
    dtype = common_dtype(*operands)
    return [convert(x, dtype) for x in operands]


def convert(x: Any, dtype: DType) -> Any:
    """An operand as a tracer of this dtype. As in NumPy, a Python int must fit."""
    if not isinstance(x, Tracer):
        with np.errstate(all="ignore"):
            return constant(np.asarray(x, _castable(np.asarray(x).dtype, dtype, python_type(x))))
    if python_type(x) is int and dtype in INTEGERS:
        return _exactly(x, dtype, f"A Python integer is out of bounds for {dtype}.")
    return cast(x, dtype)


def _castable(source: DType, target: DType, kind: type | None = None) -> DType:
    if source != target and not (target in NUMERIC and (kind or source in NUMERIC)):
        raise unsupported(
            f"A traced function can't convert {name_of(source)} to {name_of(target)}. "
            "Use a bool, integer, float or complex dtype, or a @scheduler.op."
        )
    return target


def cast(x: Tensor, dtype: Any) -> Any:
    """Convert as `astype` does. The result is no longer a Python number, if `x` was one."""
    if x.dtype == (dtype := _castable(x.dtype, as_dtype(dtype))):
        return local_copy(x) if x.form is ValueForm.WEAK else x
    if dtype == BOOL and x.dtype.kind == "c":  # Cast would look at the real part alone.
        return elementwise("NotEqual", x, scalar(0, x.dtype))
    if x.dtype in INEXACT and dtype in INTEGERS and dtype.itemsize < 4:
        return _wrapped(x.real, dtype=dtype)
    return elementwise("Cast", x, DstT=dtype)


@stands_for(np.asarray, "astype", fuses=True)
def _wrapped(x: Tensor, *, dtype: DType) -> Any:
    """From int32 a value wraps around, where a direct Cast would saturate."""
    return cast(cast(x, INT32), dtype)


def cast_safely(x: Tracer, dtype: Any, casting: Any = "same_kind") -> Any:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"{x.dtype} can't be cast to {np.dtype(dtype)} by the rule {casting!r}")
    return cast(x, dtype)


def _exactly(x: Tracer, dtype: DType, message: str) -> Any:
    """A cast that fails the run if it would do more than round a float."""
    x = local_copy(x)
    if x.dtype == dtype or np.can_cast(x.dtype, dtype):
        return cast(x, dtype)
    y = cast(x, dtype)
    if dtype in INEXACT:
        is_kept = np.isfinite(y) | ~np.isfinite(x)
    elif x.dtype == INT64:
        bounds = np.iinfo(dtype)
        is_kept = (x >= bounds.min) & (x <= bounds.max)
    else:
        is_kept = (cast(y, x.dtype) == x) & ((y < 0) == (x < 0))
    return required(is_kept, message, y)


def accepted(x: Tracer, spec: Spec, name: str) -> Any:
    """Do to a tracer what `Spec.accept` does to an array. The run checks the values."""
    if x.dtype != spec.dtype:
        given, wanted = kind_of(x.dtype), kind_of(spec.dtype)
        is_typed = x.form is not ValueForm.WEAK and x.dtype != FLOAT64
        if {x.dtype, spec.dtype} - NUMERIC or (given != wanted and (is_typed or given in "bc")):
            raise invalid(
                f"{name} must be {spec}, but it is {name_of(x.dtype)}; "
                "convert it with astype() if that is what you mean."
            )
        x = _exactly(x, spec.dtype, f"{name} holds a value that {name_of(spec.dtype)} can't.")
    if not may_be_equal(x.dims, spec.shape):
        raise invalid(f"{name} must be {spec}, but its shape is {x.spec.partial_shape}.")
    if spec.shape is None:
        return x
    pairs = zip(x.dims or spec.shape, spec.shape, strict=True)
    dims = tuple(theirs if ours is None else ours for ours, theirs in pairs)
    return x if dims == x.dims else emit("EnsureShape", x, dims=dims, shape=spec.partial_shape)
