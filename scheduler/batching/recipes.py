"""Recipes: which of a call's tensors are rows, what runs a batch of them, and how it is cut up."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from attrs import evolve, frozen

from devices.dtypes import ARRAYS, unbox
from devices.errors import Code, Error
from devices.shapes import UNKNOWN_SHAPE
from scheduler.functions.function import Concrete, Function, Polymorphic
from scheduler.graph.attributes import fingerprint
from scheduler.graph.graph import Body, all_nodes
from scheduler.ops.user import ASYNC_OP, SYNC_OP
from scheduler.passes.rows.analysis import Cut, find_cuts
from scheduler.passes.shapes.abstract_values import AbstractValue, key_of
from scheduler.runtime.executable import Executable

MAX_BYTES_COMPARED = 4096  # Larger arrays agree only if they are the same memory.
MAX_SHAPES = 256  # For one function. Past this many, the oldest is forgotten.
MAX_SCALARS = 64  # Past this many sets of them, no more are tried.

Abstract = Callable[[Any], AbstractValue]


class Call(NamedTuple):
    """A call as its user wrote it, with the executable and the tensors that would run it alone."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    executable: Executable
    tensors: Sequence[Any]

    @property
    def shapes(self) -> Hashable:
        return tuple(map(_shape, self.tensors))

    @property
    def scalars(self) -> Hashable:
        """Its integers and flags, one of which may be the `k` of a search, or choose a branch."""
        return tuple([x.item() for x in self.tensors if _may_steer(x)])


