"""NumPy's .npy and .npz formats, without pickle. The readers raise ValueError, saying why."""

import io
import math
import re
import shutil
import warnings
import zipfile
from collections.abc import Mapping
from typing import IO, Any, Literal
from urllib.parse import quote, unquote

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from devices.dtypes import DType
from devices.errors import invalid
from devices.shapes import max_tensor_bytes

NPY_MAGIC = b"\x93NUMPY"
NPZ_MAGIC = b"PK"

_SUFFIX = ".npy"
_MAX_NAME_BYTES = 0xFFFF  # This is the zip format's limit.
# Such a key would lead out of the folder if unzipped, or be taken by np.load for another.
_UNSAFE_KEY = re.compile(r"(^|/)\.\./|(^|:)/|[\\%]|\.npy\Z")


def read_npy(data: bytes) -> NDArray[Any]:
    """Read an array as a view of `data`. np.load would allocate whatever a header states."""
    dtype, shape, order = read_npy_header(stream := io.BytesIO(data), len(data))
    return np.frombuffer(memoryview(data)[stream.tell() :], dtype).reshape(shape, order=order)


def read_npy_header(
    stream: IO[bytes], size: int
) -> tuple[DType, tuple[int, ...], Literal["C", "F"]]:
    """Read and check the header of a file of so many bytes. The array's contents come next."""
    try:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, is_fortran, dtype = read_header(stream)
    except Exception:  # NumPy parses it as Python, which fails in many ways.
        raise ValueError("its .npy header is truncated or damaged") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are never read. "
            "Save an array of numbers, or for strings array.astype(str)"
        )
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise ValueError(f"no tensor has its dtype, {dtype!s:.80}. Save bfloat16 as float32")
    content = size - stream.tell()
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != content:
        raise ValueError(
            f"it is truncated or damaged: its header states {dtype}{list(shape)!s:.200}, "
            f"but {content} bytes follow"
        )
    return dtype, shape, "F" if is_fortran else "C"


class Npz:
    """A .npz archive. An array is unpacked only when it is asked for."""

    def __init__(self, stream: IO[bytes]) -> None:
        try:
            self._archive = zipfile.ZipFile(stream)
        except Exception:
            raise ValueError("it is a truncated or damaged .npz file") from None
        self.members = {
            unquote(member.filename.removesuffix(_SUFFIX)): member
            for member in self._archive.infolist()
        }

    def read(self, key: str) -> NDArray[Any]:
        member = self.members[key]
        if member.file_size > max_tensor_bytes.get():
            raise ValueError(f"{key!r} states {member.file_size} bytes, too many for one tensor")
        self.unpack(key, data := io.BytesIO())
        return read_npy(data.getvalue())

    def unpack(self, key: str, destination: IO[bytes]) -> None:
        try:
            with self._archive.open(self.members[key]) as stream:
                shutil.copyfileobj(stream, destination)
        except Exception as why:  # Each kind of compression has its own exceptions.
            raise ValueError(f"{key!r} can't be unpacked: {why!r:.200}") from None


def write_npz(stream: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write a .npz archive. np.savez would take the keys "file" and "allow_pickle" for its own."""
    with zipfile.ZipFile(stream, "w") as archive:
        for key, array in arrays.items():
            with archive.open(_member_name(key), "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def _member_name(key: str) -> str:
    is_safe = key.isprintable() and not _UNSAFE_KEY.search(key)
    name = (key if is_safe else quote(key, safe="").replace(".", "%2E")) + _SUFFIX
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise invalid(f"The output key {key!r:.80}... is too long for a .npz file.")
    return name
