"""Convolutions with 3 x 3 filters, as products of transformed squares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import FLOAT32, INT32
from devices.kernels.windows import Axis
from scheduler.compiler.native.builder import StepBuilder
from scheduler.compiler.native.codegen.winograd import TAPS, matrices
from scheduler.compiler.native.packing import Packed
from scheduler.compiler.native.rules.tiling import matrix_product, with_head
from scheduler.compiler.native.steps import WINOGRAD, Head, TransformSquares
from scheduler.compiler.native.symbols import ceil_div, is_static
from scheduler.compiler.native.views import View

MIN_CHANNELS = 32  # With fewer, the transforms cost what the products save.
# A transformed filter is larger, and takes as long to read as to use for some 15 squares.
_MIN_SQUARES = {4: 32, 2: 12}
_LARGE_FILTER = 9 << 15  # Where the image's size varies, such a filter is taken for a small one's.


class _Transformed(NamedTuple):
    """A packing from [3, 3, depth, columns] to [places, depth, columns]."""

    side: int

    def pack(self, filter: NDArray[Any]) -> NDArray[Any]:
        matrix = matrices(self.side).filter
        with np.errstate(all="ignore"):
            places = np.kron(matrix, matrix).astype(FLOAT32) @ filter.reshape(TAPS * TAPS, -1)
        return np.asarray(places)

    def covers(self, size: int) -> bool:
        return False  # It rounds.


def side_for(filter: View, windows: Sequence[Axis]) -> int | None:
    """The side of the squares of outputs, or None if the convolution is better done directly."""
    shapes = [(axis.taps, axis.stride, axis.dilation) for axis in windows]
    if shapes != [(TAPS, 1, 1)] * 2 or not filter.is_steady or filter.dtype != FLOAT32:
        return None
    if min(filter.shape[-2:]) < MIN_CHANNELS:
        return None
    height, width = (axis.outputs for axis in windows)
    if not is_static(height, width):
        return 2 if filter.size > _LARGE_FILTER else 4
    squares = {side: ceil_div(height, side) * ceil_div(width, side) for side in _MIN_SQUARES}
    return next((side for side, least in _MIN_SQUARES.items() if squares[side] >= least), None)


def convolution(
    builder: StepBuilder, x: View, filter: View, windows: Sequence[Axis], side: int
) -> View:
    """An infinity, a NaN or a wild pixel would spread over its square, so NumPy takes those."""
    (count, *_, depth), columns, places = x.shape, filter.shape[-1], (side + 2) ** 2
    original, layout = builder.original_of(builder.pack(filter))
    layout = Packed.by(*layout.packings, _Transformed(side))
    weights = builder.form(original, layout, FLOAT32, (places, depth, columns))
    flags = builder.scratch((count, *(ceil_div(axis.outputs, side) for axis in windows)), INT32)
    squares = builder.scratch((places, flags.size, depth), FLOAT32)
    source, zeros = builder.with_contiguous_rows(x), View.of(np.zeros(depth, FLOAT32))
    before = tuple(axis.before for axis in windows)
    builder.steps.append(TransformSquares(source, zeros, squares, flags, side, before))
    builder.check(flags, 1)
    head = Head(WINOGRAD, matrix_product(builder, squares, weights), None, None, depth=side)
    return with_head(builder, (count, *(axis.outputs for axis in windows), columns), head)
