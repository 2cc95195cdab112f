"""Reductions of the rows that share a segment id."""

from devices.shapes import UNKNOWN_SHAPE
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.rules.indexing import wide
from scheduler.passes.gradients.values import Expr, Tape, body_of, concat, only_where, ops
from scheduler.passes.gradients.walk import by_definition


def _rows(segments: Expr, ids: Expr) -> Expr:
    """Each row's segment, or zeros for a row that a negative id left out."""
    zeros = ops.Fill(concat([1], segments.shape[1:]), segments.literal(0))
    return ops.Gather(concat(zeros, segments), ops.Maximum(wide(ids) + 1, wide(ids).literal(0)))


def _totals(step: Step, rows: Expr) -> Expr:
    """For each row, the sum of all those of its segment."""
    ids = step.inputs[1]
    return _rows(ops.UnsortedSegmentSum(rows, wide(ids), step.y.shape[0]), ids)


@rule("SegmentSum", "UnsortedSegmentSum")
def segment_sum(step: Step, data: Expr, ids: Expr, *count: Expr) -> Gradients:
    return _rows(step.dy, ids)


@rule("SegmentMean")
def segment_mean(step: Step, data: Expr, ids: Expr) -> Gradients:
    return _rows(step.dy, ids) / _totals(step, ops.OnesLike(data))


@rule("SegmentMax", "SegmentMin", "UnsortedSegmentMax", "UnsortedSegmentMin")
def segment_extreme(step: Step, data: Expr, ids: Expr, *count: Expr) -> Gradients:
    """Ties share equally."""
    won = data.equals(_rows(step.y, ids))
    winners = ops.Maximum(_totals(step, won.astype(data.dtype)), 1.0)
    return only_where(won, _rows(step.dy, ids) / winners)


@rule("SegmentProd", "UnsortedSegmentProd")
def segment_prod(step: Step, data: Expr, ids: Expr, *count: Expr) -> Gradients:
    """The product of the others is that of those before and those after. Dividing fails at zero."""
    size = ops.Size(ids)
    grouped, order = step.tape.apply("TopKV2", ops.Reshape(wide(ids), [-1]), size)
    rows = ops.Gather(ops.Reshape(data, ops.Pack(size, ops.Prod(step.y.shape[1:], 0))), order)
    place, segments = ops.Range(0, size, 1), step.y.shape[0]
    first = _rows(ops.UnsortedSegmentMin(place, grouped, segments), grouped)
    last = _rows(ops.UnsortedSegmentMax(place, grouped, segments), grouped)
    before = _running_product(rows, only_where(grouped >= 0, place - first), 1)
    after = _running_product(rows, only_where(grouped >= 0, last - place), -1)
    others = ops.Gather(before * after, ops.InvertPermutation(order))
    return _rows(step.dy, ids) * ops.Reshape(others, data.shape).conj()


def _running_product(rows: Expr, counts: Expr, way: int) -> Expr:
    """For each row, the product of the `counts` rows before it, or after it if `way` is -1.

    A loop doubles the distance that each row has looked.
    """

    def shifted(products: Expr, distance: Expr, counts: Expr) -> Expr:
        return ops.SelectV2(distance <= counts, ops.Roll(products, distance * way, 0), 1.0)

    def test(tape: Tape, products: Expr, distance: Expr, counts: Expr) -> list[Expr]:
        return [distance < ops.Max(counts, [0, 1])]

    def trip(tape: Tape, products: Expr, distance: Expr, counts: Expr) -> list[Expr]:
        return [products * shifted(products, distance, counts), distance * 2, counts]

    reach = (rows.tape.literal(1), ops.ExpandDims(counts, 1))
    state = (shifted(rows, *reach), *reach)
    dtypes = [value.dtype for value in state]
    cond, body = body_of("product_cond", dtypes, test), body_of("product_trip", dtypes, trip)
    return ops.StatelessWhile(*state, cond=cond, body=body, output_shapes=(UNKNOWN_SHAPE,) * 3)


_SPARSE = [f"SparseSegment{how}" for how in ("Mean", "SqrtN", "Sum")]


@rule(*_SPARSE, *(f"{op}WithNumSegments" for op in _SPARSE))
def sparse_segment(step: Step, data: Expr, indices: Expr, ids: Expr, *count: Expr) -> Gradients:
    shares = ops.Gather(step.dy, ids)
    if "Sum" not in step.node.op:
        sizes = ops.Gather(ops.UnsortedSegmentSum(ops.OnesLike(shares), ids, step.y.shape[0]), ids)
        shares /= ops.Sqrt(sizes) if "SqrtN" in step.node.op else sizes
    return ops.UnsortedSegmentSum(shares, indices, data.shape[0])


@rule("SparseTensorDenseMatMul")
def sparse_matmul(step: Step, *inputs: Expr) -> Gradients:
    def definition(indices: Expr, values: Expr, shape: Expr, dense: Expr) -> Expr:
        rows, columns = step.tape.apply("Unpack", indices, num=2, axis=1)
        if step.attrs["adjoint_a"]:
            rows, columns, values = columns, rows, values.conj()
        if step.attrs["adjoint_b"]:
            dense = ops.Transpose(dense.conj(), [1, 0])
        terms = ops.ExpandDims(values, 1) * ops.Gather(dense, columns)
        return ops.UnsortedSegmentSum(terms, rows, step.y.shape[0])

    return by_definition(step, definition)


@rule("SparseTensorDenseAdd")
def sparse_add(step: Step, indices: Expr, values: Expr, shape: Expr, dense: Expr) -> Gradients:
    return None, ops.GatherNd(step.dy, indices), None, step.dy
