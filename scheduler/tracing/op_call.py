"""Call a user's op from a traced or a loaded graph: pass its arguments, and check its results."""

import inspect
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from devices.dtypes import ARRAYS, FLOAT32, RESOURCE, Box, DType
from devices.errors import Error, invalid
from devices.kernels import find_op
from devices.kernels.operands import Ints
from devices.shapes import Shape
from devices.simulated import users_ops
from scheduler.functions.values import OBJECT, Spec, copy_of
from scheduler.ops.user import UserCode, UserResource
from scheduler.tracing import trees
from scheduler.tracing.boxing import snapshots_in
from scheduler.tracing.forms import ScalarForms
from scheduler.tracing.function import name_of_callable
from scheduler.tracing.mutations import Snapshot
from scheduler.tracing.objects import signature_of

Key = int | str  # An argument's position or keyword.

_COUNT = re.compile("M|N[a-z]*")  # What TensorFlow calls the length of a list of tensors.
_NAMING = ("container", "shared_name", "use_node_name_sharing")  # A resource's name is in these.
_READ_AGAIN = "that it was given, and that the traced code would read unchanged"
_TRIAL_SHAPES = (None, *((1,) * rank for rank in (1, 2, 3, 4, 5, 0)))


class OpDefinition:
    """The function and the options that `scheduler.op` was given."""

    def __init__(
        self,
        function: Callable[..., Any],
        returns: Any,
        given_name: str | None = None,
        is_rowwise: bool = False,
    ) -> None:
        self.function, self.returns, self.given_name = function, returns, given_name
        self.is_rowwise = is_rowwise
        self.name = given_name or name_of_callable(function)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        users_ops.add(self.name)

    def with_code(self, function: Callable[..., Any], returns: Any) -> "OpDefinition":
        return OpDefinition(function, returns, self.given_name, self.is_rowwise)

    @cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    def declared(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The results' Specs, from the arguments'. `returns` gets only the keywords it takes."""
        if not callable(self.returns):
            return self.returns
        if kwargs and not _takes_any_keyword(signature := inspect.signature(self.returns)):
            kwargs = {name: v for name, v in kwargs.items() if name in signature.parameters}
        return self.returns(*args, **kwargs)


class _MayHold(NamedTuple):
    """What an op returned, and a snapshot of the arguments that the traced code reads again."""

    returned: Any
    lasting: Snapshot


class OpCall:
    """One node's call of an op: where its tensors go among the arguments, and what else does."""

    def __init__(
        self,
        op: OpDefinition,
        arguments: trees.Structure,
        settings: Mapping[str, Any],
        objects: Mapping[int, Any] = MappingProxyType({}),
        made_by_the_trace: Snapshot | None = None,
        lasting: Collection[Key] = (),
    ) -> None:
        self._op, self.function = op, op.function
        self._arguments = arguments
        self._settings = settings
        self._objects = objects  # The arguments that are not tensors, by position.
        self._lasting = lasting  # The arguments that the traced code reads again.
        self._made = made_by_the_trace or Snapshot(())
        args, kwargs = trees.unflatten(arguments, itertools.count())
        self._has_containers = bool(Snapshot.of_arguments(args, kwargs).before)
        # Most calls have only leaves, by position, and so nothing to rebuild.
        self._is_flat = not (kwargs or objects) and all(type(arg) is int for arg in args)
        self._dtypes: tuple[DType, ...] | None = None
        self.forms: ScalarForms | None = None  # A loaded graph passes only arrays.
        self.known_results: tuple[trees.Structure, list[Spec]] | None = None

    def code(self) -> UserCode:
        shapes = self._shapes if self._op.is_rowwise else None
        return UserCode(self._op.name, self._op.is_async, self.call, self.accept, shapes)

    def _shapes(self, dtypes: Sequence[DType], shapes: Sequence[Ints | None]) -> list[Shape]:
        """The results' shapes for a batch. An object counts as a vector, with an item for a row."""
        given = [OBJECT if x.dtype == OBJECT.dtype else x for x in map(Spec, dtypes, shapes)]
        return [Shape((None,)) if x == OBJECT else x.partial_shape for x in self.results(given)[1]]

    def fix_dtypes(self, specs: Sequence[Spec]) -> tuple[DType, ...]:
        """Fix the node's dtypes, to which every run is then held."""
        self._dtypes = tuple(spec.dtype for spec in specs)
        return self._dtypes

    def results(self, inputs: Sequence[Spec]) -> tuple[trees.Structure, list[Spec]]:
        args, kwargs = self._unflatten(inputs)
        declared = self._op.declared(args, {**kwargs, **self._settings})
        return flat_specs(declared, f"`returns` of the op {self._op.name!r}")

    def _unflatten(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        args, kwargs = trees.unflatten(self._arguments, inputs)
        if self._objects:
            args = [self._objects.get(position, arg) for position, arg in enumerate(args)]
        return args, kwargs

    def call(self, inputs: Sequence[Any]) -> Any:
        leaves = self.forms.arguments(inputs) if self.forms else inputs
        args, kwargs = (leaves, {}) if self._is_flat else self._unflatten(leaves)
        if not (self._has_containers or self._made.before):
            return self.function(*args, **kwargs, **self._settings)
        objects = (*leaves, *self._objects.values())
        copies = Snapshot.of_arguments(args, kwargs, but=objects)
        again = (args[key] if isinstance(key, int) else kwargs[key] for key in self._lasting)
        lasting = Snapshot.of_arguments(again, {}, but=objects)
        returned = self.function(*args, **kwargs, **self._settings)

        async def later() -> Any:
            return self._refuse_lost_writes(copies, lasting, await returned)

        return later() if self._op.is_async else self._refuse_lost_writes(copies, lasting, returned)

    def _refuse_lost_writes(self, copies: Snapshot, lasting: Snapshot, returned: Any) -> Any:
        for changed, why in (
            (copies.changed(returned), "that it was given, which is a copy"),
            (lasting.changed(), _READ_AGAIN),
            (self._made.changed(), "that the traced function made, which every call would share"),
        ):
            self._refuse_change(changed, why)
        is_wrapped = lasting.before and not inspect.iscoroutine(returned)
        return _MayHold(returned, lasting) if is_wrapped else returned

    def _refuse_change(self, changed: Any, why: str) -> None:
        if changed is not None:
            raise invalid(
                f"The op {self._op.name!r} changed a {type(changed).__name__} {why}. Have it "
                "return the new value, or close over an object that is made outside."
            )

    def accept(self, inputs: Sequence[Any], returned: Any) -> list[Any]:
        """The node's outputs: what the function returned, checked and copied."""
        snapshots = snapshots_in(inputs)
        for snapshot in snapshots.values():
            self._refuse_change(snapshot.changed(), _READ_AGAIN)
        if type(returned) is _MayHold:
            returned, snapshots[self] = returned
        outputs = self._outputs(inputs, returned)
        for output in outputs if snapshots else ():
            if type(output) is Box:
                output.snapshots = snapshots
        return outputs

    def _outputs(self, inputs: Sequence[Any], returned: Any) -> list[Any]:
        if self._op.returns is OBJECT:
            return [Box(returned)]
        name = self._op.name
        structure, specs = self.known_results or self.results(specs_of(inputs))
        if not self.known_results and self._dtypes not in (None, tuple(s.dtype for s in specs)):
            raise invalid(f"The dtypes that the op {name!r} returns must not depend on shapes.")
        if (leaves := trees.leaves_like(structure, returned)) is None:
            raise invalid(
                f"The op {name!r} must return {trees.outline(structure)}, as `returns` says, "
                f"not {returned!r:.80}."
            )
        label = f"A result of the op {name!r}"
        outputs = [copy_of(s.accept(leaf, label)) for s, leaf in zip(specs, leaves, strict=True)]
        return outputs + self.forms.report(leaves) if self.forms else outputs


class _CallWithResources(OpCall):
    """A loaded graph's call. A file knows no Python objects, so each travels as a resource."""

    def fix_dtypes(self, specs: Sequence[Spec]) -> tuple[DType, ...]:
        return tuple(RESOURCE if x == OBJECT.dtype else x for x in super().fix_dtypes(specs))

    def call(self, inputs: Sequence[Any]) -> Any:
        return super().call([*map(_held, inputs)])

    def accept(self, inputs: Sequence[Any], returned: Any) -> list[Any]:
        def as_resource(value: Any) -> Any:
            passed_on = (x for x in inputs if x.dtype == RESOURCE and _held(x) is value)
            return next(passed_on, None) or UserResource(value)

        outputs = super().accept(inputs, returned)
        return [as_resource(x.value) if type(x) is Box else x for x in outputs]


def _held(value: Any) -> Any:
    return value.value if type(value) is UserResource else value


class NamedOp:
    """A named op, as a loaded graph uses it: tensors by position, and attrs by keyword."""

    def __init__(self, op: OpDefinition) -> None:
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
            elif not (key in _NAMING or _states_types_or_a_count(key, value)):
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
        call = self._call_with(len(dtypes), settings)
        return call.code(), call.fix_dtypes(self._results(call, dtypes)[1])

    def names_a_resource(self, dtypes: Sequence[DType], attrs: Mapping[str, Any]) -> bool:
        is_named = "shared_name" in attrs or "shared_name" in self._op.signature.parameters
        return not dtypes or (is_named and RESOURCE not in dtypes)

    def slot(self, port: str, index: int | None) -> int:
        """Find a named output, by the keys or fields of `returns`, or else by the built-in op."""
        parameters = self._op.signature.parameters.values()
        count = sum(p.kind is not p.KEYWORD_ONLY and p.default is p.empty for p in parameters)
        try:
            structure, specs = self._results(self._call_with(count, {}), [FLOAT32] * count)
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

    def _call_with(self, count: int, settings: Mapping[str, Any]) -> OpCall:
        return _CallWithResources(self._op, trees.flatten((tuple(range(count)), {}))[1], settings)

    def _results(self, call: OpCall, dtypes: Sequence[DType]) -> tuple[trees.Structure, list[Spec]]:
        """The results' Specs. Only dtypes count, so any shapes that `returns` takes will do."""
        failures = []
        for shape in _TRIAL_SHAPES:
            try:
                return call.results([Spec(dtype, shape) for dtype in dtypes])
            except (TypeError, ValueError, IndexError) as failure:
                failures.append(failure)
        raise invalid(
            f"`returns` of the op {self._op.name!r} must work on Specs whose shape is None, as a "
            f"loaded graph's are until the run, but it raised {failures[0]!r}."
        ) from failures[0]


def _as_parameter(value: Any, parameter: inspect.Parameter) -> Any:
    """An attr as an argument. Bytes are decoded if the parameter's type or default is `str`."""
    wants_text = parameter.annotation in (str, "str") or isinstance(parameter.default, str)
    is_text = wants_text and isinstance(value, bytes)
    return value.decode(errors="surrogateescape") if is_text else value


def _states_types_or_a_count(name: str, value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    is_count = type(value) is int and _COUNT.fullmatch(name) is not None
    return is_count or all(isinstance(item, np.dtype) for item in items)


def flat_specs(declared: Any, what: str) -> tuple[trees.Structure, list[Spec]]:
    specs, structure = trees.flatten(declared)
    specs = [OBJECT if isinstance(x, Spec) and x.dtype == RESOURCE else x for x in specs]
    if not all(isinstance(x, Spec) and (x.dtype in ARRAYS or x == OBJECT) for x in specs):
        raise invalid(
            f"{what} must give a scheduler.Spec, such as Spec('float32', (None, 8)), or tuples, "
            f"lists and dicts of them, not {declared!r:.80}."
        )
    return structure, specs


def specs_of(arrays: Sequence[Any]) -> list[Spec]:
    return [Spec(array.dtype, array.shape) for array in arrays]


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
