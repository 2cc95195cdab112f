"""Ops that read or write the places that a tensor of indices names."""

import math
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, FLOATS, INDICES, INT8, NUMBERS, REALS, UINT8, UINT16, DType
from devices.errors import invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.operands import (
    POSITIONS,
    Ints,
    along,
    check_indices,
    check_min_rank,
    check_shape,
    checked_axis,
    filled,
    integer,
    per_axis,
    scalar,
    zeros,
)
from devices.kernels.type_attrs import Taxis, Tindices
from devices.shapes import checked_shape

TI = TypeVar("TI")
Tparams = TypeVar("Tparams")

BadIndices: TypeAlias = Literal["", "DEFAULT", "ERROR", "IGNORE"]


# TensorFlow's scatters take an update only if it compares greater, or less, so never a NaN.
NAN_COUNTS_AS: dict[np.ufunc | None, float] = {np.maximum: -np.inf, np.minimum: np.inf}


@kernel(
    "GatherV2",
    Trait.MAY_FAIL,
    shaped_by="axis",
    Tparams=ARRAYS,
    Tindices=POSITIONS,
    Taxis=INDICES,
    gpu=ARRAYS,
    on_host="indices",
)
def gather_v2(
    params: Tensor[Tparams],
    indices: Tensor[Tindices],
    axis: Tensor[Taxis],
    /,
    *,
    batch_dims: int = 0,
) -> Tensor[Tparams]:
    dim = checked_axis(integer(axis, "axis"), params.ndim)
    if params.ndim == indices.ndim == 1 and not batch_dims and len(indices) <= len(params):
        check_indices(indices, len(params), "indices")  # It is the usual case, and can't be large.
        return _take(params, indices, 0)
    batch = _batch_shape(params, indices, dim, batch_dims) if batch_dims else ()
    before, after = params.shape[:dim], params.shape[dim + 1 :]
    shape = checked_shape(before + indices.shape[len(batch) :] + after, params.dtype)
    if 0 in shape:
        return np.empty(shape, params.dtype)
    check_indices(indices, params.shape[dim], "indices")
    if not batch:
        return _take(params, indices.ravel(), dim).reshape(shape)
    count = math.prod(batch)
    tables = params.reshape(count, -1, params.shape[dim], math.prod(after))
    table, row = np.arange(count)[:, None, None], np.arange(tables.shape[1])[:, None]
    return tables[table, row, indices.reshape(count, 1, -1)].reshape(shape)


def _batch_shape(params: Any, indices: Any, axis: int, batch_dims: int) -> Ints:
    batch: Ints = indices.shape[:batch_dims]
    if abs(batch_dims) > indices.ndim or len(batch) > axis:
        raise invalid(
            f"Attr 'batch_dims' is {batch_dims}, but the batch must lie within the indices' "
            f"{indices.ndim} axes, and before axis {axis}."
        )
    if params.shape[: len(batch)] != batch:
        raise invalid(
            f"The shape of 'params', {list(params.shape)}, must start with the batch shape of "
            f"'indices', {list(batch)}."
        )
    return batch


def _take(params: Any, positions: Any, axis: int) -> Any:
    # `take` is the quicker, but would first copy all of a tensor that is not contiguous.
    if params.flags.c_contiguous:
        return params.take(positions, axis)
    return params[along(axis, positions)]


@kernel("Gather", shaped_by="", Tparams=ARRAYS, Tindices=INDICES)
def gather(
    params: Tensor[Tparams], indices: Tensor[Tindices], /, *, validate_indices: bool = True
) -> Tensor[Tparams]:
    return gather_v2(params, indices, np.int32(0))


@kernel("GatherNd", Trait.MAY_FAIL, shaped_by="", Tparams=ARRAYS, Tindices=POSITIONS)
def gather_nd(
    params: Tensor[Tparams], indices: Tensor[Tindices], /, *, bad_indices_policy: BadIndices = ""
) -> Tensor[Tparams]:
    check_min_rank(params, 1, "params")
    check_min_rank(indices, 1, "indices")
    outer, depth = indices.shape[:-1], indices.shape[-1]
    if depth > params.ndim:
        raise invalid(f"Cannot index {depth} axes of a tensor of shape {list(params.shape)}.")
    inner = params.shape[depth:]
    shape = checked_shape(outer + inner, params.dtype)
    if 0 in outer:
        return np.empty(shape, params.dtype)
    if not params.size:
        raise invalid(f"Cannot gather from an empty tensor, of shape {list(params.shape)}.")
    if not depth:
        return np.broadcast_to(params, shape).copy()
    points, slices = indices.reshape(-1, depth), params.reshape(-1, *inner)
    if bad_indices_policy == "IGNORE":
        good = _within(points, params.shape)
        output = zeros((len(points), *inner), params.dtype)
        output[good] = slices[_positions(points[good], params.shape)]
        return output.reshape(shape)
    return slices.take(_positions(points, params.shape), 0).reshape(shape)


def _within(points: Any, shape: Ints) -> Any:
    """A mask of the rows of a matrix of leading coordinates that lie within `shape`."""
    return ((points >= 0) & (points < shape[: points.shape[1]])).all(axis=1)


