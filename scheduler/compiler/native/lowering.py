"""Decide which of a graph's nodes become native, and put programs in their place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve

from devices.dtypes import VARIANT
from scheduler.compiler.native.codegen.machine import HOST, Target
from scheduler.compiler.native.ops import NATIVE, PACK_WEIGHTS
from scheduler.compiler.native.rules.lists import LIST_MAKERS
from scheduler.compiler.native.rules.registry import RULES, objection
from scheduler.compiler.native.translation import Translation
from scheduler.compiler.variant import Fallback
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.order import stable_order
from scheduler.ops.calls import WHILES
from scheduler.ops.structure import ARG, RETURN, is_constant, make_node
from scheduler.passes.weights import weight_arithmetic, weights_in

# Entering a program costs as much as a few small ops do in NumPy.
MIN_COMPUTING_NODES = 6
MIN_TIME = 20_000  # Nanoseconds, for a program of fewer nodes.


def lower(
    graph: Graph, *, target: Target = HOST, however_small: bool = False
) -> tuple[Graph, list[Fallback]]:
    """A pure, specialized graph's equal, in which programs stand for as many nodes as they can.

    What depends on weights alone stays, as does the packing of weights, to be cached.
    """
    weights = weights_in(graph)
    cached = weight_arithmetic(graph.nodes, graph, weights)
    steady = weights | {value for name in cached for value in graph[name].outputs}
    work = [
        node
        for node in graph.nodes
        if node.schema not in (ARG, RETURN) and not is_constant(node) and node.name not in cached
    ]
    reasons = {
        node.name: reason
        for node in work
        if (reason := objection(node, [*map(graph.dtype, node.inputs)]))
    }
    while True:
        _refuse_shared_lists(graph, reasons)
        cut = _Cut(graph, {node.name for node in work} - reasons.keys())
        translations = [Translation(graph, *group, steady, target) for group in cut.groups()]
        if not (refusals := {k: v for t in translations for k, v in t.refusals.items()}):
            break
        reasons |= refusals

    kept = []
    for translation in translations:
        if however_small or _is_worthwhile(translation):
            kept.append(translation)
        else:
            small = (node.name for node in translation.nodes if _computes(node))
            reasons |= dict.fromkeys(small, "With its neighbours it is too little work to gain.")
    fallbacks = [Fallback(n.name, n.op, reasons[n.name]) for n in work if n.name in reasons]
    return (_replaced(graph, kept) if kept else graph), fallbacks


def _computes(node: Node) -> bool:
    return RULES[node.schema.name].computes


def _is_worthwhile(translation: Translation) -> bool:
    computing = [node for node in translation.nodes if _computes(node)]
    if len(computing) >= MIN_COMPUTING_NODES or any(n.schema.name in WHILES for n in computing):
        return True
    # On its own, a product of matrices that both change gains nothing over BLAS.
    gains = any(
        "MatMul" not in node.schema.name or any(map(translation.is_steady, node.inputs))
        for node in computing
    )
    return gains and translation.assembly.time >= MIN_TIME


def _refuse_shared_lists(graph: Graph, reasons: dict[str, str]) -> None:
    """A list can't leave a program, so what makes one for NumPy code to read is left to NumPy."""
    for node in reversed(graph.nodes):
        if node.name in reasons or node.schema is RETURN:
            for value in node.inputs:
                maker = graph[value.node]
                if graph.dtype(value) == VARIANT and maker.schema.name not in LIST_MAKERS:
                    reasons.setdefault(maker.name, "It makes a list that NumPy code reads.")


class _Cut:
    """Native nodes, in as few groups as the other nodes between them allow."""

    def __init__(self, graph: Graph, native: set[str]) -> None:
        self._graph = graph
        self._makers = {name for name in native if graph[name].schema.name in LIST_MAKERS}
        levels: dict[str, int] = {}
        for node in graph.nodes:
            is_outside = node.name not in native
            after = (levels[name] + (is_outside and name in native) for name in node.predecessors)
            levels[node.name] = max(after, default=0)
        self._group_of = {name: levels[name] for name in native - self._makers}

    def groups(self) -> Iterator[tuple[list[Node], list[Output]]]:
        """Each group's nodes, and those of their outputs that are read elsewhere."""
        members: dict[int, dict[str, Node]] = defaultdict(dict)
        exports: dict[int, dict[Output, None]] = defaultdict(dict)
        for node in self._graph.nodes:
            if node.name in self._makers:
                continue
            group = self._group_of.get(node.name)
            for reader in self._with_makers(node):
                if group is not None:
                    members[group][reader.name] = reader
                for value in reader.inputs:
                    if (source := self._group_of.get(value.node)) not in (None, group):
                        exports[source or 0][value] = None
        return (([*members[n].values()], [*exports[n]]) for n in sorted(members))

    def _with_makers(self, node: Node) -> list[Node]:
        makers = (self._graph[name] for name in node.predecessors if name in self._makers)
        return [*makers, node]


def _replaced(graph: Graph, translations: Sequence[Translation]) -> Graph:
    namer = Namer(graph.by_name)
    added: list[Node] = []
    moved: dict[Output, Output] = {}
    program_of: dict[str, str] = {}
    for translation in translations:
        *packers, program = _program_nodes(graph, translation, namer)
        added += [*packers, program]
        moved.update(zip(translation.exports, program.outputs, strict=True))
        own = (node.name for node in translation.nodes if node.schema.name not in LIST_MAKERS)
        program_of |= dict.fromkeys(own, program.name)
    nodes = [*added, *(node for node in graph.nodes if node.name not in program_of)]
    return stable_order(evolve(graph, nodes=tuple(_rewired(n, moved, program_of) for n in nodes)))


def _rewired(node: Node, moved: Mapping[Output, Output], program_of: Mapping[str, str]) -> Node:
    inputs = tuple(moved.get(value, value) for value in node.inputs)
    after = dict.fromkeys(program_of.get(name, name) for name in node.control_inputs)
    return evolve(node, inputs=inputs, control_inputs=tuple(after))


def _program_nodes(graph: Graph, translation: Translation, namer: Namer) -> list[Node]:
    """The nodes that pack a program's weights, and then the one that runs it."""
    program, inputs, wanted = translation.compile()
    last, packers, weights = translation.nodes[-1], [], []
    for (source, packings), view in zip(wanted, program.weights, strict=True):
        if packings:
            name = namer.fresh(f"{source.node}/packed")
            packer = make_node(name, PACK_WEIGHTS, [source], [view.dtype], packings=packings)
            packers.append(evolve(packer, device=last.device, shapes=(view.shape,)))
        weights.append(Output(packers[-1].name) if packings else source)
    node = make_node(
        namer.fresh(f"{last.name}/native"),
        NATIVE,
        [*inputs, *weights],
        [view.dtype for view in (*program.inputs, *program.weights)],
        Tin=tuple(view.dtype for view in program.inputs),
        Tweights=tuple(view.dtype for view in program.weights),
        Tout=tuple(view.dtype for view in program.results),
        program=program,
    )
    # Even what the program no longer reads must run first, since it may fail.
    own = {member.name for member in translation.nodes}
    needs = {name for member in translation.nodes for name in member.predecessors}
    needs -= own | {name for reader in (*packers, node) for name in reader.predecessors}
    after = [
        name for name in needs if graph[name].schema is not ARG and not is_constant(graph[name])
    ]
    shapes = tuple(view.shape for view in program.results)
    return [*packers, evolve(node, control_inputs=tuple(after), device=last.device, shapes=shapes)]
