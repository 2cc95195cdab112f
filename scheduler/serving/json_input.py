"""Tensors and tf.Examples from the REST API's JSON."""

import binascii
import json
import math
import reprlib
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from devices.dtypes import ARRAYS, STRING, DType
from devices.errors import Code, Error, invalid
from devices.kernels.operands import MAX_RANK
from scheduler.formats.examples.making import make_examples
from scheduler.formats.tensors import Budget
from scheduler.functions.values import kind_of
from scheduler.serving.inference import in_braces, type_name, with_context
from scheduler.serving.servable import DEFAULT_SIGNATURE, Servable, Tensors

# Parsing holds the GIL, and each list or object takes far more time and memory than its two bytes.
MAX_CONTAINERS = 1 << 21

_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "f": {int, float}, "O": {str, dict}}
_JSON_TYPES = {bool: "Boolean", str: "String", dict: "Object", list: "Array", type(None): "Null"}
_FROM_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
_quote = reprlib.Repr().repr


def parse(body: bytes) -> tuple[dict[str, Any], str]:
    """The request's object, and the name of the signature that it asks for."""
    if len(body) > MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        raise Error(
            Code.RESOURCE_EXHAUSTED,
            f"The JSON has more than {MAX_CONTAINERS:,} lists and objects. Use gRPC, or send less.",
        )
    try:
        request = orjson.loads(body)
    except orjson.JSONDecodeError:
        request = _parse_leniently(body)
    if type(request) is not dict:
        raise invalid(f"JSON Value: {_quote(request)} Is not object")
    if type(signature := request.get("signature_name", "")) is not str:
        raise invalid("'signature_name' key must be a string value.")
    return request, signature or DEFAULT_SIGNATURE


def _parse_leniently(body: bytes) -> Any:
    """Parse JSON that has NaN, Infinity, a byte order mark or UTF-16, ten times as slowly."""
    try:
        return json.loads(body, parse_float=_finite)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at offset: {error.pos}" if body else "The document is empty"
    except UnicodeDecodeError as error:
        cause = f'It is not UTF-8 at offset: {error.start}. Send bytes as {{"b64": "..."}}.'
    except RecursionError:
        cause = f"It is nested too deeply. A tensor has at most {MAX_RANK} levels."
    except ValueError:
        cause = "A number has too many digits."
    raise invalid(f"JSON Parse error: {cause}")


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise invalid(f"JSON Parse error: The number {digits:.40} is too large for a float.")
    return number


def inputs_of(request: Mapping[str, Any], servable: Servable) -> Tensors:
    if "instances" in request and "inputs" in request:
        raise invalid("Expecting only one of 'inputs' or 'instances' keys to exist")
    if "instances" in request:
        columns = _columns_of_rows(request["instances"], servable)
    elif "inputs" in request:
        columns = _named(request["inputs"], servable)
    else:
        raise invalid("Missing 'inputs' or 'instances' key")
    tensors = {}
    for key, value in columns.items():
        try:
            tensors[key] = _tensor(value, servable.inputs[key].dtype)
        except Error as error:
            raise Error(error.code, f"Failed to process input {key!r}: {error}") from None
    return tensors


def _columns_of_rows(rows: Any, servable: Servable) -> dict[str, Any]:
    if type(rows) is not list:
        raise invalid("Expecting 'instances' to be a list")
    if not rows:
        raise invalid("No values in 'instances' array")
    if not _has_names(rows[0]):
        return _sole_input(
            rows, servable, "instances is a plain list, but expecting list of objects"
        )
    keys = rows[0].keys()
    if not servable.inputs.keys() - servable.defaults.keys() <= keys <= servable.inputs.keys():
        keys = servable.inputs.keys()
    for index, row in enumerate(rows):
        if not _has_names(row) or row.keys() != keys:
            given = f"has the keys {in_braces(row)}" if _has_names(row) else "is not an object"
            raise invalid(
                f"Failed to process element: {index} of 'instances' list. It {given}, "
                f"but its keys must be equal to: {in_braces(keys)}"
            )
    return {key: [row[key] for row in rows] for key in keys}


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
    return len(value) == 1 and type(value.get("b64")) is str


def _tensor(value: Any, dtype: DType) -> NDArray[Any]:
    if dtype not in ARRAYS or (allowed := _TYPES.get(kind_of(dtype))) is None:
        raise Error(Code.UNIMPLEMENTED, f"JSON has no form for the type {type_name(dtype)}.")
    items, shape = _flattened(value)
    if not set(map(type, items)) <= allowed:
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
            return np.fromiter(items, dtype, len(items)).reshape(shape)
    except (ArithmeticError, TypeError):
        raise invalid(f"A number is out of the range of {type_name(dtype)}.") from None


def _flattened(value: Any) -> tuple[list[Any], list[int]]:
    """The items and the shape of nested lists. At each level, all must be as long as the first."""
    items, shape = [value], list[int]()
    while items and type(items[0]) is list:
        if len(shape) == MAX_RANK:
            raise invalid(f"It is nested too deeply. A tensor has at most {MAX_RANK} levels.")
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


def _bytes(value: str | dict[str, Any]) -> bytes:
    if not isinstance(value, str) and not _is_base64(value):
        raise invalid(f"JSON Value: {_quote(value)} not formatted correctly for base64 data")
    try:
        if isinstance(value, str):
            return value.encode()
        digits = value["b64"].translate(_FROM_URL_SAFE)
        return binascii.a2b_base64(digits + "=" * (-len(digits) % 4), strict_mode=True)
    except UnicodeEncodeError:
        raise invalid(f"JSON Value: {_quote(value)} is not valid Unicode") from None
    except ValueError:
        raise invalid("Unable to base64 decode") from None


def examples_of(request: Mapping[str, Any], budget: Budget) -> NDArray[Any]:
    if type(examples := request.get("examples")) is not list or not examples:
        raise invalid("Expecting 'examples' to be a list of at least one example")
    serialized = make_examples(map(_features, examples)).tolist()
    return with_context(
        serialized, make_examples([_features(request.get("context", {}))])[0], budget
    )


def _features(example: Any) -> dict[str, list[Any]]:
    if type(example) is not dict:
        raise invalid(f"Example must be JSON object but got {_quote(example)}")
    features = {}
    for name, value in example.items():
        items = value if type(value) is list else [value]
        types = set(map(type, items))
        if types <= {str, dict}:
            items = [*map(_bytes, items)]
        elif not (types <= {int, bool} or types == {float}):
            raise invalid(
                f"Unexpected element type in feature: {name:.200}. It must hold only strings, "
                f"only integers, or only decimals such as 1.0, and not {_quote(value)}"
            )
        features[name] = items
    return features
