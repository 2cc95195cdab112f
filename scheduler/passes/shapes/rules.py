"""The abstract outputs of a node that calls nothing, given its abstract inputs.

Most ops need no rule of their own. Their shapes come from a trial: the kernel is run on zeros of
the inputs' shapes. A variable is taken to have the shape that it declares.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache, reduce
from itertools import count

import numpy as np
from attrs import evolve, field, frozen

from devices.dtypes import ARRAYS, BOOL, INT32, INTEGERS, STRING, VARIANT, DType
from devices.kernels import Op, Trait
from devices.kernels.elements import full_sizes
from devices.kernels.operands import MAX_RANK, Ints
from scheduler.graph.attributes import Attrs, fingerprint
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_node
from scheduler.ops.deadness import MERGES, SWITCHES
from scheduler.passes.fold import Folder, attempt
from scheduler.passes.shapes.abstract_values import UNKNOWN, AbstractValue, AbstractValues, extent
from scheduler.passes.shapes.lists import infer_list_outputs

MAX_BYTES = 1 << 28  # For one tensor of a trial. The shapes of a node with a larger stay unknown.

_LONG_AXIS = 1024
# Each size of these ops' outputs is 1, or a size of an input.
_KEEP_SIZES = frozenset(
    "BatchMatMulV2 Einsum Gather GatherV2 MatMul Max Mean Min Sum Transpose".split()
)


def infer_outputs(
    node: Node, inputs: AbstractValues, dtypes: Sequence[DType], folder: Folder
) -> AbstractValues:
    """The node's abstract outputs. `folder` computes the values that follow from constants."""
    outputs = (
        _of_stateful(node, inputs, dtypes)
        if node.schema.stateful
        else _of_plumbing(node, inputs) or _of_pure(node, inputs, dtypes, folder)
    )
    return outputs or [UNKNOWN] * len(node.dtypes)


def _of_pure(
    node: Node, inputs: AbstractValues, dtypes: Sequence[DType], folder: Folder
) -> AbstractValues | None:
    name = node.schema.name
    if node.has(Trait.MEASURES):
        return _measured(node, inputs)
    if inputs and VARIANT in (*dtypes, *node.dtypes):
        return infer_list_outputs(node, inputs)
    values = [known.value for known in inputs if known.value is not None]
    if name in ("OnesLike", "ZerosLike") and inputs[0].shape is not None:
        values = [_hollow(inputs[0].shape, dtypes[0])]
    if len(values) == len(inputs) and (results := folder.values(node, values)):
        return list(map(AbstractValue.constant, results))
    if name == "Reshape" and inputs[0].shape is None:
        return [AbstractValue(_sizes(inputs[1]))]
    if name in ("ParseExample", "ParseExampleV2"):
        return _parsed(node, inputs[0].shape)
    return list(map(AbstractValue, _by_trial(node.schema, node.attrs, inputs, dtypes)))


def _of_stateful(
    node: Node, inputs: AbstractValues, dtypes: Sequence[DType]
) -> AbstractValues | None:
    """The rules of the ops that can't be run ahead of time."""
    match node.schema.name:
        case "VarHandleOp" | "Variable" | "VariableV2":
            return [AbstractValue(variable=full_sizes(node.attrs["shape"]))]
        case "ReadRef" | "ReadVariableOp":
            return [AbstractValue.of(inputs[0].variable, node.dtypes[0])]
        case "RandomStandardNormal" | "RandomUniform" | "RandomUniformInt" | "TruncatedNormal":
            return [AbstractValue(_sizes(inputs[0]))]
        case "CheckNumerics" | "CheckNumericsV2":
            return [inputs[0].without_value()]
        case "VariableShape" if inputs[0].variable is not None:
            shape = make_node("", "Shape", node.inputs, [BOOL], out_type=node.dtypes[0])
            return _measured(shape, [AbstractValue(inputs[0].variable)])
        case "ResourceGather" if inputs[0].variable is not None:
            return _gathered(node, inputs[0].variable, inputs[1], dtypes[1])
        case "LookupTableFind" | "LookupTableFindV2" if inputs[2].shape == ():
            return [inputs[1].without_value()]
    return None


def _of_plumbing(node: Node, inputs: AbstractValues) -> AbstractValues | None:
    name = node.schema.name
    if name == "Const":
        return [AbstractValue.constant(node.attrs["value"])]
    if node.has(Trait.FORWARDS):
        return inputs
    if name in SWITCHES:  # The value itself is there on only one of the ports.
        return [inputs[0].without_value()] * 2
    if name in MERGES and inputs:
        return [reduce(AbstractValue.join, inputs).without_value(), AbstractValue(())]
    if name == "EnsureShape":
        if inputs[0].shape is None:
            return [AbstractValue.of(full_sizes(node.attrs["shape"]), node.dtypes[0])]
        return inputs if node.attrs["shape"].admits(inputs[0].shape) else [UNKNOWN]
    return None


def _measured(node: Node, inputs: AbstractValues) -> AbstractValues | None:
    zeros = [_hollow(known.shape or (), BOOL) for known in inputs]
    values = attempt(node.schema, node.attrs, zeros, MAX_BYTES)
    unmeasured = AbstractValue(()) if node.schema.name in ("Rank", "Size") else UNKNOWN
    if values is None:
        return None
    return [
        unmeasured if known.shape is None else AbstractValue.constant(value)
        for known, value in zip(inputs, values, strict=True)
    ]


