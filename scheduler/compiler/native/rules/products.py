"""Products of matrices, and Einsum."""

import math
from collections.abc import Hashable, Sequence
from functools import partial, reduce

from devices.dtypes import INT8, INT32
from scheduler.compiler.native.builder import StepBuilder
from scheduler.compiler.native.codegen.operations import FLOATS
from scheduler.compiler.native.rules import quantized
from scheduler.compiler.native.rules.reductions import reduced
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.rules.tiling import is_large, matrix_product
from scheduler.compiler.native.symbols import (
    all_equal,
    equal,
    exact_quotient,
    is_static,
    settled,
    typical,
)
from scheduler.compiler.native.views import View, broadcast_shapes
from scheduler.graph.nodes import Node

_PARTS = 8  # This is fixed, since no bit may depend on the number of threads.
_MIN_SIZE_TO_SPLIT = 1 << 19
_MIN_SYMMETRIC_SIDE = 256
_MIN_LONG_DOT = 1 << 15
_FEW_ROWS_TO_TURN = 128
_TURNED_RESULT_COST = 4  # For an element, as a multiple of the cost of turning one of an operand.
_EXACT_BYTES, _MAX_PARTS = 1 << 10, 64  # So many products of int8s add up to 2**24 at most.


@rule("MatMul")
def matmul(builder: StepBuilder, node: Node, a: View, b: View) -> View:
    require(a.rank == b.rank == 2)
    a, b = _turned(a, node.attrs["transpose_a"]), _turned(b, node.attrs["transpose_b"])
    return multiply(builder, a, b)


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def batch_matmul(builder: StepBuilder, node: Node, x: View, y: View) -> View:
    require(x.rank >= 2 and y.rank >= 2)
    require(node.schema.name != "BatchMatMul" or all_equal(x.shape[:-2], y.shape[:-2]))
    x, y = _turned(x, node.attrs["adj_x"]), _turned(y, node.attrs["adj_y"])
    if (x.dtype, y.dtype, *node.dtypes) == (INT8, INT8, INT32):
        return _of_bytes(builder, x, y)
    require(x.dtype == y.dtype == node.dtypes[0], "It has no native code for its mix of dtypes.")
    return multiply(builder, x, y)


def _of_bytes(builder: StepBuilder, a: View, b: View) -> View:
    """Multiply as floats, in parts whose sums are exact."""
    require(equal(a.shape[-1], b.shape[-2]))
    inner, a, b = settled(b.shape[-2]), builder.widened(a), builder.widened(b)
    require(0 < inner <= _MAX_PARTS * _EXACT_BYTES, "Its sums are empty, or too long.")
    spans = [(start, min(start + _EXACT_BYTES, inner)) for start in range(0, inner, _EXACT_BYTES)]
    parts = (multiply(builder, a.part(-1, *span), b.part(-2, *span)) for span in spans)
    return reduce(partial(builder.apply, "Add"), (builder.cast(part, INT32) for part in parts))


def _turned(matrices: View, is_transposed: bool) -> View:
    return matrices.move_axis(-1, -2) if is_transposed else matrices


def _is_split_by_rows(builder: StepBuilder, vector: View, matrix: View) -> bool:
    """Whether threads should share out the rows of a large matrix that is read once, unpacked.

    Each then reads one stretch of memory, which is a third quicker than a part of every row.
    """
    if matrix.rank > 2 or not all(map(is_static, (*vector.shape, *matrix.shape))):
        return False
    is_large = matrix.size >= _MIN_SIZE_TO_SPLIT and matrix.shape[0] % _PARTS == 0
    is_read_once = not (matrix.is_steady or builder.depth) and vector.size == matrix.shape[0]
    return is_large and is_read_once and matrix.is_contiguous


def _suits_blas(a: View, b: View) -> bool:
    """Whether it is a long dot product, or a large symmetric one, of which BLAS computes half."""
    (rows, inner), columns = a.shape, b.shape[1]
    if a.buffer is b.buffer and a == _turned(b, True) and rows >= _MIN_SYMMETRIC_SIDE:
        return bool(4 * inner >= _MIN_SYMMETRIC_SIDE)
    return bool(rows == 1 and columns == 1 and inner >= _MIN_LONG_DOT)


