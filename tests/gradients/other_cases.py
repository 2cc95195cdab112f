"""Cases for the rarer ops, and for lists."""

import numpy as np

from devices.dtypes import COMPLEX128, FLOAT64
from devices.shapes import UNKNOWN_SHAPE
from scheduler.passes.gradients.values import ops
from tests.gradients.cases import case, complex_, formula, int64, positive, real, single, with_zeros

# Segments and diagonals.
case("SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum", real(4, 2), [0, 0, 0, 2])
case("UnsortedSegmentMax UnsortedSegmentMin", real(2, 2, 3), int64([[1, -1], [1, 0]]), 2)
case("UnsortedSegmentProd", with_zeros(real(4, 3), 0, 1, 2, 7, 8, 11), [1, -1, 1, 1], 3)
case("Diag DiagPart MatrixDiag MatrixDiagPart", real(3, 3))
case("MatrixSetDiag", real(2, 3), real(2))
case("MatrixDiagPartV3", real(2, 3, 3), [-1, 1], real(), align="LEFT_RIGHT")
case("MatrixSetDiagV3", real(3, 3), real(2, 3), [0, 1])
case("MatrixDiagV3", real(2, 3), [-1, 0], 3, 4, real())

# Special functions.
case("BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 Dawsn Digamma Erfinv Lgamma", real(6))
case("NextAfter", real(2, 1), real(3))
case("BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Expint Ndtri Spence", positive(3))


@formula(positive(3))
def with_parameters(x):
    return [
        ops.Igamma(1.5, x),
        ops.Igammac(2.5, x),
        ops.Zeta(2.5, x),
        ops.Polygamma(2.0, x),
        ops.Betainc(2.0, 1.5, x),
    ]


# Fourier transforms.
for suffix, sizes in ("", [5]), ("", [2]), ("2D", [4, 3]), ("2D", [2, 4]), ("3D", [2, 3, 4]):
    case(f"FFT{suffix} IFFT{suffix}", complex_(2, *sizes))
    case(f"RFFT{suffix}", real(2, 4, 5), sizes, Tcomplex=COMPLEX128)
    case(f"IRFFT{suffix}", complex_(2, 4, 3), sizes, Treal=FLOAT64)

# Linear algebra.
for sample in (real, complex_):
    matrices = sample(2, 3, 3) + 2 * np.eye(3)
    case("LogMatrixDeterminant MatrixDeterminant", matrices)
    for adjoint in (False, True):
        case("MatrixInverse", matrices, adjoint=adjoint)
        case("MatrixSolve", matrices, sample(2, 3, 2), adjoint=adjoint)
        case("MatrixTriangularSolve", matrices, sample(3, 2), adjoint=adjoint, lower=sample is real)

    @formula(matrices)
    def cholesky(x):
        return [ops.Cholesky(ops.BatchMatMulV2(x, x, adj_y=True))]

    @formula(matrices)
    def eigenvalues(x):
        x = ops.BatchMatMulV2(x, x, adj_y=True)
        e, v = x.tape.apply("SelfAdjointEigV2", x)
        return [e, v * v.conj(), ops.SelfAdjointEigV2(x, compute_v=False)]

    for shape, full in ((2, 3, 3), True), ((4, 2), True), ((2, 4), True), ((3, 2), False):

        @formula(sample(*shape))
        def factors(x, full=full):
            """Only products of the vectors are the same whichever basis is chosen."""
            s, u, v = x.tape.apply("Svd", x, full_matrices=full)
            q, r = x.tape.apply("Qr", x, full_matrices=full)
            (u1, u2), (v1, v2), (q1, q2) = (
                x.tape.apply("SplitV", y, *map(x.tape.literal, ([2, -1], -1)), num_split=2)
                for y in (u, v, q)
            )
            pairs = (u1, v1), (u2, u2), (v2, v2), (q2, q2)
            products = [ops.BatchMatMulV2(*pair, adj_y=True) for pair in pairs]
            return [s, ops.Svd(x, compute_uv=False), u1 * u1.conj(), q1, r, *products]


case("Cross", real(2, 3), real(2, 3))
case("NthElement", real(2, 4), 1)

# Sparse and ragged tensors.
_SPARSE = int64([[0, 1], [2, 0], [2, 2]]), real(3), int64([3, 3])
case("SparseToDense", _SPARSE[0], _SPARSE[2], _SPARSE[1], real())
case("SparseFillEmptyRows", *_SPARSE, real())
case("SparseConcat", *(part for part in _SPARSE for _ in "ab"), concat_dim=1, N=2)
case("SparseSplit", int64(0), *_SPARSE, num_split=2)
case("SparseTensorDenseAdd", *_SPARSE, real(3, 3))
case("RaggedFillEmptyRows", int64([0, 2, 2]), real(3), int64(4), real())
case("SparseReorder", _SPARSE[0][::-1], *_SPARSE[1:])
case("SparseSlice", *_SPARSE, int64([1, 0]), int64([2, 2]))
for flip in (False, True):
    operands = _SPARSE[0], complex_(3), _SPARSE[2], complex_(3, 3)
    case("SparseTensorDenseMatMul", *operands, adjoint_a=flip, adjoint_b=flip)
