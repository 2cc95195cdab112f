"""Fourier transforms. The real ones are the complex ones, with a half left out."""

from devices.dtypes import INT32
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, concat, ops
from scheduler.passes.gradients.walk import by_definition


def _declare(suffix: str, axes: int) -> None:
    forward, inverse = f"FFT{suffix}", f"IFFT{suffix}"

    @rule(forward, inverse)
    def complex_transform(step: Step, x: Expr) -> Gradients:
        count = ops.Prod(x.shape[-axes:], 0).astype(x.dtype)
        if step.node.op == forward:
            return step.tape.apply(inverse, step.dy)[0] * count
        return step.tape.apply(forward, step.dy)[0] / count

    @rule(f"RFFT{suffix}")
    def of_real(step: Step, *inputs: Expr) -> Gradients:
        def definition(x: Expr, sizes: Expr) -> Expr:
            (spectrum,) = step.tape.apply(forward, _fitted(x, sizes).astype(step.y.dtype))
            return _fitted(spectrum, step.y.shape[-1:])

        return by_definition(step, definition)

    @rule(f"IRFFT{suffix}")
    def to_real(step: Step, *inputs: Expr) -> Gradients:
        def definition(half: Expr, sizes: Expr) -> Expr:
            # A frequency counts twice if its mirror image is another, and not at all if it is that.
            twice = 2 * ops.Range(0, sizes[-1], 1)
            copies = (twice <= sizes[-1]).astype(INT32) + (
                (twice > 0) & (twice < sizes[-1])
            ).astype(INT32)
            (signal,) = step.tape.apply(inverse, _fitted(half, sizes) * copies.astype(half.dtype))
            return ops.Real(signal, Tout=step.y.dtype)

        return by_definition(step, definition)


def _fitted(x: Expr, sizes: Expr) -> Expr:
    """Cut the last axes of `x`, or pad them with zeros, to these sizes."""
    shape = concat(x.shape[: ops.Rank(x) - ops.Size(sizes)], sizes)
    kept, origin = ops.Minimum(shape, x.shape), ops.ZerosLike(shape)
    return ops.Pad(ops.Slice(x, origin, kept), ops.Pack(origin, shape - kept, axis=1))


_declare("", 1)
_declare("2D", 2)
_declare("3D", 3)