@frozen(eq=False)
class Recipe:
    """How to run calls of some shapes together."""

    function: Function
    concrete: Concrete
    rows: tuple[int, ...]  # The positions of the tensors that are joined. The rest are shared.
    count: int  # How many rows such a call has.
    cuts: Sequence[Cut | None]
    has_users_ops: bool
    has_async_ops: bool
    # If a call's own trace fixes its number of rows, this finds the trace that leaves it open.
    opened: Polymorphic | None
    abstract: Abstract  # How much of a tensor the analysis was told.

    def tensors_of(self, call: Call) -> Sequence[Any] | None:
        """A call's tensors for `function`, or None if that trace no longer fits."""
        if self.opened is None:
            return call.tensors
        found = self.opened.find(call.args, call.kwargs)
        return found[1] if found and found[0] is self.function else None

    def key(self, tensors: Sequence[Any], *, pads: bool) -> Hashable:
        """A key that is equal only for calls that may be joined. It is valid while they last."""
        rows, form = self.rows, _rank if pads else _trailing_shape
        parts = [form(x) if n in rows else _identity(x) for n, x in enumerate(tensors)]
        return self.function, rows, *parts

    def keep_shared(self, tensors: Sequence[Any]) -> list[Any]:
        """Copy what was compared by value, which its caller may change once it has left."""
        kept = (None if n in self.rows else x for n, x in enumerate(tensors))
        return [np.array(x) if _is_small(x) else x for x in kept]

    def join(self, shared: Sequence[Any], members: Sequence[Sequence[Any]]) -> list[Any]:
        return [
            np.concatenate([tensors[n] for tensors in members]) if n in self.rows else x
            for n, x in enumerate(shared)
        ]

    def split(self, results: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
        """Each member's own copy of its part of the results, given its number of rows."""
        columns = [_parts(*pair, counts) for pair in zip(results, self.cuts, strict=True)]
        return [[np.array(x, order="C") for x in parts] for parts in zip(*columns, strict=True)]


class _Known(NamedTuple):
    by_shapes: dict[Hashable, Recipe | str]
    by_scalars: dict[Hashable, Recipe | str]  # For shapes that have no recipe by themselves.


class Recipes:
    """One instance's recipes. In place of one, there may be the reason why a call runs alone."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self.added = 0
        self._known = WeakKeyDictionary[Executable, _Known]()
        self._cuts = WeakKeyDictionary[Body, dict[Hashable, Sequence[Cut | None] | Error]]()

    def find(self, call: Call) -> Recipe | str | None:
        if (known := self._known.get(call.executable)) is None:
            return None
        found = known.by_shapes.get(shapes := call.shapes)
        if isinstance(found, str) and (scalars := call.scalars):
            is_full = len(known.by_scalars) >= MAX_SCALARS
            return known.by_scalars.get((shapes, scalars), found if is_full else None)
        return found

    def add(self, call: Call, polymorphic: Polymorphic | None) -> None:
        """Work out a call's recipe. It may trace, and so is for one thread at a time."""
        self.added += 1
        known = self._known.setdefault(call.executable, _Known({}, {}))
        found = self._first_recipe(call, polymorphic, _abstract)
        if isinstance(found, str) and call.scalars:
            steered = self._first_recipe(call, polymorphic, _abstract_with_scalars)
            known.by_scalars[call.shapes, call.scalars] = steered
        _remember(known.by_shapes, call.shapes, found)

    def _first_recipe(
        self, call: Call, polymorphic: Polymorphic | None, abstract: Abstract
    ) -> Recipe | str:
        reasons = []
        for rows in self._candidates(call, polymorphic):
            try:
                return self._recipe(call, rows, polymorphic, abstract)
            except Error as refusal:
                reasons.append(str(refusal))
        return reasons[0] if reasons else f"No argument has from 1 to {self._max_rows:,} rows."

    def _candidates(self, call: Call, polymorphic: Polymorphic | None) -> list[tuple[int, ...]]:
        """The sets of arguments that may be the rows: those of one length, the shortest first."""
        function, concrete = call.executable.function, call.executable.concrete
        arrays = [n for n in function.array_arguments(call.tensors) if _shape(call.tensors[n])]
        if polymorphic is None or polymorphic.has_examples:
            arrays = [n for n in arrays if _is_open(concrete, n)] or arrays
        by_length: dict[int, list[int]] = {}
        for position in arrays:
            by_length.setdefault(len(call.tensors[position]), []).append(position)
        return [tuple(by_length[n]) for n in sorted(by_length) if 0 < n <= self._max_rows]

    def _recipe(
        self, call: Call, rows: tuple[int, ...], polymorphic: Polymorphic | None, abstract: Abstract
    ) -> Recipe:
        function, concrete = call.executable.function, call.executable.concrete
        tensors, opened = call.tensors, None
        if polymorphic and not all(_is_open(concrete, n) for n in rows):
            are_rows = [n in rows for n in function.array_arguments(tensors)]
            opened = polymorphic.with_open_rows(function, are_rows)
            function, tensors = _select(opened, call)
            concrete = function.concrete({})
            pairs = zip(function.array_arguments(tensors), are_rows, strict=True)
            rows = tuple(position for position, is_rows in pairs if is_rows)
        cuts = self._find_cuts(concrete.body, rows, [*map(abstract, tensors)])
        if not any(cuts):
            raise Error(Code.FAILED_PRECONDITION, "No result has a part for each row.")
        ops = {node.schema for node in all_nodes(concrete.body.graph)}
        has_users_ops = not ops.isdisjoint((SYNC_OP, ASYNC_OP))
        count = len(tensors[rows[0]])
        has_async_ops = ASYNC_OP in ops
        return Recipe(
            function, concrete, rows, count, cuts, has_users_ops, has_async_ops, opened, abstract
        )

    def for_lengths(
        self, recipe: Recipe, tensors: Sequence[Any], *, may_analyze: bool
    ) -> Recipe | None:
        """A recipe for padded tensors, at whose lengths a function may treat its rows otherwise.

        It is None if that takes an analysis, which is for one thread at a time.
        """
        body, arguments = recipe.concrete.body, [*map(recipe.abstract, tensors)]
        if may_analyze or _question(recipe.rows, arguments)[1] in self._cuts.get(body, ()):
            return evolve(recipe, cuts=self._find_cuts(body, recipe.rows, arguments))
        return None

    def _find_cuts(
        self, body: Body, rows: tuple[int, ...], arguments: Sequence[AbstractValue]
    ) -> Sequence[Cut | None]:
        """Ask the analysis, once for any number of rows."""
        arguments, key = _question(rows, arguments)
        answers = self._cuts.setdefault(body, {})
        if key not in answers:
            try:
                _remember(answers, key, find_cuts(body.graph, arguments, rows))
            except Error as refusal:
                _remember(answers, key, refusal.at())  # A copy, with no traceback.
        if isinstance(answer := answers[key], Error):
            raise answer.at()
        return answer


def _question(
    rows: tuple[int, ...], arguments: Sequence[AbstractValue]
) -> tuple[list[AbstractValue], Hashable]:
    """The arguments as they would be with one row, and a key for their analysis."""
    arguments = [
        AbstractValue((1, *known.shape[1:])) if n in rows and known.shape else known
        for n, known in enumerate(arguments)
    ]
    return arguments, (rows, key_of(arguments))


def _trailing_shape(tensor: Any) -> Hashable:
    return (*tensor.shape[1:],)


def _rank(tensor: Any) -> Hashable:
    """What must agree where lengths are padded. An empty tensor has no element to pad with."""
    return len(tensor.shape) if tensor.size else _trailing_shape(tensor)


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    table[key] = value
    if len(table) > MAX_SHAPES:
        del table[next(iter(table))]


def _select(opened: Polymorphic, call: Call) -> tuple[Function, list[Any]]:
    try:
        return opened.select(call.args, call.kwargs)
    except Exception as why:
        message = f"It can't be traced with its number of rows left open. {why}"
        raise Error(Code.FAILED_PRECONDITION, message) from None


def _is_open(concrete: Concrete, position: int) -> bool:
    dims = (concrete.shapes[position] if concrete.shapes else UNKNOWN_SHAPE).dims
    return dims is None or dims[:1] == (None,)


def _shape(tensor: Any) -> tuple[int, ...] | None:
    """A tensor's shape, or None if it is no array."""
    is_array = isinstance(tensor, (np.ndarray, np.generic)) and tensor.dtype in ARRAYS
    return tensor.shape if is_array else None


def _may_steer(tensor: Any) -> bool:
    return _shape(tensor) == () and tensor.dtype.kind in "biu"


def _abstract(tensor: Any) -> AbstractValue:
    return AbstractValue(_shape(tensor))


def _abstract_with_scalars(tensor: Any) -> AbstractValue:
    return AbstractValue.constant(np.array(tensor)) if _may_steer(tensor) else _abstract(tensor)


def _is_small(tensor: Any) -> bool:
    return _shape(tensor) is not None and tensor.nbytes <= MAX_BYTES_COMPARED


def _identity(tensor: Any) -> Hashable:
    if _is_small(tensor):
        return fingerprint(np.asarray(tensor))
    if _shape(tensor) is None or tensor.base is None:
        return id(unbox(tensor))
    return tensor.ctypes.data, tensor.shape, tensor.strides


def _parts(result: Any, cut: Cut | None, counts: Sequence[int]) -> Sequence[Any]:
    if cut is None:
        return [result] * len(counts)
    ends = np.cumsum(counts) * cut.per_row
    if np.shape(result)[cut.axis : cut.axis + 1] != (ends[-1],):
        message = f"A batch of {sum(counts)} rows gave a result of shape {list(np.shape(result))}."
        raise Error(Code.INVALID_ARGUMENT, message)
    return np.split(result, ends[:-1], cut.axis)
