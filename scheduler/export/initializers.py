"""Have a GraphDef's first run give the variables their values, since it has no checkpoint."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from attrs import evolve

from devices.dtypes import BOOL, RESOURCE
from devices.shapes import Shape
from scheduler.export.edits import legal
from scheduler.export.handles import Captured
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.editing import rewired
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_identity, make_node


def with_initializers(graph: Graph, variables: Sequence[Captured]) -> Graph:
    """Replace the graph's last parameters, which are these variables' handles."""
    kept = len(graph.parameters) - len(variables)
    namer, shared_names = Namer(graph.by_name), Namer()
    nodes = list(graph.nodes[:kept])
    ready: dict[Output, Output] = {}
    for name, variable in zip(graph.parameters[kept:], variables, strict=True):
        shared_name = shared_names.fresh(variable.handle.attrs["shared_name"] or name)
        nodes.append(flag := evolve(variable.named(shared_name), name=name))
        if not variable.contents:
            continue
        if variable.is_table:  # A table can't tell whether it was ever filled, so a flag does.
            attrs = {"shared_name": shared_names.fresh(f"{shared_name}/filled"), "dtype": BOOL}
            flag_name = namer.fresh(f"{name}/filled")
            nodes.append(
                flag := make_node(flag_name, "VarHandleOp", [], [], **attrs, shape=Shape())
            )
        nodes += _first_time(Output(name), Output(flag.name), _initializer(name, variable), namer)
        ready[Output(name)] = Output(nodes[-1].name)
    nodes += (rewired(node, ready) for node in graph.nodes[len(graph.parameters) :])
    return Graph(graph.name, tuple(nodes), graph.parameters[:kept])


def _first_time(handle: Output, flag: Output, initializer: Body, namer: Namer) -> Iterator[Node]:
    """Initialize unless the variable `flag` has a value. The last of these is the handle again."""
    asked, chosen, ready = (
        namer.fresh(f"{handle.node}/{step}") for step in ("is_initialized", "initialize", "ready")
    )
    yield make_node(asked, "VarIsInitializedOp", [flag], [RESOURCE])
    attrs = {"then_branch": _do_nothing(), "else_branch": initializer, "Tout": ()}
    yield make_node(
        chosen, "If", [Output(asked), handle, flag], [BOOL, RESOURCE, RESOURCE], **attrs
    )
    yield evolve(make_identity(ready, handle, RESOURCE), control_inputs=(chosen,))


def _branch(name: str) -> tuple[GraphBuilder, Output, Output]:
    builder = GraphBuilder(name)
    return builder, builder.parameter("handle", RESOURCE), builder.parameter("flag", RESOURCE)


@cache
def _do_nothing() -> Body:
    return Body.of(_branch("keep_value")[0].finish([]))


def _initializer(name: str, variable: Captured) -> Body:
    builder, handle, flag = _branch(f"initialize_{legal(name).replace('/', '_')}")
    inputs = [handle, *map(builder.constant, variable.contents)]
    if variable.is_table:
        filled = builder.op("LookupTableImportV2", inputs).name
        last = builder.op(
            "AssignVariableOp", [flag, builder.constant(np.array(True))], after=[filled]
        )
    else:
        last = builder.op("AssignVariableOp", inputs)
    return Body.of(builder.finish([], [last.name]))
