"""From what `--input` gives, literal JSON or a file, to a value that a call takes."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from devices.dtypes import BOOL, NUMBERS
from devices.errors import Error, invalid
from scheduler.cli.archives import NPY_MAGIC, NPZ_MAGIC, Npz, read_npy
from scheduler.cli.strings import to_bytes
from scheduler.functions.composite_specs import CompositeSpec
from scheduler.functions.composites import Ragged, unnest
from scheduler.functions.values import Spec
from scheduler.text import listed

_LITERAL = re.compile(
    r'\s*([\["{].*|-?[0-9][0-9.eE+-]*|true|false|null|NaN|-?Infinity)\s*', re.DOTALL
)
_FILE_AND_KEY = re.compile(r"(.+)\[(.*)\]", re.DOTALL)
_PICKLE_MAGIC = b"\x80"


def read_inputs(
    sources: Mapping[str, str], specs: Mapping[str, Spec], optional: Collection[str] = ()
) -> dict[str, Any]:
    problems = [
        *(f"there is no input {name!r}" for name in sources if name not in specs),
        *(f"{name!r} is missing" for name in specs if name not in {*sources, *optional}),
    ]
    if problems:
        wanted = ", ".join(f"{name!r}: {spec}" for name, spec in specs.items()) or "none"
        raise invalid(f"Give each input with --input ({wanted}): {' and '.join(problems)}.")
    return {name: _read_input(name, source, specs[name]) for name, source in sources.items()}


def _read_input(name: str, source: str, spec: Spec) -> Any:
    try:
        parts = spec.parts if isinstance(spec, CompositeSpec) else {}
        is_literal = _LITERAL.fullmatch(source)
        value = _parse_json(source) if is_literal else _read_file(source, name, parts)
        return _composite(value, spec) if isinstance(spec, CompositeSpec) else _tensor(value, spec)
    except FileNotFoundError:
        why = (
            f"there is no such file, and it is not JSON, as in '{name}=[1,2]' or '{name}=\"text\"'"
        )
    except OSError as error:
        why = str(error.strerror)
    except (ValueError, Error, RuntimeError) as error:  # An unknown ~user is a RuntimeError.
        why = str(error).removesuffix(".")
    raise invalid(f"Cannot read input {name!r} from {source!r:.200}: {why}.")


def _tensor(value: Any, spec: Spec) -> Any:
    if isinstance(value, dict):
        raise ValueError("it is a JSON object, where a list or a single value belongs")
    if spec.dtype not in NUMBERS | {BOOL}:
        value = to_bytes(value)
    elif spec.dtype != BOOL and isinstance(value, list) and _holds_a_bool(value):
        raise ValueError("it has true or false among its numbers")
    return _with_hidden_sizes(value, spec)


def _holds_a_bool(items: list[Any]) -> bool:
    """Whether nested lists hold a bool, which NumPy would take for 1 or 0."""
    while list in (kinds := set(map(type, items))) and bool not in kinds:
        items = [inner for item in items if type(item) is list for inner in item]
    return bool in kinds


def _composite(value: Any, spec: CompositeSpec) -> Any:
    """Make a sparse or ragged tensor from its parts by name, or a ragged one from nested lists."""
    if spec.kind is Ragged and not isinstance(value, dict):
        value = dict(zip(spec.parts, unnest(value, len(spec.parts) - 1), strict=True))
    if not isinstance(value, dict) or value.keys() != spec.parts.keys():
        raise ValueError(f"a {spec} is given by its parts: {listed(spec.parts)}")
    return spec.kind.of_parts([_tensor(value[name], part) for name, part in spec.parts.items()])


def _read_file(source: str, name: str, parts: Collection[str]) -> Any:
    """Read a tensor from a file, or a composite's `parts` as a dict.

    The content tells the format, since a pipe has no suffix.
    """
    path, key = source, None
    if not os.path.lexists(source) and (match := _FILE_AND_KEY.fullmatch(source)):
        path, key = match.groups()
    data = Path(path).expanduser().read_bytes()  # A shell leaves the ~ in x=~/x.npy.
    if not data:
        raise ValueError("it is empty")
    if data.startswith(_PICKLE_MAGIC):
        raise ValueError("it is a pickle, which is never read. Save the array with np.save")
    if data.startswith(NPZ_MAGIC):
        archive = Npz(io.BytesIO(data))
        if not parts:
            return archive.read(_choose_key(archive.members, key, name))
        wholes = {member.rpartition(".")[0] for member in archive.members} - {""}
        if not wholes:
            raise ValueError(f"it has no keys {listed([f'{name}.{part}' for part in parts])}")
        key = _choose_key(wholes, key, name)
        return {p: archive.read(_choose_key(archive.members, f"{key}.{p}", name)) for p in parts}
    value = read_npy(data) if data.startswith(NPY_MAGIC) else _parse_json(data)
    if isinstance(value, dict) and not (parts and "values" in value and name not in value):
        return value[_choose_key(value, key, name)]
    if key is not None:
        raise ValueError("it holds one tensor, so it has no keys")
    return value


def _choose_key(keys: Collection[str], key: str | None, name: str) -> str:
    if key is None:
        key = next(iter(keys)) if len(keys) == 1 else name
    if key not in keys:
        raise ValueError(f"it has no key {key!r}. Write FILE[KEY], with one of {listed(keys)}")
    return key


def _parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except (json.JSONDecodeError, UnicodeDecodeError) as why:
        kinds = "JSON" if isinstance(text, str) else ".npy, .npz or JSON"
        raise ValueError(f"it is not valid {kinds} ({why})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key!r:.80} twice")
    return fields


def _object(pairs: list[tuple[str, Any]]) -> Any:
    match fields := unique_keys(pairs):
        case {"real": int() | float() as real, "imag": int() | float() as imag, **rest} if not rest:
            return complex(real, imag)
    return fields


def _with_hidden_sizes(value: Any, spec: Spec) -> Any:
    """Complete an empty tensor's shape from its spec, as `[]` shows no size after the zero."""
    inner = value
    while isinstance(inner, list) and inner:
        inner = inner[0]
    if not isinstance(inner, list) or spec.shape is None:
        return value
    shape = np.shape(value)
    return np.empty((*shape, *(size or 0 for size in spec.shape[len(shape) :])))
