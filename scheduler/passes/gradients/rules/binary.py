"""Elementwise functions of several tensors, which broadcast."""

import math

from devices.dtypes import COMPLEX
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, except_where, only_where, ops
from scheduler.passes.gradients.walk import by_definition


@rule("Add", "AddV2")
def add(step: Step, x: Expr, y: Expr) -> Gradients:
    return step.unbroadcast(step.dy, step.dy)


@rule("AddN", "AccumulateNV2")
def add_n(step: Step, *terms: Expr) -> Gradients:
    return [step.dy] * len(terms)


@rule("Sub")
def subtract(step: Step, x: Expr, y: Expr) -> Gradients:
    return step.unbroadcast(step.dy, -step.dy)


@rule("Mul")
def multiply(step: Step, x: Expr, y: Expr) -> Gradients:
    return step.unbroadcast(step.dy * y.conj(), step.dy * x.conj())


@rule("MulNoNan")
def multiply_no_nan(step: Step, x: Expr, y: Expr) -> Gradients:
    return step.unbroadcast(ops.MulNoNan(step.dy, y.conj()), ops.MulNoNan(x.conj(), step.dy))


@rule("Div", "RealDiv", "DivNoNan")
def divide(step: Step, x: Expr, y: Expr) -> Gradients:
    (dx,) = step.tape.apply(step.node.op, step.dy, y.conj())
    return step.unbroadcast(dx, -(dx * step.y.conj()))


@rule("FloorMod", "Mod", "TruncateMod")
def remainder(step: Step, x: Expr, y: Expr) -> Gradients:
    quotient = ops.Round((x - step.y) / y)  # Whichever way the op rounded it.
    return step.unbroadcast(step.dy, -(step.dy * quotient))


@rule("Pow")
def power(step: Step, x: Expr, y: Expr) -> Gradients:
    if y.known is not None and y.known.all():
        slope = y * x ** y.literal(y.known - 1)
    else:  # Zero times 0 ** -1 would be NaN, though x ** 0 is flat.
        slope = y * ops.SelectV2(x.equals(0) & y.equals(0), 1.0, x) ** (y - 1)
    has_no_log = x.equals(0) if x.dtype in COMPLEX else x <= 0
    log = ops.Log(ops.SelectV2(has_no_log, 1.0, x))
    return step.unbroadcast(step.dy * slope.conj(), step.dy * (step.y * log).conj())


@rule("SquaredDifference")
def squared_difference(step: Step, x: Expr, y: Expr) -> Gradients:
    # For complex inputs it is the squared modulus, which has no imaginary part to vary.
    dx = (step.dy + step.dy.conj()) * (x - y)
    return step.unbroadcast(dx, -dx)


@rule("Maximum", "Minimum")
def extreme(step: Step, x: Expr, y: Expr) -> Gradients:
    """A tie gives all to the first."""
    is_first = x >= y if step.node.op == "Maximum" else x <= y
    return step.unbroadcast(only_where(is_first, step.dy), except_where(is_first, step.dy))


@rule("ClipByValue")
def clip(step: Step, *inputs: Expr) -> Gradients:
    return by_definition(step, lambda x, low, high: ops.Maximum(ops.Minimum(x, high), low))


@rule("Select")
def select(step: Step, condition: Expr, t: Expr, e: Expr) -> Gradients:
    zeros = ops.ZerosLike(step.dy)
    return None, ops.Select(condition, step.dy, zeros), ops.Select(condition, zeros, step.dy)


@rule("SelectV2")
def select_v2(step: Step, condition: Expr, t: Expr, e: Expr) -> Gradients:
    return step.unbroadcast(None, only_where(condition, step.dy), except_where(condition, step.dy))


@rule("Xdivy")
def x_div_y(step: Step, x: Expr, y: Expr) -> Gradients:
    divisor = ops.SelectV2(x.equals(0) & y.equals(0), math.inf, y)
    dx = step.dy / divisor.conj()
    return step.unbroadcast(dx, -(dx * step.y.conj()))


@rule("Xlogy")
def x_log_y(step: Step, x: Expr, y: Expr) -> Gradients:
    return step.unbroadcast(step.dy * ops.Log(y).conj(), step.dy * ops.Xdivy(x, y).conj())


@rule("Xlog1py")
def x_log1p_y(step: Step, x: Expr, y: Expr) -> Gradients:
    return step.unbroadcast(step.dy * ops.Log1p(y).conj(), step.dy * ops.Xdivy(x, 1 + y).conj())


@rule("Atan2")
def atan2(step: Step, y: Expr, x: Expr) -> Gradients:
    scaled = step.dy / (x * x + y * y)
    return step.unbroadcast(scaled * x, -(scaled * y))


@rule("Complex")
def complex_(step: Step, real: Expr, imag: Expr) -> Gradients:
    return step.unbroadcast(ops.Real(step.dy, Tout=real.dtype), ops.Imag(step.dy, Tout=real.dtype))
