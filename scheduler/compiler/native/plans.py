"""Plan one stage of a region: a native program, the NumPy code after it, and what is left.

What follows NumPy code is planned as the next stage, once a call has shown its shapes. So an op
that has no native code needs no shape rule either.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from attrs import frozen

from devices.kernels import Trait
from scheduler.compiler.call_shapes import CallShapes
from scheduler.compiler.fallbacks import NEW_SHAPES, TOO_LITTLE, Fallbacks, fallbacks_of
from scheduler.compiler.module import Module
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.native.fast_paths import fast_path_of, has_fast_path
from scheduler.compiler.native.program import NativeProgram
from scheduler.compiler.native.rules.dispatch import objection
from scheduler.compiler.native.rules.registry import RULES
from scheduler.compiler.native.symbols import SizeProgram, Symbols, is_static
from scheduler.compiler.native.translation import Translation, with_repeatable
from scheduler.compiler.native.views import View
from scheduler.compiler.numpy_code import link_plainly, link_with_regions
from scheduler.compiler.outlining import MIN_NODES, is_heavy
from scheduler.compiler.picking import Pick, picker
from scheduler.compiler.regions import described
from scheduler.compiler.source import FastPaths
from scheduler.graph.graph import Graph, reachable
from scheduler.graph.nodes import Node, Output
from scheduler.graph.outline import as_function, free_values
from scheduler.graph.structure import ARG, is_constant
from scheduler.ops.protocol import Steps

if TYPE_CHECKING:
    from scheduler.compiler.stages import Stage

# A region of fewer nodes, and no loop, must have so much work to repay loading LLVM. It is counted
# in multiplications of a product, and NumPy takes some 30 microseconds for it.
MIN_NODES_IF_SMALL = 12
MIN_WORK = 500_000
WORK_PER_ELEMENT = 4

_ANY_TARGET = Target(lanes=8, registers=16, threads=1)


@frozen(eq=False)
class StagePlan:
    """How a stage runs. The values that it has are its arguments and then its program's results."""

    signature: Any  # What `Stage.signature` gives for each call that it serves.
    tape: SizeProgram
    fallbacks: Fallbacks
    steering: frozenset[int] = frozenset()
    program: NativeProgram | None = None
    numpy: Callable[..., Steps] | None = None  # From those values to the ones that are passed on.
    module: Module | None = None  # The module that holds `numpy`.
    pick: Pick = tuple  # Without it, this takes the values that are passed on.
    rest: "Stage | None" = None  # The next stage. Without one, those values are the results.


def plan_if_small(stage: "Stage", call: CallShapes) -> StagePlan | None:
    """The plan, if it has no native code. This does not load LLVM."""
    translation = Translation(stage.graph, call, _ANY_TARGET, is_int8=stage.setting.is_int8)
    with closing(translation.symbols):
        if _is_worthwhile(stage, translation) or _repays_fast_paths(stage):
            return None
        return _plan(stage, call, translation, None, None)


def plan(stage: "Stage", call: CallShapes) -> StagePlan:
    try:
        from scheduler.compiler.native.codegen.machine import HOST  # This loads LLVM.

        target = stage.setting.target or HOST
        translation = Translation(stage.graph, call, target, is_int8=stage.setting.is_int8)
        program = None
        with closing(translation.symbols):
            if _is_worthwhile(stage, translation):
                (*_, last), results = translation.nodes, translation.results()
                program = NativeProgram(f"{last}/native", translation.builder, results)
            return _plan(stage, call, translation, program, fast_path_of)
    except Exception as failure:
        return _after_a_failure(stage, stage.signature(call), failure)


def plan_without_program(stage: "Stage") -> StagePlan:
    """A plan for all shapes, which runs node by node."""
    try:
        fast_paths = fast_path_of if _repays_fast_paths(stage) else None
        return _plain_plan(stage, None, NEW_SHAPES, fast_paths)
    except Exception as failure:
        return _after_a_failure(stage, None, failure)


def _after_a_failure(stage: "Stage", signature: Any, failure: Exception) -> StagePlan:
    """NumPy is still right if LLVM is missing or the compiler fails."""
    return _plain_plan(stage, signature, f"It could not be compiled: {failure!r:.300}", None)


def _plain_plan(
    stage: "Stage", signature: Any, reason: str, fast_paths: FastPaths | None
) -> StagePlan:
    fallbacks = fallbacks_of(stage.graph.nodes, lambda _: reason)
    entry, module = link_plainly(stage.graph, stage.setting, fast_paths)
    return StagePlan(signature, SizeProgram(Symbols(), []), fallbacks, numpy=entry, module=module)


def _repays_fast_paths(stage: "Stage") -> bool:
    nodes = [node for graph in reachable(stage.graph) for node in graph.nodes]
    if stage.setting.however_small or any(node.has(Trait.LOOPS_IN_PYTHON) for node in nodes):
        return any(map(has_fast_path, nodes))
    return sum(map(has_fast_path, nodes)) >= MIN_NODES_IF_SMALL


