"""Results as the REST API's JSON."""

import base64
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from devices.dtypes import FLOAT16, FLOAT32, NOT_IN_NUMPY, STRING
from devices.errors import invalid
from scheduler.serving.inference import type_name
from scheduler.serving.servable import Tensors

_NOT_FINITE = {"nan": b"NaN", "inf": b"Infinity", "-inf": b"-Infinity"}


def as_rows(results: Tensors) -> bytes:
    sizes = {key: array.shape[:1] for key, array in results.items()}
    for key, size in sizes.items():
        if not size:
            raise invalid(f"Tensor name: {key} has no shape information. Use 'inputs'.")
        if size != (first := next(iter(sizes.values()))):
            raise invalid(
                f"Tensor name: {key} has inconsistent batch size: {size[0]} "
                f"expecting: {first[0]}. Use 'inputs'."
            )
    if len(results) == 1:
        return orjson.dumps({"predictions": _named(results)})
    rows = range(max(map(len, results.values()), default=0))
    predictions = [_named({key: x[row, ...] for key, x in results.items()}) for row in rows]
    return orjson.dumps({"predictions": predictions})


def as_columns(results: Tensors) -> bytes:
    return orjson.dumps({"outputs": _named(results)})


def as_classes(labels: NDArray[Any], scores: NDArray[Any]) -> bytes:
    rows = zip(labels.tolist(), scores, strict=True)
    results = [[(_text(a), _numbers(b)) for a, b in zip(*row, strict=True)] for row in rows]
    return orjson.dumps({"results": results})


def as_values(values: NDArray[Any]) -> bytes:
    return orjson.dumps({"results": _numbers(values)})


def _named(results: Tensors) -> Any:
    """The outputs' JSON values by name, or just the value if there is only one."""
    values = {key: _value(key, array) for key, array in results.items()}
    return next(iter(values.values())) if len(values) == 1 else values


def _value(key: str, array: NDArray[Any]) -> Any:
    if array.dtype == FLOAT16 or array.dtype in NOT_IN_NUMPY:
        return _numbers(array.astype(FLOAT32))
    if array.dtype.kind in "biuf":
        return _numbers(array)
    if array.dtype != STRING or not all(type(item) is bytes for item in array.flat):
        raise invalid(f"Failed to write JSON value for {key}, of type {type_name(array.dtype)}")
    items: Iterable[Any] = map(_base64 if key.endswith("_bytes") else _text, array.flat)
    return np.fromiter(items, object, array.size).reshape(array.shape).tolist()


def _numbers(array: NDArray[Any]) -> Any:
    """Numbers as JSON, with the fewest digits that read back the same in its dtype."""
    if not array.size:
        return array.tolist()
    plain = np.ascontiguousarray(array) if array.ndim else array[()]
    text = orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # orjson writes NaN and the infinities as null.
        flat = np.ravel(array)
        words = [_NOT_FINITE[str(number)] for number in flat[~np.isfinite(flat)].tolist()]
        text = b"".join(chain.from_iterable(zip(text.split(b"null"), [*words, b""], strict=True)))
    return orjson.Fragment(text)


def _text(string: bytes) -> Any:
    try:
        return string.decode()
    except UnicodeDecodeError:
        return _base64(string)


def _base64(string: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(string).decode()}
