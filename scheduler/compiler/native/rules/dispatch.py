"""Translate one node: work it out ahead of the run if that can be done, or else apply its rule."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from attrs import evolve

from devices.dtypes import FLOAT32, HALVES, DType, name_of
from devices.errors import Error
from scheduler.background import checkpoint
from scheduler.compiler.native.builder import Refusal, StepBuilder
from scheduler.compiler.native.codegen.operations import ELEMENTS
from scheduler.compiler.native.rules.folding import ARITHMETIC, fold
from scheduler.compiler.native.rules.registry import RULES, require
from scheduler.compiler.native.views import View
from scheduler.graph.nodes import Node

MAX_NODES = 50_000  # Calls that are translated in place can multiply a function's nodes.


def objection(node: Node, input_dtypes: Sequence[DType]) -> str | None:
    """Why no rule can take a node, if its op and its dtypes show that."""
    if node.schema.name not in RULES:
        return "The op has no native code."
    for dtype in () if RULES[node.schema.name].takes_any else (*input_dtypes, *node.dtypes):
        if dtype not in ELEMENTS:
            return f"It has no native code for {name_of(dtype)}."
    return None


def translate(
    builder: StepBuilder, node: Node, inputs: Sequence[Any], dtypes: Sequence[DType]
) -> Sequence[Any]:
    """The node's outputs. If it is refused, it leaves no steps in the block."""
    checkpoint()
    builder.translated += 1
    require(builder.translated <= MAX_NODES, "It calls functions of too many nodes.")
    written = len(builder.steps)
    try:
        return fold(node, inputs) or _apply_rule(builder, node, inputs, dtypes)
    except (Refusal, Error, ValueError, IndexError, ArithmeticError) as failure:
        del builder.steps[written:]
        if isinstance(failure, Refusal):
            raise
        raise Refusal(f"It would fail: {failure}") from failure


def _apply_rule(
    builder: StepBuilder, node: Node, inputs: Sequence[Any], dtypes: Sequence[DType]
) -> Sequence[Any]:
    if reason := objection(node, dtypes):
        raise Refusal(reason)
    rule = RULES[node.schema.name]
    with nullcontext() if rule.takes_any else builder.hoisted(inputs):
        if rule.computes and not rule.takes_any and _computes_on_halves(node, dtypes):
            outputs = _in_float32(builder, node, inputs)
        else:
            outputs = rule.translate(builder, node, *inputs)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    if rule.computes and not rule.takes_any:
        builder.computing += 1
        builder.elements += sum(view.size for view in (*inputs, *outputs[:1]))
    if not rule.takes_any and (not rule.computes or node.schema.name in ARITHMETIC):
        _pass_roots_on(builder, inputs, outputs)
    return outputs


def _computes_on_halves(node: Node, dtypes: Sequence[DType]) -> bool:
    return node.schema.name != "Cast" and not HALVES.isdisjoint((*dtypes, *node.dtypes))


def _in_float32(builder: StepBuilder, node: Node, inputs: Sequence[View]) -> list[View]:
    """Compute in float32 and round, as NumPy's kernels do. The casts fuse with their neighbours."""
    wide = [builder.widened(view) if view.dtype in HALVES else view for view in inputs]
    dtypes = tuple(FLOAT32 if dtype in HALVES else dtype for dtype in node.dtypes)
    outputs = RULES[node.schema.name].translate(builder, evolve(node, dtypes=dtypes), *wide)
    return [*map(builder.cast, outputs if isinstance(outputs, list) else [outputs], node.dtypes)]


def _pass_roots_on(builder: StepBuilder, inputs: Sequence[View], outputs: Sequence[View]) -> None:
    """Note the arguments whose values, were they symbols, would make these outputs known."""
    unknown = [v.buffer for v in inputs if v.buffer.value is None and v.buffer.items is None]
    if unknown and all(buffer in builder.roots for buffer in unknown):
        roots = frozenset[int]().union(*map(builder.roots.__getitem__, unknown))
        for view in outputs:
            if view.buffer.is_scratch:
                builder.roots[view.buffer] = roots
