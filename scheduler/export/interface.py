"""A function as a file shows it: a graph, with a name for each way in and out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import NDArray

from devices.errors import invalid
from devices.names import ANYWHERE, DeviceSpec
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.export.edits import legal
from scheduler.export.flatten import flatten
from scheduler.functions.function import Function, Polymorphic
from scheduler.functions.library_function import LibraryFunction
from scheduler.functions.saved_trace import SavedTrace
from scheduler.functions.signature import Signature
from scheduler.functions.subgraph import Subgraph
from scheduler.graph.attributes import Attrs
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Output
from scheduler.graph.structure import PLACEHOLDERS, make_const
from scheduler.passes.check import UnknownOps


@frozen
class Port:
    key: str  # Its name in a signature.
    tensor: Output  # Its name in a GraphDef.
    shape: Shape = UNKNOWN_SHAPE
    device: DeviceSpec = ANYWHERE  # What its placeholder asks for.


@frozen(eq=False)
class Interface:
    graph: Graph
    inputs: tuple[Port, ...]  # Two keys may name one tensor.
    outputs: tuple[Port, ...]  # One for each result.
    # The targets that a caller names. Any others of the graph's run whenever an output is fetched.
    targets: tuple[str, ...] = ()
    defaults: Mapping[str, NDArray[Any]] = field(factory=dict)  # For inputs, by key.
    named_devices: Mapping[DeviceSpec, str] = field(factory=dict)

    @property
    def feeds(self) -> list[Port]:
        """The input ports, one for each parameter."""
        return list({port.tensor: port for port in self.inputs}.values())

    def with_an_output(self) -> "Interface":
        """Add an output if there is none, since a caller runs a function by fetching one."""
        if self.outputs:
            return self
        *nodes, end = self.graph.nodes
        namer = Namer([*self.graph.by_name, *(port.tensor.node for port in self.inputs)])
        done = Output(namer.fresh("done"))
        nodes += [make_const(done.node, np.array(True)), evolve(end, inputs=(done,))]
        graph = evolve(self.graph, nodes=tuple(nodes))
        return evolve(self, graph=graph, outputs=(Port("done", done, Shape(())),))


def fix_types(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], attrs: Attrs
) -> tuple[Function, Attrs]:
    """The function that serves these examples. Only a traced function needs any."""
    if not isinstance(function, Function):
        raise invalid(
            f"{function!r:.80} is not a function that can be exported. Take one from "
            "model.signatures, model.subgraph() or model.library, or use @scheduler.function."
        )
    if isinstance(function, Polymorphic):
        function = function.fixed_to(args, kwargs)
    return function, function.checked_attrs({**function.implied_attrs(args), **attrs})


def interface_of(function: Function, attrs: Attrs) -> Interface:
    """The interface of a function whose types are fixed."""
    try:
        concrete = function.concrete(attrs)
        graph = flatten(concrete.body.graph)
    except UnknownOps as first:
        ops = function.unsupported_ops(attrs)
        raise (UnknownOps(ops) if ops else first) from None
    return evolve(_named(function, attrs, graph), named_devices=concrete.named_devices)


def _named(function: Function, attrs: Attrs, graph: Graph) -> Interface:
    match function:
        case Subgraph():
            inputs = _by_tensor(function.feeds, [s.partial_shape for s in function.inputs.values()])
            outputs = _by_tensor(function.fetches, [UNKNOWN_SHAPE] * len(function.fetches))
            return Interface(graph, _as_placed(inputs, function), outputs, function.targets)
        case Signature():
            signature = function.model.definition.signatures[function.name]
            inputs, outputs = (
                tuple(Port(key, infos[key].tensor, infos[key].shape) for key in sorted(infos))
                for infos in (signature.inputs, signature.outputs)
            )
            return Interface(graph, _as_placed(inputs, function), outputs, (), signature.defaults)
        case LibraryFunction():
            definition = function.model.definition.functions[function.name]
            takes, gives = (
                [(arg.name, UNKNOWN_SHAPE) for arg in args for _ in arg.dtypes(attrs)]
                for args in (definition.inputs, definition.outputs)
            )
        case SavedTrace():
            takes, gives = (
                [(key, spec.partial_shape) for key, spec in specs.items()]
                for specs in (function.flat_inputs, function.flat_outputs)
            )
        case _:
            traced: Any = function
            takes = [(key, spec.partial_shape) for key, spec in traced.inputs.items()]
            gives = [(key, UNKNOWN_SHAPE) for key in traced.output_names]
    namer = Namer()
    return Interface(graph, _by_key(takes, namer), _by_key(gives, namer)).with_an_output()


def _by_tensor(tensors: Sequence[Output], shapes: Sequence[Shape]) -> tuple[Port, ...]:
    keys = Namer()
    return tuple(
        Port(keys.fresh(f"{tensor.node}_{tensor.slot}" if tensor.slot else tensor.node), tensor, s)
        for tensor, s in zip(tensors, shapes, strict=True)
    )


def _by_key(named: Iterable[tuple[str, Shape]], nodes: Namer) -> tuple[Port, ...]:
    keys = Namer()
    return tuple(Port(keys.fresh(key), Output(nodes.fresh(legal(key))), s) for key, s in named)


def _as_placed(inputs: Iterable[Port], function: Subgraph | Signature) -> tuple[Port, ...]:
    fed = ((port, function.model.graph.require(port.tensor.node)) for port in inputs)
    return tuple(evolve(p, device=n.device) if n.op in PLACEHOLDERS else p for p, n in fed)
