"""Loops, branches and calls, whose functions become blocks of the same program; and Assert."""

import math
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from devices.dtypes import BOOL, INT32
from scheduler.compiler.native.builder import Refusal, StepBuilder
from scheduler.compiler.native.rules.dispatch import objection, translate
from scheduler.compiler.native.rules.lists import Items
from scheduler.compiler.native.rules.registry import require, rule
from scheduler.compiler.native.rules.updates import Patch, apply_patch
from scheduler.compiler.native.steps import Choice, Step
from scheduler.compiler.native.symbols import all_equal, equal
from scheduler.compiler.native.views import View
from scheduler.graph.graph import Graph
from scheduler.graph.nodes import Node, Output
from scheduler.ops.composites import Composite
from scheduler.passes.loops import invariants

_MAX_COMPOSITE_SIZE = 1 << 15  # Elements, of all its inputs and results.


def _call(builder: StepBuilder, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    values = dict(zip(map(Output, graph.parameters), arguments, strict=True))
    for node in graph.nodes[:-1]:
        if Output(node.name) in values:
            continue
        inputs = [values[value] for value in node.inputs]
        try:
            outputs = translate(builder, node, inputs, [*map(graph.dtype, node.inputs)])
        except Refusal as refusal:
            refusal.args = (f"It runs {node.name!r} ({node.op}). {refusal}",)
            raise
        values.update(zip(node.outputs, outputs, strict=True))
    return [values[result] for result in graph.results]


def _truth(builder: StepBuilder, condition: Any) -> View:
    require(isinstance(condition, View) and not condition.rank, "Its condition is no scalar.")
    return builder.cast(condition, BOOL)


@rule("Call PartitionedCall StatefulPartitionedCall", takes_any=True)
def call(builder: StepBuilder, node: Node, *arguments: Any) -> list[Any]:
    return _call(builder, node.attrs["f"].graph, arguments)


@rule("NumPy", takes_any=True)
def composite(builder: StepBuilder, node: Node, *arguments: Any) -> list[Any]:
    """Take a composite's ops in the call's place, unless leaving native code for it would gain."""
    own: Composite = node.attrs["composite"]
    graph = own.definition
    objections = (objection(n, [*map(graph.dtype, n.inputs)]) for n in graph.nodes[:-1] if n.inputs)
    require(None not in arguments and not any(objections), "The op has no native code.")
    if not own.fuses and not builder.depth:
        size = sum(view.size for view in arguments) + sum(map(math.prod, own.least_shapes))
        require(size <= _MAX_COMPOSITE_SIZE, "NumPy's own function is quicker at this size.")
    return _call(builder, graph, arguments)


@rule("Assert", computes=False, takes_any=True)
def assert_(builder: StepBuilder, node: Node, condition: View, *data: Any) -> list[View]:
    require(condition.rank <= 1 and equal(condition.size, 1))
    if (holds := condition.known) is None or not holds.item():
        builder.check(builder.cast(builder.apply("LogicalNot", condition), INT32), 1)
    return []


@rule("If StatelessIf", takes_any=True)
def if_(builder: StepBuilder, node: Node, condition: View, *arguments: Any) -> list[Any]:
    flag, results = _truth(builder, condition), list[View]()
    branches = [node.attrs[name].graph for name in ("then_branch", "else_branch")]
    if (holds := condition.known) is not None:
        return _call(builder, branches[0 if holds.item() else 1], arguments)
    blocks: tuple[list[Step], list[Step]] = [], []
    for block, branch in zip(blocks, branches, strict=True):
        with builder.writing(block, repeats=False):
            values = _call(builder, branch, arguments)
        require(all(isinstance(value, View) for value in values), "It gives no plain tensor.")
        results = results or [builder.scratch(value.shape, value.dtype) for value in values]
        with builder.writing(block, repeats=False):
            for result, value in zip(results, values, strict=True):
                require(all_equal(result.shape, value.shape), "Its branches give different shapes.")
                builder.assign(result, value)
    builder.steps.append(Choice((), flag, *blocks))
    return results


@rule("While StatelessWhile", takes_any=True)
def while_(builder: StepBuilder, node: Node, *initial: Any) -> list[Any]:
    cond, body = node.attrs["cond"].graph, node.attrs["body"].graph
    changing = sorted(set(range(len(initial))) - set(invariants(body).values()))
    require(None not in (initial[n] for n in changing), "It changes a value that is no number.")
    samples = list(initial)
    if any(isinstance(initial[n], Items) and initial[n].rows is None for n in changing):
        # Only the body shows the shape of the items that it sets, so it is first tried out.
        with builder.writing([], repeats=False):
            samples = _call(builder, body, _variables(builder, initial, samples, changing, []))
        require(all(getattr(samples[n], "rows", True) for n in changing), "It sets no item.")

    test: list[Step] = []
    block: list[Step] = []
    state = _variables(builder, initial, samples, changing, block)
    with builder.writing(test, repeats=True):
        flag = _truth(builder, *_call(builder, cond, state))
    with builder.writing(block, repeats=True):
        results = _call(builder, body, state)
        _carry(builder, [(state[index], results[index]) for index in changing])
    builder.steps.append(Choice(test, flag, block, repeats=True))
    builder.has_loop = True
    for index in changing:
        if isinstance(state[index], Items):
            state[index] = evolve(results[index], owner=None)
        for view in _views(state[index]):
            view.buffer.depth = builder.depth
    return state


def _variables(
    builder: StepBuilder,
    initial: Sequence[Any],
    samples: Sequence[Any],
    changing: Sequence[int],
    block: list[Step],
) -> list[Any]:
    """A loop's state, with a copy of each value that changes, for the loop to overwrite."""
    state = list(initial)
    for index in changing:
        if not isinstance(value := initial[index], Items):
            state[index] = builder.copy(value)
        elif rows := value.rows or samples[index].rows:
            state[index] = value.writable(builder, rows.shape[1:], owner=block)
        else:
            state[index] = evolve(value)
            continue
        for view in _views(state[index]):
            view.buffer.depth += 1
    return state


def _views(value: View | Items) -> list[View]:
    return [v for v in (value.rows, value.is_blank) if v] if isinstance(value, Items) else [value]


def _carry(builder: StepBuilder, pairs: Sequence[tuple[Any, Any]]) -> None:
    """Give each loop variable its next value, all as if at once.

    One that is only patched, as a key-value cache is, gets just its patches.
    """
    overwritten = {old.buffer for old, _ in pairs if isinstance(old, View)}

    def kept(view: View) -> View:
        return builder.copy(view) if view.buffer.root in overwritten else view

    moves, patches = [], list[Patch]()
    for old, new in pairs:
        if isinstance(old, Items):
            require(new.current().rows is old.rows, "It replaces a list by another.")
            continue
        require(all_equal(old.shape, new.shape), "One of its variables changes shape.")
        base, own = builder.patched.get(new, (new, ()))
        if base == old:
            patches += (Patch(p.target, [*map(kept, p.starts)], kept(p.update)) for p in own)
        else:
            moves.append((old, kept(new)))
    for old, new in moves:
        builder.assign(old, new)
    for patch in patches:
        apply_patch(builder, patch)
