"""Special functions."""

import math
from collections.abc import Callable

from devices.errors import Code, Error
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.rules.unary import declare_derivatives
from scheduler.passes.gradients.values import Expr, ops


def _over(y: Expr, x: Expr) -> Expr:
    """Divide a first-order Bessel function by x, with its limit of 1 / 2 at zero."""
    is_zero = x.equals(0)
    return ops.SelectV2(is_zero, 0.5, y / ops.SelectV2(is_zero, 1.0, x))


def _spence(x: Expr, y: Expr) -> Expr:
    is_one = x.equals(1)
    return ops.SelectV2(is_one, -1.0, ops.Log(x) / ops.SelectV2(is_one, 1.0, 1 - x))


declare_derivatives(
    BesselI0=lambda x, y: ops.BesselI1(x),
    BesselI0e=lambda x, y: ops.BesselI1e(x) - y * ops.Sign(x),
    BesselI1=lambda x, y: ops.BesselI0(x) - _over(y, x),
    BesselI1e=lambda x, y: ops.BesselI0e(x) - y * ops.Sign(x) - _over(y, x),
    BesselJ0=lambda x, y: -ops.BesselJ1(x),
    BesselJ1=lambda x, y: ops.BesselJ0(x) - _over(y, x),
    BesselK0=lambda x, y: -ops.BesselK1(x),
    BesselK0e=lambda x, y: y - ops.BesselK1e(x),
    BesselK1=lambda x, y: -ops.BesselK0(x) - y / x,
    BesselK1e=lambda x, y: y - ops.BesselK0e(x) - y / x,
    BesselY0=lambda x, y: -ops.BesselY1(x),
    BesselY1=lambda x, y: ops.BesselY0(x) - y / x,
    Dawsn=lambda x, y: 1 - 2 * x * y,
    Expint=lambda x, y: ops.Exp(x) / x,
    Spence=_spence,
    Digamma=lambda x, y: ops.Polygamma(1.0, x),
    Erf=lambda x, y: 2 / math.sqrt(math.pi) * ops.Exp(-(x * x)),
    Erfc=lambda x, y: -2 / math.sqrt(math.pi) * ops.Exp(-(x * x)),
    Erfinv=lambda x, y: math.sqrt(math.pi) / 2 * ops.Exp(y * y),
    Lgamma=lambda x, y: ops.Digamma(x),
    Ndtri=lambda x, y: math.sqrt(2 * math.pi) * ops.Exp(0.5 * y * y),
)


def _incomplete_gamma(a: Expr, x: Expr) -> Expr:
    return ops.Exp(ops.Xlogy(a - 1, x) - x - ops.Lgamma(a))


def _incomplete_beta(a: Expr, b: Expr, x: Expr) -> Expr:
    log_beta = ops.Lgamma(a) + ops.Lgamma(b) - ops.Lgamma(a + b)
    return ops.Exp(ops.Xlogy(a - 1, x) + ops.Xlog1py(b - 1, -x) - log_beta)


# With respect to the last input.
_DERIVATIVES: dict[str, Callable[..., Expr]] = {
    "Betainc": _incomplete_beta,
    "Igamma": _incomplete_gamma,
    "Igammac": lambda a, x: -_incomplete_gamma(a, x),
    "Polygamma": lambda n, x: ops.Polygamma(n + 1, x),
    "Zeta": lambda s, x: -s * ops.Zeta(s + 1, x),
}


@rule(*_DERIVATIVES)
def with_parameters(step: Step, *inputs: Expr) -> Gradients:
    if any(step.wanted[:-1]):
        raise Error(
            Code.NOT_FOUND,
            f"{step.node.op} has a gradient only for its last input. "
            "Put the others behind a StopGradient.",
        )
    dx = step.dy * _DERIVATIVES[step.node.op](*inputs)
    return step.unbroadcast(*[None] * (len(inputs) - 1), dx)


@rule("NextAfter")
def next_after(step: Step, x: Expr, towards: Expr) -> Gradients:
    return step.unbroadcast(step.dy, None)
