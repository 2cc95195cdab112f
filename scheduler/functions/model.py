"""A loaded model, and its catalogs of functions."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from attrs import define

from devices.errors import Code, Error, invalid
from scheduler.formats import read_model
from scheduler.functions.library import Library
from scheduler.functions.library_function import LibraryFunction
from scheduler.functions.signature import Signature
from scheduler.functions.subgraph import Subgraph
from scheduler.functions.variable import ModelVariable
from scheduler.functions.whole_graph import WholeGraph
from scheduler.graph.definitions import ModelDef, SetupStep
from scheduler.graph.nodes import Output

if TYPE_CHECKING:
    from scheduler.runtime.writers import Writer

_serial_numbers = itertools.count()
_IF_THERE_IS_NONE = {
    "signature": "none; use model.functions or subgraph()",
    "function": "none; use subgraph()",
}


def load(
    source: str | os.PathLike[str] | bytes, *, tags: Iterable[str] | str | None = None
) -> "Model":
    """Read a SavedModel folder, a GraphDef file, an archive of either, or a GraphDef's bytes."""
    return Model(read_model(source, tags))


class Model:
    """A graph, its functions and its variables. Each runtime restores values of its own."""

    def __init__(self, definition: ModelDef) -> None:
        self.definition = definition
        self.bodies = Library(definition)
        self.graph = WholeGraph(self.bodies)
        # Weakly, as each refers to the model, and a cycle would keep both past an unload.
        self._members = WeakValueDictionary[tuple[str, str], Any]()
        # In a save, variables that have one name are numbered in this order.
        self.age: tuple[int, ...] = (next(_serial_numbers),)
        # The runtimes that write it, if it is a Variable's. A loaded model does not keep track.
        self.writers: list[Writer] | None = None

    @property
    def signatures(self) -> Mapping[str, Any]:
        """A SavedModel's signatures, by name."""
        return _Catalog(self, "signature", self.definition.signatures, Signature)

    @property
    def functions(self) -> Mapping[str, Any]:
        """What TensorFlow's loaded object can call, by paths such as `"head.embed"`."""
        from scheduler.functions.saved_function import SavedFunction  # Few programs need it.

        return _Catalog(self, "saved function", self.definition.saved_functions, SavedFunction)

    @property
    def library(self) -> Mapping[str, Any]:
        """The functions of the graph's library, by name."""
        return _Catalog(self, "function", self.definition.functions, LibraryFunction)

    @property
    def variables(self) -> Mapping[str, ModelVariable]:
        """The graph's variables, by name, for `runtime.read` and `assign` or for traced code."""
        return _Catalog(self, "variable", self.graph.variable_handles, ModelVariable)

    def __repr__(self) -> str:
        return f"<Model {self.definition.name!r}, with signatures {list(self.signatures)}>"

    def rank_with(self, age: tuple[int, ...]) -> None:
        """Order it right after the model that it is a copy of, which may be another process's."""
        global _serial_numbers
        _serial_numbers = itertools.count(max(next(_serial_numbers), age[0] + 1))
        self.age = (age[0], self.age[-1])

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


class MissingMember(Error, KeyError):
    """An Error that is also a KeyError, so that `get` works on a catalog."""


@define(eq=False, repr=False)
class _Catalog(Mapping[str, Any]):
    """A model's signatures, functions or variables, each made when it is asked for."""

    _model: Model
    _kind: str
    _names: Mapping[str, Any]
    _make: Callable[[Model, str], Any]

    def __getitem__(self, name: str) -> Any:
        if (member := self._model._members.get((self._kind, name))) is None:
            if name not in self._names:
                none = _IF_THERE_IS_NONE.get(self._kind, "none")
                has = ", ".join(map(repr, sorted(self._names)[:20])) or none
                raise MissingMember(
                    Code.NOT_FOUND, f"The model has no {self._kind} {name!r}. It has {has}."
                )
            member = self._model._members[self._kind, name] = self._make(self._model, name)
        return member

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
