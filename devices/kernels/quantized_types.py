"""Conversions between floats and quantized integers, such as the weights of an 8-bit model.

A range of floats, from `low` to `high`, says what the integers stand for. The arithmetic is in
float32 and in TensorFlow's order, since its rounding picks the levels.
"""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np

from devices.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT64, QUANTIZED, UINT8, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.numerics import finite_range, rounded_away
from devices.kernels.quantization import Single, per_slice
from devices.kernels.type_attrs import Tin, Tout, dtype, out_type

Tinput = TypeVar("Tinput")

Mode: TypeAlias = Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"]

WITH_RANGE = "output output_min output_max"
_FRACTION_BITS = 16  # Of the fixed-point numbers in which 32 bits are narrowed to 8.


@kernel("Dequantize", Trait.QUANTIZED, shaped_by="", T=QUANTIZED, dtype={FLOAT32, BFLOAT16})
def dequantize(
    input: Tensor[T],
    min_range: Single,
    max_range: Single,
    /,
    *,
    mode: Mode = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: DType = FLOAT32,
) -> Tensor[dtype]:
    low, high = _ranges(min_range, max_range, input, axis)
    least, most = _levels(input.dtype)
    if mode == "MIN_FIRST":
        values = to_floats(input, low, high)
    elif mode == "MIN_COMBINED":
        values = (input.astype(FLOAT32) - least) * ((high - low) / (most - least)) + low
    else:
        step = np.maximum(low / (least + narrow_range), high / most) if least else high / most
        values = input.astype(FLOAT32) * step
    return values.astype(dtype, copy=False)


