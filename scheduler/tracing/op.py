"""`@scheduler.op`: the user's own Python, async or not, as one node of a graph."""

import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cached_property, update_wrapper
from types import MappingProxyType, MethodType
from typing import Any, Concatenate, Generic, Self, overload

import numpy as np
from attrs import evolve

from devices.dtypes import ARRAYS, FLOAT32, DType
from devices.errors import Error, invalid
from devices.kernels import find_op
from devices.simulated import users_ops
from scheduler.functions.function import P, needs_a_runtime
from scheduler.functions.values import Spec
from scheduler.ops.user import UserCode, supplied_ops
from scheduler.tracing import scalars, trees
from scheduler.tracing.arguments import Snapshot, containers_in
from scheduler.tracing.function import Q, name_of_callable
from scheduler.tracing.proxies import Proxy
from scheduler.tracing.scope import (
    current_scope,
    located,
    ops_of,
    refusal,
    this_thread,
)
from scheduler.tracing.tensors import as_tensor, as_tracer, tracers_of
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import output_of

_COUNT = re.compile("M|N[a-z]*")  # What TensorFlow calls the length of a list of tensors.
_TRIAL_SHAPES = (None, *((1,) * rank for rank in (1, 2, 3, 4, 5, 0)))


def op(*, returns: Any, name: str | None = None) -> Callable[[Callable[Q, Any]], "UserOp[Q]"]:
    """Make a function, async or not, an op that traced functions call at each run.

    `returns` is a Spec, a tree of Specs, or a function from the arguments' Specs to one.
    With `name`, loaded graphs that have an op of that name use this function for it.
    """
    if not callable(returns):
        _flat_specs(returns, "returns")
    if name is not None and not isinstance(name, str):
        raise invalid(f"An op's name is a string, not {name!r:.80}.")

    def declare(function: Callable[Q, Any]) -> UserOp[Q]:
        if not callable(function):
            raise invalid(f"scheduler.op takes a function, not {function!r:.80}.")
        user_op = UserOp(function, returns, name)
        if name is not None:
            supplied_ops[name] = _Supplied(user_op)
        return user_op

    return declare


