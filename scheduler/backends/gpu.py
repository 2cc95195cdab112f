"""The backend of GPUs: what stays on one, what is copied, and how its kernels are launched.

On a GPU device a value may be in host memory or on the card; on any other it is in host memory.
A node on a GPU is of one of three kinds:

    it computes    its inputs are copied to the card as need be, but for those that steer it
    it carries     it passes values on, or looks at their shapes, wherever they are
    it has state   variables and tables live in host memory, so all its inputs are fetched
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from attrs import evolve

from devices import Gpu
from devices.device import Device
from devices.dtypes import BOOL, INTEGERS, RESOURCE, VARIANT, DType
from devices.gpu.kernels import can_compute, kernel_for
from devices.gpu.stream import DTYPES, Stream
from devices.kernels import Op, T, Tensor, Waits
from devices.names import DeviceSpec
from scheduler.compiler.backend import Backend, Bindings, flat
from scheduler.compiler.program import Program
from scheduler.graph.graph import Graph, callees
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import internal, make_node
from scheduler.ops.calls import WHILES
from scheduler.ops.deadness import SENDS
from scheduler.ops.protocol import Await, RunContext, Steps
from scheduler.passes.colocate import is_handle, is_reference

MAX_HOST_SIZE = 64  # Of integer tensors that are taken for shapes and counters.

# The ops that carry values, each with the inputs that it reads.
CARRIERS = {
    **dict.fromkeys(
        """Arg Call Const ControlTrigger DeepCopy Derive Download EnsureShape Enter Exit Frame
        GuaranteeConst Identity IdentityN Merge NextIteration NoOp PartitionedCall
        PlaceholderWithDefault PreventGradient Rank RecvEdge Return SendEdge Shape ShapeN
        Size Snapshot StatefulPartitionedCall StatelessWhile StopGradient TensorListElementShape
        TensorListLength TensorListPushBack While""".split(),
        "",
    ),
    "Case": "branch_index",
    "EmptyTensorList": "element_shape max_num_elements",
    "If": "cond",
    "LoopCond": "input",
    "StatelessCase": "branch_index",
    "StatelessIf": "cond",
    "Switch": "pred",
    "TensorListGetItem": "index element_shape",
    "TensorListPopBack": "element_shape",
    "TensorListReserve": "element_shape num_elements",
    "TensorListSetItem": "index",
}

_COUNTS = INTEGERS | {BOOL}
_MOVABLE = DTYPES | {VARIANT}


@internal("Download")
def DOWNLOAD(tensor: Tensor[T], /, *, gpu: Device) -> Waits[Tensor[T]]:
    return (yield from _fetched(cast(Gpu, gpu).stream, tensor))


class GpuBackend(Backend):
    has_native_code = False

    def __init__(self, devices: Sequence[Device], bindings: Bindings) -> None:
        super().__init__(devices, bindings)
        self._host_of = bindings.devices.host_of
        self._launchers: dict[tuple[Op, DeviceSpec, bool, bool], Op] = {}

    def relocate(self, graph: Graph) -> Graph:
        """Move to a CPU each node that has no use for its GPU."""

        def moved(node: Node) -> Node:
            if node.device not in self.devices or _belongs_on_gpu(node, graph):
                return node
            return evolve(node, device=self._host_of(node.device))

        return evolve(graph, nodes=tuple(map(moved, graph.nodes)))

    def add_copies(self, graph: Graph) -> Graph:
        """Fetch each value that is to leave a GPU. Only what needs that value waits for it."""
        namer = Namer(graph.by_name)
        fetched: dict[Output, Output] = {}
        nodes = []
        for node in graph.nodes:
            leaving = [value for value in node.inputs if self._leaves_card(value, node, graph)]
            for value in leaving:
                if value not in fetched:
                    source, name = graph[value.node], namer.fresh(f"{value.node}/download")
                    gpu = self.devices[source.device]
                    download = make_node(name, DOWNLOAD, [value], [graph.dtype(value)], gpu=gpu)
                    nodes.append(evolve(download, device=gpu.name, origin=source.origin))
                    fetched[value] = Output(name)
            inputs = tuple(fetched[value] if value in leaving else value for value in node.inputs)
            nodes.append(evolve(node, inputs=inputs) if leaving else node)
        return evolve(graph, nodes=tuple(nodes))

    def finish(self, program: Program) -> Program:
        """Wrap the entry in generated code, so that a worker can be sent that too."""
        module, entry = program.module, program.entry
        parameters = entry.__code__.co_varnames[: entry.__code__.co_argcount]
        gpu = module.bind("GPU", self.devices.get(program.device.name))
        call = f"{module.bind('Enter', _enter)}({entry.__name__}, {gpu}, {', '.join(parameters)})"
        name = module.reserve(f"{entry.__name__}_for_callers")
        module.define(name, parameters, [(f"return (yield from {call})", None)])
        return evolve(program, entry=module.globals[name])

    def wrap(self, node: Node, sources: Mapping[str, Node]) -> Node:
        """Give a node on a GPU a kernel that first puts its inputs in their places."""
        op = node.schema
        if node.device not in self.devices or (
            CARRIERS.get(op.name) == "" and op.name not in WHILES
        ):
            return node
        dtypes = [sources[value.node].dtypes[value.slot] for value in node.inputs]
        if _MOVABLE.isdisjoint(dtypes) and op.name not in WHILES:
            return node
        operands = _operand_dtypes(node, dtypes)
        computes = can_compute(op, node.attrs, operands, node.dtypes)
        counts = _COUNTS.issuperset(operands) and _COUNTS.issuperset({*node.dtypes} - {VARIANT})
        if (key := (op, node.device, computes, counts)) not in self._launchers:
            stream = self.devices[node.device].stream
            run = _computing(op, stream, counts) if computes else _on_the_host(op, stream)
            self._launchers[key] = evolve(op, run=run, elementwise=False)
        return evolve(node, schema=self._launchers[key])

    def _leaves_card(self, value: Output, reader: Node, graph: Graph) -> bool:
        source = graph[value.node]
        return (
            source.device in self.devices
            and source.device != reader.device
            and graph.dtype(value) in _MOVABLE
            and (source.schema.name in CARRIERS or _computes(source, graph))
        )


def _enter(entry: Callable[..., Steps], gpu: Gpu | None, run: RunContext, *args: Any) -> Steps:
    """Call a program on views of its arguments, since a GPU caches its copy of each array."""
    results = yield from entry(run, *map(_alias, args))
    if gpu:
        results = yield from _fetched(gpu.stream, results)
    return [*map(_alias, results)]


def _belongs_on_gpu(node: Node, graph: Graph) -> bool:
    if node.schema.name in CARRIERS or any(callees(node)) or _computes(node, graph):
        return True
    uses_state = any(
        graph.dtype(value) == RESOURCE or is_reference(graph[value.node], value.slot)
        for value in node.inputs
    )
    return (uses_state and node.op not in SENDS) or is_handle(node) or RESOURCE in node.dtypes


def _computes(node: Node, graph: Graph) -> bool:
    operands = _operand_dtypes(node, [*map(graph.dtype, node.inputs)])
    return can_compute(node.schema, node.attrs, operands, node.dtypes)


def _operand_dtypes(node: Node, dtypes: Sequence[DType]) -> list[DType]:
    """Give the dtypes of the inputs that a GPU kernel would read on the card."""
    op = node.schema
    if not op.gpu_dtypes:
        return []
    groups = zip(op.inputs, op.group_inputs(node.attrs, dtypes), strict=True)
    return [*flat(group for arg, group in groups if arg.name not in op.host_inputs)]


def _computing(op: Op, stream: Stream, counts: bool) -> Callable[..., Steps]:
    steering = [index for index, arg in enumerate(op.inputs) if arg.name in op.host_inputs]
    operands = [index for index in range(len(op.inputs)) if index not in steering]
    kernel, on_the_host = kernel_for(op, stream), _on_the_host(op, stream)

    def launch(*given: Any, **attrs: Any) -> Steps:
        tensors = [*flat(given[index] for index in operands)]
        is_count = counts and all(
            x.size <= MAX_HOST_SIZE and not stream.is_on_card(x) for x in tensors
        )
        if is_count or not all(x.size for x in tensors):
            return (yield from on_the_host(*given, **attrs))
        inputs = yield from _with_fetched(stream, given, steering)
        with stream.current():
            for index in operands:
                inputs[index] = stream.upload(inputs[index])
            outputs = kernel(*inputs, **attrs)
            backlog = stream.count_op()
        if backlog is not None:
            yield Await(stream.wait, (backlog,))
        return outputs

    return launch


def _on_the_host(op: Op, stream: Stream) -> Callable[..., Steps]:
    """The op's usual kernel, once all that it reads has been fetched."""
    names = [arg.name for arg in op.inputs]
    read = [*map(names.index, CARRIERS[op.name].split() if op.name in CARRIERS else names)]

    def launch(*given: Any, **attrs: Any) -> Steps:
        inputs = yield from _with_fetched(stream, given, read)
        if op.name in WHILES:
            attrs["cond"] = _fetching(attrs["cond"], stream)
        outputs = op.run(*inputs, **attrs)
        return (yield from outputs) if op.waits else outputs

    return launch


def _fetching(callee: Callable[..., Steps], stream: Stream) -> Callable[..., Steps]:
    def call(*args: Any) -> Steps:
        return (yield from _fetched(stream, (yield from callee(*args))))

    return call


def _with_fetched(stream: Stream, given: Sequence[Any], indices: list[int]) -> Waits[list[Any]]:
    inputs = list(given)
    fetched = yield from _fetched(stream, [given[index] for index in indices])
    for index, value in zip(indices, fetched, strict=True):
        inputs[index] = value
    return inputs


def _fetched(stream: Stream, value: Any) -> Waits[Any]:
    value, event = stream.download(value)
    if event is not None:
        yield Await(stream.wait, (event,))
    return value


def _alias(value: Any) -> Any:
    """A read-only view. A caller that is given one as a result gets a copy."""
    return np.broadcast_to(value, value.shape) if isinstance(value, np.ndarray) else value
