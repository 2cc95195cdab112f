"""Specialize a graph, and the functions that it calls, to the shapes of its arguments."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache, reduce
from typing import NamedTuple

from attrs import evolve

from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Known, Node, Output
from scheduler.ops.calls import CALL_BY_NAME, WHILES, is_plain_call, is_true
from scheduler.ops.structure import ARG, is_constant, make_identity, make_node
from scheduler.passes.facts import UNKNOWN, Fact, key_of
from scheduler.passes.fold import folded
from scheduler.passes.forward import forward
from scheduler.passes.infer import PASSING, Inference, changes_nothing
from scheduler.passes.inline import MAX_DEPTH, MAX_REPEATED_NODES, inline
from scheduler.passes.liveness import makes_dead, possibly_dead
from scheduler.passes.loops import invariants
from scheduler.passes.merge import merge_duplicates
from scheduler.passes.rewrite import Replacement, rewrite

# A function's first version is free and pays for this many more, of itself or of others. Past that,
# and past MAX_REPEATED_NODES, a callee is told nothing about its arguments.
VERSIONS_PER_FUNCTION = 8

_IFS = frozenset({"If", "StatelessIf"})
_CASES = frozenset({"Case", "StatelessCase"})


def specialize(graph: Graph, shapes: Sequence[Known], *, trust_variables: bool = False) -> Graph:
    """A checked graph's equal for arguments of these shapes, with `shapes` on every node.

    Calls are inlined, and all that follows from shapes and constants is a Const. Whatever computed
    a tensor that was only measured still runs, and may fail, before the measurement's readers do.
    Recursive calls, RemoteCalls and Frames keep their callees, whose nodes have no `shapes`.

    An assignment may change a variable's shape, so the declared one counts only on trust.
    """
    pairs = zip(shapes, graph.parameters, strict=True)
    arguments = [Fact.of(shape, graph[name].dtypes[0]) for shape, name in pairs]
    versions = _Versions(Inference(trust_variables=trust_variables))
    return _Specializer(inline(graph), arguments, versions).run()[0]


class _Version(NamedTuple):
    body: Body
    arguments: Sequence[Fact]
    results: Sequence[Fact]


class _Versions:
    """Callees, each specialized once for each set of facts about its arguments."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self._inlined = cache(lambda body: inline(body.graph))
        self._made: dict[Body, dict[Hashable, _Version]] = {}
        self._callers: list[Body] = []
        self._budget = MAX_REPEATED_NODES

    def call(self, body: Body, arguments: Sequence[Fact]) -> _Version:
        if body in self._callers or len(self._callers) >= MAX_DEPTH:
            return _Version(body, arguments, [UNKNOWN] * len(body.output_dtypes))
        graph, made = self._inlined(body), self._made.setdefault(body, {})
        if self._budget < 0 and made and key_of(arguments) not in made:
            arguments = [UNKNOWN] * len(arguments)
        if (key := key_of(arguments)) not in made:
            self._budget += len(graph.nodes) * (-1 if made else VERSIONS_PER_FUNCTION)
            self._callers.append(body)
            special, results = _Specializer(graph, arguments, self).run()
            self._callers.pop()
            made[key] = _Version(evolve(body, build=lambda: special), arguments, results)
        return made[key]

    def loop(self, body: Body, initial: Sequence[Fact]) -> _Version:
        """The body for every iteration. Its `results` hold before and after each."""
        # Supposing a counter constant would cost a round, and as many again for each inner loop.
        unchanged = set(invariants(self._inlined(body), through=PASSING).values())
        state = [f if n in unchanged else f.without_value() for n, f in enumerate(initial)]
        while True:
            version = self.call(body, state)
            joined = list(map(Fact.join, state, version.results))
            if key_of(joined) == key_of(state):
                return version._replace(results=state)
            state = joined


