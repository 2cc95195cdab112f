"""Functions of float32 and float64 vectors, within a few ulp, and right at NaN, infinity and zero.

Polynomials have their lowest power first. For float32 each is a minimax fit of the expression
beside it. For float64 each is that expression's series, up to a term that no longer counts.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scheduler.compiler.native.codegen.ir import BITS, Local, Operand, Type, Value

# (exp(r) - 1 - r) / r², for |r| <= log(2) / 2
_EXP = (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696)
# (sin(r) / r - 1) / r² in r², for |r| <= pi / 2
_SIN = (-0.16666658, 0.00833303, -0.00019806842, 2.5994661e-06)
# (tanh(r) / r - 1) / r² in r², for |r| <= log(2) / 4
_TANH = (-0.33331266, 0.13110234)
# (log(1 + f) - f) / f², for 1 + f within a factor of sqrt(2) of one
_LOG = (
    *(-0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763),
    *(0.14181219, -0.13244689, 0.12908499, -0.07622862),
)
# erf(x) / x - 1 in x², for |x| <= 1
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -7.997853e-4, 7.806903e-05)
# erfc(x) exp(x²) / t in t - 1/2, where t = 2 / (x + 2), for 0 <= x <= 10.1
_ERFC = (
    *(0.51079136, 0.6871609, 0.55893993, 0.14574361, -0.17188145),
    *(-0.10303233, 0.09543237, 0.04843509, -0.059385665),
)
# log2(erfc(x)) / x, for 0 <= x <= 9.3. Past that it only falls further.
_LOG_ERFC = (
    *(-1.6279299, -0.9181653, -0.14943247, 0.029864578, -0.0021212571, -0.0009736049),
    *(0.00041726287, -8.453064e-05, 1.0413328e-05, -7.901607e-07, 3.4013148e-08, -6.364317e-10),
)
# (2ʳ - 1) / r, for |r| <= 1/2
_EXP2 = (0.693147, 0.24022242, 0.055507336, 0.009671513, 0.001326473)


class _Format(NamedTuple):
    """What the functions need to know of a type of float."""

    mantissa: int
    bias: int
    exp: Sequence[float]
    sin: Sequence[float]
    tanh: Sequence[float]
    pi: Sequence[float]  # A sum, for more digits than one float has. So is the next.
    log_2: Sequence[float]
    sqrt_half_bits: int
    exponents: tuple[float, float]  # Below and above these, exp is zero and infinite.
    negligible: float  # exp of minus this is lost beside one.
    largest_angle: float  # Past it, the multiple of pi that is nearest can't be told or taken off.

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to an integer, which the sum's last bits then hold."""
        return float(3 << (self.mantissa - 1))


def _tanh_series(count: int) -> list[float]:
    """Each term follows from those before it, since the derivative of tanh is 1 - tanh²."""
    terms = [1.0]
    for n in range(1, count + 1):
        terms.append(-sum(a * b for a, b in zip(terms, terms[::-1], strict=True)) / (2 * n + 1))
    return terms[1:]


_FORMATS = {
    "float": _Format(
        mantissa=23,
        bias=127,
        exp=_EXP,
        sin=_SIN,
        tanh=_TANH,
        pi=(3.1415927, -8.742278e-08, -3.430249e-15),
        log_2=(0.6931472, -1.9046542e-09),
        sqrt_half_bits=0x3F3504F3,
        exponents=(-104.0, 89.0),
        negligible=20.0,
        largest_angle=120_000.0,
    ),
    "double": _Format(
        mantissa=52,
        bias=1023,
        exp=[1 / math.factorial(n) for n in range(2, 14)],
        sin=[(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 12)],
        tanh=_tanh_series(9),
        pi=(math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33),
        log_2=(math.log(2), 2.3190468138462996e-17),
        sqrt_half_bits=0x3FE6A09E667F3BCD,
        exponents=(-746.0, 710.0),
        negligible=40.0,
        largest_angle=1e9,
    ),
}
# (2 atanh(s) / s - 2) / s² in s², which is float64's way to a logarithm.
_ATANH = [2 / (2 * n + 1) for n in range(1, 11)]