class UserOp(Generic[P]):
    """A function declared with `scheduler.op`. Its result has the types that `returns` gives."""

    def __init__(self, function: Callable[P, Any], returns: Any, name: str | None) -> None:
        update_wrapper(self, function, updated=())
        self.function: Callable[..., Any] = function
        self.name = name or name_of_callable(function)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._returns = returns
        users_ops.add(self.name)
        self._given_name = name
        self._is_local = this_thread.scope is not None  # It may hold objects that a trace made.

    def __repr__(self) -> str:
        return f"<op {self.name!r}>"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "UserOp[Concatenate[Any, Q]]", instance: object, owner: type | None = None
    ) -> "UserOp[Q]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> "UserOp":
        if instance is None:
            return self
        method = MethodType(self.function, instance)
        return UserOp(method, self._returns, self._given_name)

    @cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function)
        except ValueError:  # It is written in C.
            return inspect.signature(lambda *args, **kwargs: None)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """In a trace, add a node. Outside any traced function, this is the function itself."""
        if this_thread.scope is None and not this_thread.is_direct:
            return self.function(*args, **kwargs)
        try:
            leaves, use = self._use(args, kwargs)
            if this_thread.scope is not None:
                return self._add_node(use, leaves)
        except Error as error:
            raise located(error) from None
        if self.is_async:
            raise located(needs_a_runtime(f"The async op {self.name!r}"))
        inputs = [as_tensor(leaf, f"An argument of {self.name!r}") for leaf in leaves]
        structure, _ = use.results(_specs_of(inputs))
        returned = use.call(leaves)
        outputs = use.accept(inputs, returned)
        kinds = map(scalars.kind_of, trees.leaves_like(structure, returned) or ())
        return trees.unflatten(structure, map(scalars.as_kind, outputs, kinds))

    def _use(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], "_Use"]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as why:
            raise refusal(f"Cannot call the op {self.name}{self.signature}: {why}.") from None
        keywords = bound.kwargs
        settings = {
            name: keywords.pop(name)
            for name, value in bound.kwargs.items()
            if not any(isinstance(leaf, Tracer | np.ndarray) for leaf in trees.flatten(value)[0])
        }
        objects = {n: arg for n, arg in enumerate(bound.args) if _is_passed_as_it_is(arg)}
        args = tuple(None if n in objects else arg for n, arg in enumerate(bound.args))
        leaves, structure = trees.flatten((args, keywords))
        if (scope := this_thread.scope) is None:
            return leaves, _Use(self, structure, settings, objects)
        made: list[Any] = []
        for_the_run = ops_of(scope).for_the_run
        settings = {name: for_the_run(value, made) for name, value in settings.items()}
        objects = {position: for_the_run(value, made) for position, value in objects.items()}
        function = for_the_run(self.function, made if self._is_local else None)
        returns = for_the_run(self._returns)
        is_same = function is self.function and returns is self._returns
        op = self if is_same else UserOp(function, returns, self._given_name)
        return leaves, _Use(op, structure, settings, objects, ops_of(scope).watch(made))

    def _add_node(self, use: "_Use", leaves: Sequence[Any]) -> Any:
        scope = current_scope()
        ops_of(scope).require_uncovered(f"The op {self.name!r}")
        inputs = [as_tracer(leaf) for leaf in leaves]
        structure, specs = results = use.results([tracer.spec for tracer in inputs])
        if all(tracer.is_static for tracer in inputs):
            use.known_results = results
        use.kinds = scalars.Kinds.of(leaves, specs)
        dynamic = [leaf.kind for leaf in leaves if type(leaf) is Tracer and leaf.kind is not None]
        added = (scalars.KIND,) * len(use.kinds.reported)
        outputs_of_inputs = [*map(output_of, (*inputs, *dynamic))]
        node = scope.add_user_op(use.code(), outputs_of_inputs, (*use.promise(specs), *added))
        scope.nodes[node.name] = evolve(node, op=self._given_name or node.op)
        ops_of(scope).add(self.name, use.function, node.name)
        outputs = tracers_of(node, [*(spec.shape for spec in specs), *(() for _ in added)])
        for number, kind in zip(use.kinds.reported, outputs[len(specs) :], strict=True):
            outputs[number].kind = kind
        return trees.unflatten(structure, outputs)

    def declared(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`returns`, for arguments of these Specs. It is given only the keywords that it takes."""
        if not callable(self._returns):
            return self._returns
        if kwargs and not _takes_any_keyword(signature := inspect.signature(self._returns)):
            kwargs = {name: v for name, v in kwargs.items() if name in signature.parameters}
        return self._returns(*args, **kwargs)


class _Use:
    """One node's call: where its tensors go among the arguments, and what else is passed."""

    def __init__(
        self,
        op: UserOp,
        arguments: trees.Structure,
        settings: Mapping[str, Any],
        objects: Mapping[int, Any] = MappingProxyType({}),
        made_by_the_trace: Snapshot | None = None,
    ) -> None:
        self._op, self.function = op, op.function
        self._arguments = arguments
        self._settings = settings
        self._objects = objects  # By their positions.
        self._made = made_by_the_trace or Snapshot(())
        args, kwargs = trees.unflatten(arguments, itertools.count())
        self._has_containers = any(True for _ in containers_in((args, *kwargs.values())))
        self._dtypes: tuple[DType, ...] | None = None
        self.kinds: scalars.Kinds | None = None  # For a traced call. A file's has only arrays.
        self.known_results: tuple[trees.Structure, list[Spec]] | None = None

    def code(self) -> UserCode:
        return UserCode(self._op.name, self._op.is_async, self.call, self.accept)

    def promise(self, specs: Sequence[Spec]) -> tuple[DType, ...]:
        """Fix the node's dtypes, to which every run is then held."""
        self._dtypes = tuple(spec.dtype for spec in specs)
        return self._dtypes

    def results(self, inputs: Sequence[Spec]) -> tuple[trees.Structure, list[Spec]]:
        args, kwargs = self._unflatten(inputs)
        declared = self._op.declared(args, {**kwargs, **self._settings})
        return _flat_specs(declared, f"`returns` of the op {self._op.name!r}")

    def _unflatten(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        args, kwargs = trees.unflatten(self._arguments, inputs)
        if self._objects:
            args = [self._objects.get(position, arg) for position, arg in enumerate(args)]
        return args, kwargs

    def call(self, inputs: Sequence[Any]) -> Any:
        args, kwargs = self._unflatten(self.kinds.arguments(inputs) if self.kinds else inputs)
        if not (self._has_containers or self._made.before):
            return self.function(*args, **kwargs, **self._settings)
        given = [arg for n, arg in enumerate(args) if n not in self._objects]
        copies = Snapshot(containers_in((*given, *kwargs.values())))
        returned = self.function(*args, **kwargs, **self._settings)

        async def later() -> Any:
            return self._unless_lost(copies, await returned)

        return later() if self._op.is_async else self._unless_lost(copies, returned)

    def _unless_lost(self, copies: Snapshot, returned: Any) -> Any:
        for changed, why in (
            (copies.changed(returned), "that it was given, which is a copy"),
            (self._made.changed(), "that the traced function made, which every call would share"),
        ):
            if changed is not None:
                raise invalid(
                    f"The op {self._op.name!r} changed a {type(changed).__name__} {why}. Have it "
                    "return the new value, or close over an object that is made outside."
                )
        return returned

    def accept(self, inputs: Sequence[Any], returned: Any) -> list[Any]:
        name = self._op.name
        structure, specs = self.known_results or self.results(_specs_of(inputs))
        if not self.known_results and self._dtypes not in (None, tuple(s.dtype for s in specs)):
            raise invalid(f"The dtypes that the op {name!r} returns must not depend on shapes.")
        if (leaves := trees.leaves_like(structure, returned)) is None:
            raise invalid(
                f"The op {name!r} must return {trees.outline(structure)}, as `returns` says, "
                f"not {returned!r:.80}."
            )
        label = f"A result of the op {name!r}"
        outputs = [np.array(s.accept(leaf, label)) for s, leaf in zip(specs, leaves, strict=True)]
        return outputs + self.kinds.report(leaves) if self.kinds else outputs


class _Supplied:
    """A named op, as a loaded graph uses it: tensors by position, and attrs by keyword."""

    def __init__(self, op: UserOp) -> None:
        self._op = op

    def bind(
        self, dtypes: Sequence[DType], attrs: Mapping[str, Any]
    ) -> tuple[UserCode, tuple[DType, ...]]:
        signature, name = self._op.signature, self._op.name
        settings = {}
        for key, value in attrs.items():
            if key in signature.parameters:
                settings[key] = _as_parameter(value, signature.parameters[key])
            elif _takes_any_keyword(signature):
                settings[key] = value
            elif not _states_types_or_a_count(key, value):
                raise invalid(
                    f"The op {name!r} doesn't take the attr {key!r}, and ignoring it could change "
                    f"the result. Add the keyword parameter `{key}` to its function."
                )
        try:
            signature.bind(*dtypes, **settings)
        except TypeError as why:
            raise invalid(
                f"The op {name}{signature} doesn't fit a node with {len(dtypes)} inputs and the "
                f"attrs {list(settings)}: {why}."
            ) from None
        use = self._use(len(dtypes), settings)
        return use.code(), use.promise(self._results(use, dtypes)[1])

    def slot(self, port: str, index: int | None) -> int:
        """Only a dict, a namedtuple or the built-in op can say which output has which name."""
        parameters = self._op.signature.parameters.values()
        count = sum(p.kind is not p.KEYWORD_ONLY and p.default is p.empty for p in parameters)
        try:
            structure, specs = self._results(self._use(count, {}), [FLOAT32] * count)
        except Error:  # `returns` needs the node's attrs, as it does for a list of outputs.
            return index or 0
        if len(specs) == 1 or structure[0] is list:
            return index or 0
        built_in = find_op(self._op.name)
        names = [path[0] for path in trees.paths(structure)] if structure[1] else []
        if port not in (names := names or [*(built_in.output_names if built_in else ())]):
            raise invalid(
                f"A function reads the output {port!r} of the op {self._op.name!r}. Make `returns` "
                "a dict by the outputs' names and in their order, or a list for a list of outputs."
            )
        return names.index(port) + (index or 0)

    def _use(self, count: int, settings: Mapping[str, Any]) -> _Use:
        return _Use(self._op, trees.flatten((tuple(range(count)), {}))[1], settings)

    def _results(self, use: _Use, dtypes: Sequence[DType]) -> tuple[trees.Structure, list[Spec]]:
        """Only the dtypes are wanted, so if `returns` needs shapes, any that it takes will do."""
        failures = []
        for shape in _TRIAL_SHAPES:
            try:
                return use.results([Spec(dtype, shape) for dtype in dtypes])
            except (TypeError, ValueError, IndexError) as failure:
                failures.append(failure)
        raise invalid(
            f"`returns` of the op {self._op.name!r} must work on Specs whose shape is None, as a "
            f"loaded graph's are until the run, but it raised {failures[0]!r}."
        ) from failures[0]


def _is_passed_as_it_is(argument: Any) -> bool:
    """Whether it is an object that no tensor could stand for, such as a connection or an enum."""
    leaves, cls = trees.flatten(argument)[0], type(argument)
    if cls is Proxy:
        return True
    is_plain = (Tracer, np.ndarray, np.generic, int, float, complex, str, bytes)
    tensors = [x for x in leaves if issubclass(type(x), is_plain) and not issubclass(type(x), Enum)]
    return len(tensors) < len(leaves) and not any(type(x) in is_plain[:2] for x in tensors)


def _flat_specs(declared: Any, what: str) -> tuple[trees.Structure, list[Spec]]:
    specs, structure = trees.flatten(declared)
    if not all(isinstance(spec, Spec) and spec.dtype in ARRAYS for spec in specs):
        raise invalid(
            f"{what} must give a scheduler.Spec, such as Spec('float32', (None, 8)), or tuples, "
            f"lists and dicts of them, not {declared!r:.80}."
        )
    return structure, specs


def _specs_of(arrays: Sequence[Any]) -> list[Spec]:
    return [Spec(array.dtype, array.shape) for array in arrays]


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())


def _as_parameter(value: Any, parameter: inspect.Parameter) -> Any:
    """Files hold text as bytes, which a parameter that is annotated `str`, or has one, decodes."""
    wants_text = parameter.annotation in (str, "str") or isinstance(parameter.default, str)
    is_text = wants_text and isinstance(value, bytes)
    return value.decode(errors="surrogateescape") if is_text else value


def _states_types_or_a_count(name: str, value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    is_count = type(value) is int and _COUNT.fullmatch(name) is not None
    return is_count or all(isinstance(item, np.dtype) for item in items)
