"""Rounding floats to the values that a quantized model could hold."""

from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from devices.dtypes import FLOATS
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.numerics import finite_range
from devices.kernels.operands import check_min_rank, check_same_shape, check_shape, integer, scalar


def _levels(*, num_bits: int = 8, narrow_range: bool = False) -> tuple[int, int]:
    if not 2 <= num_bits <= 16:
        raise invalid(f"Attr 'num_bits' must be from 2 to 16, not {num_bits}.")
    return int(narrow_range), 2**num_bits - 1


Levels = Annotated[Any, _levels]
Single: TypeAlias = Tensor[np.float32]

_BACKPROPS = "backprops_wrt_input backprop_wrt_min backprop_wrt_max"


@kernel("FakeQuantWithMinMaxArgs", outputs="outputs", shaped_by="")
def fake_quant_with_args(
    inputs: Single, /, *, min: float = -6.0, max: float = 6.0, **attrs: Levels
) -> Single:
    return _fake_quant(inputs, *_range_in_attrs(min, max), *_levels(**attrs))


@kernel("FakeQuantWithMinMaxArgsGradient", outputs="backprops", shaped_by="")
def fake_quant_with_args_gradient(
    gradients: Single, inputs: Single, /, *, min: float = -6.0, max: float = 6.0, **attrs: Levels
) -> Single:
    return _fake_quant_gradients(gradients, inputs, *_range_in_attrs(min, max), **attrs)[0]


@kernel("FakeQuantWithMinMaxVars", outputs="outputs", shaped_by="")
def fake_quant_with_vars(inputs: Single, min: Single, max: Single, /, **attrs: Levels) -> Single:
    low, high = scalar(min, "min"), scalar(max, "max")
    return _fake_quant(inputs, low, high, *_levels(**attrs), divides=True)


@kernel("FakeQuantWithMinMaxVarsPerChannel", outputs="outputs", shaped_by="")
def fake_quant_per_channel(inputs: Single, min: Single, max: Single, /, **attrs: Levels) -> Single:
    _check_channel_ranges(inputs, min, max)
    return _fake_quant(inputs, min, max, *_levels(**attrs))


@kernel("FakeQuantWithMinMaxVarsGradient", outputs=_BACKPROPS, shaped_by="")
def fake_quant_with_vars_gradient(
    gradients: Single, inputs: Single, min: Single, max: Single, /, **attrs: Levels
) -> tuple[Single, Single, Single]:
    return _fake_quant_gradients(gradients, inputs, scalar(min, "min"), scalar(max, "max"), **attrs)


@kernel("FakeQuantWithMinMaxVarsPerChannelGradient", outputs=_BACKPROPS, shaped_by="")
def fake_quant_per_channel_gradient(
    gradients: Single, inputs: Single, min: Single, max: Single, /, **attrs: Levels
) -> tuple[Single, Single, Single]:
    _check_channel_ranges(inputs, min, max)
    return _fake_quant_gradients(gradients, inputs, min, max, **attrs)