def _positions(points: Any, shape: Ints) -> Any:
    """Where each point lies once the axes that it indexes are flattened into one."""
    try:
        return np.ravel_multi_index(tuple(points.T), shape[: points.shape[1]])
    except ValueError:
        point = points[_within(points, shape).argmin()]
        raise invalid(f"The index {point.tolist()} is outside the shape {list(shape)}.") from None


def scatter_nd_into(
    target: Any,
    indices: Any,
    updates: Any,
    combine: np.ufunc | None,
    bad_indices_policy: BadIndices = "",
) -> None:
    """Merge `updates` into `target`, in order, with a ufunc or else by overwriting.

    The last axis of `indices` holds coordinates, except that a vector lists places on the first
    axis. If anything is amiss, `target` is left as it was.
    """
    check_min_rank(target, 1, "tensor")
    if not indices.size and not updates.size:
        return
    outer = indices.shape[:-1] if indices.ndim > 1 else (indices.size,)
    depth = indices.shape[-1] if indices.ndim > 1 else 1
    inner = target.shape[depth:]
    if not 1 <= depth <= target.ndim or not target.size or updates.shape != outer + inner:
        raise invalid(
            f"Indices of shape {list(indices.shape)} and updates of shape {list(updates.shape)} "
            f"do not fit a tensor of shape {list(target.shape)}."
        )
    points, rows = indices.reshape(-1, depth), updates.reshape(-1, *inner)
    if bad_indices_policy == "IGNORE":
        good = _within(points, target.shape)
        points, rows = points[good], rows[good]
    positions = _positions(points, target.shape)
    if combine in NAN_COUNTS_AS and rows.dtype in FLOATS:
        rows = np.where(np.isnan(rows), rows.dtype.type(NAN_COUNTS_AS[combine]), rows)
    if combine is None:
        target[tuple(points.T)] = rows
    elif target.flags.c_contiguous:
        # `ufunc.at` is several times as quick on vectors as on anything else.
        width = math.prod(inner)
        elements = positions[:, None] * width + np.arange(width)
        combine.at(target.reshape(-1), elements.ravel(), rows.ravel())
    else:
        combine.at(target, tuple(points.T), rows)


@kernel("ScatterNd", shaped_by="shape", T=ARRAYS, Tindices=POSITIONS)
def scatter_nd(
    indices: Tensor[Tindices],
    updates: Tensor[T],
    shape: Tensor[Tindices],
    /,
    *,
    bad_indices_policy: BadIndices = "",
) -> Tensor[T]:
    output = zeros(per_axis(shape, "shape"), updates.dtype)
    _check_update_shape(output.shape, indices, updates)
    scatter_nd_into(output, indices, updates, np.add, bad_indices_policy)
    return output


def _declare_tensor_scatter(name: str, combine: np.ufunc | None, dtypes: frozenset[DType]) -> None:
    @kernel(name, Trait.MAY_FAIL, shaped_by="", T=dtypes, Tindices=POSITIONS | {UINT16})
    def tensor_scatter(
        tensor: Tensor[T],
        indices: Tensor[Tindices],
        updates: Tensor[T],
        /,
        *,
        bad_indices_policy: BadIndices = "",
    ) -> Tensor[T]:
        _check_update_shape(tensor.shape, indices, updates)
        output = tensor.copy()
        scatter_nd_into(output, indices, updates, combine, bad_indices_policy)
        return output


_declare_tensor_scatter("TensorScatterUpdate", None, ARRAYS)
_declare_tensor_scatter("TensorScatterAdd", np.add, NUMBERS)
_declare_tensor_scatter("TensorScatterSub", np.subtract, NUMBERS)
_declare_tensor_scatter("TensorScatterMax", np.maximum, REALS)
_declare_tensor_scatter("TensorScatterMin", np.minimum, REALS)


def _check_update_shape(shape: Ints, indices: Any, updates: Any) -> None:
    """Scatters into tensors ask more than those into variables: even empty updates must fit."""
    check_min_rank(indices, 1, "indices")
    check_min_rank(updates, 1, "updates")
    *outer, depth = indices.shape
    if depth > len(shape):
        raise invalid(f"Cannot index {depth} axes of a tensor of shape {list(shape)}.")
    check_shape(updates, (*outer, *shape[depth:]), "updates")


@kernel("OneHot", shaped_by="depth", T=ARRAYS, TI=INDICES | {INT8, UINT8})
def one_hot(
    indices: Tensor[TI],
    depth: Tensor[np.int32],
    on_value: Tensor[T],
    off_value: Tensor[T],
    /,
    *,
    axis: int = -1,
) -> Tensor[T]:
    if not -1 <= axis <= indices.ndim:
        raise invalid(f"Attr 'axis' must be -1 or in [0, {indices.ndim}], not {axis}.")
    axis %= indices.ndim + 1
    before, after = indices.shape[:axis], indices.shape[axis:]
    classes, on = integer(depth, "depth"), scalar(on_value, "on_value")
    output = filled((*before, classes, *after), scalar(off_value, "off_value"))
    if output.size:
        labels = indices.reshape(math.prod(before), -1)
        outer, inner = np.nonzero((labels >= 0) & (labels < classes))
        output.reshape(len(labels), classes, -1)[outer, labels[outer, inner], inner] = on
    return output
