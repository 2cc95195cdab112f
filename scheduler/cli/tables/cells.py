"""Convert a column's cells to the dtype that a model takes, or find the row that can't be."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from devices.dtypes import BOOL, INTEGERS, STRING, UINT64, DType, name_of
from devices.errors import Error
from scheduler.cli.strings import to_bytes, to_text
from scheduler.cli.tables.columns import column_of
from scheduler.cli.tables.source import Array, Spelling
from scheduler.cli.tables.streams import ENCODING_ADVICE
from scheduler.functions.values import Spec

T = TypeVar("T")

_GROUPED = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"  # Either a fraction, or so many thousands.


class BadCell(Exception):
    def __init__(self, row: int, column: str, why: str) -> None:
        self.row, self.column, self.why = row, column, why


class Cells(NamedTuple):
    """A column's values, end to end, and for each depth of lists the lengths of those."""

    values: Any
    lengths: Sequence[NDArray[Any]]

    @property
    def cell_shape(self) -> tuple[int, ...] | None:
        """The shape that every cell has, if there is one."""
        if any(len(sizes) and sizes.min() != sizes.max() for sizes in self.lengths):
            return None
        return tuple(int(sizes[0]) if len(sizes) else 0 for sizes in self.lengths)


def by_row(convert: Callable[[Array], T], column: Array, name: str) -> T:
    """Convert a column. If that raises ValueError, find the first row with which it does."""
    with suppress(ValueError):
        return convert(column)

    def complaint(start: int, stop: int) -> str | None:
        try:
            convert(column[start:stop])
        except ValueError as error:
            return str(error)
        return None

    # Whole beginnings are tried, since a cell may be bad only beside those before it.
    row = bisect_left(range(len(column) - 1), True, key=lambda n: bool(complaint(0, n + 1)))
    unlike = "its value is of another kind, or depth of lists, than those of the rows before it"
    raise BadCell(row, name, complaint(row, row + 1) or unlike)


def require_utf8(column: Array) -> Array:
    """Check text that came from a file of text, which is read without that check."""
    if pa.types.is_string(column.type):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            shown = column.view(pa.binary())[0].as_py()
            raise ValueError(f"{shown!r:.80} is not UTF-8. {ENCODING_ADVICE}") from None
    return column


def read_cells(column: Array, dtype: DType, spelling: Spelling, may_be_lists: bool) -> Cells:
    """Unpack a column. Its values are an Arrow array if they are strings, and otherwise NumPy's.

    A ValueError describes the first cell, so it is of use once `by_row` has left only the bad one.
    """
    column = _decoded(column)
    if column.type == pa.json_():
        column = _from_json(column.storage.to_pylist(), dtype)
    elif _is_text(column) and spelling.is_padded:
        column = pc.utf8_trim_whitespace(require_utf8(column))
        if pc.any(pc.starts_with(column, '"')).as_py():
            raise ValueError("a space comes before its quote. Remove the spaces after delimiters")
    if _is_text(column) and may_be_lists and (spelling.is_all_text or dtype != STRING):
        column = _with_lists_parsed(column, dtype, spelling)
    lengths = []
    while not column.null_count and _is_list(column):
        lengths.append(pc.list_value_length(column).to_numpy())
        column = _decoded(column.flatten())
    if column.null_count:
        raise ValueError("it has a null in its list" if lengths else "it has no value")
    return Cells(
        _strings(column) if dtype == STRING else _numbers(column, dtype, spelling), lengths
    )


def has_decimal_points(column: Array, name: str) -> bool:
    """Whether a cell shows that points mark decimals. If all could group thousands, refuse them."""
    points = pc.match_substring(column, ".").true_count
    may_be_grouped = pc.match_substring_regex(column, _GROUPED)
    if points and points == may_be_grouped.true_count:
        row = pc.index(may_be_grouped, True).as_py()
        why = "may be a fraction or thousands, in a file with semicolons. Give --decimal '.' or ','"
        raise BadCell(row, name, f"{column[row].as_py()!r} {why}")
    return bool(points)


def _decoded(column: Array) -> Array:
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    if isinstance(column.type, pa.BaseExtensionType) and column.type != pa.json_():
        return column.storage
    return column


