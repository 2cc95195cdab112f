"""Results as the REST API's JSON, in pieces that each hold the GIL only briefly."""

import base64
import codecs
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import orjson
from numpy.typing import NDArray

from devices.dtypes import FLOAT16, FLOAT32, NOT_IN_NUMPY, STRING
from devices.errors import invalid
from scheduler.serving.inference import type_name
from scheduler.serving.servable import Tensors
from scheduler.serving.sizes import size_of

Pieces: TypeAlias = Iterable[bytes]

PIECE_ELEMENTS = 1 << 16
PIECE_BYTES = 3 << 16  # Base64 takes three bytes at a time.

_NOT_FINITE = {"nan": b"NaN", "inf": b"Infinity", "-inf": b"-Infinity"}


def as_rows(results: Tensors) -> Pieces:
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
        return _document(b"predictions", _named(results))
    rows = range(max(map(len, results.values()), default=0))
    predictions = (_named({key: x[row, ...] for key, x in results.items()}) for row in rows)
    return _document(b"predictions", _joined(predictions))


def as_columns(results: Tensors) -> Pieces:
    return _document(b"outputs", _named(results))


def as_streamed(value: Any) -> Pieces:
    """What a function has sent: an array, or tuples, lists and dicts of them."""
    return _document(b"outputs", _nested("", value))


def as_classes(labels: NDArray[Any], scores: NDArray[Any]) -> Pieces:
    def pairs(labels: NDArray[Any], scores: NDArray[Any]) -> Iterator[Pieces]:
        for label, score in zip(labels, scores, strict=True):
            yield _joined([_string("", label), [_numbers(score)]])

    return _document(b"results", _joined(map(_joined, map(pairs, labels, scores))))


def as_values(values: NDArray[Any]) -> Pieces:
    return _document(b"results", _tensor("outputs", values))


def _document(name: bytes, value: Pieces) -> Pieces:
    return chain([b'{"%b":' % name], value, [b"}"])


def _joined(items: Iterable[Pieces], brackets: bytes = b"[]") -> Iterator[bytes]:
    yield brackets[:1]
    for number, item in enumerate(items):
        if number:
            yield b","
        yield from item
    yield brackets[1:]


def _named(results: Tensors) -> Pieces:
    """The outputs by name, or just the value if there is only one."""
    return _tensor(*next(iter(results.items()))) if len(results) == 1 else _nested("", results)


def _nested(key: str, value: Any) -> Pieces:
    if isinstance(value, Mapping):
        members = (chain([orjson.dumps(str(k)), b":"], _nested(str(k), value[k])) for k in value)
        return _joined(members, b"{}")
    if isinstance(value, tuple | list):
        return _joined(_nested(key, item) for item in value)
    return [b"null"] if value is None else _tensor(key, np.asarray(value))


def _tensor(key: str, array: NDArray[Any]) -> Pieces:
    if array.dtype == STRING:
        if not array.ndim:
            return _string(key, array[()])
        if size_of([array]) > PIECE_BYTES:
            return _joined(_tensor(key, array[row, ...]) for row in range(len(array)))
        texts = np.fromiter((_text(key, item) for item in array.flat), object, array.size)
        return [orjson.dumps(texts.reshape(array.shape).tolist())]
    if array.dtype.kind not in "biuf" and array.dtype not in NOT_IN_NUMPY:
        raise _unwritable(key, array.dtype)
    # Brackets take time too, and an empty tensor has nothing else.
    row = math.prod(filter(None, array.shape[1:])) * (1 + array.ndim // 4)
    if not array.ndim or len(array) * row <= PIECE_ELEMENTS:
        return [_numbers(array)]
    if (step := PIECE_ELEMENTS // row) <= 1:
        return _joined(_tensor(key, part) for part in array)
    return _joined([_numbers(array[at : at + step])[1:-1]] for at in range(0, len(array), step))


def _numbers(array: NDArray[Any]) -> bytes:
    """Numbers as JSON, with the fewest digits that read back the same in its dtype."""
    if not array.size:
        return orjson.dumps(array.tolist())
    if array.dtype == FLOAT16 or array.dtype in NOT_IN_NUMPY:
        array = array.astype(FLOAT32)
    plain = np.ascontiguousarray(array) if array.ndim else array[()]
    text = orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # orjson writes NaN and the infinities as null.
        flat = np.ravel(array)
        words = [_NOT_FINITE[str(number)] for number in flat[~np.isfinite(flat)].tolist()]
        text = b"".join(chain.from_iterable(zip(text.split(b"null"), [*words, b""], strict=True)))
    return text


def _string(key: str, string: Any) -> Pieces:
    if type(string) is not bytes or len(string) <= PIECE_BYTES:
        return [orjson.dumps(_text(key, string))]
    parts = [string[at : at + PIECE_BYTES] for at in range(0, len(string), PIECE_BYTES)]
    if not key.endswith("_bytes"):
        try:
            texts = [*codecs.iterdecode(parts, "utf-8")]
            return chain([b'"'], (orjson.dumps(text)[1:-1] for text in texts), [b'"'])
        except UnicodeDecodeError:
            pass
    return chain([b'{"b64":"'], map(base64.b64encode, parts), [b'"}'])


def _text(key: str, string: Any) -> str | dict[str, str]:
    if type(string) is not bytes:
        raise _unwritable(key, STRING)
    if not key.endswith("_bytes"):
        try:
            return string.decode()
        except UnicodeDecodeError:
            pass
    return {"b64": base64.b64encode(string).decode()}


def _unwritable(key: str, dtype: Any) -> Exception:
    return invalid(f"Failed to write JSON value for {key}, of type {type_name(dtype)}")
