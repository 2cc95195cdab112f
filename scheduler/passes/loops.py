"""Analyze a While by its condition and its body, and rebuild it with new ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from attrs import evolve

from devices.errors import Error
from devices.kernels import Trait
from scheduler.graph.graph import Body, Graph
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG


def rebuilt(
    loop: Node, cond: Graph, body: Graph, inputs: Sequence[Output], after: Sequence[str]
) -> Node:
    """A While with other functions, and the inputs and control inputs that go with them."""
    functions = {"cond": Body.of(cond), "body": Body.of(body)}
    dtypes = functions["body"].input_dtypes
    attrs = {**loop.attrs, **functions, "T": dtypes, "output_shapes": ()}
    return evolve(loop, inputs=(*inputs,), control_inputs=(*after,), attrs=attrs, dtypes=dtypes)


def source_of(value: Output, graph: Graph) -> Output:
    """The value itself, behind any Identities that control edges have kept."""
    while (node := graph[value.node]).has(Trait.FORWARDS):
        value = node.inputs[value.slot]
    return value


def invariants(body: Graph) -> dict[Output, int]:
    """The parameters that go round unchanged, with their positions."""
    pairs = enumerate(zip(map(Output, body.parameters), body.results, strict=True))
    return {given: n for n, (given, result) in pairs if source_of(result, body) == given}


def counters(body: Graph) -> dict[Output, int]:
    """The integer parameters to which each iteration adds a constant, with their positions."""
    found = {}
    for index, (name, result) in enumerate(zip(body.parameters, body.results, strict=True)):
        step = body[source_of(result, body).node]
        if step.schema.name in ("Add", "AddV2") and step.dtypes[0].kind == "i":
            counter, amount = (body[source_of(value, body).node] for value in step.inputs)
            if counter.name == name and amount.op == "Const" and np.all(amount.attrs["value"]):
                found[Output(name)] = index
    return found


def items_scanned(body: Graph) -> list[Node]:
    """The nodes that take the next item of an unchanging list. With one, the loop must end."""
    lists, indices = invariants(body), counters(body)
    return [
        node
        for node in body.nodes
        if node.schema.name == "TensorListGetItem"
        and source_of(node.inputs[0], body) in lists
        and source_of(node.inputs[1], body) in indices
    ]


def is_counted(cond: Graph, body: Graph) -> bool:
    """Whether the number of iterations is settled when the loop starts."""
    settled = {*invariants(body).values(), *counters(body).values()}
    read = {name for node in cond.nodes for name in node.predecessors}
    return all(
        index in settled for index, name in enumerate(cond.parameters) if name in read
    ) and all(node.schema.is_pure or node.schema is ARG for node in cond.nodes[:-1])


def is_bounded(cond: Graph, body: Graph) -> bool:
    """Whether one of the things that the condition requires is that a counter be below a limit."""
    counting, settled = set(counters(body).values()), set(invariants(body).values())
    positions = {name: index for index, name in enumerate(cond.parameters)}
    required = [*cond.results]
    for test in required:  # The list grows as it is walked.
        node = cond[source_of(test, cond).node]
        if node.op == "LogicalAnd":
            required += node.inputs
        elif node.op in ("Less", "LessEqual"):
            counter, limit = (cond[source_of(value, cond).node] for value in node.inputs)
            is_fixed = limit.op == "Const" or positions.get(limit.name) in settled
            if is_fixed and positions.get(counter.name) in counting:
                return True
    return False


def surely_iterates(cond: Graph, initial: Sequence[Node]) -> bool:
    """Whether the constants among the initial values show that the body runs at least once."""
    values: dict[Output, Any] = {
        Output(name): node.attrs["value"]
        for name, node in zip(cond.parameters, initial, strict=True)
        if node.op == "Const"
    }
    with suppress(KeyError, Error, ValueError), np.errstate(all="ignore"):
        for node in cond.nodes[len(cond.parameters) : -1]:
            if not _is_scalar_logic(node, values):
                return False
            inputs = [values[output] for output in node.inputs]
            values.update(zip(node.outputs, node.schema.evaluate(inputs, node.attrs), strict=True))
        first = values[cond.results[0]]
        return bool(first.ndim == 0 and first.dtype == bool and first)
    return False


def _is_scalar_logic(node: Node, values: Mapping[Output, Any]) -> bool:
    is_cheap = node.schema.elementwise or node.schema.name in ("Const", "Identity")
    return node.schema.is_pure and is_cheap and all(values[o].ndim == 0 for o in node.inputs)
