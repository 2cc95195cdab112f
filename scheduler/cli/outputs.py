"""Results, printed as JSON or saved as a .npz file. Both can be read back as inputs."""

import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import FLOAT16, FLOAT32, FLOAT64, NOT_IN_NUMPY, STRING, Opaque, name_of
from devices.errors import Code, Error, invalid
from scheduler.cli.archives import write_npz
from scheduler.cli.signals import cleaning_up
from scheduler.cli.strings import to_text, to_unicode_array
from scheduler.formats import files
from scheduler.formats.files import accessing, quoted
from scheduler.functions.composites import Ragged, Sparse
from scheduler.graph.definitions import part_names

Results = Mapping[str, NDArray[Any] | Sparse | Ragged]

_CHUNK = 1 << 16


def print_results(results: Results) -> None:
    """Print one JSON object, in ASCII, with a line for each innermost list."""
    _print_json("", {key: _as_json(key, value) for key, value in results.items()}, "", "")


def _print_json(before: str, value: Any, after: str, indent: str) -> None:
    if isinstance(value, dict):
        print(f"{indent}{before}{{")
        for number, (key, item) in enumerate(value.items(), start=1):
            comma = "," if number < len(value) else ""
            _print_json(f"{json.dumps(key)}: ", item, comma, f"{indent}  ")
        print(f"{indent}}}{after}")
    elif isinstance(value, list) and value and isinstance(value[0], list):
        print(f"{indent}{before}[")
        for number, row in enumerate(value, start=1):
            _print_json("", row, "," if number < len(value) else "", f"{indent}  ")
        print(f"{indent}]{after}")
    else:
        print(f"{indent}{before}{_ENCODER.encode(value)}{after}")


def _as_json(key: str, value: NDArray[Any] | Sparse | Ragged) -> Any:
    if isinstance(value, Sparse):
        return {name: _as_json(key, part) for name, part in _named_parts(value).items()}
    if isinstance(value, Ragged):
        values, *nested_splits = value.parts
        return Ragged.of_parts((_printable(_portable(key, values)), *nested_splits)).to_lists()
    return _printable(_portable(key, value)).tolist()


def _named_parts(value: Sparse | Ragged) -> dict[str, NDArray[Any]]:
    parts = value.parts
    return dict(zip(part_names(isinstance(value, Sparse), len(parts)), parts, strict=True))


def _printable(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "c":
        real, imag = _shortened(array.real), _shortened(array.imag)
        array = np.stack([real, imag], axis=-1).view(np.complex128)[..., 0]
    return _shortened(array)


def _shortened(array: NDArray[Any]) -> NDArray[Any]:
    """Widen narrow floats to the float64s that print shortest and read back the same, as 0.1."""
    if array.dtype not in (FLOAT16, FLOAT32):
        return array
    exact = array.reshape(-1)
    short = np.empty(exact.shape, FLOAT64)
    with np.errstate(all="ignore"):
        for start in range(0, exact.size, _CHUNK):  # As text an item takes 32 bytes.
            short[start : start + _CHUNK] = exact[start : start + _CHUNK].astype(bytes)
        # Rounding twice, to float64 and then to float32, can end on a neighbour.
        return np.where(short.astype(exact.dtype) == exact, short, exact).reshape(array.shape)


def _json_item(item: bytes | complex) -> Any:
    return to_text(item) if isinstance(item, bytes) else {"real": item.real, "imag": item.imag}


_ENCODER = json.JSONEncoder(default=_json_item)


def _portable(key: str, array: NDArray[Any]) -> NDArray[Any]:
    """Refuse a result that has no value, and widen the floats that only pickle could save."""
    if array.size and isinstance(item := array.flat[0], Opaque):
        raise invalid(f"The result {key!r} is a {name_of(item.dtype)}, which has no value to show.")
    return array.astype(FLOAT32) if array.dtype in NOT_IN_NUMPY else array


def check_writable(name: str, option: str = "--output") -> None:
    """Fail as `save_results` would, before there are results to lose."""
    path = Path(name)
    with accessing(path, "write"):
        if path.is_dir() or name.endswith(("/", "/.")):
            raise invalid(f"{option} names a file, but {name!r} is a folder.")
        if path.exists() and not os.access(path, os.W_OK):
            raise Error(Code.PERMISSION_DENIED, f"Cannot write {quoted(path)}: it is read-only.")
        if not files.is_stream(path):
            tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()


def save_results(results: Results, name: str) -> None:
    path = Path(name)
    arrays = {
        key: to_unicode_array(array) if array.dtype == STRING else array
        for key, array in _members(results).items()
    }
    with writing(path) as stream:
        write_npz(stream, arrays)


def writing(path: Path) -> AbstractContextManager[IO[bytes]]:
    return files.writing(path, cleaning_up)


def _members(results: Results) -> dict[str, NDArray[Any]]:
    """The arrays to save. Each part of a sparse or ragged result is one, such as `y.values`."""
    members = {key: value for key, value in results.items() if isinstance(value, np.ndarray)}
    for key, value in results.items():
        for name, part in ({} if isinstance(value, np.ndarray) else _named_parts(value)).items():
            if members.setdefault(f"{key}.{name}", part) is not part:
                raise invalid(f"Two results would be saved as {f'{key}.{name}'!r}. Print them.")
    return {key: _portable(key, array) for key, array in members.items()}