def multiply(builder: StepBuilder, a: View, b: View) -> View:
    """Compute `a @ b`."""
    require(a.dtype in FLOATS, "It has native code only for floats.")
    (rows, inner), (other_inner, columns) = a.shape[-2:], b.shape[-2:]
    require(equal(inner, other_inner))
    inner = inner if is_static(inner) else other_inner
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, rows, columns)
    require(builder.depth or batch or not _suits_blas(a, b), "BLAS has a quicker way for it.")
    builder.multiplications += math.prod(shape) * inner
    if inner == 0 or 0 in shape:
        return builder.filled(shape, 0, a.dtype)
    if inner == 1:  # A sum starts from zero, which a negative zero does not survive.
        return builder.apply("Add", builder.apply("Mul", a, b), 0)
    if _is_split_by_rows(builder, a, b):
        parts = (_PARTS, inner // _PARTS)
        a = builder.reshape(a, (*parts, 1)).move_axis(-1, -2)
        sums = matrix_product(builder, a, builder.reshape(b, (*parts, columns)))
        return builder.reshape(reduced(builder, "Add", sums, [0]), shape)
    a, b = a.broadcast((*batch, rows, inner)), b.broadcast((*batch, inner, columns))
    if set(b.strides[:-2]) <= {0}:  # The whole batch shares one matrix.
        rows, b = math.prod(batch) * rows, b.transpose([-2, -1])
        a = builder.reshape(a, (rows, inner))
        if quantized.is_quantized(builder, b):
            return builder.reshape(quantized.product(builder, a, b), shape)
    turned = _turned(b, True)
    if columns == 1 and a.has_contiguous_rows:
        terms = builder.apply("Mul", a, builder.with_contiguous_rows(turned))
        return builder.reshape(reduced(builder, "Add", terms, [terms.rank - 1]), shape)
    is_by_columns = not (b.buffer.is_steady or b.has_contiguous_rows) and b.strides[-2] == 1
    if is_by_columns and (rows == 1 or (is_large(b) and equal(rows, 1))):
        vector = _turned(a.span(-2, 0, 1), True)
        return builder.reshape(_turned(multiply(builder, turned, vector), True), shape)
    if is_by_columns and _is_less_to_turn(a, b):
        product = matrix_product(builder, turned, _turned(a, True))
        return builder.reshape(_turned(product, True), shape)
    if unscaled := _before_scaling(builder, a):
        product = builder.apply("Mul", matrix_product(builder, unscaled[0], b), unscaled[1])
        return builder.reshape(product, shape)
    return builder.reshape(matrix_product(builder, a, b), shape)


def _is_less_to_turn(a: View, b: View) -> bool:
    """Whether transposing `a` and the result is less work than transposing `b`."""
    rows, (inner, columns) = a.shape[-2], b.shape[-2:]
    if not is_large(b):
        return typical(rows) < typical(columns)
    if is_static(rows, inner, columns):
        return bool(rows * (inner + _TURNED_RESULT_COST * columns) < inner * columns)
    return bool(rows <= _FEW_ROWS_TO_TURN)  # One limit for all layers makes for few plans.


def _before_scaling(builder: StepBuilder, a: View) -> tuple[View, View] | None:
    """For rows of a softmax, their weights and their factors. Attention then scales its result."""
    if not (found := builder.softmaxes.get(a.buffer)):
        return None
    (weights, factors), length = found, a.shape[-1]
    strides = [exact_quotient(stride, length) for stride in a.strides[:-1]]
    if (length, a.strides[-1], a.offset) != (weights.shape[-1], 1, 0) or None in strides:
        return None
    scales = View(factors.buffer, (*a.shape[:-1], 1), (*strides, 0))
    return View(weights.buffer, a.shape, a.strides), scales


@rule("Einsum XlaEinsum")
def einsum(builder: StepBuilder, node: Node, *inputs: View) -> View:
    require(len(inputs) == 2, "It is not a product of two inputs.")
    given, output = node.attrs["equation"].split("->")
    texts = given.split(",")
    left, right = (_labels(text, x.rank) for text, x in zip(texts, inputs, strict=True))
    unnamed = {label for label in (*left, *right) if isinstance(label, int)}
    result = _labels(output, len(output.replace("...", "")) + len(unnamed))
    is_plain = set(left) ^ set(right) <= set(result) <= {*left, *right} and unnamed <= set(result)
    require(is_plain, "It sums over an axis of only one input.")
    (a, b), sizes = inputs, dict(zip(left, inputs[0].shape, strict=True))
    for label, size in zip(right, b.shape, strict=True):
        require(equal(sizes.setdefault(label, size), size), "Its inputs broadcast, or don't fit.")
    # Weights go on the right, or else whichever input has the result's last axis.
    if a.buffer.is_steady > b.buffer.is_steady or (
        a.buffer.is_steady == b.buffer.is_steady and not set(result[-1:]) <= set(right)
    ):
        a, b, left, right = b, a, right, left
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    inner = [label for label in left if label not in result]

    def matrices(x: View, labels: Sequence[Hashable], *groups: Sequence[Hashable]) -> View:
        groups = (*([label] for label in batch), *groups)
        ordered = x.transpose([labels.index(label) for group in groups for label in group])
        return builder.reshape(ordered, [math.prod(map(sizes.__getitem__, g)) for g in groups])

    product = multiply(builder, matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    order = [*batch, *rows, *columns]
    product = builder.reshape(product, [sizes[label] for label in order])
    return product.transpose([order.index(label) for label in result])


def _labels(text: str, rank: int) -> list[Hashable]:
    """A letter for each axis, or under "..." its negative index among those axes."""
    before, ellipsis, after = text.partition("...")
    unnamed = range(len(before + after) - rank, 0) if ellipsis else ()
    labels: list[Hashable] = [*before, *unnamed, *after]
    require(all(letter.isascii() and letter.isalpha() for letter in before + after))
    require(len(set(labels)) == len(labels) == rank, "It takes a diagonal, or doesn't fit.")
    return labels
