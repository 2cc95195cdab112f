"""Which nodes a GPU can compute, and with what.

An op that is declared with `gpu=` runs its usual kernel, whose NumPy calls dispatch to CuPy. Those
below are for the ops whose usual kernel mixes in host arrays, reads a value, or passes an argument
that CuPy lacks. No input on the card is empty, and an output may be a host array.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from devices.dtypes import INT64, VARIANT, DType
from devices.gpu import windows
from devices.gpu.stream import DTYPES, Stream
from devices.kernels import Op, activations, joining, logic, trie
from devices.kernels.constants import loose_scalar
from devices.kernels.list_conversions import list_stack
from devices.kernels.lists import TensorList
from devices.kernels.numerics import halves_in_float32, widened
from devices.kernels.operands import (
    along,
    check_indices,
    check_min_rank,
    check_same_shape,
    checked_axis,
    integer,
    integers,
    margins,
    scalar,
)
from devices.kernels.padding import frame
from devices.kernels.reductions import distinct_axes
from devices.shapes import checked_shape

Kernel = Callable[..., Any]


def can_compute(
    op: Op, attrs: Mapping[str, Any], inputs: Sequence[DType], outputs: Sequence[DType]
) -> bool:
    """Whether a GPU has a kernel for this op, where `inputs` are the dtypes of its operands."""
    if not (op.gpu_dtypes and op.gpu_dtypes.issuperset(inputs)):
        return False
    if not all(dtype in DTYPES or dtype == VARIANT for dtype in (*inputs, *outputs)):
        return False
    match op.name:
        case "Cast":
            return not attrs["Truncate"]
        case "GatherV2":
            return not attrs["batch_dims"]
        case "Einsum":  # To fill a diagonal, it would write through a view.
            labels = attrs["equation"].partition("->")[2].replace("...", "")
            return len(set(labels)) == len(labels)
    return True


def kernel_for(op: Op, stream: Stream) -> Kernel:
    if op.name == "GatherV2":
        return lambda *inputs: _gather(stream, *inputs)
    return OWN_KERNELS.get(op.name, op.run)


def _special(name: str) -> Kernel:
    return halves_in_float32(lambda x: getattr(import_module("cupyx.scipy.special"), name)(x))


def _relu(x: Any) -> Any:
    return np.maximum(x, 0)


def _leaky_relu(x: Any, *, alpha: float = activations.DEFAULT_SLOPE) -> Any:
    return np.where(x > 0, x, x * alpha)


def _elu(x: Any) -> Any:
    return np.where(x > 0, x, np.expm1(x))


def _selu(x: Any) -> Any:
    return np.where(x > 0, activations.SELU_SCALE * x, activations.SELU_SCALED_ALPHA * np.expm1(x))


def _below_maximum(logits: Any) -> Any:
    check_min_rank(logits, 1, "logits")
    return logits - logits.max(axis=-1, keepdims=True)


def _softmax(logits: Any) -> Any:
    weights = np.exp(_below_maximum(logits))
    return weights / weights.sum(axis=-1, keepdims=True)


def _log_softmax(logits: Any) -> Any:
    shifted = _below_maximum(logits)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _select(condition: Any, t: Any, e: Any) -> Any:
    if condition.ndim:
        return logic.select(condition, t, e)
    check_same_shape(t, e)
    return np.where(condition, t, e)


def _reduction(method: str) -> Kernel:
    def reduce(x: Any, indices: Any, *, keep_dims: bool = False) -> Any:
        if not (axes := distinct_axes(tuple(indices.ravel().tolist()), x.ndim)):
            return x
        result = getattr(widened(x), method)(axis=axes, keepdims=keep_dims)
        return result.astype(x.dtype, copy=False)

    return reduce


def _search(method: str, worst: float) -> Kernel:
    def find(x: Any, dimension: Any, *, output_type: DType = INT64) -> Any:
        axis = checked_axis(integer(dimension, "dimension"), x.ndim)
        if x.dtype.kind == "f":  # TensorFlow passes over a NaN.
            x = np.where(np.isnan(x), worst, widened(x))
        return getattr(x, method)(axis=axis).astype(output_type, copy=False)

    return find


def _cumsum(x: Any, axis: Any, *, exclusive: bool = False, reverse: bool = False) -> Any:
    dim = checked_axis(integer(axis, "axis"), x.ndim)
    direction = along(dim, slice(None, None, -1 if reverse else 1))
    sums = widened(x)[direction].cumsum(axis=dim).astype(x.dtype, copy=False)
    if exclusive:
        inclusive, sums = sums, np.zeros_like(sums)
        sums[along(dim, slice(1, None))] = inclusive[along(dim, slice(-1))]
    return sums[direction]


def _fill(dims: Any, value: Any) -> Any:
    sizes = integers(dims, "dims") if dims.ndim else [int(dims)]
    value = loose_scalar(value, "value")
    output = np.empty_like(value, order="C", shape=checked_shape(sizes, value.dtype))
    output[...] = value
    return output


def _pad(x: Any, paddings: Any, value: Any = None) -> Any:
    sizes, inside = frame(x.shape, margins(paddings, x.ndim, "paddings"))
    output = np.empty_like(x, order="C", shape=checked_shape(sizes, x.dtype))
    output[...] = 0 if value is None else scalar(value, "constant_values")
    output[inside] = x
    return output


def _pack(values: Sequence[Any], *, axis: int = 0) -> Any:
    for value in values:
        check_same_shape(values[0], value)
    axis = checked_axis(axis, values[0].ndim + 1)
    return np.concatenate([value[along(axis, None)] for value in values], axis)


def _tile(x: Any, multiples: Any) -> Any:
    counts, shape = joining.tiling(x, multiples)
    for axis, count in enumerate(counts):  # Not `repeat`, which may launch a kernel for each row.
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = np.broadcast_to(x[along(axis, None)], (*before, count, size, *after))
            x = copies.reshape(*before, count * size, *after)
    return x.reshape(shape)


def _gather(stream: Stream, params: Any, indices: Any, axis: Any) -> Any:
    dim = checked_axis(integer(axis, "axis"), params.ndim)
    sizes = params.shape[:dim] + indices.shape + params.shape[dim + 1 :]
    shape = checked_shape(sizes, params.dtype)
    if 0 in shape:
        return np.empty(shape, params.dtype)
    check_indices(indices, params.shape[dim], "indices")  # CuPy would wrap them around.
    positions = stream.upload(indices).astype(INT64, copy=False).ravel()
    return params.take(positions, axis=dim).reshape(shape)


def _list_stack(tensors: TensorList, element_shape: Any, **attrs: Any) -> Any:
    rows = trie.flatten(tensors.elements)
    if 0 < len(rows) < tensors.length:
        zero = np.zeros_like(next(iter(rows.values())))
        checked_shape((tensors.length, *zero.shape), zero.dtype)
        every_row = trie.build((row, rows.get(row, zero)) for row in range(tensors.length))
        tensors = tensors.holding(tensors.length, every_row)
    return list_stack(tensors, element_shape, **attrs)


OWN_KERNELS: dict[str, Kernel] = {
    "Erf": _special("erf"),
    "Erfc": _special("erfc"),
    "Rsqrt": halves_in_float32(lambda x: 1 / np.sqrt(x)),
    "Sigmoid": halves_in_float32(lambda x: 1 / (1 + np.exp(-x))),
    "Relu": _relu,
    "Relu6": lambda x: np.minimum(_relu(x), 6),
    "LeakyRelu": _leaky_relu,
    "Elu": halves_in_float32(_elu),
    "Selu": halves_in_float32(_selu),
    "Softplus": halves_in_float32(lambda x: _relu(x) + np.log1p(np.exp(-abs(x)))),
    "Softsign": halves_in_float32(lambda x: x / (abs(x) + 1)),
    "Softmax": halves_in_float32(_softmax),
    "LogSoftmax": halves_in_float32(_log_softmax),
    "Select": _select,
    "SelectV2": np.where,
    "Sum": _reduction("sum"),
    "Prod": _reduction("prod"),
    "Mean": _reduction("mean"),
    "Max": _reduction("max"),
    "Min": _reduction("min"),
    "All": _reduction("all"),
    "Any": _reduction("any"),
    "ArgMax": _search("argmax", worst=-math.inf),
    "ArgMin": _search("argmin", worst=math.inf),
    "Cumsum": _cumsum,
    "ZerosLike": np.zeros_like,
    "OnesLike": np.ones_like,
    "Fill": _fill,
    "Pad": _pad,
    "PadV2": _pad,
    "Pack": _pack,
    "Tile": _tile,
    "TensorListStack": _list_stack,
    "Conv2D": windows.conv_2d,
    "DepthwiseConv2dNative": windows.depthwise_conv_2d,
    "MaxPool": windows.max_pool,
    "AvgPool": windows.avg_pool,
}
