"""Each ufunc, on operands that already have the dtypes of the loop that NumPy picks."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np

from devices.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INEXACT, INT32, INT64, UINT64, DType
from scheduler.tracing.lowering.casts import cast
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.primitives import (
    elementwise,
    filled_like,
    known_value,
    scalar,
    stop_gradient,
)
from scheduler.tracing.scope import unsupported

Lowering = Callable[..., Any]

# By name, as SciPy's are here too and it is slow to import.
UFUNCS: dict[str, Lowering] = {
    name: partial(elementwise, op)
    for name, op in {
        "arccos": "Acos",
        "arccosh": "Acosh",
        "arcsin": "Asin",
        "arcsinh": "Asinh",
        "arctan": "Atan",
        "arctan2": "Atan2",
        "arctanh": "Atanh",
        "cos": "Cos",
        "cosh": "Cosh",
        "divide": "RealDiv",
        "erf": "Erf",
        "erfc": "Erfc",
        "exp": "Exp",
        "expit": "Sigmoid",
        "expm1": "Expm1",
        "fabs": "Abs",
        "float_power": "Pow",
        "log": "Log",
        "log1p": "Log1p",
        "sin": "Sin",
        "sinh": "Sinh",
        "sqrt": "Sqrt",
        "square": "Square",
        "subtract": "Sub",
        "tan": "Tan",
        "tanh": "Tanh",
    }.items()
}


def _ufunc(*names: str) -> Callable[[Lowering], Lowering]:
    def declare(lowering: Lowering) -> Lowering:
        UFUNCS.update(dict.fromkeys(names, lowering))
        return lowering

    return declare


def _halves_in_float32(lowering: Lowering) -> Lowering:
    @wraps(lowering)
    def widened(*xs: Any) -> Any:
        if xs[0].dtype not in HALVES:
            return lowering(*xs)
        return cast(lowering(*(cast(x, FLOAT32) for x in xs)), xs[0].dtype)

    return widened


def _by_kind(name: str, op: str, **exceptions: str | Lowering) -> None:
    """Declare a ufunc that is one op, but for some kinds of dtype, each named by its letter."""

    def lower(*xs: Any) -> Any:
        how = exceptions.get(xs[0].dtype.kind, op)
        return elementwise(how, *xs) if isinstance(how, str) else how(*xs)

    UFUNCS[name] = lower


def _same(x: Any) -> Any:
    return x


def _always(answer: bool) -> Lowering:
    return lambda x: filled_like(x, scalar(answer, BOOL))


def unordered(*_: Any) -> Any:
    raise unsupported("Complex numbers can't be ordered in a trace. Use their real parts, or abs.")


def part_dtype(dtype: DType) -> DType:
    return np.empty(0, dtype).real.dtype


def part(op: str, z: Any) -> Any:
    return elementwise(op, z, Tout=part_dtype(z.dtype))


def from_parts(real: Any, imag: Any) -> Any:
    return elementwise("Complex", real, imag, Tout=np.result_type(real.dtype, np.complex64))


def _on_parts(ufunc: Any, combine: Lowering) -> Lowering:
    return lambda z: combine(ufunc(part("Real", z)), ufunc(part("Imag", z)))


def _test_of_parts(ufunc: Any, combine: Lowering) -> Lowering:
    return stands_for(ufunc)(_on_parts(ufunc, combine))


def _declare_comparison(name: str, op: str) -> None:
    is_ordering = "Equal" not in (op, op.removeprefix("Not"))

    @_ufunc(name)
    def compare(x: Any, y: Any) -> Any:
        if x.dtype != y.dtype:  # int64 and uint64, which NumPy compares exactly.
            on_the_left = x.dtype == INT64
            sign_decides = getattr(np, name)(*((-1, 0) if on_the_left else (0, -1)))
            rest = compare(cast(x, UINT64), cast(y, UINT64))
            return np.where((x if on_the_left else y) < 0, sign_decides, rest)
        if is_ordering and x.dtype == BOOL:
            x, y = cast(x, INT32), cast(y, INT32)
        return unordered() if is_ordering and x.dtype.kind == "c" else elementwise(op, x, y)


def _declare_logical(name: str, op: str) -> None:
    UFUNCS[name] = lambda *xs: elementwise(op, *(cast(x, BOOL) for x in xs))


def _declare_rounding(name: str, lowering: Lowering) -> None:
    UFUNCS[name] = lambda x: lowering(x) if x.dtype in INEXACT else x


def _declare_shift(name: str, op: str) -> None:
    @_ufunc(name)
    def shift(x: Any, count: Any) -> Any:
        bits, counts, shifted = 8 * x.dtype.itemsize, known_value(count), elementwise(op, x, count)
        if counts is not None and np.all((counts >= 0) & (counts < bits)):
            return shifted
        # TensorFlow clamps the count, where NumPy shifts every bit out.
        left_over = x >> (bits - 1) if op == "RightShift" and x.dtype.kind == "i" else 0
        return np.where((count >= 0) & (count < bits), shifted, left_over)


_by_kind("add", "AddV2", b="LogicalOr", O="Add")
_by_kind("multiply", "Mul", b="LogicalAnd")
_by_kind("maximum", "Maximum", b="LogicalOr", c=unordered)
_by_kind("minimum", "Minimum", b="LogicalAnd", c=unordered)
_by_kind("negative", "Neg", u=lambda x: ~x + 1)
_by_kind("absolute", "Abs", b=_same, u=_same, c=partial(part, "ComplexAbs"))
_by_kind("sign", "Sign", u=lambda x: np.minimum(x, 1))
_by_kind("bitwise_and", "BitwiseAnd", b="LogicalAnd")
_by_kind("bitwise_or", "BitwiseOr", b="LogicalOr")
_by_kind("bitwise_xor", "BitwiseXor", b="NotEqual")
_by_kind("invert", "Invert", b="LogicalNot")
_by_kind("bitwise_count", "PopulationCount", i=lambda x: elementwise("PopulationCount", abs(x)))
_by_kind("reciprocal", "Reciprocal", **dict.fromkeys("iu", lambda x: cast(1 / x, x.dtype)))
_NEVER, _EVER = dict.fromkeys("biu", _always(False)), dict.fromkeys("biu", _always(True))
_by_kind("isnan", "IsNan", c=_test_of_parts(np.isnan, np.logical_or), **_NEVER)
_by_kind("isinf", "IsInf", c=_test_of_parts(np.isinf, np.logical_or), **_NEVER)
_by_kind("isfinite", "IsFinite", c=_test_of_parts(np.isfinite, np.logical_and), **_EVER)
_declare_comparison("equal", "Equal")
_declare_comparison("not_equal", "NotEqual")
_declare_comparison("less", "Less")
_declare_comparison("less_equal", "LessEqual")
_declare_comparison("greater", "Greater")
_declare_comparison("greater_equal", "GreaterEqual")
_declare_logical("logical_and", "LogicalAnd")
_declare_logical("logical_or", "LogicalOr")
_declare_logical("logical_xor", "NotEqual")
_declare_logical("logical_not", "LogicalNot")
_declare_rounding("floor", partial(elementwise, "Floor"))
_declare_rounding("ceil", partial(elementwise, "Ceil"))
_declare_rounding("trunc", lambda x: np.where(x < 0, np.ceil(x), np.floor(x)))
_declare_shift("left_shift", "LeftShift")
_declare_shift("right_shift", "RightShift")

UFUNCS |= {
    "positive": _same,
    "conjugate": lambda x: elementwise("Conj", x) if x.dtype.kind == "c" else x,
    "exp2": lambda x: elementwise("Pow", scalar(2, x.dtype), x),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "divmod": lambda x, y: (x // y, x % y),
    "fmax": lambda x, y: np.where((x >= y) | np.isnan(y), x, y),
    "fmin": lambda x, y: np.where((x <= y) | np.isnan(y), x, y),
    "heaviside": lambda x, y: np.where(x == 0, y, np.maximum(np.sign(x), 0)),
    "copysign": lambda x, y: np.where(np.signbit(y), -abs(x), abs(x)),
    "signbit": lambda x: bits_of(x) < 0,
    "modf": lambda x: (np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)),
    "logit": lambda p: np.log(p / (1 - p)),
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "ndtr": lambda x: elementwise("Erfc", x * -math.sqrt(0.5)) / 2,
    "xlogy": lambda x, y: np.where(np.isnan(y), y, elementwise("Xlogy", x + 0, y)),
    "xlog1py": lambda x, y: np.where(np.isnan(y), y, elementwise("Xlog1py", x + 0, y)),
}
_ufunc("deg2rad", "radians")(_halves_in_float32(lambda x: x * (math.pi / 180)))
_ufunc("rad2deg", "degrees")(_halves_in_float32(lambda x: x * (180 / math.pi)))


def bits_of(x: Any) -> Any:
    """A float's bits, as a signed integer."""
    return elementwise("Bitcast", x, type=np.dtype(f"i{x.dtype.itemsize}"))


