"""One op each, with its static shape. A node that would change nothing is left out."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from devices.dtypes import INT32, INT64, STRING, DType
from scheduler.tracing.scope import current_scope, refusal
from scheduler.tracing.tensors import constant, emit
from scheduler.tracing.tracer import Dims, Tracer, ValueForm
from scheduler.tracing.views import detached, output_of

# A tracer. To a type checker, what a NumPy function makes of one is an ndarray.
Tensor: TypeAlias = Any
# An int or, where it depends on data, a tracer that acts as a Python int.
Size: TypeAlias = Any

# Only the product of two axes that were both longer than this could wrap around unchecked.
_USUAL_SIZES = 2**31


def scalar(value: Any, dtype: DType) -> Any:
    return constant(np.array(value, dtype))


def integers(values: Any) -> Any:
    """A constant of axes, sizes or positions."""
    array = np.array(values, INT64)
    narrow = array.astype(INT32)
    return constant(narrow if (narrow == array).all() else array)


def counting(count: int) -> Any:
    """The positions up to `count`, from an op, so that a trace does not grow with its arrays."""
    return emit("Range", *(scalar(end, INT64) for end in (0, count, 1)), dims=(count,))


def vector(items: Sequence[Size]) -> Any:
    if not any(isinstance(item, Tracer) for item in items):
        return integers(items)
    parts = [item if isinstance(item, Tracer) else scalar(item, INT64) for item in items]
    return emit("Pack", *parts, dims=(len(parts),))


def known_value(x: Tensor) -> Any:
    """The array that a tracer stands for if it is a constant, or else None."""
    node = current_scope().nodes[output_of(x).node]
    return node.attrs["value"] if node.op == "Const" else None


def size_of(x: Tensor, axis: int) -> Size:
    if x.shape[axis] is not None:
        return x.shape[axis]
    size = detached(emit("Shape", x, dims=(x.ndim,), out_type=INT64)[axis], ValueForm.WEAK)
    size.bound = _USUAL_SIZES
    return size


def sizes_of(x: Tensor, axes: Iterable[int] | None = None) -> list[Size]:
    return [size_of(x, axis) for axis in (range(x.ndim) if axes is None else axes)]


def count_of(x: Tensor, axes: Iterable[int] | None = None) -> Size:
    """How many elements lie along some axes, or along all."""
    if axes is None and not x.is_static:
        return detached(emit("Size", x, dims=(), out_type=INT64), ValueForm.WEAK)
    return product(sizes_of(x, axes))


def product(sizes: Sequence[Size]) -> Size:
    total = sizes[0] if sizes else 1
    for size in sizes[1:]:
        total = total * size
    return total


def shape_vector(x: Tensor) -> Any:
    if x.is_static:
        return integers(x.shape)
    return emit("Shape", x, dims=(None if x.dims is None else x.ndim,), out_type=INT64)


def dims_of(sizes: Iterable[Size]) -> tuple[int | None, ...]:
    return tuple(None if isinstance(size, Tracer) else int(size) for size in sizes)


def broadcast_dims(*shapes: Dims) -> Dims:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    rank = max(map(len, known))
    dims = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in known), strict=True):
        if len(wide := set(sizes) - {1, None}) > 1:
            raise refusal(f"The shapes {' and '.join(map(str, known))} don't broadcast together.")
        dims.append(wide.pop() if wide else None if None in sizes else 1)
    return tuple(dims)


def elementwise(op: str, /, *inputs: Tensor, **attrs: Any) -> Any:
    if len(inputs) == 2 and inputs[0].is_static and inputs[0].dims == inputs[1].dims:
        x, y = inputs
        inputs = (x, value) if (value := _unfilled(y)) is not y else (_unfilled(x), y)
    return emit(op, *inputs, dims=broadcast_dims(*(x.dims for x in inputs)), **attrs)


def _unfilled(x: Tensor) -> Any:
    """The scalar that a tensor is filled with, if it is, which saves making that tensor."""
    node = (scope := current_scope()).nodes[output_of(x).node]
    return Tracer(scope, node.inputs[1], x.dtype, ()) if node.op == "Fill" else x


def stop_gradient(x: Tensor) -> Any:
    return elementwise("StopGradient", x) if current_scope().is_differentiated else x


def required(condition: Any, message: str, x: Tensor) -> Any:
    """`x`, once the run has found that `condition` holds everywhere."""
    inputs = [output_of(condition.all()), output_of(scalar(message.encode(), STRING))]
    check = current_scope().add("Assert", inputs)
    return emit("Identity", x, dims=x.dims, after=[check.name])


def reshape(x: Tensor, sizes: Sequence[Size]) -> Any:
    dims = dims_of(sizes)
    return x if x.is_static and dims == x.dims else emit("Reshape", x, vector(sizes), dims=dims)


def flatten(x: Tensor) -> Any:
    if x.is_static:
        return reshape(x, [count_of(x)])
    if 0 in (x.dims or ()):
        return reshape(x, [0])
    return x if x.dims == (None,) else emit("Reshape", x, integers([-1]), dims=(None,))


def flat_unless_axis(x: Tensor, axis: int | None) -> tuple[Any, int]:
    """An array and an axis of it, where no axis means all the elements, in order."""
    if axis is None or x.dims == ():
        return flatten(x), normalize_axis_index(axis or 0, 1)
    return x, normalize_axis_index(axis, x.ndim)


def transpose(x: Tensor, order: Sequence[int]) -> Any:
    if list(order) == list(range(x.ndim)):
        return x
    return emit("Transpose", x, integers(order), dims=tuple(x.shape[axis] for axis in order))


def broadcast(x: Tensor, sizes: Sequence[Size]) -> Any:
    dims = dims_of(sizes)
    pairs = zip(reversed(x.dims or ()), reversed(dims), strict=False)
    if len(x.dims or ()) > len(dims) or any(
        a not in (1, b, None) and b is not None for a, b in pairs
    ):
        raise refusal(f"An array of shape {x.dims} can't be broadcast to {dims}.")
    return x if x.is_static and dims == x.dims else emit("BroadcastTo", x, vector(sizes), dims=dims)


def broadcast_like(x: Tensor, model: Tensor) -> Any:
    if model.dims is None:
        return emit("BroadcastTo", x, shape_vector(model), dims=None)
    return broadcast(x, sizes_of(model))


def broadcast_together(arrays: Sequence[Tensor]) -> list[Any]:
    dims = broadcast_dims(*(x.shape for x in arrays))
    assert dims is not None
    if None not in dims or len(arrays) == 1:
        return [broadcast(x, dims) if None not in dims else x for x in arrays]
    first, *others = (emit("Shape", x, dims=(x.ndim,), out_type=INT64) for x in arrays)
    for other in others:
        first = emit("BroadcastArgs", first, other, dims=(len(dims),))
    return [emit("BroadcastTo", x, first, dims=dims) for x in arrays]


def broadcast_size(sizes: Sequence[Size]) -> Size:
    """The size that these broadcast to. One that is open may turn out to be 1."""
    if known := [size for size in sizes if not isinstance(size, Tracer) and size != 1]:
        return known[0]
    open_sizes: list[Size] = [size for size in sizes if isinstance(size, Tracer)]
    first, *others = open_sizes or [1]
    for other in others:
        both = emit("BroadcastArgs", vector([first]), vector([other]), dims=(1,))
        first = detached(both[0], ValueForm.WEAK)
    return first


def filled(sizes: Sequence[Size], value: Tensor) -> Any:
    return emit("Fill", vector(sizes), value, dims=dims_of(sizes)) if sizes else value


def filled_like(model: Tensor, value: Tensor) -> Any:
    return value if model.dims == () else emit("Fill", shape_vector(model), value, dims=model.dims)


def gather(x: Tensor, positions: Tensor, axis: int) -> Any:
    """Take positions along an axis. The run refuses one that is negative, or past the end."""
    dims = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return emit("GatherV2", x, positions, integers(axis), dims=dims)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*(slice(None),) * axis, index)
