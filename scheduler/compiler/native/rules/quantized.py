"""Products, convolutions and lookups in 8 bits, for `precision="int8"`.

Which ones are so depends on their weights alone, and each row or image has a step of its own. So
no caller's rows change another's answer.
"""

import math
from collections.abc import Sequence

from devices.dtypes import FLOAT32, INT8, INT32
from devices.kernels.windows import Axis, at_least_zero
from scheduler.compiler.native.builder import StepBuilder
from scheduler.compiler.native.codegen.quantized import WORD_BYTES
from scheduler.compiler.native.codegen.tiling import panel_width
from scheduler.compiler.native.quantizing import Quantized, words_for
from scheduler.compiler.native.rules.joining import padded
from scheduler.compiler.native.rules.tiling import over_windows, with_head
from scheduler.compiler.native.steps import PRODUCT, Dequantize, Head, Quantize
from scheduler.compiler.native.views import View

# A smaller weight gains less than it costs to quantize its inputs.
MIN_SIZE, MIN_DEPTH, MIN_COLUMNS = 1 << 15, 32, 32
MIN_TABLE_ROWS = 4096  # A table of positions is smaller, and its few large columns round badly.
MAX_INNER = 1 << 16  # No int32 sum of so many products overflows.


def is_quantized(builder: StepBuilder, weights: View) -> bool:
    """Whether to quantize weights, which are [*taps, depth, columns]."""
    if not (builder.is_int8 and weights.is_steady and weights.dtype == FLOAT32):
        return False
    if builder.original_of(weights)[0].dtype == INT8:  # Their product must stay exact.
        return False
    *_, depth, columns = weights.shape
    is_large = weights.size >= MIN_SIZE and depth >= MIN_DEPTH and columns >= MIN_COLUMNS
    return bool(is_large and weights.size // columns <= MAX_INNER)


def product(builder: StepBuilder, x: View, weights: View) -> View:
    """[rows, inner] by [inner, columns]."""
    panels, *factors = _weights(builder, weights.with_axis(0))
    levels, *steps = _quantize(builder, x.with_axis(1))
    rows = levels.restrided(levels.shape[:1], levels.strides[:1])
    head = Head(PRODUCT, rows, None, None, 0, levels.shape[-1], panels, is_packed=True)
    sums = with_head(builder, (x.shape[0], weights.shape[1]), head)
    return _dequantize(builder, sums, *(view.with_axis(1) for view in steps), *factors)


def convolution(builder: StepBuilder, x: View, filter: View, windows: Sequence[Axis]) -> View:
    """Map images to [images, pixels, columns]. Their padding is quantized with them."""
    panels, *factors = _weights(builder, builder.reshape(filter, _by_taps(filter)))
    widths = [(a.before, at_least_zero(a.extent - a.before - a.size)) for a in windows]
    x = builder.contiguous(padded(builder, x, [(0, 0), *widths, (0, 0)]))
    count, *sizes, depth = x.shape
    levels, *steps = _quantize(builder, builder.reshape(x, (count, math.prod(sizes), depth)))
    levels = builder.reshape(levels, (count, *sizes, levels.shape[-1]))
    windows = [axis._replace(size=n, before=0) for axis, n in zip(windows, sizes, strict=True)]
    panels = panels.broadcast((count, *panels.shape))
    sums = over_windows(builder, PRODUCT, levels, windows, panels, columns=filter.shape[-1])
    return _dequantize(builder, sums, *(s.with_axis(1).with_axis(1) for s in steps), *factors)


def lookup(builder: StepBuilder, table: View, indices: View) -> View:
    """Rows of a table, from the same copy as a product by its transpose reads."""
    panels, steps, _ = _weights(builder, table.transpose([1, 0]).with_axis(0))
    rows = builder.scratch((indices.size, panels.shape[1] * WORD_BYTES), FLOAT32)
    builder.steps.append(Dequantize(panels, steps, indices, rows))
    return rows.span(1, 0, table.shape[1])


def _by_taps(filter: View) -> tuple[int, ...]:
    return math.prod(filter.shape[:-2]), *filter.shape[-2:]


def _weights(builder: StepBuilder, weights: View) -> tuple[View, View, View]:
    target, (original, source) = builder.target, builder.original_of(weights)
    width = panel_width(PRODUCT, weights.shape[-1], INT32, target)
    layout = Quantized(source, weights.shape, weights.strides, weights.offset, width, target.dots)
    builder.has_quantized = True
    return layout.parts(builder.form(original, layout, INT32, [layout.size]))


def _quantize(builder: StepBuilder, x: View) -> tuple[View, View, View]:
    """The words of [rows, parts, length], and each row's step and level of zero."""
    key = "quantized", x
    if builder.depth or key not in builder.tables:  # In a loop, the same view may have changed.
        source, (rows, parts, length) = builder.with_contiguous_rows(x), x.shape
        levels = builder.scratch((rows, parts, words_for(length, builder.target.dots)), INT32)
        steps, zeros = builder.scratch([rows], FLOAT32), builder.scratch([rows], INT32)
        builder.steps.append(Quantize(source, levels, steps, zeros))
        if builder.depth:
            return levels, steps, zeros
        builder.tables[key] = levels, steps, zeros
    found: tuple[View, View, View] = builder.tables[key]
    return found


def _dequantize(
    builder: StepBuilder, sums: View, steps: View, zeros: View, weight_steps: View, totals: View
) -> View:
    """These operations are all of one shape, so that they fuse with the product."""
    apply = builder.apply
    steps, zeros, weight_steps, totals = (
        view.broadcast(sums.shape) for view in (steps, zeros, weight_steps, totals)
    )
    exact = builder.cast(apply("Sub", sums, apply("Mul", zeros, totals)), FLOAT32)
    return apply("Mul", apply("Mul", exact, apply("as_float", weight_steps, dtype=FLOAT32)), steps)
