"""Reading the files in a model's folder, and filling tables from them."""

from typing import Any

import numpy as np

from devices.dtypes import FLOAT32, FLOAT64, INDICES, INT32, INT64, STRING, DType, name_of
from devices.errors import Code, Error, invalid
from devices.kernels import Context, Tensor, Trait, kernel
from devices.kernels.table_kinds import FixedTable
from devices.kernels.texts import check_bytes, numbers, shown, strings, text

_LINE_NUMBER = -1
_WHOLE_LINE = -2
_COLUMN_DTYPES = INDICES | {STRING, FLOAT32, FLOAT64}
_LINE_DTYPES = {_LINE_NUMBER: frozenset({INT64}), _WHOLE_LINE: INDICES | {STRING}}


@kernel("ReadFile", Trait.NO_EFFECT, Trait.READS_FILE, outputs="contents", stateful=True)
def read_file(filename: Tensor[bytes], /, *, context: Context) -> Tensor[bytes]:
    return strings([_contents(context, text(filename, "filename"))], ())


def _contents(context: Context, name: bytes) -> bytes:
    path = context.readable(name)
    try:
        check_bytes(path.stat().st_size)
        if not path.is_file():  # Opening a pipe could block for ever.
            raise Error(Code.FAILED_PRECONDITION, f"{str(path)!r} is not a regular file.")
        return path.read_bytes()
    except OSError as error:
        code = Code.PERMISSION_DENIED if isinstance(error, PermissionError) else Code.NOT_FOUND
        raise Error(code, f"Cannot read {str(path)!r}: {error.strerror}.") from None


def fill_from_file(
    table: FixedTable,
    context: Context,
    name: bytes,
    columns: tuple[int, int],
    size: int,
    delimiter: bytes,
    offset: int,
) -> None:
    """Take an entry from each of the first `size` lines, or from all if that is -1."""
    sources = list(zip(columns, (table.key_dtype, table.value_dtype), strict=True))
    for column, dtype in sources:
        if column < _WHOLE_LINE or dtype not in _LINE_DTYPES.get(column, _COLUMN_DTYPES):
            raise invalid(f"A table can't take {name_of(dtype)} from the column {column}.")
    if len(delimiter) != 1:
        raise invalid(f"Attr 'delimiter' must be one byte, not {shown(delimiter)}.")
    if not name:
        raise invalid("The name of the vocabulary file is empty.")
    data = _contents(context, name)
    if table.is_filled:
        return
    try:
        lines = _lines(data, size)
        keys, values = (_column(lines, *source, delimiter, offset) for source in sources)
        table.replace(keys, values)
    except Error as error:
        file = name.decode(errors="replace")
        raise Error(error.code, f"In the vocabulary file {file!r}: {error.message}") from None


def _lines(data: bytes, size: int) -> list[bytes]:
    lines = [line.removesuffix(b"\r") for line in data.split(b"\n")]
    if not lines[-1]:
        lines.pop()
    if size < -1 or size > len(lines):
        raise invalid(f"Attr 'vocab_size' is {size}, but there are {len(lines)} lines.")
    if size >= 0:
        del lines[size:]
    if not lines:
        raise Error(Code.OUT_OF_RANGE, "There is no line to read.")
    if b"" in lines:
        raise invalid(f"Line {lines.index(b'') + 1} is empty.")
    return lines


def _column(lines: list[bytes], column: int, dtype: DType, delimiter: bytes, offset: int) -> Any:
    if column == _LINE_NUMBER:
        return np.arange(len(lines)) + offset
    fields = lines
    if column != _WHOLE_LINE:
        try:
            fields = [line.split(delimiter)[column] for line in lines]
        except IndexError:
            short = next(line for line in lines if line.count(delimiter) < column)
            raise invalid(f"The line {shown(short)} has no column {column}.") from None
    if dtype == STRING:
        return strings(fields)
    values = numbers(fields, dtype)
    # TensorFlow adds the offset to an int32 that it reads, but not to an int64.
    return (values + np.int64(offset)).astype(INT32) if dtype == INT32 else values
