"""The part of a model's graph between some feeds and fetches, as a function."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from devices.errors import invalid
from scheduler.functions.function import Concrete, by_position
from scheduler.functions.model_function import ModelFunction
from scheduler.functions.requirements import needed_between
from scheduler.functions.values import Spec
from scheduler.graph.attributes import Attrs
from scheduler.graph.graph import Body
from scheduler.graph.nodes import Node, Output

if TYPE_CHECKING:
    from scheduler.functions.model import Model


class Subgraph(ModelFunction):
    """A part of a model's graph. It takes its feeds by position, and gives a tuple of fetches."""

    def __init__(
        self,
        model: "Model",
        feeds: Sequence[Output],
        fetches: Sequence[Output],
        targets: Sequence[str] = (),
        name: str = "subgraph",
    ) -> None:
        super().__init__(model, name)
        self.feeds, self.fetches, self.targets = tuple(feeds), tuple(fetches), tuple(targets)
        for node in (*(tensor.node for tensor in (*feeds, *fetches)), *targets):
            model.graph.require(node)
        if len(set(feeds)) < len(feeds):
            twice = next(feed for feed in feeds if feeds.count(feed) > 1)
            raise invalid(f"The tensor {str(twice)!r} is fed twice.")

    @property
    def identity(self) -> Hashable:
        return self.model, self.feeds, self.fetches, frozenset(self.targets)

    @cached_property
    def inputs(self) -> Mapping[str, Spec]:
        """The Spec of each feed, by its name."""
        graph = self.model.graph
        return {str(feed): Spec(graph.dtype(feed), graph.shape(feed)) for feed in self.feeds}

    def body(self) -> Body:
        """Cut its graph out of the model's, and check it."""
        dtypes = [spec.dtype for spec in self.inputs.values()]
        graph = self.model.graph.cut(self.name, self.feeds, dtypes, self.fetches, self.targets)
        return Body.of(graph)

    def concrete(self, attrs: Attrs) -> Concrete:
        flatten = by_position(self.name, [*self.inputs.items()])
        shapes = [spec.partial_shape for spec in self.inputs.values()]
        return Concrete(self.body(), flatten, tuple, shapes=shapes)

    def needed_nodes(self) -> list[Node]:
        return needed_between(self.model.graph.nodes, {*self.feeds}, self.fetches, self.targets)
