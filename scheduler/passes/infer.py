"""What is known of the outputs of a node that calls nothing, given what is known of its inputs."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from devices.dtypes import BOOL, INT32, VARIANT, DType
from devices.kernels import Trait
from devices.kernels.elements import full_sizes
from devices.kernels.operands import Ints
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_node
from scheduler.ops.deadness import MERGES, SWITCHES
from scheduler.passes.facts import UNKNOWN, Fact
from scheduler.passes.fold import Folder, attempt
from scheduler.passes.list_facts import list_facts
from scheduler.passes.stand_ins import MAX_BYTES, hollow, output_shapes

_FILLING = frozenset({"OnesLike", "ZerosLike"})
_DRAWING = frozenset("RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal".split())
_READING = frozenset({"ReadRef", "ReadVariableOp"})
_DECLARING = frozenset({"VarHandleOp", "Variable", "VariableV2"})


class Inference:
    """It takes a variable to have the shape that it declares."""

    def __init__(self) -> None:
        self._folder = Folder()

    def outputs(
        self, node: Node, inputs: Sequence[Fact], dtypes: Sequence[DType]
    ) -> Sequence[Fact]:
        facts = (
            self._of_stateful(node, inputs, dtypes)
            if node.schema.stateful
            else _of_plumbing(node, inputs) or self._of_pure(node, inputs, dtypes)
        )
        return facts or [UNKNOWN] * len(node.dtypes)

    def _of_pure(
        self, node: Node, inputs: Sequence[Fact], dtypes: Sequence[DType]
    ) -> Sequence[Fact] | None:
        name = node.schema.name
        if node.has(Trait.MEASURES):
            return _measured(node, inputs)
        if inputs and VARIANT in (*dtypes, *node.dtypes):
            return list_facts(node, inputs)
        values = [fact.value for fact in inputs if fact.value is not None]
        if name in _FILLING and inputs[0].shape is not None:
            values = [hollow(inputs[0].shape, dtypes[0])]
        if len(values) == len(inputs) and (results := self._folder.values(node, values)):
            return list(map(Fact.constant, results))
        if name == "Reshape" and inputs[0].shape is None:
            return [Fact(_sizes(inputs[1]))]
        return list(map(Fact, output_shapes(node.schema, node.attrs, inputs, dtypes)))

    def _of_stateful(
        self, node: Node, inputs: Sequence[Fact], dtypes: Sequence[DType]
    ) -> Sequence[Fact] | None:
        """These can't be run ahead of time."""
        name = node.schema.name
        if name in _DECLARING:
            return [Fact(variable=full_sizes(node.attrs["shape"]))]
        if name in _READING:
            return [Fact.of(inputs[0].variable, node.dtypes[0])]
        if name in _DRAWING:
            return [Fact(_sizes(inputs[0]))]
        if name in ("CheckNumerics", "CheckNumericsV2"):
            return [inputs[0].without_value()]
        if name == "VariableShape" and inputs[0].variable is not None:
            shape = make_node("", "Shape", node.inputs, [BOOL], out_type=node.dtypes[0])
            return _measured(shape, [Fact(inputs[0].variable)])
        if name == "ResourceGather" and inputs[0].variable is not None:
            return _gathered(node, inputs[0].variable, inputs[1], dtypes[1])
        return None


def _of_plumbing(node: Node, inputs: Sequence[Fact]) -> Sequence[Fact] | None:
    name = node.schema.name
    if name == "Const":
        return [Fact.constant(node.attrs["value"])]
    if node.has(Trait.FORWARDS):
        return inputs
    if name in SWITCHES:  # Without the value, which is there on only one of the ports.
        return [inputs[0].without_value()] * 2
    if name in MERGES and inputs:
        return [reduce(Fact.join, inputs).without_value(), Fact(())]
    if name == "EnsureShape":
        if inputs[0].shape is None:
            return [Fact.of(full_sizes(node.attrs["shape"]), node.dtypes[0])]
        return inputs if node.attrs["shape"].admits(inputs[0].shape) else [UNKNOWN]
    return None


def _measured(node: Node, inputs: Sequence[Fact]) -> Sequence[Fact] | None:
    stand_ins = [hollow(fact.shape or (), BOOL) for fact in inputs]
    values = attempt(node.schema, node.attrs, stand_ins, MAX_BYTES)
    unmeasured = Fact(()) if node.schema.name in ("Rank", "Size") else UNKNOWN
    if values is None:
        return None
    return [
        unmeasured if fact.shape is None else Fact.constant(value)
        for fact, value in zip(inputs, values, strict=True)
    ]


def _gathered(
    node: Node, variable: Ints, indices: Fact, index_dtype: DType
) -> Sequence[Fact] | None:
    """A ResourceGather's, by a GatherV2 from the narrowest table."""
    if not 0 <= (batch_dims := node.attrs["batch_dims"]) < len(variable):
        return None
    dtypes = (BOOL, index_dtype, INT32)
    gather = make_node("", "GatherV2", [Output("")] * 3, dtypes, batch_dims=batch_dims)
    inputs = [Fact(variable), indices, Fact.constant(np.array(batch_dims, INT32))]
    return list(map(Fact, output_shapes(gather.schema, gather.attrs, inputs, dtypes)))


def _sizes(shape: Fact) -> Ints | None:
    """The shape that a constant spells out."""
    return None if shape.value is None or shape.value.ndim != 1 else tuple(shape.value.tolist())
