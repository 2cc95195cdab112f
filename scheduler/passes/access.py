"""Find which variables and tables a function may read, and which it may write."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import TypeAlias

from attrs import define, field, frozen

from devices.dtypes import BOOL, RESOURCE
from devices.kernels import Trait
from devices.kernels.variables import ANONYMOUS
from scheduler.graph.graph import Graph, callees, reachable
from scheduler.graph.nodes import Node, Output
from scheduler.ops.deadness import FRAME, RECVS
from scheduler.passes.colocate import is_handle, is_reference, resource_name
from scheduler.passes.polling import Polls, polls_of

# Each is a model with a resource's name, ANY, or within a function the position of a parameter.
Keys: TypeAlias = frozenset[Hashable]

ANY = "any"  # The handle comes from where the graph doesn't show, such as from the caller.

_NONE: Keys = frozenset()


@frozen(cache_hash=True)
class Access:
    """What a call may do to shared state. It is a *step* if it may write."""

    uses: Keys
    writes: Keys = _NONE
    tests: Keys = _NONE  # Its loops' flags and limits, as `polling` calls them.
    polls: Keys = _NONE  # All that its loops may be waiting for other steps to write.
    holds: Keys = _NONE  # While a step runs, no other may write these.
    references: tuple[int, ...] = ()  # The results that may be reference variables.
    is_atomic: bool = False  # Whether a failure undoes its writes, as a cancellation does.

    def excludes(self, other: "Access") -> bool:
        """Whether two steps must take turns."""
        return overlap(self.writes, other.holds) or overlap(other.writes, self.holds)


def overlap(first: Keys, second: Keys) -> bool:
    return bool(first and second) and (
        ANY in first or ANY in second or not first.isdisjoint(second)
    )


def access_of(graph: Graph) -> Access | None:
    graphs = list(reachable(graph))
    nodes = [node for own in graphs for node in own.nodes]
    given = [{ANY} if graph[name].dtypes == (RESOURCE,) else _NONE for name in graph.parameters]
    uses = _union([*map(_named_by, nodes), *given])
    has_references = any(is_reference(node, 0) for node in nodes)
    if not (uses or has_references):
        return None
    results = enumerate(map(graph.dtype, graph.results))
    references = tuple(n for n, dtype in results if has_references and dtype != RESOURCE)
    if not any(writes_state(node) or polls_of(node) for node in nodes):
        return Access(uses, references=references)
    effects = {own: _Effects() for own in graphs}
    while sum(_update(own, effects) for own in reversed(graphs)):  # Functions may recurse.
        pass
    found = effects[graph]
    writes, tests, polls = (_bound(x, given) for x in (found.writes, found.tests, found.polls))
    return Access(uses, writes, tests, polls, (uses - tests) | writes, references)


def uses_resources(node: Node) -> bool:
    """Whether a node acts on a resource, and does not just pass it on as a call does."""
    op = node.schema
    return op.stateful and any(arg.is_ref or arg.dtype == RESOURCE for arg in op.inputs)


def writes_state(node: Node) -> bool:
    return uses_resources(node) and node.schema.has_effects


def resource_inputs(node: Node) -> Iterator[Output]:
    op = node.schema
    for arg, value in zip(op.inputs, op.group_inputs(node.attrs, node.inputs), strict=True):
        if arg.is_ref or arg.dtype == RESOURCE:
            assert isinstance(value, Output)
            yield value


@define
class _Effects:
    """What one function does to resources, in terms of its parameters."""

    reads: set[Hashable] = field(factory=set)
    writes: set[Hashable] = field(factory=set)
    surely_writes: set[Hashable] = field(factory=set)  # These are outside any branch.
    tests: set[Hashable] = field(factory=set)
    polls: set[Hashable] = field(factory=set)
    results: Sequence[Keys] = ()


def _update(graph: Graph, effects: dict[Graph, _Effects]) -> bool:
    """Work out a function's effects from what is known of its callees'. Say if they changed."""
    before, effects[graph] = effects[graph], _Walk(graph, effects).effects
    return effects[graph] != before


class _Walk:
    """One walk through a function, which follows its handles to find its effects."""

    def __init__(self, graph: Graph, known: Mapping[Graph, _Effects]) -> None:
        self._known = known
        parameters = enumerate(map(Output, graph.parameters))
        self._keys: dict[Output, Keys] = {value: frozenset({n}) for n, value in parameters}
        self.effects = _Effects()
        self.read_by: dict[str, Keys] = {}
        for node in graph.nodes[len(graph.parameters) : -1]:
            if any(callees(node)):
                self._call(node)
            else:
                self._kernel(node)
        self.effects.reads.update(*self.read_by.values())
        self.effects.results = self._of(graph.results)

    def _of(self, values: Iterable[Output]) -> list[Keys]:
        return [self._keys.get(value, _NONE) for value in values]

    def _kernel(self, node: Node) -> None:
        if writes_state(node):
            self.effects.writes.update(*self._of(resource_inputs(node)))
            self.effects.surely_writes.update(*self._of(resource_inputs(node)))
        elif uses_resources(node):
            self.read_by[node.name] = _union(self._of(resource_inputs(node)))
        if node.has(Trait.FORWARDS):
            self._keys.update(zip(node.outputs, self._of(node.inputs), strict=True))
        elif RESOURCE in node.dtypes or is_reference(node, 0):
            passed = (value for value in node.inputs if _may_pass_on(node, value))
            self._keys |= dict.fromkeys(node.outputs, _named_by(node).union(*self._of(passed)))

    def _call(self, node: Node) -> None:
        bodies = list(callees(node))
        called = [self._known[body.graph] for body in bodies]
        given = self._of(node.inputs)
        if is_loop := node.has(Trait.LOOP):
            given = self._loop_variables(node, given)
        given = given[len(given) - len(bodies[0].input_dtypes) :]  # Drop a branch's selector.
        self.read_by[node.name] = _union(_bound(callee.reads, given) for callee in called)
        for callee in called:
            self.effects.writes |= _bound(callee.writes, given)
            self.effects.tests |= _bound(callee.tests, given)
            self.effects.polls |= _bound(callee.polls, given)
        surely_writes = _union(_bound(callee.surely_writes, given) for callee in called)
        if is_loop or len(called) == 1:
            self.effects.surely_writes |= surely_writes
        if polls := polls_of(node):
            self._poll(polls, given, surely_writes)
        if is_loop and node.schema is not FRAME:
            self._keys.update(zip(node.outputs, given, strict=True))
            return
        for position, value in enumerate(node.outputs, -len(node.outputs)):
            returned = (_bound(c.results[position], given) for c in called if c.results)
            self._keys[value] = _union(returned)

    def _poll(self, polls: Polls, given: Sequence[Keys], surely_writes: Keys) -> None:
        values = {*polls.flags, *polls.limits, *polls.feeds}
        walks = {graph: _Walk(graph, self._known) for graph in {graph for graph, _ in values}}
        keys = {v: _bound(walks[v[0]].read_by.get(v[1].node, _NONE), given) for v in values}
        # A number that each iteration writes is the loop's own state, and so no signal to it.
        numbers = {(graph, output) for graph, output in values if graph.dtype(output) != BOOL}
        ends_by_itself = any(overlap(keys[value], surely_writes) for value in numbers)
        self.effects.tests.update(*(keys[value] for value in polls.flags | polls.limits))
        self.effects.polls.update(
            *(keys[v] for v in (values - numbers if ends_by_itself else values))
        )

    def _loop_variables(self, node: Node, given: list[Keys]) -> list[Keys]:
        """The resources that each of a loop's parameters may name, in any iteration."""
        body = node.attrs.get("iteration") or node.attrs["body"]
        carried = node.attrs.get("carried", len(given))
        state = [_NONE] * (len(body.input_dtypes) - len(given)) + given
        while True:
            before = state.copy()
            for position, keys in enumerate(self._known[body.graph].results[:carried]):
                state[position] |= _bound(keys, before)
            if state == before:
                return state


def _may_pass_on(node: Node, value: Output) -> bool:
    """Whether a node may return this input. One that updates references returns the first."""
    return not uses_resources(node) or value == node.inputs[0]


def _named_by(node: Node) -> Keys:
    if is_handle(node) and node.attrs["shared_name"] != ANONYMOUS:
        return frozenset({(node.origin and node.origin.model, *resource_name(node))})
    is_unpacked = node.schema.name in RECVS or node.op.startswith(("TensorList", "Optional"))
    return frozenset({ANY}) if is_unpacked and RESOURCE in node.dtypes else _NONE


def _bound(keys: Set[Hashable], given: Sequence[Set[Hashable]]) -> Keys:
    """Translate a callee's keys into its caller's."""
    return _union(given[key] if isinstance(key, int) else {key} for key in keys)


def _union(sets: Iterable[Set[Hashable]]) -> Keys:
    return _NONE.union(*sets)
