"""What the kinds of function that a model offers have in common."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from scheduler.functions.function import Function
from scheduler.functions.requirements import Requirements
from scheduler.graph.attributes import Attrs
from scheduler.graph.nodes import Node

if TYPE_CHECKING:
    from scheduler.functions.model import Model


class ModelFunction(Function):
    """A signature, a subgraph, a library function or a saved trace of a loaded model."""

    def __init__(self, model: "Model", name: str) -> None:
        self.model = model
        self.models = (model,)
        self.name = name

    @property
    def size(self) -> int:
        return len(self.model.definition.nodes) + self.model.definition.function_nodes

    def requirements(self, attrs: Attrs | None = None) -> Requirements:
        """The ops and devices that a call needs, the model's setup included."""
        setup = (node for step, _ in self.model.setup for node in step.needed_nodes())
        callees = Node("", "NoOp", attrs=attrs or {})
        nodes = {*self.needed_nodes(), *setup, *([callees] if attrs else [])}
        return Requirements.of(nodes, self.model.bodies)

    def unsupported_ops(self, attrs: Attrs) -> list[str]:
        return self.requirements(attrs).unsupported

    @abstractmethod
    def needed_nodes(self) -> list[Node]:
        """The unchecked nodes that a call runs, without those of its callees."""
