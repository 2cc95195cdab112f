"""What a formula may do to its elements. Names are those of the ops that do the same."""

import operator
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import numpy as np

from devices.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT8,
    INT32,
    INT64,
    UINT8,
    DType,
)
from devices.kernels.activations import SELU_SCALE, SELU_SCALED_ALPHA
from scheduler.compiler.native.codegen import maths
from scheduler.compiler.native.codegen.ir import BITS, Value
from scheduler.compiler.native.steps import Term

# In memory. In a formula a bool is one bit.
ELEMENTS = {
    FLOAT32: "float",
    FLOAT64: "double",
    INT32: "i32",
    INT64: "i64",
    BOOL: "i8",
    UINT8: "i8",
    INT8: "i8",
    FLOAT16: "i16",
    BFLOAT16: "i16",
}

FLOATS = frozenset({FLOAT32, FLOAT64})
_INTEGER = frozenset({INT32, INT64})
_NUMBER = FLOATS | _INTEGER
_BOOL = frozenset({BOOL})
_ANY = frozenset(ELEMENTS)
COMMON = _ANY - HALVES  # Native code holds a half as its bits, which only a cast can read.


class Operation(NamedTuple):
    write: Callable[..., Value]
    dtypes: Set[DType]  # The dtypes that its last argument may have.
    cost: int = 1  # About how many instructions it takes.


def _maximum(x: Value, y: Value) -> Value:
    return y.differs(y).choose(y, x.at_least(y))


def _minimum(x: Value, y: Value) -> Value:
    return y.differs(y).choose(y, x.at_most(y))


def _sign(x: Value) -> Value:
    return (x > 0).choose(1, (x < 0).choose(-1, abs(x)))


def _square(x: Value) -> Value:
    return x * x


def _safe(divisor: Value) -> Value:
    """Dividing by zero traps, as does dividing the lowest integer by -1."""
    return (divisor.equals(0) | divisor.equals(-1)).choose(1, divisor)


def _rounds_up(x: Value, y: Value) -> Value:
    """Whether a quotient that is rounded towards zero is above the exact one."""
    rest = x % _safe(y)
    return rest.differs(0) & ((rest ^ y) < 0)


def _floor_div(x: Value, y: Value) -> Value:
    return y.equals(-1).choose(-x, x // _safe(y) - _rounds_up(x, y).choose(1, x.like(0)))


def _floor_mod(x: Value, y: Value) -> Value:
    return x % _safe(y) + _rounds_up(x, y).choose(y, 0)


def _as_factor(flag: Value, like: Value) -> Value:
    return flag.convert("uitofp", like.type.element)


def _exponential_part(x: Value) -> Value:
    return maths.exp(x.at_most(0)) - 1


def _rounding(name: str) -> Operation:
    return Operation(lambda x: x.intrinsic(name), FLOATS)


def _to_integer(x: Value, element: str) -> Value:
    """What does not fit becomes the lowest integer, as in NumPy on x86."""
    limit = 1 << (BITS[element] - 1)
    return (abs(x) < limit).choose(x.convert("fptosi", element), -limit)


def _from_half(x: Value, dtype: DType) -> Value:
    if dtype == FLOAT16:
        return x.convert("bitcast", "half").convert("fpext", "float")
    return (x.convert("zext", "i32") << 16).convert("bitcast", "float")


def _to_half(x: Value, dtype: DType) -> Value:
    """Round a float32 to the nearest, or to the even one of two."""
    if dtype == FLOAT16:
        return x.convert("fptrunc", "half").convert("bitcast", "i16")
    bits = x.convert("bitcast", "i32")
    rounded = x.differs(x).choose(bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1))
    return (rounded >> 16).resize("i16")


def cast(x: Value, source: DType, target: DType) -> Value:
    if source in HALVES:
        x, source = _from_half(x, source), FLOAT32
    if target in HALVES:
        return _to_half(cast(x, source, FLOAT32), target)
    if target in (BOOL, source):
        return x if target == source else x.differs(0)
    element = ELEMENTS[target]
    if source in FLOATS:
        if target in FLOATS:
            return x.convert("fpext" if target == FLOAT64 else "fptrunc", element)
        if target.itemsize == 1:  # These casts saturate.
            limits = np.iinfo(target)
            return _to_integer(x.at_least(limits.min).at_most(limits.max), "i32").resize(element)
        return _to_integer(x, element)
    if source not in _INTEGER:
        x = x.convert("sext" if source == INT8 else "zext", "i32")
    return x.convert("sitofp", element) if target in FLOATS else x.resize(element)


