"""Cut a placed graph into a function for each device, and call them all.

The names and the attrs are those of TensorFlow's InsertTransferOps:

    feeds -> PartitionedCall, one for each device -> StatefulPartitionedCall -> fetches, targets
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np
from attrs import evolve

from devices.dtypes import INT32, DType
from devices.errors import Code
from devices.names import DeviceSpec
from scheduler.export.boundary import RENAMED
from scheduler.export.edits import legal
from scheduler.export.interface import Interface
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.editing import in_place_of, renamed
from scheduler.graph.graph import Body, Graph, all_nodes, callees
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, make_const, make_identity, make_node, make_return
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.transfers import RECV_EDGE, SEND_EDGE
from scheduler.passes.partition import partition

_INCARNATION = 1  # TensorFlow draws one for each device as it starts. A file has no device yet.


def call_partitions(interface: Interface, host: DeviceSpec) -> tuple[Interface, dict[str, str]]:
    """The graph of the calls, and the device of each function that it calls."""
    graph = interface.graph
    fed = {port.tensor for port in interface.inputs}
    pairs = zip(interface.outputs, graph.results, strict=True)
    results = list(dict.fromkeys(result for port, result in pairs if port.tensor not in fed))
    taken = {body.name for node in all_nodes(graph) for body in callees(node)}
    parameters = [graph[name] for name in graph.parameters]
    namer = Namer([*graph.parameters, *interface.targets])
    nodes: list[Node] = []
    gathered: dict[Output, tuple[Output, DType]] = {}
    unused: list[Output] = []
    devices: dict[str, str] = {}
    for device, own in _by_device(graph):
        name = _first_free(f"{legal(graph.name)}-partition-{device}".replace(":", "_"), taken)
        held = [result for result in results if graph[result.node].device == device]
        body = _partition_function(name, graph, own, held, device)
        inputs = [Output(node.name) for node in parameters if node.device == device]
        nodes.append(call := _call(namer, "PartitionedCall", body, inputs))
        devices[name] = str(device)
        if not held:
            unused += (held := [Output(f"const/unused/{name}")])
        gathered.update(zip(held, zip(call.outputs, call.dtypes, strict=True), strict=True))

    inputs, dtypes = map(list, zip(*gathered.values(), strict=True))
    body = _aggregator(_first_free(f"{legal(graph.name)}/output_aggregator", taken), dtypes, host)
    nodes.append(call := _call(namer, "StatefulPartitionedCall", body, inputs))
    outputs = dict(zip(gathered, call.outputs, strict=True))
    nodes += (make_identity(namer.fresh(key.node), outputs[key], INT32) for key in unused)
    fetched = {port.tensor.node for port in interface.outputs if port.tensor not in fed}
    targets = [t for t in dict.fromkeys(interface.targets) if graph[t].schema is not ARG]
    targets = [name for name in targets if name not in fetched]
    nodes += (make_identity(name, call.outputs[0], call.dtypes[0]) for name in targets)
    returned = [outputs.get(result, result) for result in graph.results]
    end = make_return(namer.fresh("return"), returned, targets, Code.INVALID_ARGUMENT)
    top = (*parameters, *(evolve(node, device=host) for node in nodes), end)
    return evolve(interface, graph=evolve(graph, nodes=top), targets=tuple(targets)), devices


def _by_device(graph: Graph) -> list[tuple[DeviceSpec, list[Node]]]:
    """Each device's nodes, in order, with the Sends and Recvs that a file can hold."""
    *nodes, end = graph.nodes
    cut = partition(evolve(graph, nodes=(*nodes, evolve(end, inputs=(), control_inputs=()))))
    groups = defaultdict(list)
    for node in _written_transfers(cut, _tensor_names(graph)):
        if node.device:
            groups[node.device].append(node)
    return sorted(groups.items(), key=lambda group: str(group[0]))


