"""WAV files of 16-bit samples, spectrograms, and mel-frequency cepstral coefficients."""

import math
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from devices.dtypes import COMPLEX128, FLOAT32, FLOAT64, STRING
from devices.errors import invalid
from devices.kernels import Tensor, kernel
from devices.kernels.operands import check_rank, integer, scalar, zeros
from devices.shapes import checked_shape

_CHUNK = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")
_PCM = 1
_FULL_SCALE = 1 << 15
_LEAST_ENERGY = 1e-12  # Keeps the logarithm of silence finite.


@kernel("DecodeWav", outputs="audio sample_rate")
def decode_wav(
    contents: Tensor[bytes], /, *, desired_channels: int = -1, desired_samples: int = -1
) -> tuple[Tensor[np.float32], Tensor[np.int32]]:
    if min(desired_channels, desired_samples) < -1:
        raise invalid("Attrs 'desired_channels' and 'desired_samples' must be -1 or more.")
    samples, rate = _read_wav(scalar(contents, "contents").item())
    length, channels = samples.shape
    shape = (
        length if desired_samples < 0 else desired_samples,
        channels if desired_channels < 0 else desired_channels,
    )
    audio = zeros(shape, FLOAT32)
    audio[:length, :channels] = samples[: shape[0], : shape[1]]
    audio[:length, channels:] = samples[: shape[0], -1:]
    audio /= _FULL_SCALE
    return audio, np.uint32(rate).astype(np.int32)


