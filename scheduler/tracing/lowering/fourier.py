"""`np.fft`. A transform over several axes is one along each, as it is in NumPy."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from devices.dtypes import COMPLEX64, INT32
from devices.shapes import checked_shape
from scheduler.tracing.lowering.casts import cast
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import AnySize, Operand, Result, implements
from scheduler.tracing.lowering.primitives import Size, dims_of, required, size_of, sizes_of, vector
from scheduler.tracing.lowering.shapes import as_sizes
from scheduler.tracing.lowering.ufuncs import part_dtype
from scheduler.tracing.tensors import as_tracer, emit
from scheduler.tracing.tracer import Tracer

# For each norm, the power of the length by which a forward transform is divided.
_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _by_numpy(x: Any, length: Any, *, name: str, axis: int, norm: str | None) -> Any:
    checked_shape((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)
    return getattr(np.fft, name)(x, int(length), axis, norm)


def _transform(name: str, a: Any, n: Any, axis: int, norm: str | None) -> Any:
    dtype = getattr(np.fft, name)(np.ones(2, a.dtype), norm=norm).dtype  # This also checks both.
    axis = normalize_axis_index(axis, a.ndim)
    given = size_of(a, axis)
    length = as_sizes([n])[0] if n is not None else 2 * (given - 1) if name == "irfft" else given
    if isinstance(length, Tracer):
        a = required(length > 0, f"np.fft.{name} needs at least one point.", a)
    elif length < 1:
        raise ValueError(f"it needs at least one point, and has {length}")

    @stands_for(_by_numpy, f"fft.{name}")
    def lower(x: Any, count: Any, **_: Any) -> Any:
        size = count if isinstance(length, Tracer) else length
        spectral = np.result_type(dtype, COMPLEX64)
        rows = cast(np.moveaxis(x, axis, -1), part_dtype(spectral) if name == "rfft" else spectral)
        if n is not None:
            rows = _fitted(rows, size // 2 + 1 if name == "irfft" else size)
        result = _last_axis_transformed(name, rows, size)
        if power := _POWERS[norm]:
            factor = cast(count, part_dtype(spectral)) ** power
            result = result * factor if name.startswith("i") else result / factor
        return np.moveaxis(cast(result, dtype), -1, axis)

    return lower(a, as_tracer(length), name=name, axis=axis, norm=norm)


def _fitted(rows: Any, length: Size) -> Any:
    """Cut rows to this length, or pad them with zeros."""
    *batch, given = sizes_of(rows)
    if isinstance(missing := length - given, Tracer):
        padding = np.zeros_like(rows, shape=[*batch, np.maximum(missing, 0)])
        return np.concatenate([rows, padding], -1)[..., :length].reshape([*batch, length])
    return (
        np.pad(rows, [*[(0, 0)] * len(batch), (0, missing)]) if missing > 0 else rows[..., :length]
    )


def _last_axis_transformed(name: str, rows: Any, length: Size) -> Any:
    if name in ("fft", "ifft"):
        return emit(name.upper(), rows, dims=rows.dims)
    (known,), lengths = dims_of([length]), cast(vector([length]), INT32)
    if name == "irfft":
        dims = (*rows.dims[:-1], known)
        return emit("IRFFT", rows, lengths, dims=dims, Treal=part_dtype(rows.dtype))
    dims = (*rows.dims[:-1], known and known // 2 + 1)
    return emit("RFFT", rows, lengths, dims=dims, Tcomplex=np.result_type(rows.dtype, COMPLEX64))


def _lengths_and_axes(a: Tracer, s: Any, axes: Any) -> list[tuple[Any, int]]:
    """Pair them up. A length is None where the transform along that axis has its default."""
    axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
    lengths = [None] * len(axes) if s is None else s
    if len(lengths) != len(axes):
        raise ValueError("`s` and `axes` must have the same length")
    axes = normalize_axis_tuple([*map(operator.index, axes)], a.ndim, allow_duplicate=True)
    return [
        (size_of(a, axis) if not isinstance(n, Tracer) and n == -1 else n, axis)
        for n, axis in zip(lengths, axes, strict=True)
    ]


def _declare(name: str) -> None:
    @implements(getattr(np.fft, name))
    def along_one(a: AnySize, n: Operand = None, axis: int = -1, norm: Any = None) -> Any:
        return _transform(name, a, n, axis, norm)

    @implements(getattr(np.fft, f"{name}n"))
    def along_many(a: AnySize, s: Operand = None, axes: Any = None, norm: Any = None) -> Any:
        pairs = _lengths_and_axes(a, s, axes)
        if not pairs and "r" in name:
            raise ValueError("it needs at least one axis")
        # Only the last axis is real, which comes first on the way there and last on the way back.
        steps = [(name.replace("r", ""), *pair) for pair in pairs[:-1]]
        steps += [(name, *pair) for pair in pairs[-1:]]
        for step, n, axis in steps if name == "irfft" else reversed(steps):
            a = _transform(step, a, n, axis, norm)
        return a

    @implements(getattr(np.fft, f"{name}2"))
    def along_two(a: AnySize, s: Operand = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
        return along_many(a, s, axes, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _declare(_name)


@implements(np.fft.hfft)
def hfft(a: AnySize, n: Operand = None, axis: int = -1, norm: Any = None) -> Any:
    return _transform("irfft", a.conj(), n, axis, _OPPOSITE.get(norm, norm))


@implements(np.fft.ihfft)
def ihfft(a: AnySize, n: Operand = None, axis: int = -1, norm: Any = None) -> Any:
    return _transform("rfft", a, n, axis, _OPPOSITE.get(norm, norm)).conj()


def _declare_shift(function: Any, direction: int) -> None:
    @implements(function, returns=Result.NEW_ARRAY)
    def shift(x: AnySize, axes: int | Sequence[int] | None = None) -> Any:
        listed = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim, None, True)
        return np.roll(x, [direction * (size // 2) for size in sizes_of(x, listed)], listed)


_declare_shift(np.fft.fftshift, 1)
_declare_shift(np.fft.ifftshift, -1)