def _is_worthwhile(stage: "Stage", translation: Translation) -> bool:
    builder = translation.builder
    if not translation.nodes:
        return False
    if builder.has_quantized:  # Or an answer's precision would depend on the size of its batch.
        return True
    if builder.has_loop or builder.computing >= MIN_NODES_IF_SMALL or stage.setting.however_small:
        return True
    if builder.computing < MIN_NODES and builder.multiplications == 0:
        return False
    work = builder.multiplications + WORK_PER_ELEMENT * builder.elements
    return not _is_small(stage, translation) or bool(work >= MIN_WORK)


def _is_small(stage: "Stage", translation: Translation) -> bool:
    """Whether the stage's whole region has few nodes that compute."""
    if stage.is_small is not None:
        return stage.is_small
    others = (node for node in stage.graph.nodes if node.name not in translation.nodes)
    return translation.builder.computing + sum(map(_computes, others)) < MIN_NODES_IF_SMALL


def _computes(node: Node) -> bool:
    return node.schema.name in RULES and RULES[node.schema.name].computes


def _plan(
    stage: "Stage",
    call: CallShapes,
    translation: Translation,
    program: NativeProgram | None,
    fast_paths: FastPaths | None,
) -> StagePlan:
    graph, repeatable = stage.graph, translation.repeatable
    native = translation.nodes if program else {}
    given = [*map(Output, graph.parameters), *(translation.exports if program else ())]
    reasons, later = _left_over(translation, 0 if stage.setting.however_small else MIN_NODES)
    now = [n for n in _work(graph, repeatable) if n.name not in native and n.name not in later]
    rest, passed = None, list(graph.results)
    if later:
        nodes = with_repeatable([*later.values(), graph.nodes[-1]], graph, repeatable)[:-1]
        free = free_values(nodes, graph.results)
        passed = [value for value in free if not is_constant(graph[value.node])]
        dims = {value: _dims(translation.values.get(value)) for value in passed}
        known = described(stage.weights, dims)
        remainder = as_function(graph, graph.name, nodes, passed, graph.results, known)
        rest = type(stage)(remainder, stage.setting, _is_small(stage, translation))

    now += (graph[v.node] for v in passed if v not in given and v.node in repeatable)
    now = with_repeatable(now, graph, repeatable)
    entry = module = None
    if now or not {*passed} <= {*given} or (not rest and not stage.weights.isdisjoint(passed)):
        numpy = as_function(graph, graph.name, now, given, passed, described(stage.weights, {}))
        entry, module = link_with_regions(
            numpy, stage.setting, fast_paths, returns_weights=bool(rest)
        )
    return StagePlan(
        stage.signature(call),
        SizeProgram(translation.symbols, program.sizes if program else []),
        fallbacks_of(now, lambda node: reasons.get(node.name, TOO_LITTLE)),
        frozenset(translation.steering),
        program,
        entry,
        module,
        tuple if entry else picker([*map(given.index, passed)]),
        rest,
    )


def _work(graph: Graph, repeatable: Iterable[str]) -> list[Node]:
    skipped = {*repeatable, *graph.parameters}
    return [n for n in graph.nodes[:-1] if n.name not in skipped and not is_constant(n)]


def _left_over(translation: Translation, worth: int) -> tuple[dict[str, str], dict[str, Node]]:
    """Why some nodes can't be native, and the nodes that are left for the next stage.

    Nodes that have rules lie in levels, with the others between them. The next stage starts at the
    first level that may be worth a program, and NumPy runs all that comes before it.
    """
    graph, reasons = translation.graph, dict(translation.refusals)
    levels: dict[str, int] = {}
    weight: Counter[int] = Counter()
    for node in graph.nodes[:-1]:
        if node.schema is ARG or node.name in translation.nodes or is_constant(node):
            continue
        if node.name in translation.repeatable and node.outputs[0] in translation.values:
            continue
        if reason := objection(node, [*map(graph.dtype, node.inputs)]):
            reasons.setdefault(node.name, reason)
        has_rule = node.name not in reasons
        steps = (levels[p] + (has_rule and p in reasons) for p in node.predecessors if p in levels)
        levels[node.name] = level = max(steps, default=int(node.name in translation.postponed))
        if has_rule:
            weight[level] += MIN_NODES if is_heavy(node) else _computes(node)
    first = min(
        (level for level, count in weight.items() if level and count >= worth), default=None
    )
    work = _work(graph, translation.repeatable)
    later = {node.name: node for node in work if first and levels.get(node.name, 0) >= first}
    return reasons, later if len(later) < len(work) else {}


def _dims(value: Any) -> tuple[int | None, ...] | None:
    if not isinstance(value, View):
        return None
    return tuple(size if is_static(size) else None for size in value.shape)