@kernel("QuantizeAndDequantizeV2", shaped_by="", T=FLOATS)
@kernel("QuantizeAndDequantizeV4", shaped_by="", T=FLOATS)
def quantize_and_dequantize(
    input: Tensor[T],
    input_min: Tensor[T],
    input_max: Tensor[T],
    /,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor[T]:
    if not 0 < num_bits < 63 - signed_input:
        raise invalid(f"Cannot quantize to {num_bits} bits.")
    check_axis(input, axis)
    if range_given:
        low, high = _given_range(input, input_min, input_max, axis)
    elif input.size:
        others = tuple(dim for dim in range(input.ndim) if dim != axis)
        low, high = input.min(others, keepdims=True), input.max(others, keepdims=True)
    else:
        return input

    count = 2 ** (num_bits - signed_input)
    levels = [narrow_range - count if signed_input else 0, count - 1]
    least, most = np.array(levels, float).astype(input.dtype)
    # Zero stays a level, so the end that needs the coarser steps decides them.
    no_limit = finite_range(input.dtype)[1]
    by_low = np.where(least * low > 0, least / low, no_limit)
    by_high = np.where(most * high > 0, most / high, no_limit)
    low_decides = by_low < by_high
    step = np.where(low_decides, low / least, high / most)
    if range_given:
        input = np.minimum(input, np.where(low_decides, most * step, high))
        input = np.maximum(input, np.where(low_decides, low, least * step))
    scaled = input * np.minimum(by_low, by_high)
    half = input.dtype.type(0.5)
    return (np.floor(scaled + half) if round_mode == "HALF_UP" else np.rint(scaled)) * step


@kernel("QuantizeAndDequantizeV3", shaped_by="", T=FLOATS)
def quantize_and_dequantize_v3(
    input: Tensor[T],
    input_min: Tensor[T],
    input_max: Tensor[T],
    num_bits: Tensor[np.int32],
    /,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor[T]:
    return quantize_and_dequantize(
        input,
        input_min,
        input_max,
        signed_input=signed_input,
        num_bits=integer(num_bits, "num_bits"),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@kernel("QuantizeAndDequantize", shaped_by="", T=FLOATS)
def quantize_and_dequantize_v1(
    input: Tensor[T],
    /,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    input_min: float = 0.0,
    input_max: float = 0.0,
) -> Tensor[T]:
    low, high = np.array([input_min, input_max]).astype(input.dtype)
    return quantize_and_dequantize(
        input, low, high, signed_input=signed_input, num_bits=num_bits, range_given=range_given
    )


@kernel(
    "QuantizeAndDequantizeV4Grad",
    outputs="input_backprop input_min_backprop input_max_backprop",
    shaped_by="",
    T=FLOATS,
)
def quantize_and_dequantize_grad(
    gradients: Tensor[T],
    input: Tensor[T],
    input_min: Tensor[T],
    input_max: Tensor[T],
    /,
    *,
    axis: int = -1,
) -> tuple[Tensor[T], Tensor[T], Tensor[T]]:
    check_same_shape(gradients, input)
    low = per_slice(input_min, input, axis, "input_min")
    high = per_slice(input_max, input, axis, "input_max")
    unmoved = np.zeros_like(input_min)
    return gradients * ((input >= low) & (input <= high)), unmoved, unmoved


def check_axis(x: Any, axis: int) -> None:
    if not -1 <= axis < x.ndim:
        raise invalid(f"The axis must be -1 or below the rank, {x.ndim}, not {axis}.")


def per_slice(values: Any, x: Any, axis: int, name: str) -> Any:
    """Make a value for each slice along an axis broadcast against `x`. With -1, one serves all."""
    check_axis(x, axis)
    if axis < 0:
        return scalar(values, name)
    check_shape(values, (x.shape[axis],), name)
    return values.reshape(len(values), *(1,) * (x.ndim - axis - 1))


def _given_range(x: Any, low: Any, high: Any, axis: int) -> tuple[Any, Any]:
    low, high = per_slice(low, x, axis, "input_min"), per_slice(high, x, axis, "input_max")
    if axis < 0 and not low <= high:
        raise invalid(f"The range from {low} to {high} is empty.")
    return low, high


def _range_in_attrs(low: float, high: float) -> tuple[Any, Any]:
    if not low < high:
        raise invalid(f"Attr 'min' must be less than 'max', but they are {low} and {high}.")
    return np.float32(low), np.float32(high)


def _check_channel_ranges(inputs: Any, low: Any, high: Any) -> None:
    check_min_rank(inputs, 1, "inputs")
    check_shape(low, inputs.shape[-1:], "min")
    check_shape(high, inputs.shape[-1:], "max")


def _nudged(low: Any, high: Any, least: int, most: int) -> tuple[Any, Any, Any]:
    """The start, the end and the step of a range, once it is moved to have a level at zero."""
    step = (high - low) / (most - least)
    zero = np.floor(np.minimum(np.maximum(least - low / step, least), most) + 0.5)
    return (least - zero) * step, (most - zero) * step, step


def _fake_quant_gradients(dy: Any, x: Any, low: Any, high: Any, **attrs: Any) -> tuple[Any, ...]:
    """Each gradient goes to its input, or else to the end of the range that clipped it."""
    check_same_shape(dy, x)
    start, end, _ = _nudged(low, high, *_levels(**attrs))
    passes = ((x >= start) & (x <= end)) | ((low == 0) & (high == 0))
    axes = tuple(range(x.ndim - low.ndim))
    return dy * passes, np.sum(dy * (x < start), axes), np.sum(dy * (x > end), axes)


def _fake_quant(
    x: Any, low: Any, high: Any, least: int, most: int, *, divides: bool = False
) -> Any:
    """Round to equal steps over the range, once that is nudged to have a step at zero.

    One of TensorFlow's ops `divides` by the step and the others don't, which decides ties.
    """
    start, end, step = _nudged(low, high, least, most)
    scale = (most - least) / (high - low)
    shifted = np.maximum(np.minimum(x, end), start) - start
    levels = shifted / step if divides else shifted * scale
    rounded = np.floor(levels - np.floor(0.5 - start * scale) + 0.5) * step
    is_unset = (low == 0) & (high == 0)  # A range is so until training has seen some data.
    return np.where(is_unset, 0, rounded) if is_unset.any() else rounded
