"""The ops that optimize_for_inference and Grappler fuse from several others.

These are only their schemas. `passes/unfuse.py` puts the plain ops back, for native code to fuse.
"""

from typing import Annotated, Any, Literal, NoReturn, TypeAlias, TypeVar

import numpy as np

from devices.dtypes import FLOAT32, FLOATS, INTEGERS
from devices.kernels import Many, Mixed, T, Tensor, Trait, kernel
from devices.kernels.batch_norm import AnyFormat
from devices.kernels.conv import Conv2D, Conv3D, Planar
from devices.kernels.padding import Mode
from devices.kernels.type_attrs import U
from devices.kernels.windows import Padding

TArgs = TypeVar("TArgs")
num_args = TypeVar("num_args")
num_side_inputs = TypeVar("num_side_inputs")

Activation: TypeAlias = Literal["Identity", "Relu"]


def _replaced() -> NoReturn:
    raise NotImplementedError("The compiler replaces it by plain ops.")


def _epilogue(
    *, fused_ops: tuple[str, ...] = (), epsilon: float = 0.0001, leakyrelu_alpha: float = 0.2
) -> None:
    """The attrs that say which ops follow the first."""


Epilogue = Annotated[Any, _epilogue]


@kernel("FusedPadConv2D", Trait.FUSED, T=FLOATS)
def pad_conv_2d(
    input: Tensor[T],
    paddings: Tensor[np.int32],
    filter: Tensor[T],
    /,
    *,
    mode: Mode,
    strides: tuple[int, ...],
    padding: Padding,
) -> Tensor[T]:
    _replaced()


@kernel("FusedResizeAndPadConv2D", Trait.FUSED, T=FLOATS)
def resize_and_pad_conv_2d(
    input: Tensor[T],
    size: Tensor[np.int32],
    paddings: Tensor[np.int32],
    filter: Tensor[T],
    /,
    *,
    resize_align_corners: bool = False,
    **attrs: Annotated[Any, pad_conv_2d],
) -> Tensor[T]:
    _replaced()


@kernel("_FusedMatMul", Trait.FUSED, outputs="product", T=FLOATS)
def matmul(
    a: Tensor[T],
    b: Tensor[T],
    args: Many[num_args, T],
    /,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    **attrs: Epilogue,
) -> Tensor[T]:
    _replaced()


@kernel("_MklFusedBatchMatMulV2", Trait.FUSED, T=FLOATS)
def batch_matmul(
    x: Tensor[T],
    y: Tensor[T],
    args: Many[num_args, T],
    /,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    **attrs: Epilogue,
) -> Tensor[T]:
    _replaced()


@kernel("_FusedConv2D", Trait.FUSED, T=FLOATS)
def conv_2d(
    input: Tensor[T],
    filter: Tensor[T],
    args: Mixed[TArgs],  # Old files lack this attr, and the inputs then imply it.
    /,
    *,
    num_args: int,
    num_host_args: int = 0,
    filter_format: Literal["HWIO"] = "HWIO",
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    **attrs: Conv2D,
) -> Tensor[T]:
    _replaced()


@kernel("_FusedConv3D", Trait.FUSED, T=FLOATS)
def conv_3d(
    input: Tensor[T],
    filter: Tensor[T],
    args: Many[num_args, T],
    /,
    *,
    padding_list: tuple[int, ...] = (),
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    **attrs: Conv3D,
) -> Tensor[T]:
    _replaced()


@kernel("_FusedDepthwiseConv2dNative", Trait.FUSED, T=FLOATS)
def depthwise_conv_2d(
    input: Tensor[T],
    filter: Tensor[T],
    args: Many[num_args, T],
    /,
    *,
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    **attrs: Planar,
) -> Tensor[T]:
    _replaced()


@kernel(
    "_FusedBatchNormEx",
    Trait.FUSED,
    outputs="y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
    T=FLOATS,
    U={FLOAT32},
)
def batch_norm(
    x: Tensor[T],
    scale: Tensor[U],
    offset: Tensor[U],
    mean: Tensor[U],
    variance: Tensor[U],
    side_input: Many[num_side_inputs, T],
    /,
    *,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    activation_mode: Activation = "Identity",
    data_format: AnyFormat = "NHWC",
    is_training: bool = True,
) -> tuple[Tensor[T], Tensor[U], Tensor[U], Tensor[U], Tensor[U], Tensor[U]]:
    _replaced()


@kernel("_MklLayerNorm", Trait.FUSED, outputs="y", T=FLOATS)
def layer_norm(
    x: Tensor[T], scale: Tensor[T], offset: Tensor[T], /, *, epsilon: float = 0.001
) -> Tensor[T]:
    _replaced()


@kernel("_MklFusedInstanceNorm", Trait.FUSED, outputs="y", T=FLOATS)
def instance_norm(
    x: Tensor[T],
    gamma: Tensor[T],
    beta: Tensor[T],
    /,
    *,
    reduction_axes: tuple[int, ...],
    **attrs: Epilogue,
) -> Tensor[T]:
    _replaced()


@kernel("_MklSwish", Trait.FUSED, outputs="activations", T=FLOATS)
@kernel("_MklFusedMish", Trait.FUSED, outputs="activations", T=FLOATS)
def activation(features: Tensor[T], /) -> Tensor[T]:
    _replaced()


@kernel("_UnaryOpsComposition", Trait.FUSED, outputs="y", T=FLOATS)
def unary_ops(x: Tensor[T], /, *, op_names: tuple[str, ...]) -> Tensor[T]:
    _replaced()


@kernel("_TensorToHashBucketFast", Trait.FUSED, T=INTEGERS)
def to_hash_bucket(input: Tensor[T], /, *, num_buckets: int) -> Tensor[np.int64]:
    _replaced()
