"""Elementwise functions of one tensor."""

from collections.abc import Callable

from devices.dtypes import COMPLEX
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops


def declare_derivatives(**derivatives: Callable[[Expr, Expr], Expr]) -> None:
    """For each op, a function from its input and its output to its derivative."""

    @rule(*derivatives)
    def by_derivative(step: Step, x: Expr) -> Gradients:
        return step.dy * derivatives[step.node.op](x, step.y).conj()


declare_derivatives(
    Abs=lambda x, y: ops.Sign(x),
    Acos=lambda x, y: -ops.Rsqrt(1 - x * x),
    Acosh=lambda x, y: ops.Reciprocal(ops.Sinh(y)),
    Asin=lambda x, y: ops.Rsqrt(1 - x * x),
    Asinh=lambda x, y: ops.Reciprocal(ops.Cosh(y)),
    Atan=lambda x, y: ops.Reciprocal(1 + x * x),
    Atanh=lambda x, y: ops.Reciprocal(1 - x * x),
    Cos=lambda x, y: -ops.Sin(x),
    Cosh=lambda x, y: ops.Sinh(x),
    Exp=lambda x, y: y,
    Expm1=lambda x, y: ops.Exp(x),
    Log=lambda x, y: ops.Reciprocal(x),
    Log1p=lambda x, y: ops.Reciprocal(1 + x),
    Sin=lambda x, y: ops.Cos(x),
    Sinh=lambda x, y: ops.Cosh(x),
    Square=lambda x, y: 2 * x,
    Tan=lambda x, y: 1 + y * y,
)


@rule("Neg")
def negative(step: Step, x: Expr) -> Gradients:
    return -step.dy


@rule("Inv", "Reciprocal", "Rsqrt", "Sqrt")
def with_pole(step: Step, x: Expr) -> Gradients:
    """Use the op's own gradient op, which conjugates and keeps a zero `dy` zero at the pole."""
    return step.tape.apply(f"{step.node.op}Grad", step.y, step.dy)


@rule("Sigmoid", "Tanh")
def squashing(step: Step, x: Expr) -> Gradients:
    return step.tape.apply(f"{step.node.op}Grad", step.y.conj(), step.dy)


# Each of these ops is `dy` times a function of `y`, whose derivative this is.
_SLOPES: dict[str, Callable[[Expr], Expr]] = {
    "InvGrad": lambda y: -2 * y,
    "ReciprocalGrad": lambda y: -2 * y,
    "RsqrtGrad": lambda y: -1.5 * (y * y),
    "SqrtGrad": lambda y: -0.5 / (y * y),
    "SigmoidGrad": lambda y: 1 - 2 * y,
    "TanhGrad": lambda y: -2 * y,
}


@rule("InvGrad", "ReciprocalGrad", "RsqrtGrad", "SqrtGrad")
def with_pole_grad(step: Step, y: Expr, dy: Expr) -> Gradients:
    op, g = step.node.op, step.dy
    return [ops.MulNoNan(g.conj() * _SLOPES[op](y.conj()), dy), *step.tape.apply(op, y.conj(), g)]


@rule("SigmoidGrad", "TanhGrad")
def squashing_grad(step: Step, y: Expr, dy: Expr) -> Gradients:
    op, g = step.node.op, step.dy
    return [g * (dy * _SLOPES[op](y)).conj(), *step.tape.apply(op, y.conj(), g)]


@rule("Sign")
def sign(step: Step, x: Expr) -> Gradients:
    """A real sign is flat, but a complex one turns with its input."""
    if x.dtype not in COMPLEX:
        return []
    dy, y = step.dy, step.y
    return ops.DivNoNan(dy - y * y * dy.conj(), 2 * x * y.conj())


@rule("Conj")
def conjugate(step: Step, x: Expr) -> Gradients:
    return step.dy.conj()


@rule("Imag")
def imag(step: Step, x: Expr) -> Gradients:
    return ops.Complex(0.0, step.dy, Tout=x.dtype)


@rule("Angle")
def angle(step: Step, x: Expr) -> Gradients:
    return ops.Complex(0.0, step.dy, Tout=x.dtype) / x.conj()


@rule("ComplexAbs")
def modulus(step: Step, x: Expr) -> Gradients:
    return step.dy.astype(x.dtype) * ops.Sign(x)


@rule("Cast", "Real")
def cast(step: Step, x: Expr) -> Gradients:
    return step.dy.astype(x.dtype)


@rule("CheckNumerics", "CheckNumericsV2")
def check_numerics(step: Step, x: Expr) -> Gradients:
    message = b"The gradient of: " + step.attrs["message"]
    return step.tape.apply(step.node.op, step.dy, message=message)
