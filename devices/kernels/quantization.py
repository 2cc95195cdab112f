"""Rounding floats to the values that a quantized model could hold."""

from typing import Annotated, Any, Literal

import numpy as np

from devices.dtypes import FLOATS
from devices.errors import invalid
from devices.kernels import T, Tensor, kernel
from devices.kernels.numerics import finite_range
from devices.kernels.operands import check_min_rank, check_shape, integer, scalar


def _levels(*, num_bits: int = 8, narrow_range: bool = False) -> tuple[int, int]:
    if not 2 <= num_bits <= 16:
        raise invalid(f"Attr 'num_bits' must be from 2 to 16, not {num_bits}.")
    return int(narrow_range), 2**num_bits - 1


Levels = Annotated[Any, _levels]


@kernel("FakeQuantWithMinMaxArgs", outputs="outputs", shaped_by="")
def fake_quant_with_args(
    inputs: Tensor[np.float32], /, *, min: float = -6.0, max: float = 6.0, **attrs: Levels
) -> Tensor[np.float32]:
    if not min < max:
        raise invalid(f"Attr 'min' must be less than 'max', but they are {min} and {max}.")
    return _fake_quant(inputs, np.float32(min), np.float32(max), *_levels(**attrs))


@kernel("FakeQuantWithMinMaxVars", outputs="outputs", shaped_by="")
def fake_quant_with_vars(
    inputs: Tensor[np.float32], min: Tensor[np.float32], max: Tensor[np.float32], /, **attrs: Levels
) -> Tensor[np.float32]:
    low, high = scalar(min, "min"), scalar(max, "max")
    return _fake_quant(inputs, low, high, *_levels(**attrs), divides=True)


@kernel("FakeQuantWithMinMaxVarsPerChannel", outputs="outputs", shaped_by="")
def fake_quant_per_channel(
    inputs: Tensor[np.float32], min: Tensor[np.float32], max: Tensor[np.float32], /, **attrs: Levels
) -> Tensor[np.float32]:
    check_min_rank(inputs, 1, "inputs")
    check_shape(min, inputs.shape[-1:], "min")
    check_shape(max, inputs.shape[-1:], "max")
    return _fake_quant(inputs, min, max, *_levels(**attrs))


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
    if not -1 <= axis < input.ndim:
        raise invalid(f"Attr 'axis' must be -1 or below the rank, {input.ndim}, not {axis}.")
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


def _given_range(x: Any, low: Any, high: Any, axis: int) -> tuple[Any, Any]:
    """The bounds, in a shape that broadcasts against `x`."""
    shape = () if axis < 0 else (x.shape[axis],)
    check_shape(low, shape, "input_min")
    check_shape(high, shape, "input_max")
    if axis >= 0:
        shape += (1,) * (x.ndim - axis - 1)
    elif not low <= high:
        raise invalid(f"The range from {low} to {high} is empty.")
    return low.reshape(shape), high.reshape(shape)


def _fake_quant(
    x: Any, low: Any, high: Any, least: int, most: int, *, divides: bool = False
) -> Any:
    """Round to equal steps over the range, once that is nudged to have a step at zero.

    One of TensorFlow's ops `divides` by the step and the others don't, which decides ties.
    """
    step, scale = (high - low) / (most - least), (most - least) / (high - low)
    zero = np.floor(np.minimum(np.maximum(least - low / step, least), most) + 0.5)
    start, end = (least - zero) * step, (most - zero) * step
    shifted = np.maximum(np.minimum(x, end), start) - start
    levels = shifted / step if divides else shifted * scale
    rounded = np.floor(levels - np.floor(0.5 - start * scale) + 0.5) * step
    is_unset = (low == 0) & (high == 0)  # A range is so until training has seen some data.
    return np.where(is_unset, 0, rounded) if is_unset.any() else rounded
