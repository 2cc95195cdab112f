"""Fourier transforms over the last one, two or three axes."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devices.dtypes import COMPLEX, COMPLEX64, FLOAT32, DType, name_of
from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.operands import Ints, check_min_rank, check_shape, zeros
from devices.kernels.type_attrs import Treal
from devices.kernels.unary import PART_DTYPES

Tcomplex = TypeVar("Tcomplex")


def _declare_complex(name: str, rank: int, function: Callable[..., Any]) -> None:
    @kernel(name, shaped_by="", Tcomplex=COMPLEX)
    def transform(input: Tensor[Tcomplex], /) -> Tensor[Tcomplex]:
        check_min_rank(input, rank, "input")
        return _along(function, input, range(-rank, 0)) if input.size else input

    @kernel(f"Batch{name}", shaped_by="")
    def old_transform(input: Tensor[np.complex64], /) -> Tensor[np.complex64]:
        return transform(input)


def _declare_real(name: str, rank: int) -> None:
    @kernel(name, shaped_by="fft_length", Treal=PART_DTYPES.values(), Tcomplex=COMPLEX)
    def forward(
        input: Tensor[Treal], fft_length: Tensor[np.int32], /, *, Tcomplex: DType = COMPLEX64
    ) -> Tensor[Tcomplex]:
        _check_precision(input.dtype, Tcomplex)
        lengths = _lengths(fft_length, rank)
        signal = _cropped(input, lengths)
        if not signal.size:
            return zeros(input.shape[:-rank] + _halved(lengths), Tcomplex)
        return _along(np.fft.fft, np.fft.rfft(signal), range(-rank, -1))

    @kernel(f"I{name}", shaped_by="fft_length", Treal=PART_DTYPES.values(), Tcomplex=COMPLEX)
    def inverse(
        input: Tensor[Tcomplex], fft_length: Tensor[np.int32], /, *, Treal: DType = FLOAT32
    ) -> Tensor[Treal]:
        _check_precision(Treal, input.dtype)
        lengths = _lengths(fft_length, rank)
        spectrum = _cropped(input, _halved(lengths))
        if not spectrum.size:
            return zeros(input.shape[:-rank] + lengths, Treal)
        return np.fft.irfft(_along(np.fft.ifft, spectrum, range(-rank, -1)), lengths[-1])


def _along(function: Callable[..., Any], x: Any, axes: range) -> Any:
    for axis in axes:
        x = function(x, axis=axis)
    return x


def _check_precision(real: DType, complex: DType) -> None:
    if PART_DTYPES[complex] != real:
        raise invalid(f"Cannot transform between {name_of(real)} and {name_of(complex)}.")


def _lengths(fft_length: Any, rank: int) -> Ints:
    check_shape(fft_length, (rank,), "fft_length")
    lengths = tuple(fft_length.tolist())
    if min(lengths) < 0:
        raise invalid(f"Input 'fft_length' must not be negative, but is {list(lengths)}.")
    return lengths


def _halved(lengths: Ints) -> Ints:
    """The shape of a real signal's spectrum, without the half that mirrors the other."""
    return *lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1


def _cropped(x: Any, sizes: Ints) -> Any:
    check_min_rank(x, len(sizes), "input")
    if (given := x.shape[-len(sizes) :]) == sizes:
        return x
    if any(0 < has < needs for has, needs in zip(given, sizes, strict=True)):
        raise invalid(
            f"The input's shape is {list(x.shape)}, but 'fft_length' needs it to end in at least "
            f"{list(sizes)}. Pad the input."
        )
    return x[..., *map(slice, sizes)]


for _rank, _suffix in enumerate(("", "2D", "3D"), 1):
    _declare_complex(f"FFT{_suffix}", _rank, np.fft.fft)
    _declare_complex(f"IFFT{_suffix}", _rank, np.fft.ifft)
    _declare_real(f"RFFT{_suffix}", _rank)
