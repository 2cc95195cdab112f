"""Ops that pass a tensor on, repeat it, or rearrange its axes."""

from devices.dtypes import INT32
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops, sum_to


@rule("DeepCopy", "EnsureShape", "GuaranteeConst", "PlaceholderWithDefault", "Snapshot")
@rule("Identity", "IdentityN", "Print")
def identity(step: Step, *inputs: Expr) -> Gradients:
    return step.given


@rule("ExpandDims", "Reshape", "Squeeze")
def reshape(step: Step, x: Expr, *_: Expr) -> Gradients:
    return ops.Reshape(step.dy, x.shape)


@rule("ConjugateTranspose", "Transpose")
def transpose(step: Step, x: Expr, perm: Expr) -> Gradients:
    axes = perm.astype(INT32)
    return step.tape.apply(step.node.op, step.dy, ops.InvertPermutation(axes % ops.Size(axes)))


@rule("BroadcastTo")
def broadcast_to(step: Step, x: Expr, shape: Expr) -> Gradients:
    return sum_to(step.dy, x.shape)


@rule("Fill")
def fill(step: Step, dims: Expr, value: Expr) -> Gradients:
    return None, sum_to(step.dy, value.shape)


@rule("LinSpace")
def lin_space(step: Step, start: Expr, stop: Expr, num: Expr) -> Gradients:
    fractions = ops.LinSpace(start.literal(0), 1.0, num)
    return ops.Sum(step.dy * (1 - fractions), 0), ops.Sum(step.dy * fractions, 0)


@rule("Tile")
def tile(step: Step, x: Expr, multiples: Expr) -> Gradients:
    """Split each axis in two, the copies and the original, and sum over the copies."""
    split = ops.Reshape(ops.Pack(multiples.astype(INT32), x.shape, axis=1), [-1])
    return ops.Sum(ops.Reshape(step.dy, split), ops.Range(0, ops.Size(split), 2))


_PAIRS = {
    "BatchToSpace": "SpaceToBatch",
    "BatchToSpaceND": "SpaceToBatchND",
    "DepthToSpace": "SpaceToDepth",
    "MirrorPad": "MirrorPadGrad",
}
_ADJOINTS = {
    **_PAIRS,
    **{second: first for first, second in _PAIRS.items()},
    **{op: op for op in ("MatrixBandPart", "Reverse", "ReverseSequence", "ReverseV2")},
}


@rule(*_ADJOINTS)
def by_adjoint(step: Step, x: Expr, *settings: Expr) -> Gradients:
    """Differentiate a linear op by its adjoint, an op that takes the same settings."""
    return step.tape.apply(_ADJOINTS[step.node.op], step.dy, *settings, **step.attrs)


@rule("Roll")
def roll(step: Step, x: Expr, shift: Expr, axis: Expr) -> Gradients:
    return ops.Roll(step.dy, -shift, axis)
