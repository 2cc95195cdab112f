"""Build a checked graph node by node, from nothing or as an edited copy of another."""

from collections.abc import Iterable, Sequence
from typing import Any

from attrs import evolve
from numpy.typing import NDArray

from devices.dtypes import DType
from devices.errors import Code
from devices.kernels import Op
from devices.names import ANYWHERE, DeviceSpec
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Origin, Output
from scheduler.graph.order import stable_order
from scheduler.graph.structure import make_arg, make_const, make_node, make_return


class GraphBuilder:
    """A graph under construction. New nodes get the builder's current `device` and `origin`.

    To edit a graph, pass its names as `taken`, and `keep` its nodes in order, with any new ones
    added between them.
    """

    def __init__(self, name: str, taken: Iterable[str] = ()) -> None:
        self.name = name
        self.device: DeviceSpec = ANYWHERE
        self.origin: Origin | None = None
        self.nodes: dict[str, Node] = {}
        self._parameters: list[str] = []
        self._namer = Namer(taken)

    def dtype(self, output: Output) -> DType:
        return self.nodes[output.node].dtypes[output.slot]

    def parameter(self, name: str, dtype: DType) -> Output:
        node = self.add(make_arg(name, dtype))
        self._parameters.append(node.name)
        return Output(node.name)

    def constant(self, value: NDArray[Any], name: str = "Const") -> Output:
        """Add a Const, which takes `value` over: nobody may write to it afterwards."""
        return Output(self.add(evolve(make_const(name, value), origin=self.origin)).name)

    def op(
        self, op: str | Op, inputs: Sequence[Output], /, *, after: Sequence[str] = (), **attrs: Any
    ) -> Node:
        """Add a node, with the attrs that its inputs imply, and control inputs `after`."""
        name = op if isinstance(op, str) else op.name
        node = make_node(name, op, inputs, [self.dtype(output) for output in inputs], **attrs)
        return self.add(
            evolve(node, control_inputs=tuple(after), device=self.device, origin=self.origin)
        )

    def add(self, node: Node) -> Node:
        """Add a checked node whose inputs are here already, under a name like its own."""
        name = self._namer.fresh(node.name)
        self.nodes[name] = node if name == node.name else evolve(node, name=name)
        return self.nodes[name]

    def keep(self, node: Node) -> None:
        """Add a node of the graph that is being edited, or its replacement, under its own name."""
        self.nodes[node.name] = node

    def edited(self, graph: Graph) -> Graph:
        """The edited graph, once its Return has been kept."""
        return evolve(graph, nodes=tuple(self.nodes.values()))

    def finish(self, results: Sequence[Output], targets: Sequence[str] = ()) -> Graph:
        """The graph of what the results and targets need. More nodes may be added afterwards."""
        end = make_return(self._namer.fresh("return"), results, targets, Code.INTERNAL)
        return stable_order(Graph(self.name, (*self.nodes.values(), end), tuple(self._parameters)))
