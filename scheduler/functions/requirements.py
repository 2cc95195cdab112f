"""What a function needs, found without checking it, so that unknown ops are no obstacle."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from attrs import frozen

from devices.names import DeviceSpec
from scheduler.functions.library import Library
from scheduler.graph.attributes import FunctionRef
from scheduler.graph.nodes import Node, Output
from scheduler.graph.traversal import closure
from scheduler.ops.calls import spans_devices
from scheduler.ops.gradient import SYMBOLIC_GRADIENT
from scheduler.passes.check import is_known


@frozen
class Requirements:
    """The ops and devices that some nodes need, with those of the functions that they call."""

    ops: Mapping[str, int]  # How many nodes have each op. A function's nodes count once.
    devices: frozenset[DeviceSpec]  # The devices that nodes ask for.

    @staticmethod
    def of(nodes: Iterable[Node], library: Library) -> "Requirements":
        visits = [(node, False) for node in nodes]  # Each with whether it is differentiated.
        seen: set[_Callee] = set()
        for visit in visits:  # The list grows as it is read.
            for call in _callees(*visit, library):
                if call not in seen:
                    seen.add(call)
                    visits += [(node, call.is_differentiated) for node in _run_by(call, library)]
        needed = {node for node, _ in visits}
        ops = Counter(node.op for node in needed if node.op not in library)
        return Requirements(
            dict(sorted(ops.items())), frozenset(n.device for n in needed if n.device)
        )

    @property
    def unsupported(self) -> list[str]:
        return [op for op in self.ops if not is_known(op)]


class _Callee(NamedTuple):
    name: str
    spans_devices: bool
    is_differentiated: bool


def _callees(node: Node, is_differentiated: bool, library: Library) -> Iterator[_Callee]:
    """A node's callees, and the entries of the gradient table that stand for their gradients."""
    table, is_gradient = library.model.gradients, node.op == SYMBOLIC_GRADIENT
    f = getattr(node.attrs.get("f"), "name", None) if is_gradient else None
    for name in (node.op, *_functions_in(tuple(node.attrs.values()))):
        has_entry = name in table and (is_differentiated or is_gradient)
        if has_entry and table[name] in library:
            yield _Callee(table[name], True, is_differentiated)
        if (name in library or name == f) and not (has_entry and name == f):
            inside = (is_differentiated or is_gradient) and not has_entry
            yield _Callee(name, is_gradient or spans_devices(node), inside)


def _run_by(call: _Callee, library: Library) -> list[Node]:
    if call.name in library:
        return needed_in(call.name, call.spans_devices, library)
    return [Node(call.name, call.name)]  # An op, which a SymbolicGradient may name.


def needed_between(
    nodes: Mapping[str, Node],
    feeds: Collection[Output],
    fetches: Iterable[Output],
    targets: Iterable[str],
) -> list[Node]:
    """The top-level nodes that a subgraph runs."""

    def predecessors(node: Node) -> list[str]:
        return [*(value.node for value in node.inputs if value not in feeds), *node.control_inputs]

    roots = [*(fetch.node for fetch in fetches if fetch not in feeds), *targets]
    needed = closure(roots, lambda name: predecessors(nodes[name]) if name in nodes else ())
    return [node for name, node in nodes.items() if name in needed]


def needed_in(function: str, spans_devices: bool, library: Library) -> list[Node]:
    """The nodes of a function's body that a call runs."""
    definition = library.model.functions[function]
    nodes = {statement.node.name: statement.node for statement in definition.body}
    edges = {
        s.node.name: [*(r.source for r in s.inputs if r.port), *s.node.control_inputs]
        for s in definition.body
    }
    roots = [*(r.source for r in definition.returns if r.port), *definition.control_returns]
    if not spans_devices:
        roots += [name for name, node in nodes.items() if library.is_stateful(node.op)]
    needed = closure(roots, lambda name: edges.get(name, ()))
    return [node for name, node in nodes.items() if name in needed]


def _functions_in(value: Any) -> Iterator[str]:
    if isinstance(value, FunctionRef):
        yield value.name
        yield from _functions_in(tuple(value.attrs.values()))
    elif isinstance(value, tuple):
        for item in value:
            yield from _functions_in(item)
