"""A function's traces, and which of them fits a call."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from attrs import evolve

from devices.dtypes import INT64, Box
from devices.errors import Code, Error
from scheduler.functions.function import Concrete, Function, by_position
from scheduler.functions.values import Spec
from scheduler.graph.attributes import Attrs
from scheduler.graph.graph import Body, Graph, reachable
from scheduler.graph.names import Namer
from scheduler.graph.structure import make_const
from scheduler.tracing import trees
from scheduler.tracing.constant_arrays import as_constant_array
from scheduler.tracing.open_axes import OpenAxes, Types
from scheduler.tracing.retracing import TraceAttempt
from scheduler.tracing.specialization import TraceInput, ValueHistory

MAX_TRACES = 64

_ticks = itertools.count()


class Traced(Function):
    """One trace: a function of fixed types. Its inputs are arguments, and then captured values."""

    @staticmethod
    def of(attempt: TraceAttempt, types: Types) -> tuple["Traced", list[Any]]:
        """The trace, and its inputs as the attempt found them. Threads may since replace them."""
        known = attempt.specializer.inputs
        captured = (name for name, found in known.items() if found.is_captured)
        inputs = [known[name] for name in attempt.scope.drop_unused(captured, attempt.outputs)]
        return Traced(attempt, types, inputs), [found.tensor for found in inputs]

    def __init__(self, attempt: TraceAttempt, types: Types, inputs: Sequence[TraceInput]) -> None:
        specializer, trace = attempt.specializer, attempt.trace
        body = attempt.scope.finish(attempt.outputs)
        self.name, self.types = body.name, types
        self.models = tuple(trace.models)
        self.inputs = {name: found.tracer.spec for name, found in attempt.arguments.items()}
        self.output_names = _output_names(attempt.results)
        self.staged = frozenset(attempt.staged)
        self.guard = attempt.guard(inputs)
        # Only a trace that keeps weights alive is worth dropping as soon as they are replaced.
        is_heavy = specializer.holds_large_array or trace.callees
        self._guard_of_captured = attempt.guard((), tests_arguments=False) if is_heavy else None
        self.last_use = next(_ticks)
        self._labels = [found.source.label for found in inputs]
        self._written = [position for position, x in enumerate(inputs) if x.tracer.writes]
        self._arrays = [
            n for n, x in enumerate(inputs) if not x.is_captured and x.tracer.dims != ()
        ]
        self._size = trace.size
        self._chose_by_size = trace.chose_by_size
        specs = [(found.source.label, found.tracer.spec) for found in inputs]
        self._concrete = Concrete(
            body,
            by_position(body.name, specs),
            partial(trees.unflatten, attempt.results),
            trace.named_devices,
            [spec.partial_shape for _, spec in specs],
        )

    @cached_property
    def serves_any_size(self) -> bool:
        """Whether it has nothing like `2 ** n`, which a large open size would overflow.

        Nor may a size have decided which of a model's saved traces it calls.
        """
        return not self._chose_by_size and not any(
            node.op in ("LeftShift", "Pow")
            and node.dtypes[0] == INT64
            and graph[node.inputs[1].node].op != "Const"
            for graph in reachable(self._concrete.body.graph)
            for node in graph.nodes
        )

    @property
    def identity(self) -> Hashable:
        return self

    @property
    def size(self) -> int:
        return self._size

    def concrete(self, attrs: Attrs) -> Concrete:
        return self._concrete

    def array_arguments(self, tensors: Sequence[Any]) -> Sequence[int]:
        return self._arrays

    def is_outdated(self, function: Any) -> bool:
        return self._guard_of_captured is not None and self._guard_of_captured(function, ()) is None

    def chosen_for(self, tensors: list[Any]) -> tuple["Traced", list[Any]]:
        self.last_use = next(_ticks)
        if self._written:
            self._refuse_shared_memory(tensors)
        return self, tensors

    def _refuse_shared_memory(self, tensors: Sequence[Any]) -> None:
        arrays = [pair for pair in enumerate(tensors) if not isinstance(pair[1], Spec | Box)]
        for (written, one), (position, other) in itertools.permutations(arrays, 2):
            if written in self._written and np.shares_memory(one, other):
                raise Error(
                    Code.UNIMPLEMENTED,
                    f"{self.name!r} changes {self._labels[written]!r} in place, which shares "
                    f"memory with {self._labels[position]!r} in this call. Pass a copy, or write "
                    "`x = x + y`.",
                )

    def freeze(self, tensors: Sequence[Any]) -> None:
        """Make the captured values among these inputs constants. The guard is useless after."""
        concrete, count = self._concrete, len(self.inputs)
        graph = concrete.body.graph
        values = dict(zip(graph.parameters[count:], tensors[count:], strict=True))
        arrays = {name: np.asarray(as_constant_array(x)) for name, x in values.items()}
        nodes = [make_const(n.name, arrays[n.name]) if n.name in arrays else n for n in graph.nodes]
        self._concrete = evolve(
            concrete,
            body=Body.of(Graph(graph.name, tuple(nodes), graph.parameters[:count])),
            flatten=by_position(self.name, [*self.inputs.items()]),
            shapes=concrete.shapes[:count],
        )


class TraceCache:
    """A function's traces, and what its calls have shown about the values and sizes that vary.

    A thread adds to it while the loop reads it, so its tables are replaced, and never changed.
    """

    def __init__(self) -> None:
        self.by_types: Mapping[Types, Sequence[Traced]] = {}
        self.families: dict[Hashable, OpenAxes] = {}
        self.history = ValueHistory()
        # The positions and keywords at which a list, a tuple or a dict is tried as one object.
        self.whole: frozenset[int | str] = frozenset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, as these traces use the original's Variables."""
        return TraceCache, ()

    def fitting(
        self, types: Types, function: Any, leaves: Sequence[Any]
    ) -> tuple[Traced, list[Any]] | None:
        for traced in self.by_types.get(types, ()):
            if (tensors := traced.guard(function, leaves)) is not None:
                return traced.chosen_for(tensors)
        return None

    def add(self, new: Traced, function: Any) -> None:
        """Add a trace. Older ones go if there are too many, or if they hold replaced weights."""
        known = [new, *itertools.chain(*self.by_types.values())]
        known.sort(key=lambda traced: -traced.last_use)
        by_types: dict[Types, list[Traced]] = {}
        for rank, traced in enumerate(known):
            is_stale = traced is not new and traced.is_outdated(function)
            traced.is_retired = rank >= MAX_TRACES or is_stale
            if not traced.is_retired:
                by_types.setdefault(traced.types, []).append(traced)
        self.by_types = by_types


_of_owners = WeakValueDictionary[Hashable, TraceCache]()


def cache_of(owner: Any, key: Hashable) -> TraceCache:
    """The cache of a method for one instance, say. Whoever holds it must hold `owner` too."""
    return _of_owners.setdefault((id(owner), key), TraceCache())


def joined_paths(structure: trees.Structure) -> list[str]:
    namer = Namer()
    return [namer.fresh("_".join(map(str, path))) for path in trees.paths(structure)]


def _output_names(results: trees.Structure) -> list[str]:
    if results is not trees.LEAF and issubclass(results[0], dict):
        return joined_paths(results)
    return [f"output_{position}" for position, _ in enumerate(trees.paths(results))]