def _gathered(
    node: Node, variable: Ints, indices: AbstractValue, index_dtype: DType
) -> AbstractValues | None:
    """The output of a ResourceGather, by a trial of a GatherV2 on the narrowest dtype."""
    if not 0 <= (batch_dims := node.attrs["batch_dims"]) < len(variable):
        return None
    dtypes = (BOOL, index_dtype, INT32)
    gather = make_node("", "GatherV2", [Output("")] * 3, dtypes, batch_dims=batch_dims)
    inputs = [AbstractValue(variable), indices, AbstractValue.constant(np.array(batch_dims, INT32))]
    return list(map(AbstractValue, _by_trial(gather.schema, gather.attrs, inputs, dtypes)))


def _parsed(node: Node, examples: Ints | None) -> AbstractValues | None:
    """The outputs of a parser, if all its features are dense and of fixed shapes."""
    features = [*map(full_sizes, node.attrs["dense_shapes"])]
    if examples is None or len(features) != len(node.dtypes):
        return None
    return [UNKNOWN if sizes is None else AbstractValue((*examples, *sizes)) for sizes in features]


def _sizes(shape: AbstractValue) -> Ints | None:
    """The shape that a constant spells out."""
    return None if shape.value is None or shape.value.ndim != 1 else tuple(shape.value.tolist())


def _by_trial(
    op: Op, attrs: Attrs, inputs: AbstractValues, dtypes: Sequence[DType]
) -> Sequence[Ints]:
    """The outputs' shapes, or none if only a run can tell them or the inputs don't fit."""
    shapes = tuple([known.shape for known in inputs if known.shape is not None])
    if op.shaped_by is None or not op.is_pure or len(shapes) < len(inputs):
        return ()
    if op.elementwise and op.run is not op.declaration:
        return _broadcast(shapes)
    decides = [arg.name in op.shaped_by for arg in op.inputs for _ in arg.dtypes(attrs)]
    pairs = list(zip(decides, (known.value for known in inputs), strict=True))
    if any(needed and value is None for needed, value in pairs):
        return ()
    values = tuple([value if needed or _may_steer(value) else None for needed, value in pairs])
    own = {name: value for name, value in attrs.items() if name in op.attr_names}
    return _run(_Trial(op, shapes, tuple(dtypes), fingerprint((own, *values)), own, values))


def _hollow(shape: Ints, dtype: DType) -> np.ndarray:
    """An array of zeros that takes no memory."""
    return np.broadcast_to(np.array(b"" if dtype == STRING else 0, dtype), shape)


@frozen
class _Trial:
    op: Op
    shapes: tuple[Ints, ...]
    dtypes: tuple[DType, ...]
    fingerprint: Hashable  # It is compared in place of the two fields below.
    attrs: Attrs = field(eq=False)
    values: tuple[np.ndarray | None, ...] = field(eq=False)  # None where zeros will do.


@lru_cache(maxsize=4096)  # Tracing, optimizing and compiling ask the same questions.
def _run(trial: _Trial) -> Sequence[Ints]:
    op, shapes, dtypes = trial.op, trial.shapes, trial.dtypes
    made = [dtype for arg in op.outputs for dtype in arg.dtypes(trial.attrs)]
    # Kernels that broadcast don't vet the size of their result.
    spread = _broadcast(shapes) if op.elementwise or op.broadcasts else ()
    largest = max(map(extent, (*shapes, *spread)), default=0)
    if not ARRAYS.issuperset((*dtypes, *made)):
        return ()
    if any(largest * dtype.itemsize > MAX_BYTES for dtype in (*dtypes, *made)):
        return _run_smaller(trial) if op.name in _KEEP_SIZES or op.broadcasts else ()
    inputs = [
        _zeros(shape, dtype) if value is None else value
        for shape, dtype, value in zip(shapes, dtypes, trial.values, strict=True)
    ]
    return tuple(output.shape for output in attempt(op, trial.attrs, inputs, MAX_BYTES) or ())


def _run_smaller(trial: _Trial) -> Sequence[Ints]:
    """Run a trial with a short axis standing for each long one, as for a product with an index."""
    sizes = {size for shape in trial.shapes for size in shape}
    unused = (size for size in count(2) if size not in sizes)
    short = {size: next(unused) for size in sorted(sizes) if size > _LONG_AXIS}
    if not short or any(value is not None and value.size > MAX_RANK for value in trial.values):
        return ()
    long = {stand_in: size for size, stand_in in short.items()}
    shapes = tuple(tuple(short.get(size, size) for size in shape) for shape in trial.shapes)
    outputs = _run(evolve(trial, shapes=shapes))
    return [tuple(long.get(size, size) for size in shape) for shape in outputs]


def _zeros(shape: Ints, dtype: DType) -> np.ndarray:
    # Pages of zeros are free until they are written, and keep BLAS on its quick path.
    return _hollow(shape, dtype) if dtype == STRING else np.zeros(shape, dtype)


def _may_steer(value: np.ndarray | None) -> bool:
    """Whether a constant may be an axis or the like, for which a zero could hide a misfit."""
    return value is not None and value.dtype in INTEGERS and value.size <= MAX_RANK


def _broadcast(shapes: Sequence[Ints]) -> Sequence[Ints]:
    if len(distinct := set(shapes) - {()}) <= 1:
        return [*distinct] or [()]
    try:
        return [np.broadcast_shapes(*distinct)]
    except (ValueError, RuntimeError):  # NumPy raises the second for too high a rank.
        return ()
