"""Work on a tensor channel by channel, whichever axis its data format keeps them in."""

from typing import Any, Literal, TypeAlias

import numpy as np

from devices.errors import invalid
from devices.kernels.numerics import working_dtype

Format2D: TypeAlias = Literal["NHWC", "NCHW"]
Format3D: TypeAlias = Literal["NDHWC", "NCDHW"]

# NumPy restarts its inner loop at each pixel, which shows with fewer channels than this.
FEW_CHANNELS = 256
_WORTH_TILING = 1 << 14


def channel_axis(data_format: str) -> int:
    return -1 if data_format[-1] == "C" else 1


def channels_last(x: Any, data_format: str) -> Any:
    return x if data_format[-1] == "C" else x.transpose(0, *range(2, x.ndim), 1)


def in_format(x: Any, data_format: str) -> Any:
    """The inverse of `channels_last`."""
    return x if data_format[-1] == "C" else x.transpose(0, -1, *range(1, x.ndim - 1))


def check_per_channel(name: str, vector: Any, channels: int) -> None:
    if vector.shape != (channels,):
        raise invalid(
            f"Input {name!r} must hold one value for each of {channels} channels, "
            f"not have the shape {list(vector.shape)}."
        )


def along_channels(vector: Any, x: Any) -> Any:
    """Put `vector` in the form that is quickest to broadcast against the channels-last `x`."""
    if (
        x.size < _WORTH_TILING
        or len(vector) >= FEW_CHANNELS
        or x.size < 8 * x.shape[-2] * len(vector)
    ):
        return vector
    return vector[None].repeat(x.shape[-2], axis=0) if x.flags.c_contiguous else vector


def sum_per_channel(x: Any) -> Any:
    """The sums of a channels-last tensor, in its working dtype."""
    dtype = working_dtype(x.dtype)
    if x.ndim > 3:  # Whole rows first: longer inner loops, and shorter chains of rounding.
        x = np.add.reduce(x, tuple(range(x.ndim - 2)), dtype)
    return np.add.reduce(x, tuple(range(x.ndim - 1)), dtype)
