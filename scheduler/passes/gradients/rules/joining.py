"""Ops that join tensors, or take one apart."""

from collections.abc import Sequence

from devices.dtypes import INT32
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops, positions, stitch


@rule("ConcatV2")
def concat_v2(step: Step, *inputs: Expr) -> Gradients:
    return _pieces(step.dy, inputs[:-1], inputs[-1])


@rule("Concat")
def concat_v1(step: Step, axis: Expr, *parts: Expr) -> Gradients:
    return None, *_pieces(step.dy, parts, axis)


def _pieces(dy: Expr, parts: Sequence[Expr], axis: Expr) -> list[Expr]:
    axis = ops.Reshape(axis.astype(INT32), [])
    sizes = ops.Pack(*(part.shape for part in parts), axis=1)[axis]
    return dy.tape.apply("SplitV", dy, sizes, axis, num_split=len(parts))


@rule("Split")
def split(step: Step, axis: Expr, x: Expr) -> Gradients:
    return None, _joined(step.dys, axis)


@rule("SplitV")
def split_v(step: Step, x: Expr, sizes: Expr, axis: Expr) -> Gradients:
    return _joined(step.dys, axis)


def _joined(parts: Sequence[Expr], axis: Expr) -> Expr:
    return ops.ConcatV2(*parts, axis) if parts[1:] else parts[0]  # TensorFlow wants two or more.


@rule("Pack")
def pack(step: Step, *parts: Expr) -> Gradients:
    return step.tape.apply("Unpack", step.dy, num=len(parts), axis=step.attrs["axis"])


@rule("Unpack")
def unpack(step: Step, x: Expr) -> Gradients:
    return ops.Pack(*step.dys, axis=step.attrs["axis"])


@rule("DynamicPartition")
def partition(step: Step, x: Expr, partitions: Expr) -> Gradients:
    rows = step.tape.apply(
        "DynamicPartition", positions(partitions.shape), partitions, **step.attrs
    )
    return ops.Reshape(stitch(rows, step.dys), x.shape)
