"""Tensors and tf.Examples from the REST API's JSON."""

import binascii
import reprlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import ARRAYS, STRING, DType
from devices.errors import Code, Error, invalid
from devices.kernels.operands import MAX_RANK
from scheduler.formats.examples.making import make_examples
from scheduler.functions.values import kind_of
from scheduler.serving import json_pieces
from scheduler.serving.budget import RequestBudget
from scheduler.serving.inference import in_braces, type_name, with_context
from scheduler.serving.json_pieces import PIECE_BYTES, TOO_DEEP, LargeList, pieces_of
from scheduler.serving.servable import DEFAULT_SIGNATURE, Servable, Tensors

_LISTS, _STRINGS = {list, LargeList}, {str, bytes, dict}
_TYPES: dict[str, set[Any]] = {"b": {bool}, "i": {int}, "f": {int, float}, "O": _STRINGS}
_JSON_TYPES = {bool: "Boolean", str: "String", bytes: "String", dict: "Object", type(None): "Null"}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class _Quoter(reprlib.Repr):
    def repr_bytes(self, string: bytes, level: int) -> str:
        return self.repr_str(string[: 4 * self.maxstring].decode(errors="replace"), level)


_quote = _Quoter().repr


def parse(body: bytes) -> tuple[dict[str, Any], str]:
    """The request's object, and the name of the signature that it asks for."""
    request = json_pieces.parse(body)
    if type(request) is not dict:
        raise invalid(f"JSON Value: {_quote(request)} Is not object")
    if type(signature := request.get("signature_name", "")) is not str:
        raise invalid("'signature_name' key must be a string value.")
    return request, signature or DEFAULT_SIGNATURE


def inputs_of(request: Mapping[str, Any], servable: Servable, budget: RequestBudget) -> Tensors:
    if "instances" in request and "inputs" in request:
        raise invalid("Expecting only one of 'inputs' or 'instances' keys to exist")
    pieces: Iterable[dict[str, Any]]
    if "instances" in request:
        pieces = _columns_of_rows(request["instances"], servable)
    elif "inputs" in request:
        pieces = [_named(request["inputs"], servable)]
    else:
        raise invalid("Missing 'inputs' or 'instances' key")
    parts: dict[str, list[NDArray[Any]]] = {}
    for columns in pieces:
        for key, value in columns.items():
            try:
                _append(
                    parts.setdefault(key, []), _tensor(value, servable.inputs[key].dtype, budget)
                )
            except Error as error:
                if error.code not in (Code.INVALID_ARGUMENT, Code.UNIMPLEMENTED):
                    raise
                raise Error(error.code, f"Failed to process input {key!r}: {error}") from None
    return {key: _joined(arrays) for key, arrays in parts.items()}


def _columns_of_rows(instances: Any, servable: Servable) -> Iterator[dict[str, Any]]:
    """The columns of each piece of the rows."""
    if type(instances) not in _LISTS:
        raise invalid("Expecting 'instances' to be a list")
    count, keys = 0, None
    for rows in pieces_of(instances):
        if not rows:
            raise invalid("No values in 'instances' array")
        if not count and _has_names(rows[0]):
            keys, inputs = rows[0].keys(), servable.inputs.keys()
            keys = keys if inputs - servable.defaults.keys() <= keys <= inputs else inputs
        if keys is None:
            complaint = "instances is a plain list, but expecting list of objects"
            yield _sole_input(rows, servable, complaint)
        else:
            _require_keys(rows, keys, count)
            yield {key: [row[key] for row in rows] for key in keys}
        count += len(rows)


def _require_keys(rows: list[Any], keys: Set[str], first: int) -> None:
    for index, row in enumerate(rows, first):
        if not _has_names(row) or row.keys() != keys:
            given = f"has the keys {in_braces(row)}" if _has_names(row) else "is not an object"
            raise invalid(
                f"Failed to process element: {index} of 'instances' list. It {given}, "
                f"but its keys must be equal to: {in_braces(keys)}"
            )


def _named(given: Any, servable: Servable) -> dict[str, Any]:
    if not _has_names(given):
        return _sole_input(given, servable, "inputs is a plain value/list, but expecting an object")
    for key in servable.inputs:
        if key not in given and key not in servable.defaults:
            raise invalid(f"Missing named input: {key} in 'inputs' object.")
    if fixed := servable.fixed.intersection(given):  # TensorFlow Serving ignores other keys.
        raise invalid(
            f"A request can't give {in_braces(fixed)}. "
            f"The function is served with the inputs {in_braces(servable.inputs)}."
        )
    return {key: given[key] for key in servable.inputs if key in given}


def _sole_input(value: Any, servable: Servable, complaint: str) -> dict[str, Any]:
    if len(servable.inputs) != 1:
        raise invalid(f"{complaint}, as the signature's inputs are {in_braces(servable.inputs)}")
    return dict.fromkeys(servable.inputs, value)


def _has_names(value: Any) -> bool:
    return type(value) is dict and not _is_base64(value)


def _is_base64(value: Mapping[str, Any]) -> bool:
    return len(value) == 1 and type(value.get("b64")) in (str, bytes)


def _tensor(value: Any, dtype: DType, budget: RequestBudget) -> NDArray[Any]:
    if type(value) is LargeList:
        parts: list[NDArray[Any]] = []
        for piece in value.pieces():
            _append(parts, _tensor(piece, dtype, budget))
        return _joined(parts)
    if type(value) is list and value and type(value[0]) is LargeList:  # Such an item comes alone.
        if (row := _tensor(value[0], dtype, budget)).ndim == MAX_RANK:
            raise invalid(TOO_DEEP)
        return row[None]
    array = _small_tensor(value, dtype)
    budget.hold_tensor(array)
    return array


