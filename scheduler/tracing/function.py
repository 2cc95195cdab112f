"""`@scheduler.function`: a NumPy function, and the trace that serves each call of it."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property, partial, update_wrapper
from types import MethodType
from typing import Any, Concatenate, ParamSpec, Self, cast, overload

import numpy as np

from devices.dtypes import OBJECT, Box
from devices.errors import Error, invalid
from scheduler.functions.function import Function, P, Polymorphic, R
from scheduler.functions.values import Spec
from scheduler.tracing import trees
from scheduler.tracing.constant_arrays import have_same_contents
from scheduler.tracing.mutations import Snapshot, lost_write
from scheduler.tracing.object_tracer import unwrapped
from scheduler.tracing.objects import Wrapper, is_immutable, signature_of
from scheduler.tracing.open_axes import OpenAxes, Types, family_of, with_open_rows
from scheduler.tracing.retracing import TraceRequest, trace_call
from scheduler.tracing.scope import call_users, this_thread
from scheduler.tracing.tensors import NUMERIC, WEAK_DTYPES, as_tensor
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.traces import MAX_TRACES, TraceCache, Traced, cache_of, joined_paths
from scheduler.tracing.variable import Variable
from scheduler.tracing.views import output_of

Q = ParamSpec("Q")  # The parameters of a method, after `self`.
Selected = tuple[Traced, list[Any]]
Call = tuple[Sequence[Any], Mapping[str, Any]]

MAX_LEAVES_TRIED_FIRST = 256  # A larger argument is first traced as one object, which is quicker.

_PLAIN = frozenset({*WEAK_DTYPES, str, bytes, Box})
_CONTAINERS = (list, tuple, dict)


def function(python_function: Callable[P, R], /) -> "TracedFunction[P, R]":
    """Make NumPy code a function that a runtime can place, partition and run.

    It is traced for each structure, dtypes and shapes of its arguments, until an axis whose size
    varies can be left open. A call gives what the code gives undecorated, or raises an Error.
    """
    if isinstance(python_function, TracedFunction):
        return python_function
    require_synchronous(python_function, "scheduler.function")
    return TracedFunction(python_function, TraceCache())


def require_synchronous(given: Any, user: str) -> None:
    if not callable(given):
        raise invalid(f"{user} takes a function, not {given!r:.80}.")
    if inspect.iscoroutinefunction(given):
        raise invalid(
            f"{user} can't trace the async function {name_of_callable(given)!r}. Write `def`, and "
            "put what it awaits in a @scheduler.op, which it calls without `await`."
        )


def name_of_callable(given: Any) -> str:
    given = given.func if isinstance(given, partial) else given
    return str(getattr(given, "__name__", None) or getattr(given, "name", type(given).__name__))


class TracedFunction(Polymorphic[P, R], Wrapper):
    """A function declared with `scheduler.function`, with the cache of its traces."""

    def __init__(self, python_function: Callable[P, R], cache: TraceCache) -> None:
        update_wrapper(self, python_function, updated=())
        self.name = name_of_callable(python_function)
        self._cache = cache

    @property
    def identity(self) -> Hashable:
        return self._cache

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedFunction) and other._cache is self._cache

    def __hash__(self) -> int:
        return hash(self._cache)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "TracedFunction[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "TracedFunction[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        cache = TraceCache() if this_thread.scope else cache_of(instance, self)
        return self._around(MethodType(self.__wrapped__, instance), cache)

    def _around(self, function: Callable[..., Any], cache: TraceCache | None = None) -> Any:
        return TracedFunction(function, cache or TraceCache())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Add the function's operations to the current trace, or outside any run it as NumPy."""
        if this_thread.scope is None:
            return cast(R, _call_eagerly(partial(self._apply, self.__wrapped__), args, kwargs))
        return cast(R, self._apply(self.__wrapped__, *args, **kwargs))

    def _apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.scope is None:
            return function(*args, **kwargs)
        return call_users(function, *args, **kwargs)

    def fixed_to(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        leaves, types = self._describe(args, kwargs, takes_specs=True)
        traced, tensors = self._trace(types, leaves, is_for_export=True)
        traced.freeze(tensors)
        return traced

    def for_examples(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Polymorphic:
        return _ForExamples(self, *self._describe(args, kwargs, takes_specs=True))

    def with_open_rows(self, selected: Function, are_rows: Sequence[bool]) -> Polymorphic:
        types = with_open_rows(cast(Traced, selected).types, are_rows)
        return _ForExamples(self, [None] * len(types[1:]), types)

    def _flatten(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], trees.Structure]:
        if kwargs:
            args, kwargs = self._canonical(args, kwargs)
        return trees.flatten((*args, kwargs or None))

    def _canonical(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """A call with all that it can have by position, so that f(x, y=y) is f(x, y)."""
        if not kwargs:
            return args, kwargs
        bound = self._bind(args, kwargs)
        return bound.args, bound.kwargs

    def _describe(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, takes_specs: bool = False
    ) -> tuple[list[Any], Types]:
        """A call's leaves, with its arrays as tensors and its objects in boxes, and their types."""
        leaves, structure = self._flatten(args, kwargs)
        types = [structure]
        for position, leaf in enumerate(leaves):
            cls = type(leaf)
            if (cls is np.ndarray and leaf.dtype in NUMERIC) or (takes_specs and cls is Spec):
                types.append((leaf.dtype, leaf.shape))
            elif cls in _PLAIN or is_immutable(leaf) or isinstance(leaf, type):
                types.append(cls)
            else:
                tensor = leaves[position] = self._as_tensor(leaf, structure, position)
                types.append(Box if type(tensor) is Box else (tensor.dtype, tensor.shape))
        return leaves, tuple(types)

    def _as_tensor(self, leaf: Any, structure: trees.Structure, position: int) -> Any:
        if type(tracer := unwrapped(leaf)) is Tracer:
            output_of(tracer)  # This raises if the tracer has outlived its trace.
        if type(leaf) in (np.ndarray, np.memmap):
            with suppress(Error):
                return as_tensor(leaf, "An argument")
        elif type(leaf) is Spec or type(leaf) is Variable:
            as_tensor(leaf, f"Argument {self._leaf_names(structure)[position]!r} of {self.name!r}")
        return Box(leaf)

    def _boxed(self, args: Sequence[Any], kwargs: Mapping[str, Any], whole: Set[int | str]) -> Call:
        """A call in which the lists, tuples and dicts at these places are objects."""
        args, kwargs = self._canonical(args, kwargs)

        def boxed(key: int | str, value: Any) -> Any:
            return Box(value) if key in whole and isinstance(value, _CONTAINERS) else value

        return [*map(boxed, itertools.count(), args)], {k: boxed(k, v) for k, v in kwargs.items()}

    def find(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool = False
    ) -> Selected | None:
        whole = self._cache.whole
        found = self._find(*self._boxed(args, kwargs, whole), exact) if whole else None
        try:
            return found or self._find(args, kwargs, exact)
        except RecursionError:  # An argument holds itself, and can only be an object.
            return None

    def _find(self, args: Sequence[Any], kwargs: Mapping[str, Any], exact: bool) -> Selected | None:
        leaves, types = self._describe(args, kwargs)
        cache, function = self._cache, self.__wrapped__
        found = cache.fitting(types, function, leaves)
        if found is None and not exact and (axes := cache.families.get(family_of(types))):
            found = cache.fitting(axes.opened(types), function, leaves)
            return found if found and found[0].serves_any_size else None
        return found

    def select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool = False
    ) -> Selected:
        """A container is a tree, unless it goes to a Python stage and nothing here looks inside."""
        args, kwargs = self._canonical(args, kwargs)
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        containers = {key: value for key, value in given if isinstance(value, _CONTAINERS)}

        def with_objects(keys: Set[int | str]) -> Selected | None:
            with suppress(Exception):  # An error with another cause comes again from the tree.
                found = self._select(*self._boxed(args, kwargs, keys), exact)
                if keys <= found[0].staged:
                    self._cache.whole |= keys
                    return found
            return None

        whole = {key for key, x in containers.items() if key in self._cache.whole or _is_large(x)}
        if not (found := whole and with_objects(whole)):
            whole, found = set(), self._select(args, kwargs, exact)
        for key in [key for key in containers if key in found[0].staged - whole]:
            if better := with_objects(whole | {key}):
                whole, found = whole | {key}, better
        return found

    def _select(self, args: Sequence[Any], kwargs: Mapping[str, Any], exact: bool) -> Selected:
        leaves, types = self._describe(args, kwargs)
        found = self._cache.fitting(types, self.__wrapped__, leaves)
        return found or self._traced_for(types if exact else self._widened(types, leaves), leaves)

    def _traced_for(self, types: Types, leaves: Sequence[Any]) -> Selected:
        if found := self._cache.fitting(types, self.__wrapped__, leaves):
            return found
        traced, tensors = self._trace(types, leaves)
        self._cache.add(traced, self.__wrapped__)
        return traced.chosen_for(tensors)

    @cached_property
    def _signature(self) -> inspect.Signature:
        return signature_of(self.__wrapped__)

    @property
    def _defined_at(self) -> str | None:
        code = getattr(inspect.unwrap(self), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else None

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_whole: bool = False
    ) -> inspect.BoundArguments:
        bind = self._signature.bind if is_whole else self._signature.bind_partial
        try:
            return bind(*args, **kwargs)
        except TypeError as why:
            raise invalid(f"Cannot call {self.name}{self._signature}: {why}.") from None

    def _leaf_names(self, structure: trees.Structure) -> list[str]:
        """A name for each leaf of a call, such as `layers_0_w`."""
        *args, kwargs = trees.unflatten(structure, itertools.count())
        named: dict[str, Any] = {}
        for name, value in self._bind(args, kwargs or {}).arguments.items():
            is_rest = self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named |= value if is_rest else {name: value}
        return joined_paths(trees.flatten(named)[1])

    def _widened(self, types: Types, leaves: Sequence[Any]) -> Types:
        """A call's types, with those sizes left open that have varied and can be traced open."""

        def can_trace(wide: Types) -> bool:
            try:
                return self._traced_for(wide, leaves)[0].serves_any_size
            except Exception:  # An error with another cause comes again from the exact trace.
                return False

        families, family = self._cache.families, family_of(types)
        if (axes := families.get(family)) is None:
            latest = list(families.items())[1 - MAX_TRACES :]
            self._cache.families = dict([*latest, (family, axes := OpenAxes(types))])
        return axes.widen(types, can_trace)

    def _trace(self, types: Types, leaves: Sequence[Any], is_for_export: bool = False) -> Selected:
        structure, *described = types
        *args, kwargs = trees.unflatten(structure, leaves)
        self._bind(args, kwargs or {}, is_whole=True)
        request = TraceRequest(
            self.name,
            self._defined_at,
            self.__wrapped__,
            self._apply,
            structure,
            leaves,
            [None if isinstance(leaf, type) else Spec(*leaf) for leaf in described],
            self._leaf_names(structure),
            self._cache.history,
            is_for_export,
        )
        with trace_call(request) as attempt:
            return Traced.of(attempt, types)


class _ForExamples(Polymorphic):
    """A function whose arguments are converted to the types of its examples, as a model's are."""

    has_examples = True

    def __init__(self, function: TracedFunction, leaves: Sequence[Any], types: Types) -> None:
        self.name = function.name
        self._function, self._types = function, types
        self._specs = [_spec_of(*pair) for pair in zip(leaves, types[1:], strict=True)]
        self._names = function._leaf_names(types[0])
        self._labels = [f"Input {name!r} of {self.name!r}" for name in self._names]
        pairs = zip(leaves, self._specs, strict=True)
        self._examples = [spec if type(leaf) is np.ndarray else leaf for leaf, spec in pairs]
        self._examples = [Box(...) if type(x) is Box else x for x in self._examples]

    @property
    def identity(self) -> Hashable:
        return self._function._cache, self._types

    def find(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool = False
    ) -> Selected | None:
        leaves = self._leaves(args, kwargs)
        return self._function._cache.fitting(self._types, self._function.__wrapped__, leaves)

    def select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool = False
    ) -> Selected:
        return self._function._traced_for(self._types, self._leaves(args, kwargs))

    def for_its_examples(self) -> Traced:
        return self._function._traced_for(self._types, self._examples)[0]

    def fixed_to(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        return self._function.fixed_to(args, kwargs)

    def for_examples(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Polymorphic:
        return self._function.for_examples(args, kwargs)

    def with_open_rows(self, selected: Function, are_rows: Sequence[bool]) -> Polymorphic:
        return _ForExamples(self._function, self._examples, with_open_rows(self._types, are_rows))

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        args, kwargs = self._function._canonical(args, kwargs)
        # A list may stand for an array, as for a signature, or be an object.
        if (leaves := trees.leaves_like(self._types[0], (*args, kwargs or None))) is None:
            wanted = ", ".join(map("{}: {}".format, self._names, self._specs))
            raise invalid(f"{self.name!r} was instantiated for other arguments: {wanted}.")
        return [*map(_accepted, leaves, self._types[1:], self._specs, self._labels)]


def _call_eagerly(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run a function as plain NumPy. As in a run, the outermost one gets copies of arrays."""
    if this_thread.is_eager:
        return function(*args, **kwargs)
    theirs, structure = trees.flatten((tuple(args), dict(kwargs)))
    ours = [leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf for leaf in theirs]
    args, kwargs = trees.unflatten(structure, ours)
    containers = Snapshot.of_arguments(args, kwargs)
    this_thread.is_eager = True
    try:
        returned = function(*args, **kwargs)
    finally:
        this_thread.is_eager = False
    kept = set(map(id, trees.flatten(returned)[0]))
    copies = (pair for pair in zip(ours, theirs, strict=True) if isinstance(pair[0], np.ndarray))
    if any(id(copy) not in kept and not have_same_contents(copy, own) for copy, own in copies):
        raise lost_write("An argument", None)
    containers.refuse_lost_writes(returned, None)
    return returned


def _is_large(container: Any) -> bool:
    try:
        return len(trees.flatten(container)[0]) > MAX_LEAVES_TRIED_FIRST
    except RecursionError:  # It holds itself, and so is no tree.
        return True


def _spec_of(example: Any, described: Any) -> Spec | None:
    if described is Box:
        return Spec(OBJECT, ())
    if isinstance(described, tuple):
        return Spec(*described)
    is_tensor = described in _PLAIN or isinstance(example, np.number | np.bool_)
    return Spec(WEAK_DTYPES.get(described, described), ()) if is_tensor else None


def _accepted(leaf: Any, described: Any, spec: Spec | None, label: str) -> Any:
    if described is Box:
        if leaf is None:  # The trace may have seen that it is not.
            raise invalid(f"{label} is None. To allow that, make its example scheduler.OBJECT.")
        return Box(leaf)
    if spec is None or type(leaf) is described:
        if type(leaf) is not described:
            raise invalid(f"{label} must be a {described.__name__}, not {leaf!r:.80}.")
        return leaf
    tensor = spec.accept(leaf, label)
    if isinstance(described, tuple):
        return tensor
    return tensor.item().decode() if described is str else described(tensor.item())
