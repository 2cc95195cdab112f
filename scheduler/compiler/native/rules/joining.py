"""Ops that join tensors, or put margins round one. Each is copies that can be fused."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from devices.kernels.operands import checked_axis, integer, margins, per_axis
from scheduler.compiler.native.builder import StepBuilder, constant, known
from scheduler.compiler.native.rules.registry import require, rule, same_shapes
from scheduler.compiler.native.symbols import Size, all_equal, equal
from scheduler.compiler.native.views import View
from scheduler.graph.nodes import Node


class Join(NamedTuple):
    """How a tensor was made of pieces."""

    axis: int
    pieces: Sequence[View]
    is_stack: bool  # The pieces lack that axis.


@rule("ConcatV2", computes=False)
def concat(builder: StepBuilder, node: Node, *inputs: View) -> View:
    *pieces, axis = inputs
    dim = checked_axis(integer(constant(axis, "axis"), "axis"), pieces[0].rank)
    return concatenated(builder, pieces, dim)


@rule("Pack", computes=False)
def pack(builder: StepBuilder, node: Node, *pieces: View) -> View:
    same_shapes(*pieces)
    return stacked(builder, pieces, checked_axis(node.attrs["axis"], pieces[0].rank + 1))


def concatenated(builder: StepBuilder, pieces: Sequence[View], axis: int) -> View:
    first, *others = pieces
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for other in others:
        require(all_equal(other.shape, (*before, other.shape[axis], *after)))
    if not others:
        return first
    length = sum(piece.shape[axis] for piece in pieces)
    result, start = builder.scratch((*before, length, *after), first.dtype), 0
    for piece in pieces:
        builder.assign(result.span(axis, start, piece.shape[axis]), piece)
        start += piece.shape[axis]
    builder.joins[result] = Join(axis, pieces, is_stack=False)
    return result


def stacked(builder: StepBuilder, pieces: Sequence[View], axis: int) -> View:
    """Stack pieces. If they are patched parts of one tensor, the result is that one, patched."""
    if result := _side_by_side(pieces, axis):
        if len(pieces) > 1 or pieces[0] not in builder.patched:
            return result
    else:
        result = concatenated(builder, [piece.with_axis(axis) for piece in pieces], axis)
        builder.joins[result] = Join(axis, pieces, is_stack=True)
    bases, patches = zip(
        *(builder.patched.get(piece, (piece, ())) for piece in pieces), strict=True
    )
    if base := _side_by_side(bases, axis):
        builder.patched[result] = base, sum(patches, ())
    return result


def _side_by_side(pieces: Sequence[View], axis: int) -> View | None:
    """The view that has these pieces along a new axis, if they lie so in one buffer."""
    first = pieces[0]
    step = pieces[1].offset - first.offset if pieces[1:] else 0
    for number, piece in enumerate(pieces):
        if piece != View(first.buffer, first.shape, first.strides, first.offset + number * step):
            return None
    return first.with_axis(axis, len(pieces), step)


def sliced(builder: StepBuilder, x: View, selections: Sequence[slice]) -> View:
    """A slice of each axis. In a loop it is taken from the pieces that `x` was joined from.

    A decoder appends to its cache, and then slices the cache out again, to be updated in place.
    """
    plain = x
    for axis, selection in enumerate(selections):
        plain = plain.sliced(axis, selection)
    if not builder.depth or plain.is_empty or (join := builder.joins.get(x)) is None:
        return plain
    axis, pieces, is_stack = join
    before, own, after = selections[:axis], selections[axis], selections[axis + 1 :]
    if is_stack:
        if x.sliced(axis, own) != x:
            return plain
        return stacked(builder, [sliced(builder, p, [*before, *after]) for p in pieces], axis)
    wanted, start = x.sliced(axis, own), 0
    for piece in pieces:
        if wanted == x.span(axis, start, piece.shape[axis]):
            return sliced(builder, piece, [*before, slice(None), *after])
        start += piece.shape[axis]
    return plain


@rule("Tile", computes=False)
def tile(builder: StepBuilder, node: Node, x: View, multiples: View) -> View:
    counts = builder.checked_shape(per_axis(known(multiples, "multiples"), "multiples"), x.dtype)
    axes = list(zip(counts, x.shape, x.strides, strict=True))
    shape = builder.checked_shape([count * size for count, size, _ in axes], x.dtype)
    sizes = [size for count, length, _ in axes for size in (count, length)]
    return builder.reshape(x.restrided(sizes, [s for _, _, step in axes for s in (0, step)]), shape)


@rule("Roll", computes=False)
def roll(builder: StepBuilder, node: Node, x: View, shift: View, axis: View) -> View:
    shifts, axes = known(shift, "shift"), constant(axis, "axis")
    require(x.rank and shifts.ndim <= 1 and shifts.shape == axes.shape)
    for distance, given in zip(shifts.ravel().tolist(), axes.ravel().tolist(), strict=True):
        size = x.shape[dim := checked_axis(given, x.rank)]
        if not x.is_empty and (cut := -distance % size):
            x = concatenated(builder, [x.part(dim, cut, size), x.part(dim, 0, cut)], dim)
    return x


@rule("MirrorPad", computes=False)
def mirror_pad(builder: StepBuilder, node: Node, x: View, paddings: View) -> View:
    widths = margins(known(paddings, "paddings"), x.rank, "paddings")
    edge = int(node.attrs["mode"] == "REFLECT")  # REFLECT skips the outermost element.
    pairs = zip(x.shape, widths, strict=True)
    require(all(width <= size - edge for size, pair in pairs for width in pair))
    sizes = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    result = builder.scratch(sizes, x.dtype)

    def inside(first: int) -> View:
        """The axes before this one have their margins."""
        view = result
        for axis in range(first, x.rank):
            view = view.span(axis, widths[axis][0], x.shape[axis])
        return view

    builder.assign(inside(0), x)
    for axis, (before, after) in enumerate(widths):
        part, end = inside(axis + 1), before + x.shape[axis]
        for start, last, count in (0, 2 * before + edge - 1, before), (end, end - edge - 1, after):
            builder.assign(part.span(axis, start, count), part.span(axis, last, count, -1))
    return result


@rule("Pad PadV2", computes=False)
def pad(
    builder: StepBuilder, node: Node, x: View, paddings: View, value: View | None = None
) -> View:
    require(value is None or not value.rank)
    return padded(builder, x, margins(known(paddings, "paddings"), x.rank, "paddings"), value)


def padded(
    builder: StepBuilder, x: View, widths: Sequence[Sequence[Size]], value: View | None = None
) -> View:
    if all(width == 0 for pair in widths for width in pair):
        return x
    sizes = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    result = inside = builder.scratch(sizes, x.dtype)
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        for margin in inside.span(axis, 0, before), inside.span(axis, before + size, after):
            builder.assign(margin, value or builder.filled((), 0, x.dtype))
        inside = inside.span(axis, before, size)
    if not x.is_empty:
        builder.assign(inside, x)
        if value is None or (value.constant is not None and not any(value.constant.tobytes())):
            builder.unpadded[result] = (x, widths)
    return result


@rule("SpaceToDepth DepthToSpace", computes=False)
def depth_and_space(builder: StepBuilder, node: Node, x: View) -> View:
    block, place = node.attrs["block_size"], 3 if node.attrs["data_format"] == "NHWC" else 1
    require(block >= 2 and x.rank == 4)
    batch, rows, columns, depth = (x := x.move_axis(place, 3)).shape
    if node.schema.name == "SpaceToDepth":
        rows, columns = rows // block, columns // block
        require(all_equal(x.shape[1:3], (rows * block, columns * block)))
        tiles = builder.reshape(x, (batch, rows, block, columns, block * depth))
        shape = (batch, rows, columns, block**2 * depth)
    else:
        require(equal(depth % block**2, 0))
        tiles = builder.reshape(x, (batch, rows, columns, block, depth // block))
        shape = (batch, rows * block, columns * block, depth // block**2)
    return builder.reshape(tiles.move_axis(2, 3), shape).move_axis(3, place)


@rule("SpaceToBatchND BatchToSpaceND", computes=False)
def batch_and_space(
    builder: StepBuilder, node: Node, x: View, block_shape: View, edges: View
) -> View:
    block = per_axis(constant(block_shape, "block_shape"), "block_shape")
    spatial, count = len(block), math.prod(block)
    require(x.rank > spatial and min(block, default=1) > 0)
    require(not x.is_empty, "It has an empty tensor.")
    widths, rest = margins(known(edges, "margins"), spatial, "margins"), x.shape[1 + spatial :]
    # From [batch, grid, block, grid, block, ..., rest] to [*block, batch, *grid, rest].
    order = [*range(2, 2 * spatial + 1, 2), 0, *range(1, 2 * spatial + 2, 2)]
    if node.schema.name == "SpaceToBatchND":
        x = padded(builder, x, [(0, 0), *widths, *[(0, 0)] * len(rest)])
        grid = [size // step for size, step in zip(x.shape[1:], block, strict=False)]
        pairs = list(zip(grid, block, strict=True))
        require(all_equal(x.shape[1 : 1 + spatial], [*map(math.prod, pairs)]))
        tiles = builder.reshape(x, (x.shape[0], *sum(pairs, ()), math.prod(rest)))
        return builder.reshape(tiles.transpose(order), (count * x.shape[0], *grid, *rest))
    batch, grid = x.shape[0] // count, list(x.shape[1 : 1 + spatial])
    tiles = builder.reshape(x, (*block, batch, *grid, math.prod(rest)))
    space = [size * step for size, step in zip(grid, block, strict=True)]
    tiles = tiles.transpose([order.index(axis) for axis in range(tiles.rank)])
    x = builder.reshape(tiles, (batch, *space, *rest))
    for axis, (size, (start, end)) in enumerate(zip(space, widths, strict=True), 1):
        require(start <= size - end)
        x = x.part(axis, start, size - end)
    return x