@_ufunc("rint")
@_halves_in_float32
def _rint(x: Any) -> Any:
    return _on_parts(np.rint, from_parts)(x) if x.dtype.kind == "c" else elementwise("Rint", x)


@_ufunc("power")
def _power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "i" and np.any((0 if (known := known_value(y)) is None else known) < 0):
        raise ValueError("integers can't be raised to negative integer powers; use a float")
    if x.dtype.kind == "u" and x.dtype != UINT64:  # TensorFlow has no such kernel.
        return cast(elementwise("Pow", cast(x, INT64), cast(y, INT64)), x.dtype)
    return elementwise("Pow", x, y)


def _without_zeros(divisor: Any) -> Any:
    """Replace a divisor's zeros, at which TensorFlow's integer division fails."""
    known = known_value(divisor)
    return divisor if known is not None and known.all() else np.where(divisor == 0, 1, divisor)


@_ufunc("floor_divide")
@_halves_in_float32
def _floor_divide(x: Any, y: Any) -> Any:
    if x.dtype not in INEXACT:
        quotient = elementwise("FloorDiv", x, divisor := _without_zeros(y))
        return quotient if divisor is y else np.where(y == 0, 0, quotient)
    # Not FloorDiv, which floors the rounded quotient: 1 over 0.1 is 10, but 1 // 0.1 is 9.
    x, y = stop_gradient(x), stop_gradient(y)
    rest, plain = np.fmod(x, y), x / y
    whole = (x - rest) / y - cast((rest != 0) & ((rest < 0) != (y < 0)), x.dtype)
    floor = np.floor(whole)
    nearest = np.where(whole - floor > 0.5, floor + 1, floor)
    return np.where(y == 0, plain, np.where(whole == 0, plain * 0, nearest))


