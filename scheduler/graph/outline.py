"""Outlining, the inverse of inlining: turn a group of a graph's nodes into a function."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from attrs import evolve

from scheduler.graph.attributes import Attrs
from scheduler.graph.editing import rewired
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import is_constant, make_arg, make_return


def free_values(group: Sequence[Node], results: Iterable[Output] = ()) -> list[Output]:
    """The values that a group reads, or that are among its results, and that it does not make."""
    own = {node.name for node in group}
    read = dict.fromkeys([*(value for node in group for value in node.inputs), *results])
    return [value for value in read if value.node not in own]


def as_function(
    graph: Graph,
    name: str,
    group: Sequence[Node],
    inputs: Sequence[Output],
    results: Sequence[Output],
    annotate: Callable[[Output], Attrs],
) -> Graph:
    """A function of a group's nodes, in order, with copies of the constants that they read.

    `annotate` gives further attrs for the parameter that takes each input's place.
    """
    own = {node.name for node in group}
    sources = (graph[value.node] for value in free_values(group, results))
    constants = {node.name: node for node in sources if is_constant(node)}
    namer = Namer((*own, *constants))
    args = {}
    for value in inputs:
        arg = make_arg(namer.fresh(value.node), graph.dtype(value))
        args[value] = evolve(arg, attrs={**arg.attrs, **annotate(value)})
    passed = {value: Output(arg.name) for value, arg in args.items()}
    body = [rewired(node, passed, filter(own.__contains__, node.control_inputs)) for node in group]
    read = {value.node for node in group for value in node.inputs} | {v.node for v in results}
    targets = [node.name for node in group if node.name not in read]
    returned = [passed.get(value, value) for value in results]
    end = make_return(namer.fresh("return"), returned, targets, if_dead=None)
    nodes = (*args.values(), *constants.values(), *body, end)
    return Graph(name, nodes, tuple(arg.name for arg in args.values()))


def standalone(
    name: str,
    group: Sequence[Node],
    inputs: Sequence[Output],
    results: Sequence[Output],
    nodes: Mapping[str, Node],
) -> Graph:
    """A function of a group among `nodes`. An input that repeats gets a parameter each time."""
    around = {value.node: nodes[value.node] for value in (*free_values(group, results), *inputs)}
    distinct = [*dict.fromkeys(inputs)]
    graph = Graph(name, tuple(around.values()))
    function = as_function(graph, name, group, distinct, results, lambda _: {})
    unused, namer = dict(zip(distinct, function.nodes, strict=False)), Namer(function.by_name)
    args = [
        unused.pop(v) if v in unused else make_arg(namer.fresh(v.node), graph.dtype(v))
        for v in inputs
    ]
    return Graph(name, (*args, *function.nodes[len(distinct) :]), tuple(arg.name for arg in args))