class _Specializer:
    """One traversal of one graph."""

    def __init__(self, graph: Graph, arguments: Sequence[Fact], versions: _Versions) -> None:
        self._graph = graph
        self._versions = versions
        self._facts = dict(zip(map(Output, graph.parameters), arguments, strict=True))
        self._dead = possibly_dead(graph)
        self._namer = Namer(graph.by_name)
        self._chose_a_branch = False

    def run(self) -> tuple[Graph, Sequence[Fact]]:
        graph = rewrite(self._graph, self._specialize)
        results = [self._facts[output] for output in graph.results]
        graph = evolve(graph, nodes=tuple(sorted(graph.nodes, key=lambda n: n.schema is not ARG)))
        if self._chose_a_branch:
            graph = rewrite(inline(graph), _shape_new_node)
        return rewrite(graph, merge_duplicates(), forward), results

    def _specialize(self, node: Node, nodes: Mapping[str, Node]) -> Replacement:
        inputs = [self._facts[output] for output in node.inputs]
        facts: Sequence[Fact]
        if node.schema is ARG:
            facts = [self._facts[Output(node.name)]]
        elif node.schema.waits:
            node, facts = self._with_callees(node, inputs)
        else:
            dtypes = [nodes[name].dtypes[slot] for name, slot in node.inputs]
            facts = self._versions.inference.outputs(node, inputs, dtypes)
            if changes_nothing(node, inputs, facts):
                node, facts = _as_identity(node), inputs[:1]
        node = self._record(node, facts)
        is_settled = node.op == "Const" and (is_constant(node) or node.name in self._dead)
        if is_settled or all(fact.value is None for fact in facts):
            return Replacement(new_nodes=[node])
        return self._with_constants(node, facts, nodes)

    def _record(self, node: Node, facts: Sequence[Fact]) -> Node:
        self._facts.update(zip(node.outputs, facts, strict=True))
        return evolve(node, shapes=tuple(map(Fact.known, facts, node.dtypes)))

    def _with_constants(
        self, node: Node, facts: Sequence[Fact], nodes: Mapping[str, Node]
    ) -> Replacement:
        """A Const for each known value. What the value waited for, its readers now wait for."""
        new_nodes = [node]
        after: tuple[str, ...] = (node.name,)
        is_spent = node.schema.is_pure and all(fact.value is not None for fact in facts)
        # A control edge from a Switch would be live whichever port is.
        if is_spent and not any(makes_dead(nodes[output.node]) for output in node.inputs):
            waits = dict.fromkeys(n for n in node.predecessors if not is_constant(nodes[n]))
            join = make_node(self._namer.fresh(f"{node.name}/ready"), "NoOp", [], [])
            new_nodes += [evolve(join, control_inputs=tuple(waits))] if len(waits) > 1 else []
            after = (join.name,) if len(waits) > 1 else tuple(waits)
        may_be_dead = node.name in self._dead
        outputs = list(node.outputs)
        for slot, fact in enumerate(facts):
            if fact.value is not None:
                constant = folded(node, fact.value, self._namer)
                constant = evolve(constant, control_inputs=after if may_be_dead else ())
                new_nodes.append(self._record(constant, [fact]))
                outputs[slot] = Output(constant.name)
        return Replacement(outputs, after, new_nodes, () if may_be_dead else after)

    def _with_callees(self, node: Node, inputs: Sequence[Fact]) -> tuple[Node, Sequence[Fact]]:
        name, attrs, call = node.schema.name, dict(node.attrs), self._versions.call
        if (taken := taken_branch(node, inputs)) is not None:
            self._chose_a_branch = True
            return self._with_callees(_as_call(node, taken), inputs[1:])
        if is_plain_call(node):
            attrs["f"], _, results = call(attrs["f"], inputs)
        elif name in WHILES:
            attrs["body"], _, results = self._versions.loop(attrs["body"], inputs)
            attrs["cond"] = call(attrs["cond"], results).body
        elif name in _IFS | _CASES:
            versions = [call(branch, inputs[1:]) for branch in _branches(node)]
            bodies = tuple(version.body for version in versions)
            if name in _IFS:
                attrs["then_branch"], attrs["else_branch"] = bodies
            else:
                attrs["branches"] = bodies
            each_result = zip(*(version.results for version in versions), strict=True)
            results = [reduce(Fact.join, facts) for facts in each_result]
        else:
            results = [UNKNOWN] * len(node.dtypes)
        return evolve(node, attrs=attrs), results


def _branches(node: Node) -> Sequence[Body]:
    return node.attrs.get("branches") or (node.attrs["then_branch"], node.attrs["else_branch"])


def taken_branch(node: Node, inputs: Sequence[Fact]) -> Body | None:
    if node.schema.name not in _IFS | _CASES or (choice := inputs[0].value) is None:
        return None
    if choice.ndim:  # Which may be an error, for the run to raise.
        return None
    branches = _branches(node)
    if node.schema.name in _IFS:
        return branches[0 if is_true(choice) else 1]
    return branches[int(choice) if 0 <= choice < len(branches) else -1]


def _as_call(node: Node, branch: Body) -> Node:
    """An If or a Case whose first input is a Const, as a call of one branch."""
    private = {name: value for name, value in node.attrs.items() if name[:1] == "_"}
    return evolve(
        node,
        schema=CALL_BY_NAME,
        inputs=node.inputs[1:],
        control_inputs=(*node.control_inputs, node.inputs[0].node),
        attrs={"f": branch, "Tin": branch.input_dtypes, "Tout": node.dtypes, **private},
    )


def _as_identity(node: Node) -> Node:
    """For `forward` to bypass. The inputs that it drops are Consts, but may be dead."""
    identity = make_identity(node.name, node.inputs[0], node.dtypes[0])
    controls = (*node.control_inputs, *(output.node for output in node.inputs[1:]))
    return evolve(identity, control_inputs=controls, origin=node.origin)


def _shape_new_node(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
    """Inlining adds identities at a call's ends, and the nodes of any callee left alone."""
    if len(node.shapes) == len(node.dtypes):
        return None
    shapes: tuple[Known, ...] = (None,) * len(node.dtypes)
    if node.schema.name in PASSING:
        shapes = tuple(nodes[name].shapes[slot] for name, slot in node.inputs)
    return Replacement(new_nodes=[evolve(node, shapes=shapes)])
