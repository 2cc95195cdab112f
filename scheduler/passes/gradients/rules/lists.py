"""Lists and Optionals. The gradient of each is another, of the same length."""

from devices.dtypes import RESOURCE, VARIANT
from devices.errors import Code, Error
from scheduler.passes.gradients.bodies import unpack
from scheduler.passes.gradients.registry import Gradients, Step, rule
from scheduler.passes.gradients.values import Expr, concat, ops, positions, stitch
from scheduler.passes.gradients.zeros import cheap_zero

ANY_SHAPE = -1


@rule("OptionalFromValue")
def optional_from_value(step: Step, *components: Expr) -> Gradients:
    if any(
        wanted and x.dtype == RESOURCE for x, wanted in zip(components, step.wanted, strict=True)
    ):
        raise Error(
            Code.UNIMPLEMENTED,
            "A variable's gradient can't pass through an Optional. Read the variable first.",
        )
    return unpack(step.dy, [x.dtype for x in components])


@rule("OptionalGetValue")
def optional_get_value(step: Step, optional: Expr) -> Gradients:
    pairs = zip(step.outputs, step.given, strict=True)
    return ops.OptionalFromValue(
        *(y if y.dtype == RESOURCE else dy or ops.ZerosLike(y) for y, dy in pairs)
    )


@rule("TensorListPushBack")
def push_back(step: Step, items: Expr, item: Expr) -> Gradients:
    return step.tape.apply("TensorListPopBack", step.dy, item.shape, element_dtype=item.dtype)


@rule("TensorListPopBack")
def pop_back(step: Step, items: Expr, shape: Expr) -> Gradients:
    (rest, item), (d_rest, d_item) = step.outputs, step.given
    d_rest = d_rest or cheap_zero(rest, item.dtype)
    return ops.TensorListPushBack(d_rest, d_item or ops.ZerosLike(item))


@rule("TensorListGetItem")
def get_item(step: Step, items: Expr, index: Expr, shape: Expr) -> Gradients:
    return ops.TensorListSetItem(cheap_zero(items, step.dy.dtype), index, step.dy)


@rule("TensorListSetItem")
def set_item(step: Step, items: Expr, index: Expr, item: Expr) -> Gradients:
    def at_index(of: Expr) -> Expr:
        return ops.TensorListGetItem(of, index, item.shape, element_dtype=item.dtype)

    grows = step.attrs["resize_if_index_out_of_bounds"]
    # What was overwritten may have had another shape than the item.
    old = item if item.dtype == VARIANT else at_index(_resized(items, step.y) if grows else items)
    d_items = ops.TensorListSetItem(step.dy, index, ops.ZerosLike(old))
    return _resized(d_items, items) if grows else d_items, None, at_index(step.dy)


@rule("TensorListResize")
def resize(step: Step, items: Expr, size: Expr) -> Gradients:
    return _resized(step.dy, items)


def _resized(items: Expr, like: Expr) -> Expr:
    return ops.TensorListResize(items, ops.TensorListLength(like))


@rule("TensorListFromTensor")
def from_tensor(step: Step, x: Expr, shape: Expr) -> Gradients:
    return ops.TensorListStack(step.dy, x.shape[1:], element_dtype=x.dtype)


@rule("TensorListStack")
def stack(step: Step, items: Expr, shape: Expr) -> Gradients:
    return ops.TensorListFromTensor(step.dy, ANY_SHAPE)


@rule("TensorListGather")
def gather(step: Step, items: Expr, indices: Expr, shape: Expr) -> Gradients:
    distinct, ids = step.tape.apply("Unique", ops.Reshape(indices, [-1]))
    rows = ops.UnsortedSegmentSum(step.dy, ids, ops.Size(distinct))
    return ops.TensorListScatterV2(rows, distinct, ANY_SHAPE, ops.TensorListLength(items))


@rule("TensorListScatter", "TensorListScatterV2")
def scatter(step: Step, x: Expr, indices: Expr, *_: Expr) -> Gradients:
    return _of_scattered(step.dy, x, indices)


@rule("TensorListScatterIntoExistingList")
def scatter_into(step: Step, items: Expr, x: Expr, indices: Expr) -> Gradients:
    cleared = ops.TensorListScatterIntoExistingList(step.dy, ops.ZerosLike(x), indices)
    return _resized(cleared, items), _of_scattered(step.dy, x, indices)


def _of_scattered(dy: Expr, x: Expr, indices: Expr) -> Expr:
    """The gradient of scattered rows. Of those sent to one index, only the last counts."""
    indices = ops.Reshape(indices, [-1])
    distinct, ids = dy.tape.apply("Unique", indices)
    last = stitch([ids], [positions(indices.shape)])
    rows = ops.TensorListGather(dy, distinct, x.shape[1:], element_dtype=x.dtype)
    return ops.UnsortedSegmentSum(rows, last, ops.Size(indices))


@rule("TensorListSplit")
def split(step: Step, x: Expr, shape: Expr, lengths: Expr) -> Gradients:
    piece = concat([-1], x.shape[1:])
    return ops.TensorListConcatV2(step.dy, piece, lengths, element_dtype=x.dtype)


@rule("TensorListConcat", "TensorListConcatV2")
def concat_items(step: Step, items: Expr, *_: Expr) -> Gradients:
    return ops.TensorListSplit(step.dy, ANY_SHAPE, step.outputs[1])