@kernel("QuantizeV2", Trait.QUANTIZED, outputs=WITH_RANGE, shaped_by="", T=QUANTIZED)
def quantize(
    input: Single,
    min_range: Single,
    max_range: Single,
    /,
    *,
    T: DType,
    mode: Mode = "MIN_COMBINED",
    round_mode: Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"] = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> tuple[Tensor[T], Single, Single]:
    low, high = _ranges(min_range, max_range, input, axis)
    if (high < low).any():
        raise invalid("Input 'max_range' must not be less than 'min_range'.")
    if round_mode == "HALF_TO_EVEN" and mode != "SCALED":
        raise invalid(f"Only the mode SCALED can round HALF_TO_EVEN, and not {mode}.")
    # The range is widened to hold zero, and not to be empty.
    least_width = np.maximum(np.maximum(abs(low), abs(high)), 1) * ensure_minimum_range
    low = np.minimum(low, 0)
    high = np.maximum(np.maximum(high, low + least_width), 0)
    least, most = _levels(T)
    if mode == "MIN_FIRST":
        output = to_levels(input, low, high, T)
    elif mode == "MIN_COMBINED":
        scaled = (input.clip(low, high) - low) * ((most - least) / (high - low))
        output = _saturated(rounded_away(scaled + least) if least else np.floor(scaled + 0.5), T)
    else:
        least, no_limit = least + narrow_range, finite_range(FLOAT32)[1]
        by_low = np.where(least * low > 0, least / low, no_limit)
        scale = np.minimum(by_low, np.where(high > 0, most / high, no_limit))
        low, high = least / scale, most / scale
        rounded = np.rint if round_mode == "HALF_TO_EVEN" else rounded_away
        output = _saturated(rounded(input.clip(low, high) * scale), T)
    shape = () if axis < 0 else min_range.shape
    return output, low.reshape(shape), high.reshape(shape)


@kernel(
    "RequantizationRange",
    Trait.QUANTIZED,
    outputs="output_min output_max",
    shaped_by="",
    Tinput=QUANTIZED,
)
def requantization_range(
    input: Tensor[Tinput], input_min: Single, input_max: Single, /
) -> tuple[Single, Single]:
    """The range that the values really take, with zero in it or below it."""
    least, most = finite_range(input.dtype)
    used = np.array([input.min(initial=most), input.max(initial=least)], FLOAT64)
    low, high = whole_range(input_min, input_max)
    step = float(high - low) / (most - least)
    start = rounded_away(low / np.float32(step)) * np.float32(step) if step else low
    low, high = (start + (used - least) * step).astype(FLOAT32)
    return np.minimum(low, 0), high


@kernel(
    "Requantize",
    Trait.QUANTIZED,
    outputs=WITH_RANGE,
    shaped_by="",
    Tinput=QUANTIZED,
    out_type=QUANTIZED,
)
def requantize(
    input: Tensor[Tinput],
    input_min: Single,
    input_max: Single,
    requested_output_min: Single,
    requested_output_max: Single,
    /,
    *,
    out_type: DType,
) -> tuple[Tensor[out_type], Single, Single]:
    low, high = whole_range(input_min, input_max)
    start, end = whole_range(requested_output_min, requested_output_max)
    if not (start <= 0 and start <= end):
        raise invalid(f"The range from {start} to {end} must not be empty, or start above zero.")
    width, unit = float(end - start), 1 << _FRACTION_BITS
    if input.itemsize < 4 or out_type != UINT8 or not width:
        return to_levels(to_floats(input, low, high), start, end, out_type), start, end
    scale = np.float64(255 * unit * float(high - low) / width).astype(INT64)
    middle = ((low + high) / 2 * np.float32(255 / width) * unit).astype(INT64)
    offset = middle - rounded_away(np.float64(unit * 255 * float(start) / width)).astype(INT64)
    fixed = (input.astype(INT64) * scale >> 32) + (offset + unit // 2)
    return _saturated(fixed >> _FRACTION_BITS, out_type), start, end


@kernel(
    "QuantizeDownAndShrinkRange",
    Trait.QUANTIZED,
    outputs=WITH_RANGE,
    shaped_by="",
    Tinput=QUANTIZED,
    out_type=QUANTIZED,
)
def quantize_down_and_shrink_range(
    input: Tensor[Tinput], input_min: Single, input_max: Single, /, *, out_type: DType
) -> tuple[Tensor[out_type], Single, Single]:
    used = requantization_range(input, input_min, input_max)
    return requantize(input, input_min, input_max, *used, out_type=out_type)


def _uniform(
    x: Any,
    scales: Any,
    zero_points: Any,
    *,
    quantization_axis: int = -1,
    quantization_min_val: int,
    quantization_max_val: int,
) -> tuple[Any, Any]:
    """The scales and the zero points, in a shape that broadcasts against `x`."""
    if not (scales > 0).all():
        raise invalid("Input 'scales' must be positive.")
    axis = quantization_axis
    return per_slice(scales, x, axis, "scales"), per_slice(zero_points, x, axis, "zero_points")


Uniform = Annotated[Any, _uniform]


@kernel("UniformQuantize", Trait.QUANTIZED, shaped_by="", Tin={FLOAT32}, Tout=QUANTIZED)
def uniform_quantize(
    input: Tensor[Tin],
    scales: Single,
    zero_points: Tensor[np.int32],
    /,
    *,
    Tout: DType,
    **attrs: Uniform,
) -> Tensor[Tout]:
    scale, zero = _uniform(input, scales, zero_points, **attrs)
    levels = np.floor(input * (1 / scale) + 0.5).astype(FLOAT64) + zero
    return _saturated(
        levels.clip(attrs["quantization_min_val"], attrs["quantization_max_val"]), Tout
    )


@kernel("UniformDequantize", Trait.QUANTIZED, shaped_by="", Tin=QUANTIZED, Tout={FLOAT32})
def uniform_dequantize(
    input: Tensor[Tin], scales: Single, zero_points: Tensor[np.int32], /, **attrs: Uniform
) -> Tensor[Tout]:
    scale, zero = _uniform(input, scales, zero_points, **attrs)
    return (input - zero).astype(FLOAT32) * scale


def to_floats(levels: Any, low: Any, high: Any) -> Any:
    """Dequantize in the mode MIN_FIRST, in which the range is moved to have a level at zero."""
    least, most = finite_range(levels.dtype)
    step = ((high - low).astype(FLOAT64) / (most - least)).astype(FLOAT32)
    start = np.where(low == high, low, rounded_away(low / step) * step)
    return (start - np.float32(least) * step) + levels.astype(FLOAT32) * step


def to_levels(x: Any, low: Any, high: Any, dtype: DType) -> Any:
    """The inverse of `to_floats`."""
    return _saturated(unclipped_levels(x, low, high, dtype), dtype)


def unclipped_levels(x: Any, low: Any, high: Any, dtype: DType) -> Any:
    least, most = finite_range(dtype)
    scale = np.where(low == high, 0, (most - least) / (high - low).astype(FLOAT64)).astype(FLOAT32)
    return rounded_away(x * scale) - (rounded_away(low * scale) - np.float32(least))


def whole_range(low: Any, high: Any) -> tuple[Any, Any]:
    """The ends of a range that serves a whole tensor. Old graphs give them as vectors of one."""
    if low.size != 1 or high.size != 1:
        raise invalid(f"A range must be two numbers, not {low.size} and {high.size}.")
    return low.reshape(())[()], high.reshape(())[()]


def _ranges(low: Any, high: Any, x: Any, axis: int) -> tuple[Any, Any]:
    if axis == -1:
        return whole_range(low, high)
    return per_slice(low, x, axis, "min_range"), per_slice(high, x, axis, "max_range")


def _levels(dtype: DType) -> tuple[Any, Any]:
    least, most = finite_range(dtype)
    return np.float32(least), np.float32(most)


def _saturated(levels: Any, dtype: DType) -> Any:
    # A float32 can't hold the greatest int32.
    exact = levels.astype(FLOAT64) if dtype.itemsize == 4 else levels
    return exact.clip(*finite_range(dtype)).astype(dtype)
