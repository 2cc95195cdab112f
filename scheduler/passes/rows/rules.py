"""What each op does with rows. An op that is not here, and does not broadcast, mixes them."""

from collections.abc import Sequence

from devices.kernels import Trait
from scheduler.passes.rows import axes, layouts, sizes
from scheduler.passes.rows.axes import along, first_axis, last, named_by
from scheduler.passes.rows.values import (
    EVERY,
    SHARED,
    Layout,
    Rule,
    Step,
    Unshown,
    Value,
)

_ALL = slice(None)


def _conjunction(step: Step) -> Layout | Sequence[Value]:
    if all(value.layout in (SHARED, EVERY) for value in step.inputs):
        return EVERY
    return axes.elementwise(step)


_TABLE: dict[str, Rule] = {
    # Element by element.
    "AccumulateNV2 ApproximateEqual Betainc ClipByValue Complex Igamma Igammac Polygamma Zeta "
    "StringJoin Equal NotEqual": axes.elementwise,
    "LogicalAnd": _conjunction,
    "Select": axes.select,
    "BiasAdd BiasAddV1": axes.bias_add,
    "AsString CheckNumerics CheckNumericsV2 DecodeBase64 DecodePaddedRaw EncodeBase64 "
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars RegexFullMatch RegexReplace "
    "StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip "
    "StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber "
    "StringUpper UnicodeScript UnicodeTranscode": last(0),
    "Substr": last(0, _ALL),
    # Moving axes, or adding one.
    "ConjugateTranspose ExpandDims OneHot Transpose": last(0),
    "Pack": last(0, _ALL),
    "Squeeze": axes.squeeze,
    "Reshape Bitcast": layouts.reshape,
    "BroadcastTo": layouts.broadcast_to,
    "Fill": layouts.fill,
    "Tile": layouts.tile,
    "BatchToSpace BatchToSpaceND SpaceToBatch SpaceToBatchND": layouts.space_to_batch,
    # Along the axes that an input or an attr names.
    "All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod ReduceJoin Sum": axes.reduction,
    "Cumprod Cumsum CumulativeLogsumexp ReverseV2": along(named_by(1)),
    "Roll SplitV": along(named_by(2)),
    "Concat Split": along(named_by(0), slice(1, None)),
    "ConcatV2": along(named_by(-1), slice(-1)),
    "Unpack": along(lambda step: [step.attr("axis")]),
    "MirrorPad Pad PadV2": axes.pad,
    "ReverseSequence": axes.reverse_sequence,
    "Slice": axes.slice_box,
    "StridedSlice": axes.strided_slice,
    "TensorStridedSliceUpdate": axes.strided_update,
    "Gather GatherV2 ResourceGather": axes.gather,
    "GatherNd": axes.gather_nd,
    # Along the last axes.
    "FakeQuantWithMinMaxVarsPerChannel FFT HSVToRGB IFFT IRFFT LogSoftmax LRN MatrixDiag "
    "NthElement RFFT RGBToHSV Softmax TopK TopKV2 XlaSort": last(1),
    "Cross": last(1, _ALL),
    "Cholesky FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant "
    "MatrixDiagPart MatrixDiagPartV3 MatrixInverse Qr RFFT2D SelfAdjointEigV2 Svd": last(2),
    "MatrixSolve MatrixTriangularSolve": last(2, _ALL),
    "AdjustContrastv2 AdjustHue AdjustSaturation FFT3D IFFT3D IRFFT3D RFFT3D": last(3),
    # Products.
    "BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul SparseMatMul": axes.matmul,
    "Einsum XlaEinsum": axes.einsum,
    # Layers, which take a batch along the first axis.
    "AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D "
    "ExtractImagePatches MaxPool MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear "
    "ResizeNearestNeighbor SpaceToDepth": first_axis(0),
    "GRUBlockCell InTopK InTopKV2 SoftmaxCrossEntropyWithLogits "
    "SparseSoftmaxCrossEntropyWithLogits": first_axis(0, 1),
    "LSTMBlockCell": first_axis(0, 1, 2),
    "Conv2DBackpropInput Conv3DBackpropInputV2": axes.conv_transpose,
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": axes.batch_norm,
    # Tables and examples.
    "LowerBound UpperBound": axes.search_sorted,
    "LookupTableFind LookupTableFindV2": axes.lookup,
    "ParseExample ParseExampleV2": layouts.parse_examples,
    # Lists.
    "EmptyTensorList TensorListReserve": layouts.new_list,
    "TensorListFromTensor": layouts.list_from_tensor,
    "TensorListPushBack TensorListSetItem": layouts.list_with_item,
    "TensorListGather TensorListGetItem TensorListStack": layouts.list_items,
    # Checks, and the user's ops.
    "Assert": layouts.check,
    "EnsureShape": layouts.ensure_shape,
    "AsyncPythonOp PythonOp": layouts.users_op,
}
RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}

# These have something to say even if every input is shared.
ALWAYS = (layouts.new_list, layouts.users_op)


def apply_rule(step: Step) -> Layout | Sequence[Value]:
    op = step.node.schema
    if Trait.FORWARDS in op.traits:
        return step.inputs
    if sizes.is_arithmetic(step):
        return sizes.arithmetic(step)
    if rule := RULES.get(op.name, axes.elementwise if op.broadcasts else None):
        return rule(step)
    raise Unshown("is not known to treat rows apart")
