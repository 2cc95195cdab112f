"""Ops that only copy elements from place to place, some over others."""

from functools import reduce
from operator import add

from devices.dtypes import INEXACT
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, ops, positions


@rule("DynamicStitch", "ParallelDynamicStitch", "TensorScatterUpdate")
@rule("ExtractImagePatches", "ExtractVolumePatches", "SparseToDense")
@rule("Diag", "DiagPart", "MatrixDiag", "MatrixDiagPart", "MatrixSetDiag")
@rule("MatrixDiagV3", "MatrixDiagPartV3", "MatrixSetDiagV3")
@rule("SparseConcat", "SparseFillEmptyRows", "SparseReorder", "SparseSlice", "SparseSplit")
@rule("RaggedFillEmptyRows", "RaggedGather", "RaggedTensorToSparse", "RaggedTensorToTensor")
def by_following(step: Step, *inputs: Expr) -> Gradients:
    """Run the op on the elements' numbers, to see where each one went."""
    end = step.tape.literal(1)  # Zero is for the places that nothing is copied to.
    numbered, spans = list(inputs), {}
    for index, x in enumerate(inputs):
        if x.dtype in INEXACT:
            numbered[index] = positions(x.shape) + end
            spans[index] = slice(end, end := end + ops.Size(x))
    counts = {
        a.number_attr: a.count(step.node.attrs) for a in step.node.schema.inputs if a.number_attr
    }
    moved = step.tape.apply(step.node.op, *numbered, **{**step.attrs, **counts})
    pairs = zip(step.given, moved, strict=True)
    flat = reduce(add, (ops.UnsortedSegmentSum(dy, ids, end) for dy, ids in pairs if dy))
    return [
        ops.Reshape(flat[spans[i]], x.shape) if i in spans else None for i, x in enumerate(inputs)
    ]
