"""Set up the nests that have a head: their tables of taps, and their weights."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import INT32
from devices.kernels.windows import Axis
from scheduler.compiler.native.builder import StepBuilder
from scheduler.compiler.native.codegen.operations import FLOATS
from scheduler.compiler.native.codegen.tiling import MAX_ROWS, has_short_sums, panel_width
from scheduler.compiler.native.quantizing import Quantized
from scheduler.compiler.native.rules.registry import require
from scheduler.compiler.native.steps import HEAD, PADDING, PRODUCT, Head, Nest, Store, Term
from scheduler.compiler.native.symbols import Size, ceil_div, is_static, typical
from scheduler.compiler.native.views import View

MAX_TABLE = 1 << 26
_FEW_ROWS = 4 * MAX_ROWS
_FEW_ROWS_IN_BANDS = 16 * MAX_ROWS  # Where the kernel packs a little at a time, for itself.
_NEAR_STRIDE = 256  # Rows of a panel that are further apart than this crowd the same cache sets.
_LARGE_MATRIX = 1 << 17


def is_large(matrices: View) -> bool:
    """Whether so much depends on how these are read that it is worth guards, such as this one."""
    return bool(math.prod(matrices.shape[-2:]) >= _LARGE_MATRIX)


def matrix_product(builder: StepBuilder, x: View, weights: View) -> View:
    """[*batch, rows, inner] by [*batch, inner, columns]. Nothing is empty."""
    x = builder.with_contiguous_rows(x)
    rows = x.restrided(x.shape[:-1], x.strides[:-1])
    inner, large = x.shape[-1], is_large(weights)
    few = _FEW_ROWS_IN_BANDS if has_short_sums(inner, large) else _FEW_ROWS
    weights_read, is_packed = _as_read(builder, PRODUCT, weights, x.shape[-2], few)
    head = Head(PRODUCT, rows, None, None, 0.0, inner, weights_read, is_packed, large)
    return with_head(builder, (*rows.shape, weights.shape[-1]), head)


def over_windows(
    builder: StepBuilder,
    kind: str,
    x: View,
    windows: Sequence[Axis],
    weights: View | None = None,
    *,
    initial: float = 0.0,
    padding: float = 0.0,
    columns: int | None = None,
) -> View:
    """Map a non-empty [*batch, *window axes, channels] to [*batch, windows, columns].

    `weights` are [*batch, taps * depth, columns], or if `columns` is given, already in panels.
    """
    x = builder.with_contiguous_rows(x)
    rank = x.rank - len(windows) - 1
    batch, channels = x.shape[:rank], x.shape[-1]
    rows, taps = (math.prod(getattr(a, part) for a in windows) for part in ("outputs", "taps"))
    require(rows * taps <= MAX_TABLE and x.buffer.size < 2**31, "It is too large.")
    numbers = [
        n for pair in zip(windows, x.strides[rank:], strict=False) for n in (*pair[0], pair[1])
    ]
    if (key := ("taps", *numbers)) not in builder.tables:
        builder.tables[key] = View.computed((taps, rows + MAX_ROWS), INT32, _table, *numbers)
    margin = None
    if not all(is_static(*axis) and axis.is_unpadded for axis in windows):
        fill = partial(np.full, fill_value=padding, dtype=x.dtype)
        margin = View.computed([channels], x.dtype, fill, channels)
    head = Head(
        kind,
        x.restrided(batch, x.strides[:rank]),
        builder.tables[key],
        margin,
        initial,
        channels if kind == PRODUCT else 1,
        *(_as_read(builder, kind, weights, rows) if weights and not columns else (weights, True)),
    )
    columns = columns or (weights.shape[-1] if weights else channels)
    return with_head(builder, (*batch, rows, columns), head)


def with_head(builder: StepBuilder, shape: Sequence[Size], head: Head) -> View:
    # A kernel takes int32s for words of four bytes, which only a quantized product's are.
    form = head.weights and builder.forms.get(head.weights.buffer)
    is_quantized = bool(form and isinstance(form[1], Quantized))
    require(head.source.dtype in FLOATS or is_quantized, "It has native code only for floats.")
    result = builder.scratch(shape, head.source.dtype)
    builder.steps.append(Nest(result.shape, (Term(HEAD, result.dtype),), (Store(0, result),), head))
    return result


def _table(*numbers: int) -> NDArray[Any]:
    """For each tap, where it lies for each window, and for a few more that fill out a tile.

    The numbers are the fields of each axis, and then its stride in memory.
    """
    step = len(Axis._fields) + 1
    axes = [
        (Axis(*numbers[n : n + step - 1]), numbers[n + step - 1])
        for n in range(0, len(numbers), step)
    ]
    taps, outputs = [axis.taps for axis, _ in axes], [axis.outputs for axis, _ in axes]
    table = np.zeros((math.prod(taps), math.prod(outputs) + MAX_ROWS), INT32)
    entries = table[:, :-MAX_ROWS].reshape(*taps, *outputs)
    outside = []
    for number, (axis, stride) in enumerate(axes):
        starts = np.arange(axis.outputs) * axis.stride - axis.before
        places = np.add.outer(np.arange(axis.taps) * axis.dilation, starts)
        own = np.moveaxis(entries, (number, len(axes) + number), (-2, -1))
        own += (places * stride).astype(INT32)
        outside.append((own, (places < 0) | (places >= axis.size)))
    for own, is_outside in outside:
        own[..., is_outside] = PADDING
    return table


def _as_read(
    builder: StepBuilder, kind: str, weights: View, rows: Size, few: int = _FEW_ROWS
) -> tuple[View, bool]:
    """Matrices as a kernel reads them, and whether that is packed in panels."""
    own = weights
    for axis, stride in enumerate(weights.strides[:-2]):
        own = own.span(axis, 0, 1) if stride == 0 else own
    width = panel_width(kind, weights.shape[-1], weights.dtype, builder.target)
    if own.is_steady:
        panels = builder.pack(own, width)
    elif builder.is_invariant(own) or not _can_stay(own, rows, few):
        with builder.hoisted([own]):
            panels = _packed_now(builder, own, width)
    else:
        return weights, False
    return panels.broadcast((*weights.shape[:-2], *panels.shape[-3:])), True


def _can_stay(weights: View, rows: Size, few: int) -> bool:
    """Whether weights are read too few times, or lie too well already, to be worth packing."""
    if not weights.has_contiguous_rows:
        return False
    stride = weights.strides[-2]
    if is_large(weights):
        return bool(rows <= few or abs(stride) < _NEAR_STRIDE)
    return typical(rows) <= _FEW_ROWS or abs(typical(stride)) < _NEAR_STRIDE


def _packed_now(builder: StepBuilder, weights: View, width: int) -> View:
    """Pack weights as [*batch, panels, inner, width]. A span with no columns does nothing."""
    *batch, inner, columns = weights.shape
    panels = builder.scratch((*batch, ceil_div(columns, width), inner, width), weights.dtype)
    whole, rest = divmod(columns, width)
    axis = len(batch)
    split = weights.span(-1, 0, width).with_axis(axis, whole, width * weights.strides[-1])
    builder.assign(panels.span(axis, 0, whole), split)
    if rest != 0:
        last = panels.move_axis(axis, 0).row(whole)
        builder.assign(last.span(-1, 0, rest), weights.span(-1, columns - rest, rest))
        builder.assign(last.span(-1, rest, -columns % width), builder.filled((), 0, weights.dtype))
    return panels