@kernel("EncodeWav", outputs="contents", shaped_by="")
def encode_wav(audio: Tensor[np.float32], sample_rate: Tensor[np.int32], /) -> Tensor[bytes]:
    check_rank(audio, 2, "audio")
    rate, channels = integer(sample_rate, "sample_rate"), audio.shape[1]
    if rate < 1 or not 0 < channels < 2**15 or max(audio.size + 22, rate * channels) >= 2**31:
        raise invalid(f"No WAV file holds audio of shape {list(audio.shape)} at {rate} Hz.")
    scaled = (audio.astype(FLOAT64) * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
    samples = (scaled + np.copysign(0.5, scaled)).astype("<i2")  # Halves round away from zero.
    layout = _FORMAT.pack(_PCM, channels, rate, rate * channels * 2, channels * 2, 16)
    body = b"WAVE" + _chunk(b"fmt ", layout) + _chunk(b"data", samples.tobytes())
    return np.array(_chunk(b"RIFF", body), STRING)


@kernel("AudioSpectrogram", outputs="spectrogram", shaped_by="")
def audio_spectrogram(
    input: Tensor[np.float32], /, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Tensor[np.float32]:
    check_rank(input, 2, "input")
    if window_size < 2 or stride < 1:
        raise invalid(
            f"The window must be at least 2 and the stride 1, not {window_size} and {stride}."
        )
    length, channels = input.shape
    count = max((length - window_size) // stride + 1, 0)
    fft_length = 1 << (window_size - 1).bit_length()
    shape = checked_shape((channels, count, fft_length // 2 + 1), COMPLEX128)
    if not all(shape):
        return np.zeros(shape, FLOAT32)
    step, across = input.strides
    strides = across, step * min(stride, length), step
    frames = as_strided(input, (channels, count, window_size), strides, writeable=False)
    # In float64, as TensorFlow does: a logarithm follows, which magnifies errors in quiet bands.
    padded = np.zeros((channels, count, fft_length))
    np.multiply(frames, _hann(window_size), out=padded[..., :window_size])
    parts = np.fft.rfft(padded).view(FLOAT64)
    np.square(parts, out=parts)
    power = np.add(parts[..., ::2], parts[..., 1::2], out=np.empty(shape, FLOAT32))
    return power if magnitude_squared else np.sqrt(power)


@kernel("Mfcc", shaped_by="")
def mfcc(
    spectrogram: Tensor[np.float32],
    sample_rate: Tensor[np.int32],
    /,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Tensor[np.float32]:
    check_rank(spectrogram, 3, "spectrogram")
    bins, bands = spectrogram.shape[-1], filterbank_channel_count
    if not 0 < dct_coefficient_count <= bands:
        raise invalid(f"{bands} bands cannot give {dct_coefficient_count} coefficients.")
    checked_shape((max(math.prod(spectrogram.shape[:2]), bins, bands), bands), FLOAT64)
    rate = integer(sample_rate, "sample_rate")
    used, filters = _filterbank(bins, rate, bands, lower_frequency_limit, upper_frequency_limit)
    energies = np.sqrt(spectrogram[..., used], dtype=FLOAT64) @ filters
    logarithms = np.log(np.maximum(energies, _LEAST_ENERGY))
    return (logarithms @ _cosines(bands, dct_coefficient_count)).astype(FLOAT32)


def _chunk(name: bytes, body: bytes) -> bytes:
    return _CHUNK.pack(name, len(body)) + body


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and size of each chunk of a WAV file."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        raise invalid(f"This is not a WAV file: it starts with {data[:12]!r}.")
    position = 12
    while position < len(data):
        if (start := position + _CHUNK.size) > len(data):
            raise invalid("The WAV file ends in the header of a chunk.")
        name, size = _CHUNK.unpack_from(data, position)
        if name in (b"fmt ", b"data") and start + size > len(data):
            raise invalid(f"The WAV file ends before its {name.decode()!r} chunk does.")
        yield name, start, size
        position = start + size


def _read_wav(data: bytes) -> tuple[Any, int]:
    """The samples, with a column for each channel, and their rate."""
    chunks = [chunk for chunk in _chunks(data) if chunk[0] in (b"fmt ", b"data")]
    match chunks:
        case [(b"fmt ", header, 16 | 18), (b"data", start, size)]:
            coding, channels, rate, byte_rate, width, bits = _FORMAT.unpack_from(data, header)
        case _:
            raise invalid("A WAV file must have a plain 'fmt ' chunk, and then one 'data' chunk.")
    if coding != _PCM or bits != 16:
        raise invalid(f"A WAV file must be 16-bit PCM, not {bits}-bit in the format {coding}.")
    if not channels or width != 2 * channels or byte_rate != rate * width % 2**32:
        raise invalid(
            f"The WAV header disagrees with itself: {channels} channels at {rate} Hz, in "
            f"{width} bytes a sample and {byte_rate} a second."
        )
    return np.frombuffer(data, "<i2", size // width * channels, start).reshape(-1, channels), rate


@lru_cache(maxsize=16)
def _hann(size: int) -> Any:
    return np.hanning(size + 1)[:-1]


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


@lru_cache(maxsize=16)
def _filterbank(bins: int, rate: int, bands: int, lower: float, upper: float) -> tuple[slice, Any]:
    """The bins within the limits, and the share of each in triangles evenly spaced in mels."""
    if bins < 2 or rate < 1 or not 0 <= lower < upper < math.inf:
        raise invalid(f"Cannot filter {bins} bins at {rate} Hz to between {lower} and {upper} Hz.")
    bin_width = rate / 2 / (bins - 1)
    used = slice(int(1.5 + lower / bin_width), int(upper / bin_width) + 1)
    if used.stop > bins:
        raise invalid(f"Audio at {rate} Hz has no frequencies as high as {upper} Hz.")
    peaks, spacing = np.linspace(_mel(lower), _mel(upper), bands + 2, retstep=True)
    distances = abs(_mel(np.arange(bins)[used, None] * bin_width) - peaks[1:-1])
    return used, np.maximum(1 - distances / spacing, 0)


@lru_cache(maxsize=16)
def _cosines(bands: int, count: int) -> Any:
    """The matrix of the DCT-II."""
    angles = np.outer(np.arange(bands) + 0.5, np.arange(count)) * (math.pi / bands)
    return math.sqrt(2 / bands) * np.cos(angles)
