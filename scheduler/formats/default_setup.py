"""The restore and init ops that TensorFlow makes for a graph with no saver, as a Hub module is."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from devices.dtypes import STRING
from scheduler.formats import messages
from scheduler.formats.wire import Malformed
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output


def default_saver(meta_graph: Any, graph: Iterable[Node]) -> list[Node]:
    """Nodes that restore the graph's variables. The first takes the prefix; the last is the op."""
    if not (variables := _variables(meta_graph, "variables")):
        return []
    nodes = {node.name: node for node in graph}
    names = [Output.parse(variable.variable_name).node for variable in variables]
    if not all(name in nodes and "dtype" in nodes[name].attrs for name in names):
        raise Malformed("it lists a variable that its graph does not have")
    fresh, parts = Namer(nodes).fresh, [variable.save_slice_info_def for variable in variables]
    keys = [part.full_name or name for part, name in zip(parts, names, strict=True)]
    operands = [
        Node(fresh("restore/prefix"), "Placeholder", attrs={"dtype": STRING}),
        _strings(fresh("restore/keys"), keys),
        _strings(fresh("restore/slices"), [*map(_slice_spec, parts)]),
    ]
    dtypes = tuple(nodes[name].attrs["dtype"] for name in names)
    inputs = tuple(Output(node.name) for node in operands)
    read = Node(fresh("restore/read"), "RestoreV2", inputs, attrs={"dtypes": dtypes})
    assignments = [
        _assignment(fresh(f"restore/{name}"), nodes[name], Output(read.name, slot))
        for slot, name in enumerate(names)
    ]
    done = Node(fresh("restore/all"), "NoOp", (), tuple(node.name for node in assignments))
    return [*operands, read, *assignments, done]


def default_initializers(meta_graph: Any) -> list[str]:
    """The ops that initialize the graph's local variables and its tables."""
    local = [variable.initializer_name for variable in _variables(meta_graph, "local_variables")]
    return [*filter(None, local), *meta_graph.collection_def["table_initializer"].node_list.value]


def _variables(meta_graph: Any, collection: str) -> list[Any]:
    listed = meta_graph.collection_def[collection].bytes_list.value
    return [*map(messages.VariableDef.FromString, dict.fromkeys(listed))]


def _slice_spec(part: Any) -> str:
    if not part.full_name:
        return ""
    extents = ":".join(map("{},{}".format, part.var_offset, part.var_shape))
    return " ".join([*map(str, part.full_shape), extents])


def _strings(name: str, texts: list[str]) -> Node:
    value = np.array([text.encode() for text in texts], STRING)
    value.flags.writeable = False
    return Node(name, "Const", attrs={"value": value, "dtype": STRING})


def _assignment(name: str, variable: Node, value: Output) -> Node:
    inputs, dtype = (Output(variable.name), value), variable.attrs["dtype"]
    if variable.op == "VarHandleOp":
        return Node(name, "AssignVariableOp", inputs, attrs={"dtype": dtype})
    return Node(name, "Assign", inputs, attrs={"T": dtype, "validate_shape": False})
