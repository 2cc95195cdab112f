"""Comparisons, boolean algebra, choices between tensors, and casts."""

import operator
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import (
    ANY,
    ARRAYS,
    BOOL,
    FLOAT8S,
    FLOAT32,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    DType,
    Opaque,
    name_of,
)
from devices.errors import Code, Error, invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.numerics import MANTISSA_BITS, Binary, constant, widened
from devices.kernels.operands import check_same_shape

SrcT = TypeVar("SrcT")
DstT = TypeVar("DstT")


CASTABLE = NUMBERS | FLOAT8S | {BOOL}

# TensorFlow leaves a float that is out of range undefined, but for these its vector code gives
# the nearest integer, and models that make images rely on that.
_SATURATING = {
    dtype: (np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in INTEGERS if dtype.itemsize < 4
}


def _declare_ordering(name: str, compare: Binary) -> None:
    @kernel(name, outputs="z", elementwise=True, run=compare, gpu=REALS, T=REALS)
    def apply(x: Tensor[T], y: Tensor[T], /) -> Tensor[np.bool_]:
        return compare(x, y)


def _declare_equality(name: str, compare: Binary, *, if_incompatible: bool) -> None:
    @kernel(name, outputs="z", elementwise=True, gpu=ARRAYS, T=ARRAYS)
    def apply(
        x: Tensor[T], y: Tensor[T], /, *, incompatible_shape_error: bool = True
    ) -> Tensor[np.bool_]:
        if incompatible_shape_error or _can_broadcast(x.shape, y.shape):
            return compare(x, y)
        return np.bool_(if_incompatible)


def _declare_connective(name: str, connect: Binary) -> None:
    @kernel(name, outputs="z", elementwise=True, run=connect, gpu={BOOL})
    def apply(x: Tensor[np.bool_], y: Tensor[np.bool_], /) -> Tensor[np.bool_]:
        return connect(x, y)


def _can_broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(m == n or m == 1 or n == 1 for m, n in pairs)


_declare_ordering("Less", operator.lt)
_declare_ordering("LessEqual", operator.le)
_declare_ordering("Greater", operator.gt)
_declare_ordering("GreaterEqual", operator.ge)
_declare_equality("Equal", operator.eq, if_incompatible=False)
_declare_equality("NotEqual", operator.ne, if_incompatible=True)
_declare_connective("LogicalAnd", operator.and_)
_declare_connective("LogicalOr", operator.or_)


@kernel("LogicalNot", outputs="y", elementwise=True, run=operator.invert, gpu={BOOL})
def logical_not(x: Tensor[np.bool_], /) -> Tensor[np.bool_]:
    return ~x


@kernel("ApproximateEqual", outputs="z", elementwise=True, T=FLOATS)
def approximate_equal(
    x: Tensor[T], y: Tensor[T], /, *, tolerance: float = 1e-5
) -> Tensor[np.bool_]:
    check_same_shape(x, y)
    return abs(x - y) <= constant(tolerance, x.dtype)


@kernel("Select", shaped_by="", T=ANY, gpu=ARRAYS)
def select(condition: Tensor[np.bool_], t: Tensor[T], e: Tensor[T], /) -> Tensor[T]:
    """The condition is one for all, one for each row, or one for each element."""
    check_same_shape(t, e)
    if not condition.ndim:
        return t if condition else e
    if condition.shape not in (t.shape, t.shape[:1]):
        raise invalid(
            f"A condition of shape {list(condition.shape)} fits neither the elements nor the "
            f"rows of tensors of shape {list(t.shape)}."
        )
    return _where(condition.reshape(condition.shape + (1,) * (t.ndim - condition.ndim)), t, e)


@kernel("SelectV2", Trait.BROADCASTS, shaped_by="", T=ANY, gpu=ARRAYS)
def select_v2(condition: Tensor[np.bool_], t: Tensor[T], e: Tensor[T], /) -> Tensor[T]:
    if not condition.ndim and t.shape == e.shape:
        return t if condition else e
    if isinstance(t, Opaque):
        raise Error(Code.UNIMPLEMENTED, f"A {name_of(t.dtype)} needs a scalar condition.")
    return _where(condition, t, e)


def _where(condition: Any, t: Any, e: Any) -> Any:
    """Select without branching, which in NumPy takes five times as long on a random mask."""
    is_large = t.size > 2048 and isinstance(t, np.ndarray)
    if not (is_large and t.dtype == np.float32 and condition.shape == t.shape == e.shape):
        return np.where(condition, t, e)
    bits = t.view(np.int32) ^ e.view(np.int32)
    bits *= condition
    bits ^= e.view(np.int32)
    return bits.view(np.float32)


@kernel("Cast", Trait.BROADCASTS, outputs="y", shaped_by="", SrcT=ANY, DstT=ANY, gpu=ARRAYS)
def cast(x: Tensor[SrcT], /, *, DstT: DType, Truncate: bool = False) -> Tensor[DstT]:
    source = x.dtype
    if source == DstT:
        return x
    if source not in CASTABLE or DstT not in CASTABLE:
        raise Error(Code.UNIMPLEMENTED, f"Cannot cast {name_of(source)} to {name_of(DstT)}.")
    if source.kind == "c" and DstT.kind != "c":
        x = x.real
    if source in FLOAT8S:
        x, source = x.astype(FLOAT32), FLOAT32
    if Truncate and source in INEXACT and DstT in MANTISSA_BITS:
        x = _drop_mantissa_bits(x, MANTISSA_BITS[source] - MANTISSA_BITS[DstT])
    if source in INEXACT and DstT in _SATURATING:
        x = widened(x).clip(*_SATURATING[DstT])
    return x.astype(DstT)


def _drop_mantissa_bits(x: Any, count: int) -> Any:
    """Zero the last bits, so that a narrowing cast rounds towards zero."""
    if count <= 0:
        return x
    truncated = np.array(x, order="C")
    parts = truncated.reshape(-1).view(x.real.dtype)
    bits = parts.view(f"u{parts.itemsize}")
    # A NaN may have no other bits to tell it from infinity.
    np.copyto(bits, bits >> count << count, where=~np.isnan(parts))
    return truncated
