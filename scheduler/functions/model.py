"""A loaded model, and its catalogs of functions."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

from attrs import define

from devices.errors import Code, Error, invalid
from scheduler.formats import read_model
from scheduler.functions.function import Function
from scheduler.functions.library import Library
from scheduler.functions.library_function import LibraryFunction
from scheduler.functions.signature import Signature
from scheduler.functions.subgraph import Subgraph
from scheduler.functions.whole_graph import WholeGraph
from scheduler.graph.definitions import ModelDef, SetupStep
from scheduler.graph.nodes import Output


def load(
    source: str | os.PathLike[str] | bytes, *, tags: Iterable[str] | str | None = None
) -> "Model":
    """Read a SavedModel folder, a `.pb` or `.pbtxt` GraphDef, or a GraphDef's bytes."""
    return Model(read_model(source, tags))


class Model:
    """A graph and its functions. It has no state: each runtime restores variables of its own."""

    def __init__(self, definition: ModelDef) -> None:
        self.definition = definition
        self.bodies = Library(definition)
        self.graph = WholeGraph(self.bodies)
        # Weakly, as each refers to the model, and a cycle would keep both past an unload.
        self._functions = WeakValueDictionary[tuple[str, str], Function]()

    @property
    def signatures(self) -> Mapping[str, Any]:
        """A SavedModel's signatures, by name."""
        return _Catalog(self, "signature", self.definition.signatures, Signature)

    @property
    def library(self) -> Mapping[str, Any]:
        """The functions of the graph's library, by name."""
        return _Catalog(self, "function", self.definition.functions, LibraryFunction)

    def __repr__(self) -> str:
        return f"<Model {self.definition.name!r}, with signatures {list(self.signatures)}>"

    def subgraph(
        self, feeds: Iterable[str], fetches: Iterable[str], targets: Iterable[str] = ()
    ) -> Subgraph:
        """The function from tensors such as `"x:0"` to others, which also runs `targets`."""
        nodes = [Output.parse(name.removeprefix("^")).node for name in _names(targets)]
        return Subgraph(
            self, [*map(Output.parse, _names(feeds))], [*map(Output.parse, _names(fetches))], nodes
        )

    @property
    def setup(self) -> tuple[tuple[Subgraph, SetupStep], ...]:
        """The steps that run before the first call: the restore op, then the init op."""
        return tuple(
            (Subgraph(self, [*step.feeds], [], step.targets, step.name), step)
            for step in self.definition.setup
        )


class MissingFunction(Error, KeyError):
    """An Error that is also a KeyError, so that `get` works on a catalog."""


@define(eq=False, repr=False)
class _Catalog(Mapping[str, Any]):
    """A model's functions of one kind, each made when it is asked for."""

    _model: Model
    _kind: str
    _names: Mapping[str, Any]
    _make: Callable[[Model, str], Function]

    def __getitem__(self, name: str) -> Any:
        if (function := self._model._functions.get((self._kind, name))) is None:
            if name not in self._names:
                has = ", ".join(map(repr, sorted(self._names)[:20])) or "none; use subgraph()"
                raise MissingFunction(
                    Code.NOT_FOUND, f"The model has no {self._kind} {name!r}. It has {has}."
                )
            function = self._model._functions[self._kind, name] = self._make(self._model, name)
        return function

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._names))

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{self._kind}s {list(self)}>"


def _names(names: Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise invalid(f"Tensors and nodes are named by strings such as 'x:0', not {listed!r:.80}.")
    return listed