OPERATIONS = {
    "Abs": Operation(abs, _NUMBER),
    "Add": Operation(operator.add, _NUMBER),
    "AddV2": Operation(operator.add, _NUMBER),
    "Ceil": _rounding("ceil"),
    "Cos": Operation(maths.cos, FLOATS, 20),
    "Div": Operation(operator.truediv, FLOATS, 4),
    "DivNoNan": Operation(lambda x, y: y.equals(0).choose(0, x / y), FLOATS, 6),
    "Elu": Operation(lambda x: x.at_least(0) + _exponential_part(x), FLOATS, 26),
    "Equal": Operation(Value.equals, COMMON),
    "Erf": Operation(maths.erf, FLOATS, 52),
    "Erfc": Operation(maths.erfc, FLOATS, 44),
    "Exp": Operation(maths.exp, FLOATS, 22),
    "Expm1": Operation(maths.expm1, FLOATS, 40),
    "Floor": _rounding("floor"),
    "Greater": Operation(operator.gt, _NUMBER),
    "GreaterEqual": Operation(operator.ge, _NUMBER),
    "Inv": Operation(lambda x: 1 / x, FLOATS, 4),
    "IsFinite": Operation(lambda x: abs(x) < float("inf"), FLOATS),
    "IsInf": Operation(lambda x: abs(x).equals(float("inf")), FLOATS),
    "IsNan": Operation(lambda x: x.differs(x), FLOATS),
    "Less": Operation(operator.lt, _NUMBER),
    "LessEqual": Operation(operator.le, _NUMBER),
    "Log": Operation(maths.log, FLOATS, 30),
    "Log1p": Operation(maths.log1p, FLOATS, 40),
    "LogicalAnd": Operation(operator.and_, _BOOL),
    "LogicalNot": Operation(operator.invert, _BOOL),
    "LogicalOr": Operation(operator.or_, _BOOL),
    "Maximum": Operation(_maximum, _NUMBER, 3),
    "Minimum": Operation(_minimum, _NUMBER, 3),
    "Mul": Operation(operator.mul, _NUMBER),
    "MulNoNan": Operation(lambda x, y: y.equals(0).choose(0, x * y), FLOATS, 3),
    "Neg": Operation(operator.neg, _NUMBER),
    "NotEqual": Operation(Value.differs, COMMON),
    "RealDiv": Operation(operator.truediv, FLOATS, 4),
    "Reciprocal": Operation(lambda x: 1 / x, FLOATS, 4),
    "Relu": Operation(lambda x: x.at_least(0), _NUMBER),
    "Relu6": Operation(lambda x: x.at_least(0).at_most(6), _NUMBER, 2),
    "Rint": _rounding("rint"),
    "Round": _rounding("rint"),
    "Rsqrt": Operation(lambda x: 1 / x.intrinsic("sqrt"), FLOATS, 10),
    "SelectV2": Operation(Value.choose, _ANY),
    "Selu": Operation(
        lambda x: SELU_SCALE * x.at_least(0) + SELU_SCALED_ALPHA * _exponential_part(x), FLOATS, 28
    ),
    "Sigmoid": Operation(maths.sigmoid, FLOATS, 20),
    "Sign": Operation(_sign, _NUMBER, 5),
    "Sin": Operation(maths.sin, FLOATS, 20),
    "Softplus": Operation(lambda x: x.at_least(0) + maths.log1p(maths.exp(-abs(x))), FLOATS, 66),
    "Softsign": Operation(lambda x: x / (abs(x) + 1), FLOATS, 6),
    "Sqrt": Operation(lambda x: x.intrinsic("sqrt"), FLOATS, 6),
    "Square": Operation(_square, _NUMBER),
    "SquaredDifference": Operation(lambda x, y: _square(x - y), _NUMBER, 2),
    "Sub": Operation(operator.sub, _NUMBER),
    "Tanh": Operation(maths.tanh, FLOATS, 22),
    # These are no op's, or ask more of their arguments than an op does.
    "relu_grad": Operation(lambda dy, x: dy * _as_factor(x > 0, x), FLOATS, 3),
    "relu6_grad": Operation(lambda dy, x: dy * _as_factor((x > 0) & (x < 6), x), FLOATS, 5),
    "sigmoid_grad": Operation(lambda y, dy: dy * y * (1 - y), FLOATS, 3),
    "tanh_grad": Operation(lambda y, dy: dy * (1 - y * y), FLOATS, 3),
    "leaky_relu": Operation(lambda slope, x: (x > 0).choose(x, x * slope), FLOATS, 3),
    "rough_erfc": Operation(maths.rough_erfc, {FLOAT32}, 28),
    "as_float": Operation(lambda bits: bits.convert("bitcast", "float"), {INT32}, 0),
    "max_but_for_nan": Operation(Value.at_least, FLOATS),
    "power": Operation(lambda x, y: maths.by_the_c_library("pow", x, y), FLOATS, 150),
    "floor_div": Operation(_floor_div, _INTEGER, 80),
    "floor_mod": Operation(_floor_mod, _INTEGER, 80),
}


def cost_of(terms: Iterable[Term]) -> int:
    return sum(OPERATIONS[term.op].cost if term.op in OPERATIONS else 1 for term in terms)
