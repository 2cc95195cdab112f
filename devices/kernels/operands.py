"""Reading the small tensors that steer an op, and making the arrays that it fills."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from devices.dtypes import INDICES, INT16, STRING, DType
from devices.errors import invalid
from devices.shapes import checked_shape

Ints: TypeAlias = tuple[int, ...]

POSITIONS = INDICES | {INT16}  # What TensorFlow's newer kernels take as indices and counts.
MAX_RANK = 64  # NumPy's limit.
ALL = slice(None)
BACKWARDS = slice(None, None, -1)


def scalar(tensor: Any, name: str) -> Any:
    if tensor.ndim:
        raise invalid(f"Input {name!r} must be a scalar, but has shape {list(tensor.shape)}.")
    return tensor


def integer(tensor: Any, name: str) -> int:
    return int(scalar(tensor, name))


def sole_integer(tensor: Any, name: str) -> int:
    """The one integer in a tensor of any rank."""
    if not tensor.ndim:
        return int(tensor)
    if tensor.size != 1:
        raise invalid(f"Input {name!r} must have one element, but has shape {list(tensor.shape)}.")
    return int(tensor.item())


def integers(tensor: Any, name: str) -> Ints:
    check_rank(tensor, 1, name)
    return tuple(tensor.tolist())


def per_axis(tensor: Any, name: str) -> Ints:
    """The integers of a shape or a list of axes, few enough to multiply, cache and print."""
    if tensor.ndim != 1 or tensor.size > MAX_RANK:
        raise invalid(
            f"Input {name!r} must be a vector of at most {MAX_RANK} elements, "
            f"but has shape {list(tensor.shape)}."
        )
    return tuple(tensor.tolist())


def margins(tensor: Any, rank: int, name: str) -> list[list[int]]:
    """For each of `rank` axes, a width before and a width after."""
    check_shape(tensor, (rank, 2), name)
    pairs: list[list[int]] = tensor.tolist()
    if any(before < 0 or after < 0 for before, after in pairs):
        raise invalid(f"Input {name!r} must not be negative, but is {pairs}.")
    return pairs


def checked_axis(axis: int, rank: int) -> int:
    """The axis as counted from the front."""
    if not -rank <= axis < rank:
        raise invalid(f"Axis {axis} is not in the range [{-rank}, {rank}).")
    return axis % rank


def check_rank(tensor: Any, rank: int, name: str) -> None:
    if tensor.ndim != rank:
        raise invalid(f"Input {name!r} must have rank {rank}, but has shape {list(tensor.shape)}.")


def check_shape(tensor: Any, shape: Ints, name: str) -> None:
    if tensor.shape != shape:
        raise invalid(f"Input {name!r} must have shape {list(shape)}, not {list(tensor.shape)}.")


def check_same_shape(first: Any, second: Any) -> None:
    if first.shape != second.shape:
        raise invalid(
            f"This op does not broadcast, and its inputs have the shapes {list(first.shape)} "
            f"and {list(second.shape)}."
        )


def check_min_rank(tensor: Any, rank: int, name: str) -> None:
    if tensor.ndim < rank:
        raise invalid(
            f"Input {name!r} must have rank {rank} or more, but has shape {list(tensor.shape)}."
        )


def check_indices(indices: Any, limit: int, name: str) -> None:
    """Refuse any element outside [0, limit): NumPy would count a negative one from the end."""
    if not indices.size:
        return
    # On small arrays argmin and argmax take a fraction of the time that min and max do.
    for position in (indices.argmin(), indices.argmax()):
        if not 0 <= (index := indices.item(position)) < limit:
            place = list(map(int, np.unravel_index(position, indices.shape)))
            raise invalid(f"{name}{place or ''} = {index} is not in [0, {limit}).")


def unraveled(positions: Any, shape: Ints) -> list[Any]:
    """The coordinates of flat positions. `np.unravel_index` divides several times as slowly."""
    coordinates = []
    for size in reversed(shape[1:]):
        rest = positions // size
        coordinates.append(positions - rest * size)
        positions = rest
    return [positions, *reversed(coordinates)]


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """A NumPy index that applies `index` to one axis, and never yields a bare element."""
    return (*(ALL,) * axis, index, ...)


def zeros(sizes: Sequence[int], dtype: DType) -> Any:
    """Zeros or empty strings, in a shape that has yet to be vetted."""
    shape = checked_shape(sizes, dtype)
    return np.full(shape, b"", dtype) if dtype == STRING else np.zeros(shape, dtype)


def filled(sizes: Sequence[int], value: Any) -> Any:
    """Copies of a scalar tensor, in a shape that has yet to be vetted."""
    if value.dtype.kind in "bfiu" and not any(value.tobytes()):
        return zeros(sizes, value.dtype)  # Pages of zeros are free until they are written.
    output = np.empty(checked_shape(sizes, value.dtype), value.dtype)
    output[...] = value
    return output
