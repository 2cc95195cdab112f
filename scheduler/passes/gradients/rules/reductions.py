"""Sums, products and extremes along axes, whole or running."""

from devices.dtypes import FLOAT32, HALVES, INT32
from devices.shapes import UNKNOWN_SHAPE
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, Tape, body_of, concat, only_where, ops, stitch


@rule("Sum")
def sum_(step: Step, x: Expr, axes: Expr) -> Gradients:
    return ops.BroadcastTo(_with_axes(step, step.dy), x.shape)


@rule("Mean")
def mean(step: Step, x: Expr, axes: Expr) -> Gradients:
    count = ops.Prod(ops.Gather(x.shape, _from_the_front(axes, x)), 0)
    dtype = FLOAT32 if x.dtype in HALVES else x.dtype  # A half can't hold a large count.
    share = (step.dy.astype(dtype) / count.astype(dtype)).astype(x.dtype)
    return ops.BroadcastTo(_with_axes(step, share), x.shape)


@rule("Max", "Min")
def extreme(step: Step, x: Expr, axes: Expr) -> Gradients:
    """Ties share equally."""
    won = x.equals(_with_axes(step, step.y)).astype(x.dtype)
    return _with_axes(step, step.dy) * (won / ops.Sum(won, axes, keep_dims=True))


@rule("NthElement")
def nth_element(step: Step, x: Expr, n: Expr) -> Gradients:
    won = x.equals(ops.ExpandDims(step.y, -1)).astype(x.dtype)
    return ops.ExpandDims(step.dy / ops.Sum(won, -1), -1) * won


@rule("Prod")
def prod(step: Step, x: Expr, axes: Expr) -> Gradients:
    """The product of the others is that of those before and those after. Dividing fails at zero."""
    reduced = _from_the_front(axes, x)
    kept = ops.ListDiff(ops.Range(0, ops.Rank(x), 1), reduced)
    order = concat(reduced, kept)
    moved = ops.Transpose(x, order)
    sizes = (ops.Prod(ops.Gather(x.shape, group), 0) for group in (reduced, kept))
    rows = ops.Reshape(moved, ops.Pack(*sizes))
    before, after = (ops.Cumprod(rows, 0, exclusive=True, reverse=way) for way in (False, True))
    others = ops.Transpose(ops.Reshape(before * after, moved.shape), ops.InvertPermutation(order))
    return _with_axes(step, step.dy) * others.conj()


def _from_the_front(axes: Expr, x: Expr) -> Expr:
    return ops.Reshape(axes.astype(INT32), [-1]) % ops.Rank(x)


def _with_axes(step: Step, reduced: Expr) -> Expr:
    """A tensor of the output's shape, with the reduced axes put back at size one."""
    x, axes = step.inputs
    if step.attrs["keep_dims"]:
        return reduced
    if axes.known is not None and ((axes.known >= 0).all() or (axes.known < 0).all()):
        for axis in sorted(axes.known.ravel().tolist(), key=abs):
            reduced = ops.ExpandDims(reduced, axis)
        return reduced
    indices, every = _from_the_front(axes, x), ops.Range(0, ops.Rank(x), 1)
    return ops.Reshape(reduced, stitch([every, indices], [x.shape, ops.OnesLike(indices)]))


@rule("EuclideanNorm")
def norm(step: Step, x: Expr, axes: Expr) -> Gradients:
    return _with_axes(step, (step.dy + step.dy.conj()) / (2 * step.y)) * x


@rule("L2Loss")
def l2_loss(step: Step, x: Expr) -> Gradients:
    return step.dy * x


@rule("Cumsum")
def cumsum(step: Step, x: Expr, axis: Expr) -> Gradients:
    exclusive, reverse = step.attrs["exclusive"], step.attrs["reverse"]
    return ops.Cumsum(step.dy, axis, exclusive=exclusive, reverse=not reverse)


@rule("Cumprod")
def cumprod(step: Step, x: Expr, axis: Expr) -> Gradients:
    """The product before i, times s[i] = dy[i] + x[i + 1] * s[i + 1].

    A closed form would divide by x, and be wrong at zeros. So a loop solves the recurrence, for
    all i at once, doubling the distance that each has looked ahead.
    """
    reverse, x, axis = step.attrs["reverse"], x.conj(), axis.astype(INT32)
    room = ops.Cumsum(ops.Fill(x.shape, 1), axis, exclusive=True, reverse=not reverse)

    def ahead(value: Expr, distance: Expr, room: Expr, axis: Expr) -> Expr:
        rolled = ops.Roll(value, distance if reverse else -distance, axis)
        return only_where(distance <= room, rolled)

    def test(tape: Tape, sums: Expr, factors: Expr, *reach: Expr) -> list[Expr]:
        distance, room, axis = reach
        return [distance < room.shape[axis]]

    def trip(tape: Tape, sums: Expr, factors: Expr, *reach: Expr) -> list[Expr]:
        more, longer = (factors * ahead(value, *reach) for value in (sums, factors))
        return [sums + more, longer, reach[0] * 2, *reach[1:]]

    reach = (step.tape.literal(1), room, axis)
    state = (
        ahead(step.dy, *reach) if step.attrs["exclusive"] else step.dy,
        ahead(x, *reach),
        *reach,
    )
    dtypes = [value.dtype for value in state]
    cond, body = body_of("cumprod_cond", dtypes, test), body_of("cumprod_trip", dtypes, trip)
    sums = ops.StatelessWhile(*state, cond=cond, body=body, output_shapes=(UNKNOWN_SHAPE,) * 5)
    return sums * ops.Cumprod(x, axis, exclusive=True, reverse=reverse)
