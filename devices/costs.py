"""What a kernel and a transfer take, in seconds: for simulating devices, and for placing work."""

import math
from collections.abc import Mapping
from typing import Any

from attrs import Attribute, field, frozen

from devices.errors import invalid

Shapes = tuple[tuple[int, ...], ...]


@frozen
class Kernel:
    """One run of a node. A value that is not an array, such as a handle, has the shape ()."""

    name: str
    op: str
    inputs: Shapes
    outputs: Shapes


def checked_seconds(what: str, value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= value < math.inf:
        raise invalid(f"{what} must be a number of seconds, 0 or more, not {value!r:.80}.")
    return float(value)


@frozen
class Link:
    """The connection from one device to another: its latency in seconds, and its bandwidth."""

    latency: float = field(default=0.0)
    bandwidth: float = field(default=math.inf)  # Bytes a second.

    @latency.validator
    def _check_latency(self, _: "Attribute[float]", value: Any) -> None:
        checked_seconds("A latency", value)

    @bandwidth.validator
    def _check_bandwidth(self, _: "Attribute[float]", value: Any) -> None:
        if not isinstance(value, int | float) or not value > 0:
            raise invalid(f"A bandwidth must be more than 0 bytes a second, not {value!r:.80}.")

    def seconds(self, size: int) -> float:
        return self.latency + size / self.bandwidth


@frozen
class Speeds:
    """The seconds that the parts of a float32 kernel take on one core."""

    call: float
    element: float  # Read or written.
    multiply_add: float
    depthwise_multiply_add: float
    slower: Mapping[str, float]  # By op, how many times as long as an addition an element takes.
    has_im2col: bool  # Whether a convolution first copies its windows out.


def _each(table: Mapping[str, float]) -> dict[str, float]:
    return {op: figure for ops, figure in table.items() for op in ops.split()}


# They give a view of an input, or look only at its shape.
_VIEWS = frozenset(
    """BroadcastTo ConjugateTranspose EnsureShape ExpandDims Identity IdentityN
    PlaceholderWithDefault PreventGradient Rank Reshape ReverseV2 Shape ShapeN Size Slice Split
    SplitV Squeeze StopGradient StridedSlice TensorListGetItem TensorListSetItem Transpose
    Unpack""".split()
)
# They read only as much of their first input as they give.
_GATHERS = frozenset({"Gather", "GatherNd", "GatherV2", "ResourceGather"})
_PRODUCTS = frozenset({"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul"})
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")  # And their gradients.

_SLOWER = _each(
    {
        "BiasAdd FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 LeakyRelu MaxPool": 3,
        "All Any ArgMax ArgMin Max Mean Min Prod Rsqrt Sqrt Sum": 2,
        "AvgPool AvgPool3D Cos Exp Log MaxPool3D Sin": 7,
        "Elu LogSoftmax Selu Sigmoid Softmax Tanh": 12,
        "Cumprod Cumsum Erf Erfc Expm1 Log1p Pow ResizeBicubic ResizeBilinear": 20,
        "FFT FFT2D IFFT IFFT2D IRFFT IRFFT2D NumPy RFFT RFFT2D": 20,
        "Acos Asin Atan Atan2 Cosh Digamma Lgamma Sinh Softplus Tan TopKV2": 60,
    }
)
# These were measured on an AMD EPYC with AVX2 and OpenBLAS.
NUMPY = Speeds(2e-6, 1e-10, 2.3e-11, 2e-10, _SLOWER, has_im2col=True)
# Multiply-adds of a product that take as long, for each n**3 of a matrix.
_FACTORINGS = _each(
    {
        "Cholesky LogMatrixDeterminant MatrixDeterminant MatrixSolve": 2,
        "MatrixInverse Qr": 8,
        "SelfAdjointEigV2 Svd": 40,
    }
)


def estimate(kernel: Kernel, speeds: Speeds = NUMPY) -> float:
    """Its time on one core, by default on NumPy: a call, a pass over each tensor, arithmetic."""
    if kernel.op in _VIEWS:
        return speeds.call
    tensors = (*kernel.inputs, *kernel.outputs)
    if kernel.op in _GATHERS:
        tensors = (*kernel.outputs, *tensors[1:])
    passes = speeds.element * speeds.slower.get(kernel.op, 1) * sum(map(math.prod, tensors))
    return speeds.call + passes + _arithmetic(kernel.op, tensors, speeds)


def _arithmetic(op: str, tensors: Shapes, speeds: Speeds) -> float:
    if op in _PRODUCTS and len(tensors) == 3:
        return speeds.multiply_add * _multiply_adds(tensors)
    if op.startswith(_CONVOLUTIONS) and len(tensors) >= 3:
        # The third is the convolution's result, or the gradient of that.
        filter, result = tensors[-1 if "Filter" in op else 1], tensors[2]
        if op.startswith("Depthwise"):
            return speeds.depthwise_multiply_add * math.prod(result) * math.prod(filter[:2])
        windows = math.prod(result) / max([*filter[-1:], 1]) * math.prod(filter[:-1])
        copying = speeds.element if speeds.has_im2col else 0
        return windows * (copying + speeds.multiply_add * math.prod(filter[-1:]))
    if op in _FACTORINGS and tensors:
        side = min(tensors[0][-2:], default=0)
        return speeds.multiply_add * _FACTORINGS[op] * math.prod(tensors[0]) * side
    return 0.0


def _multiply_adds(tensors: Shapes) -> float:
    """Count a product's multiply-adds. Each of m, k and n is in two of its three tensors."""
    leading = zip(*(shape[:-2] for shape in tensors), strict=False)
    batch = math.prod(sizes[0] for sizes in leading if len(set(sizes)) == 1)
    return math.sqrt(math.prod(map(math.prod, tensors)) / max(batch, 1))