def _tensor_names(graph: Graph) -> set[str]:
    """The names that Sends and Recvs use already, as in a file that is partitioned again."""
    return {node.attrs["tensor_name"] for node in all_nodes(graph) if node.op in SENDS | RECVS}


def _written_transfers(cut: Graph, taken: Set[str]) -> Iterator[Node]:
    namer, numbers = Namer(cut.by_name), itertools.count(1)
    recvs = {node.control_inputs[0]: node for node in cut.nodes if node.schema is RECV_EDGE}
    signals = {name for node in cut.nodes for name in node.control_inputs}
    keys: dict[str, dict[str, Any]] = {}
    for node in cut.nodes[:-1]:
        if node.schema is SEND_EDGE:
            recv = recvs[node.name]
            names = (f"edge_{number}_{node.inputs[0].node}" for number in numbers)
            keys[recv.name] = key = {
                "tensor_name": next(name for name in names if name not in taken),
                "send_device": str(node.device),
                "send_device_incarnation": _INCARNATION,
                "recv_device": str(recv.device),
            }
            yield in_place_of(node, "_Send", node.inputs, recv.dtypes, **key)
        elif node.schema is RECV_EDGE:
            node = evolve(node, control_inputs=())
            recv = in_place_of(node, "_Recv", [], [], tensor_type=node.dtypes[0], **keys[node.name])
            if node.name in signals:  # In TensorFlow a Recv's control edge is never dead.
                yield (recv := evolve(recv, name=namer.fresh(f"{node.name}/recv")))
                yield in_place_of(node, "Identity", recv.outputs, recv.dtypes)
            else:
                yield recv
        else:
            yield node


def _partition_function(
    name: str, whole: Graph, own: Sequence[Node], results: Sequence[Output], device: DeviceSpec
) -> Body:
    parameters = [node for node in own if node.schema is ARG]
    here = {node.name for node in own}
    needed = [*(n for node in own for n in node.predecessors), *(r.node for r in results)]
    constants = [evolve(whole[n], device=device) for n in dict.fromkeys(needed) if n not in here]
    nodes = [*parameters, *constants, *(node for node in own if node.schema is not ARG)]
    namer = Namer(node.name for node in nodes)
    names = {r.node: namer.fresh(r.node + RENAMED) for r in dict.fromkeys(results)}
    names |= {node.name: namer.fresh(f"arg_{n}/{node.name}") for n, node in enumerate(parameters)}
    if not results:
        unused = make_const(namer.fresh(f"const/unused/{name}"), np.array(0, np.int32))
        nodes.append(evolve(unused, device=device))
        results = unused.outputs
    targets = {*whole.targets}
    must_run = [node.name for node in own if node.op in SENDS or node.name in targets]
    nodes.append(make_return(namer.fresh("return"), results, must_run, Code.INTERNAL))
    arguments = tuple(names[node.name] for node in parameters)
    graph = Graph(name, tuple(renamed(node, names) for node in nodes), arguments)
    return evolve(Body.of(graph), noinline=True)


def _aggregator(name: str, dtypes: Sequence[DType], host: DeviceSpec) -> Body:
    builder = GraphBuilder(name)
    arguments = [builder.parameter(f"arg_{n}", dtype) for n, dtype in enumerate(dtypes)]
    identity = make_node(f"identityN/{name}", "IdentityN", arguments, dtypes)
    results = builder.add(evolve(identity, device=host)).outputs
    return evolve(Body.of(builder.finish(results)), noinline=True)


def _call(namer: Namer, op: str, body: Body, inputs: Sequence[Output]) -> Node:
    scope = "partitioned_call" if op == "PartitionedCall" else "stateful_partitioned_call"
    name = namer.fresh(f"{scope}/{body.name}")
    attrs = {"f": body, "Tout": body.output_dtypes, "_noinline": True}
    return make_node(name, op, inputs, body.input_dtypes, **attrs)


def _first_free(stem: str, taken: Set[str]) -> str:
    names = (f"{stem}_{number}" for number in itertools.count())
    return next(name for name in names if name not in taken)