def _format(x: Value) -> _Format:
    return _FORMATS[x.type.element]


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    """Fused where the machine can."""
    return a.intrinsic("fmuladd", b, c)


def _fused(a: Value, b: Operand, c: Operand) -> Value:
    """Compute `a * b + c` with one rounding, even where that takes a call."""
    return a.intrinsic("fma", b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def by_the_c_library(name: str, *operands: Value) -> Value:
    """Call its function on each lane."""
    code, (element, lanes) = operands[0].code, operands[0].type
    cells = [code.stack(element, lanes) for _ in operands]
    for cell, operand in zip(cells, operands, strict=True):
        cell.store(operand)
    with code.loop(0, lanes) as lane:
        given = ((cell + lane).load() for cell in cells)
        (cells[0] + lane).store(code.call(Type(element), name + "f" * (element == "float"), *given))
    return cells[0].load(lanes)


def _bits(x: Value) -> Value:
    return x.convert("bitcast", f"i{BITS[x.type.element]}")


def _from_bits(bits: Value) -> Value:
    return bits.convert("bitcast", "float" if bits.type.element == "i32" else "double")


def _power_of_two(exponent: Value) -> Value:
    form = _FORMATS["float" if exponent.type.element == "i32" else "double"]
    return _from_bits((exponent + form.bias) << form.mantissa)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """The integer `n` and the small `m` for which exp(x) is 2ⁿ (1 + m)."""
    form = _format(x)
    rounded = multiply_add(x, math.log2(math.e), form.rounder)
    count = rounded - form.rounder
    for part in form.log_2:
        x = _fused(count, -part, x)
    exponent = _bits(rounded) - _bits(x.like(form.rounder))
    return exponent, multiply_add(x * x, _polynomial(x, form.exp), x)


def _scaled(x: Value, exponent: Value) -> Value:
    """Multiply by a power of two in two steps, so that the result may overflow or be subnormal."""
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def exp(x: Value) -> Value:
    # Where the result is zero it is not computed, as many CPUs are slow to underflow.
    lowest, highest = _format(x).exponents
    vanishes = x < lowest
    exponent, excess = _split_exp(vanishes.choose(0.0, x).at_most(highest))
    return vanishes.choose(0.0, _scaled(excess + 1.0, exponent))


def _moderate_expm1(x: Value) -> Value:
    exponent, excess = _split_exp(x)
    scale = _power_of_two(exponent)
    return multiply_add(scale, excess, scale - 1.0)


def expm1(x: Value) -> Value:
    limit = _format(x).negligible
    moderate = _moderate_expm1(x.at_least(-limit)).intrinsic("copysign", x)
    return (x > limit).choose(exp(x), moderate)


def tanh(x: Value) -> Value:
    """By the rule for a sum: of a small rest, and an `a` whose exp(2a) is a power of two."""
    form = _format(x)
    size, rounder = abs(x).at_most(form.negligible / 2), form.rounder + form.bias
    rounded = multiply_add(size, 2 * math.log2(math.e), rounder)
    rest = _fused(rounded - rounder, -form.log_2[0] / 2, size)
    square, power = rest * rest, _from_bits(_bits(rounded) << form.mantissa)
    small = multiply_add(rest * square, _polynomial(square, form.tanh), rest)
    less, more = power - 1.0, power + 1.0
    quotient = multiply_add(more, small, less) / multiply_add(less, small, more)
    return quotient.intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    # The power of two is infinite at the highest exponent, and the quotient then zero.
    form = _format(x)
    exponent, excess = _split_exp((-x).at_least(-form.negligible).at_most(form.exponents[1]))
    return 1.0 / multiply_add(excess + 1.0, _power_of_two(exponent), 1.0)


def log(x: Value) -> Value:
    form = _format(x)
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = _bits(is_subnormal.choose(x * 2.0**form.mantissa, x))
    exponent = (bits - form.sqrt_half_bits) >> form.mantissa
    f = _from_bits(bits - (exponent << form.mantissa)) - 1.0
    exponent = is_subnormal.choose(exponent - form.mantissa, exponent)
    count = exponent.resize("i32").convert("sitofp", x.type.element)
    if x.type.element == "float":
        small = multiply_add(f * f, _polynomial(f, _LOG), count * form.log_2[1]) + f
    else:  # log(1 + f) is 2 atanh(s), and 2 s is f - s f.
        s = f / (f + 2.0)
        excess = multiply_add(s * s, _polynomial(s * s, _ATANH), -f)
        small = multiply_add(s, excess, count * form.log_2[1]) + f
    special = x.equals(0.0).choose(-math.inf, (x < 0.0).choose(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).choose(multiply_add(count, form.log_2[0], small), special)


def log1p(x: Value) -> Value:
    rounded = x + 1.0  # The quotient below makes up for what this loses.
    corrected = log(rounded) * (x / (rounded - 1.0))
    return (rounded.equals(1.0) | x.equals(math.inf)).choose(x, corrected)


def sin(x: Value) -> Value:
    rounder, top = _format(x).rounder, BITS[x.type.element] - 1
    rounded = multiply_add(abs(x), 1 / math.pi, rounder)
    sign = (_bits(rounded) << top) ^ (_bits(x) & -(2**top))
    return _sine(x, rounded - rounder, sign, "sin")


def cos(x: Value) -> Value:
    rounder, top = _format(x).rounder, BITS[x.type.element] - 1
    rounded = multiply_add(abs(x), 1 / math.pi, 0.5) + rounder
    return _sine(x, rounded - rounder - 0.5, _bits(rounded) << top, "cos")


def _sine(x: Value, half_turns: Value, sign: Value, library_function: str) -> Value:
    """The sine of |x| less so many times pi, with its sign flipped; or libm's answer for `x`."""
    r, form = abs(x), _format(x)
    for part in form.pi:
        r = _fused(half_turns, -part, r)
    square = r * r
    result = _from_bits(_bits(multiply_add(r * square, _polynomial(square, form.sin), r)) ^ sign)
    answer, is_large = Local(result), abs(x) > form.largest_angle
    with x.code.when(is_large.any(), rarely=True):
        answer.value = is_large.choose(by_the_c_library(library_function, x), result)
    return answer.value


def _erfc_of_size(x: Value) -> Value:
    """erfc(|x|)."""
    vanishes = abs(x) > 10.1
    size = vanishes.choose(0.0, abs(x))
    t = 2.0 / (size + 2.0)
    square = size * size
    exponent, excess = _split_exp(-square)
    factor = t * _polynomial(t - 0.5, _ERFC)
    lost = _fused(-size, size, square)  # The square's rounding error, which exp magnifies.
    factor = multiply_add(factor, lost, factor)
    return vanishes.choose(0.0, _scaled(multiply_add(factor, excess, factor), exponent))


def erfc(x: Value) -> Value:
    if x.type.element == "double":
        return by_the_c_library("erfc", x)
    tail = _erfc_of_size(x)
    return (x < 0.0).choose(2.0 - tail, tail)


def rough_erfc(x: Value) -> Value:
    """For float32, in half the time. Its error is ten times what rounding `x` would cause."""
    form, size = _format(x), abs(x)
    power = (size * _polynomial(size, _LOG_ERFC)).at_least(-form.bias)
    rounded = power + (form.rounder + form.bias)
    rest = power - (rounded - (form.rounder + form.bias))
    tail = _polynomial(rest, (1.0, *_EXP2)) * _from_bits(_bits(rounded) << form.mantissa)
    return (x < 0.0).choose(2.0 - tail, tail)


def erf(x: Value) -> Value:
    if x.type.element == "double":
        return by_the_c_library("erf", x)
    near = multiply_add(x, _polynomial(x * x, _ERF), x)
    far = (1.0 - _erfc_of_size(abs(x).at_most(4.0))).intrinsic("copysign", x)
    return (abs(x) < 1.0).choose(near, far)