@_ufunc("remainder")
def _remainder(x: Any, y: Any) -> Any:
    return elementwise("FloorMod", x, y if x.dtype in INEXACT else _without_zeros(y))


@_ufunc("fmod")
@_halves_in_float32
def _fmod(x: Any, y: Any) -> Any:
    if x.dtype in INEXACT:
        return elementwise("TruncateMod", x, y)
    if x.dtype.kind == "u":
        return _remainder(x, y)
    wide = np.promote_types(x.dtype, INT32)  # The narrowest that TensorFlow has.
    return cast(elementwise("TruncateMod", cast(x, wide), cast(_without_zeros(y), wide)), x.dtype)


@_ufunc("hypot")
@_halves_in_float32
def _hypot(x: Any, y: Any) -> Any:
    return part("ComplexAbs", from_parts(x, y))  # Unlike the squares, this can't overflow.


def _snapped(estimate: Any, inverse: Lowering, x: Any) -> Any:
    """The nearest whole number where that is the exact answer, with the estimate's gradient."""
    whole = np.rint(estimate)
    is_exact = (inverse(whole) == x) & np.isfinite(estimate)
    return estimate + stop_gradient(np.where(is_exact, whole - estimate, 0))


def _declare_logarithm(name: str, base: int) -> None:
    @_ufunc(name)
    @_halves_in_float32
    def logarithm(x: Any) -> Any:
        if x.dtype.kind == "c":
            return _on_parts(lambda real: real / math.log(base), from_parts)(np.log(x))
        return _snapped(np.log(x) / math.log(base), partial(np.power, base), x)


_declare_logarithm("log2", 2)
_declare_logarithm("log10", 10)


@_ufunc("cbrt")
@_halves_in_float32
def _cbrt(x: Any) -> Any:
    return np.copysign(_snapped(abs(x) ** (1 / 3), lambda root: root * root * root, abs(x)), x)


@_ufunc("logaddexp")
@_halves_in_float32
def _logaddexp(x: Any, y: Any, scale: float = 1.0) -> Any:
    # Not maximum and abs, whose gradients are wrong for this where x equals y.
    first = x >= y
    large, small = np.where(first, x, y), np.where(first, y, x)
    gap = np.where(np.isinf(large) & (small == large), 0, small - large)
    if scale == 1:
        return large + np.log1p(np.exp(gap))
    return large + np.log1p(np.exp(gap * scale)) / scale


@_ufunc("logaddexp2")
@_halves_in_float32
def _logaddexp2(x: Any, y: Any) -> Any:
    return _logaddexp(x, y, math.log(2))


@_ufunc("ldexp")
def _ldexp(x: Any, exponent: Any) -> Any:
    # In three steps, since no one power of two spans the range. Only the last can round.
    total = np.clip(cast(exponent, FLOAT64), -2200, 2200)
    last = np.clip(total, -1000, 1000)
    half = np.floor((total - last) / 2)
    return cast(cast(x, FLOAT64) * 2.0**half * 2.0 ** (total - last - half) * 2.0**last, x.dtype)


# NumPy's own loops for these are quicker than the ops that they take, even as native code.
for _name in """bitwise_count cbrt copysign divmod exp2 floor_divide fmod hypot ldexp left_shift
    log10 log2 modf remainder right_shift signbit""".split():
    UFUNCS[_name] = stands_for(getattr(np, _name))(UFUNCS[_name])