def _is_text(column: Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def _is_list(column: Array) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _from_json(texts: Sequence[str | None], dtype: DType) -> Array:
    """A column from JSON of mixed kinds, such as single values among lists."""
    values = [text and json.loads(text) for text in texts]
    if list in map(type, values):
        values = [value if type(value) is list else [value] for value in values]
    column = column_of(_spelled(values) if dtype != STRING else values)
    if column.type != pa.json_():
        return column
    with suppress(pa.ArrowException):  # Bytes that are not UTF-8 are spelled as surrogates.
        return pa.array(_encoded(values))
    raise ValueError(f"{texts[0]!s:.80} is not made of {name_of(dtype)} values")


def _spelled(value: Any) -> Any:
    """Numbers as their text, which holds any of them, and can sit beside a quoted one."""
    if type(value) is list:
        return [*map(_spelled, value)]
    return repr(value) if type(value) in (int, float) else value


def _encoded(value: Any) -> Any:
    if type(value) is list:
        return [*map(_encoded, value)]
    if type(value) is not str:
        raise pa.ArrowTypeError
    return to_bytes(value).item()


def _with_lists_parsed(column: Array, dtype: DType, spelling: Spelling) -> Array:
    """Read the cells that hold a JSON list. Among those, any other cell is a list of one."""
    opening = r"""^\s*\[\s*(["'\[]|\]\s*$)""" if dtype == STRING else r"^\s*\["
    are_lists = pc.match_substring_regex(column, opening)
    if not are_lists.true_count:
        return column
    if spelling.decimal == "," and dtype != STRING:
        raise ValueError("a list can't be written with decimal commas")
    pairs = zip(require_utf8(column).to_pylist(), are_lists.to_pylist(), strict=True)
    texts = [text if is_list else json.dumps([text] if text else []) for text, is_list in pairs]
    try:
        return _from_json(texts, dtype)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f'{texts[0]!r:.80} is not a JSON list, like [1, 2] or ["a"]') from None


def _strings(column: Array) -> Array:
    is_bytes = column.type in (pa.binary(), pa.large_binary(), pa.binary_view())
    if len(column) and not (
        is_bytes or _is_text(column) or pa.types.is_fixed_size_binary(column.type)
    ):
        raise ValueError(f"{column[0]!s:.80} is {column.type}, but the model takes text")
    return require_utf8(column).cast(pa.binary()) if len(column) else pa.array([], pa.binary())


def _numbers(column: Array, dtype: DType, spelling: Spelling) -> NDArray[Any]:
    if not len(column):
        return np.empty(0, dtype)
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if _is_text(column) or pa.types.is_decimal(column.type):
        column = _parsed(column.cast(pa.string()), dtype, spelling)
    elif not (is_number or pa.types.is_boolean(column.type)):
        raise ValueError(
            f"{column[0]!s:.80} is {column.type}, but the model takes {name_of(dtype)}"
        )
    numbers = column.to_numpy(zero_copy_only=False)
    if numbers.dtype == dtype:
        return np.asarray(numbers)
    if dtype not in INTEGERS or numbers.dtype not in INTEGERS:
        numbers = numbers.astype(np.float64, copy=False)  # A Spec converts this to any kind.
    try:
        return np.asarray(Spec(dtype).accept(numbers, ""))
    except Error:
        raise ValueError(f"{name_of(dtype)} can't hold {column[0]}") from None


def _parsed(column: Array, dtype: DType, spelling: Spelling) -> Array:
    kinds = {BOOL: pa.bool_(), UINT64: pa.uint64()}
    kind = kinds.get(dtype, pa.int64() if dtype in INTEGERS else pa.float64())
    texts = column
    if spelling.decimal == ",":  # Swapped, so that a point is refused as a comma otherwise is.
        texts = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
    with suppress(pa.ArrowInvalid):
        return _cast(texts, kind)
    texts = pc.utf8_trim_whitespace(require_utf8(texts))
    if dtype in INTEGERS:
        texts = pc.replace_substring_regex(texts, r"^(?:\+|(-))?(\d+)(?:\.0*)?$", r"\1\2")
    with suppress(pa.ArrowInvalid):
        return _cast(texts, kind)
    raise ValueError(_not_a_number(to_text(column.view(pa.binary())[0].as_py()), dtype, spelling))


def _cast(texts: Array, kind: Any) -> Array:
    """Arrow's cast, which by itself takes 0xFFFFFFFFFFFFFFFF for -1, and 1e999 for an infinity."""
    numbers = texts.cast(kind)
    if pa.types.is_integer(kind) and any(pc.starts_with(texts, x).true_count for x in ("0x", "0X")):
        raise pa.ArrowInvalid
    if kind == pa.float64() and (are_infinite := np.isinf(numbers.to_numpy())).any():
        with_digits = pc.match_substring_regex(texts.filter(are_infinite), r"\d")
        if with_digits.true_count:
            raise pa.ArrowInvalid
    return numbers


def _not_a_number(text: str, dtype: DType, spelling: Spelling) -> str:
    if not text.strip():
        return f"it is empty, but the model takes {name_of(dtype)}"
    why = f"{text!r:.80} is not {name_of(dtype)}"
    if spelling.decimal == "," and "." in text:
        return f"{why}, with --decimal ','. Write numbers with no thousands separator"
    if spelling.is_all_text and spelling.decimal != "," and "," in text:
        return f"{why}. For decimal commas give --decimal ','; a thousands separator is never read"
    return why
