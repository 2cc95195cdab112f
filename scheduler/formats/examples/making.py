"""Serialized Examples from Python values."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import STRING
from devices.errors import Error, invalid
from scheduler.formats import messages

_MAX_FLOAT = 3.4028235e38


def make_examples(rows: Iterable[Mapping[str, Any]]) -> NDArray[Any]:
    """A vector of serialized tf.Examples, one for each dict from feature names to values.

        await runtime.run(signature, examples=make_examples([{"age": 31, "tags": ["a", "b"]}]))

    A value is a string, a number, or a list or array of one kind of them, which is flattened.
    Its type picks the feature's: `str` (as UTF-8) and `bytes` give bytes, integers and bools
    give int64, and floats give float32. So write 3.0 for a float feature, not 3. None and an
    empty list give a feature with no value, for which a model uses its default.
    """
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise invalid(f"Expected a list with a dict for each example, not {_a(rows)}.")
    return np.array([_example(row, index) for index, row in enumerate(rows)], STRING)


def _example(row: Mapping[str, Any], index: int) -> bytes:
    if not isinstance(row, Mapping):
        raise invalid(f"Row {index} must be a dict from feature names to values, not {_a(row)}.")
    example = messages.ExampleOutline()
    for name, value in row.items():
        try:
            if not isinstance(name, str | bytes):
                raise invalid(f"its name must be a string, not {_a(name)}")
            example.features.entries.add(key=_encoded(name), value=_feature(value))
        except Error as error:
            raise invalid(f"Cannot make the feature {name!r} of row {index}: {error}.") from None
    return bytes(example.SerializeToString())


def _feature(value: Any) -> bytes:
    items = [] if value is None else _flattened(value)
    kinds = set(map(type, items))
    if not items:
        return b""
    if all(issubclass(kind, str | bytes) for kind in kinds):
        feature = messages.Feature(bytes_list={"value": map(_encoded, items)})
    elif all(issubclass(kind, Integral) for kind in kinds):
        if min(items) < -(1 << 63) or max(items) >= 1 << 63:
            raise invalid("an integer is out of the range of int64")
        feature = messages.Feature(int64_list={"value": map(int, items)})
    elif all(issubclass(kind, Real) for kind in kinds):
        if any(_MAX_FLOAT < abs(item) < np.inf for item in items):
            raise invalid("a number is out of the range of float32")
        feature = messages.Feature(float_list={"value": map(float, items)})
    else:
        held = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise invalid(f"it must hold only strings or only numbers, but holds {held}")
    return bytes(feature.SerializeToString())


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        items: list[Any] = value.ravel().tolist()
        return items
    if isinstance(value, list | tuple | range):
        return [item for part in value for item in _flattened(part)]
    return [value]


def _encoded(string: str | bytes) -> bytes:
    try:
        return string.encode() if isinstance(string, str) else string
    except UnicodeEncodeError:
        raise invalid(f"{string!r:.80} is not valid Unicode") from None


def _a(value: object) -> str:
    return f"a value of type {type(value).__name__}"