for how in ("Mean", "SqrtN", "Sum"):
    case(f"SparseSegment{how}", real(3, 2), [2, 0, 2], [0, 0, 2])
    case(f"SparseSegment{how}WithNumSegments", real(3, 2), [2, 0, 2], [0, 0, 2], 4)
_SPLITS = int64([0, 2, 2, 3])
case("RaggedGather", _SPLITS, real(3), [2, 0, 0], OUTPUT_RAGGED_RANK=1)
case("RaggedTensorToSparse", _SPLITS, real(3))
case(
    "RaggedTensorToTensor",
    int64(-1),
    real(3),
    real(),
    _SPLITS,
    row_partition_types=(b"ROW_SPLITS",),
)

# Images.
_SAME = {"strides": (1, 2, 2, 1), "padding": "SAME"}
_CUBES = {"strides": (1, 2, 1, 2, 1), "padding": "SAME"}
case("ExtractImagePatches", real(1, 4, 3, 2), ksizes=(1, 3, 2, 1), rates=(1, 1, 1, 1), **_SAME)
case("ExtractVolumePatches", real(1, 3, 2, 3, 1), ksizes=(1, 2, 2, 2, 1), **_CUBES)
case("ResizeBicubicGrad", single(1, 5, 2, 2), real(1, 3, 5, 2))
case("MaxPoolWithArgmax", real(2, 4, 3, 2), ksize=(1, 3, 2, 1), **_SAME)
case("ResizeArea ResizeBicubic", real(1, 3, 5, 2), [5, 2])
case("ResizeBicubic", real(1, 3, 5, 2), [5, 2], half_pixel_centers=True)


# Lists and Optionals, between tensors.
def _listed(x):
    return ops.TensorListFromTensor(x, -1)


def _stacked(items, shape=-1):
    return ops.TensorListStack(items, shape, element_dtype=FLOAT64)


def _item(items, index):
    return ops.TensorListGetItem(items, index, -1, element_dtype=FLOAT64)


@formula(real(3, 2), real(2))
def get_and_set(x, y):
    items = _listed(x)
    changed = ops.TensorListSetItem(items, 1, y * _item(items, 1))
    longer = ops.TensorListSetItem(changed, 4, y, resize_if_index_out_of_bounds=True)
    return [_stacked(longer) ** 2, _item(items, 0) * _item(changed, 1)]


@formula(real(2, 2), real(3))
def set_item_of_another_shape(x, y):
    items = _listed(x)
    changed = ops.TensorListSetItem(items, 0, y * y)
    return [_item(changed, 0), _item(changed, 1), _item(items, 0)]


@formula(real(2, 2), real(2))
def push_and_pop(x, y):
    def pop(items):
        return x.tape.apply("TensorListPopBack", items, x.tape.literal(-1), element_dtype=FLOAT64)

    rest, last = pop(ops.TensorListPushBack(_listed(x), y * y))
    return [last * pop(rest)[1], _stacked(pop(rest)[0])]


@formula(real(3, 2))
def resize_and_gather(x):
    items = ops.TensorListResize(ops.TensorListResize(_listed(x), 2), 4)
    return [ops.TensorListGather(items, [1, 3, 1], [2], element_dtype=FLOAT64) ** 2]


@formula(real(3, 2), real(2, 2))
def scatter_with_repeats(x, y):
    items = ops.TensorListScatterV2(x, [2, 0, 2], -1, 4)
    return [
        _stacked(ops.TensorListScatterIntoExistingList(items, y, [0, 5])) ** 2,
        _stacked(ops.TensorListScatter(y, [2, 0], -1)),
    ]


@formula(real(5, 2))
def split_and_concat(x):
    lengths = x.tape.literal([2, 0, 3], np.int64)
    items = ops.TensorListSplit(x, -1, lengths)
    return [
        ops.TensorListConcat(items, element_dtype=FLOAT64) ** 2,
        ops.TensorListConcatV2(items, -1, lengths, element_dtype=FLOAT64),
        _item(items, 2),
    ]


@formula(real(2), real(2, 3), 7)
def optional(x, y, n):
    packed = ops.OptionalFromValue(x, n, _listed(y), x * x)
    types = {"output_types": (x.dtype, n.dtype, packed.dtype, x.dtype)}
    first, _, items, _ = x.tape.apply(
        "OptionalGetValue", packed, **types, output_shapes=(UNKNOWN_SHAPE,) * 4
    )
    return [first * first, _item(items, 1) ** 2]
