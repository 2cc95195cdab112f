"""Layers that compute on quantized integers, as the graph transform `quantize_nodes` writes them.

Each tensor comes with its range, in the mode MIN_FIRST.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from devices.dtypes import FLOAT32, FLOAT64, INDICES, INT32, INT64, QUANTIZED, UINT8, DType
from devices.errors import invalid
from devices.kernels import Many, N, T, Tensor, Trait, conv, joining, kernel, pooling, shapes
from devices.kernels.channels import check_per_channel
from devices.kernels.matmul import matmul
from devices.kernels.numerics import F, finite_range, rounded_away
from devices.kernels.operands import check_min_rank
from devices.kernels.quantization import Single
from devices.kernels.quantized_types import (
    WITH_RANGE,
    Tinput,
    to_floats,
    to_levels,
    unclipped_levels,
    whole_range,
)
from devices.kernels.type_attrs import Tshape, out_type
from devices.kernels.windows import Padding

T1 = TypeVar("T1")
T2 = TypeVar("T2")
Tfilter = TypeVar("Tfilter")
Toutput = TypeVar("Toutput")

Ranged: TypeAlias = tuple[Tensor[T], Single, Single]
Operand: TypeAlias = tuple[Any, Any, Any]  # The levels, and the ends of their range.


def _layer(
    name: str, outputs: str, types: str, shaped_by: str = "", **others: Any
) -> Callable[[F], F]:
    allowed: dict[str, Any] = dict.fromkeys(types.split(), QUANTIZED) | others
    return kernel(name, Trait.QUANTIZED, outputs=outputs, shaped_by=shaped_by, **allowed)


@_layer("QuantizedMatMul", "out min_out max_out", "T1 T2 Toutput Tactivation")
def quantized_matmul(
    a: Tensor[T1],
    b: Tensor[T2],
    min_a: Single,
    max_a: Single,
    min_b: Single,
    max_b: Single,
    /,
    *,
    Toutput: DType = INT32,
    Tactivation: DType = UINT8,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Ranged[Toutput]:
    multiply = partial(matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    return _product(multiply, (a, min_a, max_a), (b, min_b, max_b), Toutput)


@_layer("QuantizedConv2D", "output min_output max_output", "Tinput Tfilter out_type")
def quantized_conv_2d(
    input: Tensor[Tinput],
    filter: Tensor[Tfilter],
    min_input: Single,
    max_input: Single,
    min_filter: Single,
    max_filter: Single,
    /,
    *,
    out_type: DType = INT32,
    strides: tuple[int, ...],
    padding: Padding,
    dilations: tuple[int, ...] = (1, 1, 1, 1),
) -> Ranged[out_type]:
    convolve = partial(conv.conv_2d, strides=strides, padding=padding, dilations=dilations)
    operands = (input, min_input, max_input), (filter, min_filter, max_filter)
    return _product(convolve, *operands, out_type)


@_layer("QuantizedMul", "z min_z max_z", "T1 T2 Toutput")
def quantized_mul(
    x: Tensor[T1],
    y: Tensor[T2],
    min_x: Single,
    max_x: Single,
    min_y: Single,
    max_y: Single,
    /,
    *,
    Toutput: DType = INT32,
) -> Ranged[Toutput]:
    return _product(np.multiply, (x, min_x, max_x), (y, min_y, max_y), Toutput)


@_layer("QuantizedAdd", "z min_z max_z", "T1 T2 Toutput")
def quantized_add(
    x: Tensor[T1],
    y: Tensor[T2],
    min_x: Single,
    max_x: Single,
    min_y: Single,
    max_y: Single,
    /,
    *,
    Toutput: DType = INT32,
) -> Ranged[Toutput]:
    operands, high = _for_sum((x, min_x, max_x), (y, min_y, max_y), headroom=1 << 14)
    terms = []
    for levels, *ends in operands:  # Each step of the levels becomes a whole number of new ones.
        zero, one = _sum_levels(to_floats(np.arange(2, dtype=levels.dtype), *ends), high, Toutput)
        terms.append(zero + levels * (one - zero))
    return np.add(*terms).astype(Toutput), -high, high


@_layer("QuantizedBiasAdd", "output min_out max_out", "T1 T2 out_type")
def quantized_bias_add(
    input: Tensor[T1],
    bias: Tensor[T2],
    min_input: Single,
    max_input: Single,
    min_bias: Single,
    max_bias: Single,
    /,
    *,
    out_type: DType,
) -> Ranged[out_type]:
    check_min_rank(input, 2, "input")
    check_per_channel("bias", bias, input.shape[-1])
    operands, high = _for_sum(
        (input, min_input, max_input), (bias, min_bias, max_bias), headroom=1 << 17
    )
    x, y = (to_levels(to_floats(*operand), -high, high, out_type) for operand in operands)
    return x + y + _sum_levels(np.float32(0), high, out_type).astype(out_type), -high, high


def _declare_clip(name: str, ceiling: float) -> None:
    @_layer(name, "activations min_activations max_activations", "Tinput out_type")
    def clip(
        features: Tensor[Tinput],
        min_features: Single,
        max_features: Single,
        /,
        *,
        out_type: DType = UINT8,
    ) -> Ranged[out_type]:
        if out_type != features.dtype:
            raise invalid("Attr 'out_type' must be the type of the features.")
        low, high = whole_range(min_features, max_features)
        return (
            features.clip(*to_levels(np.array([0, ceiling], FLOAT32), low, high, out_type)),
            low,
            high,
        )


_declare_clip("QuantizedRelu", np.inf)
_declare_clip("QuantizedRelu6", 6)


def _window(*, ksize: tuple[int, ...], strides: tuple[int, ...], padding: Padding) -> None:
    """The attrs of a pool."""


@_layer("QuantizedMaxPool", "output min_output max_output", "T")
def quantized_max_pool(
    input: Tensor[T], min_input: Single, max_input: Single, /, **attrs: Annotated[Any, _window]
) -> Ranged[T]:
    return pooling.max_pool(input, **attrs), *whole_range(min_input, max_input)


@_layer("QuantizedAvgPool", "output min_output max_output", "T")
def quantized_avg_pool(
    input: Tensor[T], min_input: Single, max_input: Single, /, **attrs: Annotated[Any, _window]
) -> Ranged[T]:
    means = pooling.avg_pool(input.astype(FLOAT64), **attrs)
    # A mean is rounded towards zero, so a whole one must not come out a little short.
    return means.round(9).astype(input.dtype), *whole_range(min_input, max_input)


@_layer("QuantizedReshape", WITH_RANGE, "T", shaped_by="shape", Tshape=INDICES)
def quantized_reshape(
    tensor: Tensor[T], shape: Tensor[Tshape], input_min: Single, input_max: Single, /
) -> Ranged[T]:
    return shapes.reshape(tensor, shape), *whole_range(input_min, input_max)


@_layer("QuantizedConcat", WITH_RANGE, "T", shaped_by="concat_dim")
def quantized_concat(
    concat_dim: Tensor[np.int32],
    values: Many[N, T],
    input_mins: Many[N, np.float32],
    input_maxes: Many[N, np.float32],
    /,
) -> Ranged[T]:
    ranges, dtype = [*map(whole_range, input_mins, input_maxes)], values[0].dtype
    low, high = np.min(ranges, initial=0), np.max(ranges)
    if dtype.kind == "i":
        low, high = min(low, -high), max(-low, high)
    parts = [
        part if own == (low, high) else to_levels(to_floats(part, *own), low, high, dtype)
        for part, own in zip(values, ranges, strict=True)
    ]
    return joining.concat_v2(parts, concat_dim), low, high


def _product(multiply: Callable[[Any, Any], Any], a: Operand, b: Operand, dtype: DType) -> Operand:
    """Multiply the levels as counted from zero's. In float64 that is exact, and BLAS can do it."""
    counts, step = [], np.float32(1)
    for levels, *ends in a, b:
        low, high = whole_range(*ends)
        if not low < high:
            raise invalid(f"The range from {low} to {high} is empty.")
        zero = unclipped_levels(np.float32(0), low, high, levels.dtype)
        counts.append(levels.astype(FLOAT64) - zero)
        least, most = finite_range(levels.dtype)
        step *= (high - low) / (most - least)
    low, high = np.array(finite_range(dtype), FLOAT32) * step
    return multiply(*counts).astype(INT64).astype(dtype), low, high


def _for_sum(*given: Operand, headroom: int) -> tuple[list[Operand], Any]:
    """The checked operands, and the end of a range that is so many times as wide as theirs."""
    operands = [(levels, *whole_range(*ends)) for levels, *ends in given]
    return operands, np.abs([ends for _, *ends in operands]).max() * headroom


def _sum_levels(x: Any, high: Any, dtype: DType) -> Any:
    """Levels in a sum's range. Zero lies between two, so the order of this arithmetic counts."""
    count, end = 2.0 ** (8 * dtype.itemsize), np.float64(high)
    scale = count / (2 * end * (count / (count - 1)))
    return (rounded_away(x * scale) + rounded_away(end * scale) + np.iinfo(dtype).min).astype(INT64)
