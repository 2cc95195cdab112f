"""Tensors written as text."""

import re
from typing import Any

import numpy as np

from devices.dtypes import (
    ANY,
    ARRAYS,
    BOOL,
    COMPLEX,
    FLOAT32,
    FLOAT64,
    INEXACT,
    INTEGERS,
    STRING,
    name_of,
)
from devices.errors import invalid
from devices.kernels import Mixed, T, Tensor, kernel
from devices.kernels.operands import integer, scalar
from devices.kernels.texts import check_bytes, listed, shown, strings, text
from devices.kernels.type_attrs import U
from devices.shapes import checked_shape

_TRUTHS = (b"false", b"true")
_UNPRINTABLE = re.compile(rb"""[\0-\x1f\x7f"'\\]""")
_LETTERS = {b"\n": b"n", b"\r": b"r", b"\t": b"t", b'"': b'"', b"'": b"'", b"\\": b"\\"}


@kernel("AsString", shaped_by="", T=ARRAYS)
def as_string(
    input: Tensor[T],
    /,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: bytes = b"",
) -> Tensor[bytes]:
    checked_shape(input.shape, STRING)
    dtype, items = input.dtype, listed(input)
    if dtype.kind in "biu" and (scientific or shortest or precision >= 0):
        raise invalid(f"A precision or a notation is for floats, not for {name_of(dtype)}.")
    if scientific and shortest:
        raise invalid("Attrs 'scientific' and 'shortest' exclude each other.")
    if fill not in (b"", b" ", b"+", b"-", b"0", b"#"):
        raise invalid(f"Attr 'fill' must be empty or one of ' +-0#', not {shown(fill)}.")
    if width > 0 or precision > 0:
        check_bytes(max(width, precision) * len(items))
    start = b"%" + fill + (b"%d" % width if width > 0 else b"")
    if dtype == BOOL:
        return strings(map(_TRUTHS.__getitem__, items), input.shape)
    if dtype in INEXACT:
        notation = b"e" if scientific else b"g" if shortest else b"f"
        form = start + (b".%d" % precision if precision >= 0 else b"") + notation
        if dtype in COMPLEX:
            pairs = zip(_floats(input.real, form), _floats(input.imag, form), strict=True)
            return strings([b"(%b,%b)" % pair for pair in pairs], input.shape)
        return strings(_floats(input, form), input.shape)
    if dtype.kind == "u" and fill in b" +":  # C gives an unsigned number no sign.
        start = start.replace(fill, b"")
    form = start + (b"d" if dtype in INTEGERS else b"b")
    return strings([form % item for item in items], input.shape)


def _floats(tensor: Any, form: bytes) -> list[bytes]:
    values = tensor.ravel().astype(float)
    written = [form % value for value in values.tolist()]
    # Unlike Python, C shows the sign of a NaN, and pads neither it nor an infinity with zeros.
    for index in (~np.isfinite(values)).nonzero()[0]:
        word = form.replace(b"%0", b"%") % np.copysign(np.inf, values[index])
        written[index] = word.replace(b"inf", b"nan") if np.isnan(values[index]) else word
    return written


@kernel("StringFormat", shaped_by="", T=ARRAYS)
def string_format(
    inputs: Mixed[T], /, *, template: bytes = b"%s", placeholder: bytes = b"%s", summarize: int = 3
) -> Tensor[bytes]:
    first, *rest = template.split(placeholder)
    if len(rest) != len(inputs):
        raise invalid(f"The template has {len(rest)} placeholders, for {len(inputs)} inputs.")
    pairs = zip(inputs, rest, strict=True)
    filled = [_summary(np.asarray(tensor), summarize) + after for tensor, after in pairs]
    return strings([b"".join([first, *filled])], ())


def _summary(tensor: Any, edge: int, depth: int = 0) -> bytes:
    """Nested brackets, with `edge` items from each end of each axis, or all if it is negative."""
    if not tensor.ndim:
        return _item(tensor, is_quoted=depth > 0)
    if not tensor.size:
        return b"[]"
    count = len(tensor)
    is_cut = 0 <= 2 * edge < count
    indices = [*range(edge), *range(count - edge, count)] if is_cut else range(count)
    parts = [_summary(tensor[index, ...], edge, depth + 1) for index in indices]
    if is_cut:
        parts[edge:edge] = [b"..."] if edge else [b"", b"..."]
    gap = b" " if tensor.ndim == 1 else b"\n" * (tensor.ndim - 1) + b" " * (depth + 1)
    return b"[%b]" % gap.join(parts)


def _item(tensor: Any, is_quoted: bool) -> bytes:
    value = tensor.item()
    if tensor.dtype == STRING:
        escaped = _UNPRINTABLE.sub(lambda m: b"\\" + _LETTERS.get(m[0], b"%03o" % m[0][0]), value)
        return b'"%b"' % escaped if is_quoted else bytes(value)
    if tensor.dtype in COMPLEX:
        return b"(%g,%g)" % (value.real, value.imag)
    if tensor.dtype not in INEXACT:
        return b"%d" % value
    dtype, short, exact = (FLOAT64, 15, 17) if tensor.dtype == FLOAT64 else (FLOAT32, 6, 9)
    (written,) = _floats(tensor, b"%%.%dg" % short)
    is_exact = np.isnan(value) or dtype.type(float(written)) == value
    return written if is_exact else b"%.*g" % (exact, value)


@kernel("ShardedFilename", outputs="filename", shaped_by="")
def sharded_filename(
    basename: Tensor[bytes], shard: Tensor[np.int32], num_shards: Tensor[np.int32], /
) -> Tensor[bytes]:
    parts = text(basename, "basename"), integer(shard, "shard"), integer(num_shards, "num_shards")
    return strings([b"%b-%05d-of-%05d" % parts], ())


@kernel("ShardedFilespec", outputs="filename", shaped_by="")
def sharded_filespec(basename: Tensor[bytes], num_shards: Tensor[np.int32], /) -> Tensor[bytes]:
    parts = text(basename, "basename"), integer(num_shards, "num_shards")
    return strings([b"%b-?????-of-%05d" % parts], ())


# A model does not get to write to its host's terminal or files, so these two print nothing.


@kernel("Print", stateful=True, T=ANY, U=ANY)
def print_(
    input: Tensor[T],
    data: Mixed[U],
    /,
    *,
    message: bytes = b"",
    first_n: int = -1,
    summarize: int = 3,
) -> Tensor[T]:
    return input


@kernel("PrintV2", stateful=True)
def print_v2(input: Tensor[bytes], /, *, output_stream: str = "stderr", end: str = "\n") -> None:
    scalar(input, "input")