def _append(parts: list[NDArray[Any]], part: NDArray[Any]) -> None:
    if parts and part.shape[1:] != parts[0].shape[1:]:
        raise invalid(
            f"Encountered list at unexpected size: an item has the shape {list(part.shape[1:])}, "
            f"and the first has {list(parts[0].shape[1:])}"
        )
    parts.append(part)


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _small_tensor(value: Any, dtype: DType) -> NDArray[Any]:
    if dtype not in ARRAYS or (allowed := _TYPES.get(kind_of(dtype))) is None:
        raise Error(Code.UNIMPLEMENTED, f"JSON has no form for the type {type_name(dtype)}.")
    items, shape = _flattened(value)
    doubles = _doubles(items) if float in allowed else None
    if doubles is None and not set(map(type, items)) <= allowed:
        wrong = next(item for item in items if type(item) not in allowed)
        if type(wrong) is list:
            raise invalid(f"Encountered list at unexpected level: {len(shape)}")
        raise invalid(
            f"JSON Value: {_quote(wrong)} Type: {_JSON_TYPES.get(type(wrong), 'Number')} "
            f"is not of expected type: {type_name(dtype)}"
        )
    if dtype == STRING:
        return np.array([*map(_bytes, items)], STRING).reshape(shape)
    try:
        with np.errstate(over="raise"):
            flat = (
                np.fromiter(items, dtype, len(items)) if doubles is None else doubles.astype(dtype)
            )
            return flat.reshape(shape)
    except (ArithmeticError, TypeError):
        raise invalid(f"A number is out of the range of {type_name(dtype)}.") from None


def _doubles(items: list[Any]) -> NDArray[Any] | None:
    """The items if they are plainly all numbers, which is quicker than to check each one's type."""
    try:
        doubles = np.frombuffer(struct.pack(f"{len(items)}d", *items))
    except struct.error:
        return None
    may_have_bools = np.count_nonzero(doubles == doubles.astype(bool))
    return None if may_have_bools and bool in map(type, items) else doubles


def _flattened(value: Any) -> tuple[list[Any], list[int]]:
    """The items and the shape of nested lists. At each level, all must be as long as the first."""
    items, shape = [value], list[int]()
    while items and type(items[0]) is list:
        if len(shape) == MAX_RANK:
            raise invalid(TOO_DEEP)
        size = len(items[0])
        for item in items:
            if type(item) is not list:
                raise invalid(f"JSON Value: {_quote(item)} found at incorrect level: {len(shape)}")
            if len(item) != size:
                raise invalid(
                    f"Encountered list at unexpected size: {len(item)} at level: {len(shape)} "
                    f"expected size: {size}"
                )
        shape.append(size)
        items = list(chain.from_iterable(items)) if len(items) > 1 else items[0]
    return items, shape


def _bytes(value: str | bytes | dict[str, Any]) -> bytes:
    if isinstance(value, dict):
        if not _is_base64(value):
            raise invalid(f"JSON Value: {_quote(value)} not formatted correctly for base64 data")
        return _from_base64(_bytes(value["b64"]))
    try:
        return value.encode() if isinstance(value, str) else value
    except UnicodeEncodeError:
        raise invalid(f"JSON Value: {_quote(value)} is not valid Unicode") from None


def _from_base64(text: bytes) -> bytes:
    parts, digits = [], b""
    try:
        for start in range(0, len(text), PIECE_BYTES):
            digits += text[start : start + PIECE_BYTES].translate(_FROM_URL_SAFE, b" \t\r\n=")
            whole = len(digits) // 4 * 4
            parts.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
            digits = digits[whole:]
        parts.append(binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True))
    except ValueError:
        raise invalid("Unable to base64 decode") from None
    return b"".join(parts)


def examples_of(request: Mapping[str, Any], budget: RequestBudget) -> NDArray[Any]:
    serialized, examples = list[bytes](), request.get("examples")
    for piece in pieces_of(examples) if type(examples) in _LISTS else ():  # type: ignore[arg-type]
        budget.count_items(len(piece))
        serialized += make_examples(_features(example, budget) for example in piece).tolist()
    if not serialized:
        raise invalid("Expecting 'examples' to be a list of at least one example")
    [context] = make_examples([_features(request.get("context", {}), budget)])
    return with_context(serialized, context, budget)


def _features(example: Any, budget: RequestBudget) -> dict[str, list[Any]]:
    if type(example) is not dict:
        raise invalid(f"Example must be JSON object but got {_quote(example)}")
    features = {}
    for name, value in example.items():
        items = value if type(value) is list else [value]
        if type(value) is LargeList:
            items = []
            for piece in value.pieces():
                budget.count_items(len(piece))
                items += piece
                if list in set(map(type, piece)):  # It is refused below, before more are made.
                    break
        types = set(map(type, items))
        if types <= _STRINGS:
            items = [*map(_bytes, items)]
        elif not (types <= {int, bool} or types == {float}):
            raise invalid(
                f"Unexpected element type in feature: {name:.200}. It must hold only strings, "
                f"only integers, or only decimals such as 1.0, and not {_quote(value)}"
            )
        features[name] = items
    return features
