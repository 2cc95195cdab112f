"""Ops that read or write part of a variable, without copying the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from devices.dtypes import ARRAYS, BOOL, INDICES, INTEGERS, NUMBERS, REALS, UINT64, DType
from devices.errors import Code, invalid
from devices.kernels import Ref, T, Tensor, Trait, kernel
from devices.kernels.indexing import BadIndices, gather_nd, gather_v2, scatter_nd_into
from devices.kernels.operands import check_indices, check_min_rank
from devices.kernels.slicing import Masks, strided_index
from devices.kernels.type_attrs import Index, Tindices, dtype
from devices.kernels.variables import Variable
from devices.shapes import checked_shape

# Merges updates into a target in place, given the target, a vector of rows and the updates.
RowUpdate: TypeAlias = Callable[[Any, Any, Any], None]


# Both gathers give new arrays, never views, so they need no snapshot.
@kernel("ResourceGather", Trait.READ_ONLY, stateful=True, dtype=ARRAYS, Tindices=INDICES)
def resource_gather(
    resource: Variable,
    indices: Tensor[Tindices],
    /,
    *,
    batch_dims: int = 0,
    validate_indices: bool = True,
    dtype: DType,
) -> Tensor[dtype]:
    if resource.pasts and not batch_dims:
        return resource.gather(_take_rows, indices[..., None], dtype)
    params = resource.peek(dtype, Code.NOT_FOUND)
    if batch_dims < 0:
        raise invalid(f"Attr 'batch_dims' must not be negative, but is {batch_dims}.")
    return gather_v2(params, indices, np.int64(batch_dims), batch_dims=batch_dims)


@kernel("ResourceGatherNd", Trait.READ_ONLY, stateful=True, dtype=ARRAYS, Tindices=INDICES)
def resource_gather_nd(
    resource: Variable, indices: Tensor[Tindices], /, *, dtype: DType
) -> Tensor[dtype]:
    return resource.gather(gather_nd, indices, dtype)


def _take_rows(params: Any, rows: Any) -> Any:
    return gather_v2(params, rows[..., 0], np.int64(0))


def _scatter(
    variable: Variable, indices: Any, updates: Any, update: RowUpdate, missing: Code
) -> None:
    value = variable.peek(updates.dtype, missing)
    check_min_rank(value, 1, "variable")
    shape = indices.shape + value.shape[1:]
    if updates.ndim and updates.shape != shape:
        raise invalid(
            f"Input 'updates' must be a scalar or have shape {list(shape)}, "
            f"not {list(updates.shape)}."
        )
    check_indices(indices, len(value), "indices")
    if indices.size and value.size:
        if not updates.ndim:
            updates = np.broadcast_to(updates, checked_shape(shape, updates.dtype))
        rows = indices.flatten()
        update(variable.writable(rows), rows, updates.reshape(-1, *value.shape[1:]))


def _divide_rows(target: Any, rows: Any, divisors: Any) -> None:
    if target.dtype not in INTEGERS:
        scatter_nd_into(target, rows, divisors, np.divide)
        return
    if not divisors.all():
        raise invalid("Integer division by zero.")
    # Integers round towards zero, which no ufunc does: divide magnitudes, and multiply signs.
    touched, rows = np.unique(rows, return_inverse=True)
    magnitudes, signs = _magnitudes(target[touched]), np.sign(target[touched])
    scatter_nd_into(magnitudes, rows, _magnitudes(divisors), np.floor_divide)
    scatter_nd_into(signs, rows, np.sign(divisors), np.multiply)
    target[touched] = magnitudes.astype(target.dtype) * signs


def _magnitudes(integers: Any) -> Any:
    wrapped = integers.astype(UINT64)  # abs would leave the lowest integer negative.
    return np.where(integers < 0, -wrapped, wrapped)


def _declare_scatter(name: str, update: RowUpdate, dtypes: frozenset[DType]) -> None:
    locks = name == "Update"

    @kernel(f"ResourceScatter{name}", stateful=True, dtype=dtypes, Tindices=INDICES)
    def into_resource(
        resource: Variable, indices: Tensor[Tindices], updates: Tensor[dtype], /
    ) -> None:
        _scatter(resource, indices, updates, update, Code.NOT_FOUND)

    @kernel(f"Scatter{name}", outputs="output_ref", stateful=True, T=dtypes, Tindices=INDICES)
    def into_ref(
        ref: Ref[T], indices: Tensor[Tindices], updates: Tensor[T], /, *, use_locking: bool = locks
    ) -> Ref[T]:
        _scatter(ref, indices, updates, update, Code.FAILED_PRECONDITION)
        return ref


_declare_scatter("Update", partial(scatter_nd_into, combine=None), ARRAYS)
_declare_scatter("Add", partial(scatter_nd_into, combine=np.add), NUMBERS)
_declare_scatter("Sub", partial(scatter_nd_into, combine=np.subtract), NUMBERS)
_declare_scatter("Mul", partial(scatter_nd_into, combine=np.multiply), NUMBERS)
_declare_scatter("Div", _divide_rows, NUMBERS)
_declare_scatter("Min", partial(scatter_nd_into, combine=np.minimum), REALS)
_declare_scatter("Max", partial(scatter_nd_into, combine=np.maximum), REALS)


def _places(indices: Any, shape: tuple[int, ...]) -> Any:
    """An index of all that these coordinates can name. The scatter itself reports bad ones."""
    depth = indices.shape[-1] if indices.ndim > 1 else 1
    if not 1 <= depth <= len(shape) or 0 in shape:
        return ...
    return tuple(indices.reshape(-1, depth).clip(0, np.subtract(shape[:depth], 1)).T)


def _declare_scatter_nd(name: str, combine: np.ufunc | None, dtypes: frozenset[DType]) -> None:
    locks = name == "Update"

    def scatter(
        variable: Variable, indices: Any, updates: Any, policy: BadIndices, missing: Code
    ) -> None:
        part = _places(indices, variable.peek(updates.dtype, missing).shape)
        # Subtracting booleans is their exclusive or, which NumPy wants spelled out.
        is_xor = combine is np.subtract and updates.dtype == BOOL
        ufunc = np.logical_xor if is_xor else combine
        scatter_nd_into(variable.writable(part), indices, updates, ufunc, policy)

    @kernel(f"ResourceScatterNd{name}", stateful=True, T=dtypes, Tindices=INDICES)
    def into_resource(
        ref: Variable,
        indices: Tensor[Tindices],
        updates: Tensor[T],
        /,
        *,
        use_locking: bool = True,
        bad_indices_policy: BadIndices = "",
    ) -> None:
        scatter(ref, indices, updates, bad_indices_policy, Code.NOT_FOUND)

    @kernel(f"ScatterNd{name}", outputs="output_ref", stateful=True, T=dtypes, Tindices=INDICES)
    def into_ref(
        ref: Ref[T],
        indices: Tensor[Tindices],
        updates: Tensor[T],
        /,
        *,
        use_locking: bool = locks,
        bad_indices_policy: BadIndices = "",
    ) -> Ref[T]:
        scatter(ref, indices, updates, bad_indices_policy, Code.FAILED_PRECONDITION)
        return ref


_declare_scatter_nd("Update", None, ARRAYS)
_declare_scatter_nd("Add", np.add, NUMBERS | {BOOL})
_declare_scatter_nd("Sub", np.subtract, NUMBERS | {BOOL})
_declare_scatter_nd("Min", np.minimum, REALS)
_declare_scatter_nd("Max", np.maximum, REALS)


@kernel("StridedSliceAssign", outputs="output_ref", stateful=True, T=ARRAYS, Index=INDICES)
def strided_slice_assign(
    ref: Ref[T],
    begin: Tensor[Index],
    end: Tensor[Index],
    strides: Tensor[Index],
    value: Tensor[T],
    /,
    **attrs: Masks,
) -> Ref[T]:
    _assign_slice(ref, value, begin, end, strides, **attrs)
    return ref


@kernel("ResourceStridedSliceAssign", stateful=True, T=ARRAYS, Index=INDICES)
def resource_strided_slice_assign(
    ref: Variable,
    begin: Tensor[Index],
    end: Tensor[Index],
    strides: Tensor[Index],
    value: Tensor[T],
    /,
    **attrs: Masks,
) -> None:
    ref.peek(missing=Code.NOT_FOUND)
    _assign_slice(ref, value, begin, end, strides, **attrs)


def _assign_slice(variable: Variable, value: Any, *selection: Any, **masks: int) -> None:
    index = strided_index(variable.peek(value.dtype).shape, *selection, **masks)
    if (part := variable.writable(index)[index]).size:
        part[...] = value
