"""Ops that give a tensor another shape or axis order, and arithmetic on shapes.

Loops ask for the same few shapes over and over, so the sizes are worked out once and cached.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, COMPLEX, INDICES, VARIANT
from devices.errors import invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.operands import (
    MAX_RANK,
    Ints,
    check_indices,
    check_rank,
    checked_axis,
    per_axis,
    sole_integer,
)
from devices.kernels.type_attrs import Tidx, Tshape
from devices.shapes import checked_shape

Tdim = TypeVar("Tdim")
Tperm = TypeVar("Tperm")


def _constant_reshape(shape: Any) -> Callable[[Any], Any] | None:
    """NumPy's rules are TensorFlow's, but for zeros and for sizes below -1."""
    is_plain = shape.ndim == 1 and len(shape) <= MAX_RANK and ((shape > 0) | (shape == -1)).all()
    return partial(_reshape_to, tuple(shape.tolist())) if is_plain else None


def _reshape_to(sizes: Ints, tensor: Any) -> Any:
    try:
        return tensor.reshape(sizes)
    except ValueError:
        return tensor.reshape(_reshaped(tensor.shape, sizes))


@kernel(
    "Reshape",
    Trait.VIEW,
    shaped_by="shape",
    prepare=_constant_reshape,
    T=ARRAYS | {VARIANT},
    Tshape=INDICES,
    gpu=ARRAYS,
)
def reshape(tensor: Tensor[T], shape: Tensor[Tshape], /) -> Tensor[T]:
    # Old graphs give a scalar for a shape of rank one.
    sizes = per_axis(shape, "shape") if shape.ndim else (int(shape),)
    return tensor.reshape(_reshaped(tensor.shape, sizes))


@lru_cache(maxsize=4096)
def _reshaped(old: Ints, sizes: Ints) -> Ints:
    if sizes.count(-1) > 1 or any(size < -1 for size in sizes):
        raise invalid(f"The shape {list(sizes)} may have one size of -1, and no other below 0.")
    # With a zero on both sides any size would fit, so the other axes decide.
    count = math.prod(filter(None, old) if 0 in sizes else old)
    missing = count // math.prod(size for size in sizes if size > 0)
    new = tuple(missing if size == -1 else size for size in sizes)
    if math.prod(new) != math.prod(old):
        raise invalid(f"Cannot reshape a tensor of shape {list(old)} to {list(sizes)}.")
    return new


@kernel("ExpandDims", Trait.VIEW, shaped_by="dim", T=ARRAYS, Tdim=INDICES, gpu=ARRAYS)
def expand_dims(input: Tensor[T], dim: Tensor[Tdim], /) -> Tensor[T]:
    return input.reshape(_expanded(input.shape, sole_integer(dim, "dim")))


@lru_cache(maxsize=1024)
def _expanded(shape: Ints, axis: int) -> Ints:
    axis = checked_axis(axis, len(shape) + 1)
    return (*shape[:axis], 1, *shape[axis:])


@kernel("Squeeze", Trait.VIEW, shaped_by="", T=ARRAYS, gpu=ARRAYS)
def squeeze(input: Tensor[T], /, *, squeeze_dims: tuple[int, ...] = ()) -> Tensor[T]:
    return input.reshape(_squeezed(input.shape, squeeze_dims))


@lru_cache(maxsize=1024)
def _squeezed(shape: Ints, axes: Ints) -> Ints:
    if not axes:
        return tuple(size for size in shape if size != 1)
    dropped = {checked_axis(axis, len(shape)) for axis in axes}
    if wide := [axis for axis in dropped if shape[axis] != 1]:
        raise invalid(f"Cannot squeeze axis {min(wide)} of shape {list(shape)}: its size is not 1.")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


@kernel("Transpose", Trait.VIEW, outputs="y", shaped_by="perm", T=ARRAYS, Tperm=INDICES, gpu=ARRAYS)
def transpose(x: Tensor[T], perm: Tensor[Tperm], /) -> Tensor[T]:
    return x.transpose(_permutation(per_axis(perm, "perm"), x.ndim))


@lru_cache(maxsize=1024)
def _permutation(perm: Ints, rank: int) -> Ints:
    if sorted(checked_axis(axis, rank) for axis in perm) != list(range(rank)):
        raise invalid(f"{list(perm)} is not a permutation of the input's {rank} axes.")
    return perm


@kernel("ConjugateTranspose", outputs="y", shaped_by="perm", T=ARRAYS, Tperm=INDICES)
def conjugate_transpose(x: Tensor[T], perm: Tensor[Tperm], /) -> Tensor[T]:
    y = transpose(x, perm)
    return y.conj() if y.dtype in COMPLEX else y


@kernel("InvertPermutation", outputs="y", shaped_by="", T=INDICES)
def invert_permutation(x: Tensor[T], /) -> Tensor[T]:
    check_rank(x, 1, "x")
    check_indices(x, x.size, "x")
    y = np.full(x.size, -1, x.dtype)
    y[x] = np.arange(x.size)
    if (y < 0).any():
        raise invalid(f"Input 'x' is not a permutation: it lacks {y.argmin()}.")
    return y


@kernel("BroadcastTo", Trait.VIEW, shaped_by="shape", T=ARRAYS, Tidx=INDICES, gpu=ARRAYS)
def broadcast_to(input: Tensor[T], shape: Tensor[Tidx], /) -> Tensor[T]:
    sizes = per_axis(shape, "shape")
    if sizes == input.shape:
        return input
    if _broadcast(input.shape, checked_shape(sizes, input.dtype)) != sizes:
        raise invalid(f"Cannot broadcast a tensor of shape {list(input.shape)} to {list(sizes)}.")
    return np.broadcast_to(input, sizes)


@kernel("BroadcastArgs", outputs="r0", shaped_by="", T=INDICES)
def broadcast_args(s0: Tensor[T], s1: Tensor[T], /) -> Tensor[T]:
    return np.array(_broadcast(per_axis(s0, "s0"), per_axis(s1, "s1")), s0.dtype)


@kernel("BroadcastGradientArgs", outputs="r0 r1", shaped_by="s0 s1", T=INDICES)
def broadcast_gradient_args(s0: Tensor[T], s1: Tensor[T], /) -> tuple[Tensor[T], Tensor[T]]:
    r0, r1 = _broadcast_axes(per_axis(s0, "s0"), per_axis(s1, "s1"))
    return np.array(r0, s0.dtype), np.array(r1, s0.dtype)


@lru_cache(maxsize=1024)
def _broadcast(left: Ints, right: Ints) -> Ints:
    rank = max(len(left), len(right))
    pairs = list(zip(_with_rank(left, rank), _with_rank(right, rank), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise invalid(f"The shapes {list(left)} and {list(right)} do not broadcast together.")
    return tuple(b if a == 1 else a for a, b in pairs)


@lru_cache(maxsize=1024)
def _broadcast_axes(left: Ints, right: Ints) -> tuple[Ints, ...]:
    """For each operand, the axes of the result over which its gradient is summed."""
    if left == right:
        return (), ()
    rank = len(_broadcast(left, right))
    return tuple(
        tuple(axis for axis, size in enumerate(_with_rank(shape, rank)) if size == 1)
        for shape in (left, right)
    )


def _with_rank(shape: Ints, rank: int) -> Ints:
    return (1,) * (rank - len(shape)) + shape
