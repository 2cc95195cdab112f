"""Variables of both kinds, and the ops that read or replace the whole of one."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from attrs import frozen

from devices.dtypes import ANY, ARRAYS, INDICES, INT32, NUMBERS, DType, name_of
from devices.errors import Code, Error, invalid
from devices.kernels import Context, Ref, T, Tensor, Trait, kernel
from devices.kernels.elements import describe, frozen_copy, full_sizes
from devices.kernels.operands import zeros
from devices.kernels.type_attrs import dtype, out_type
from devices.shapes import UNKNOWN_SHAPE, Shape
from devices.transactions import Undo, Versioned
from devices.weights import Weight

# A handle of this name stands for a new variable at each execution.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


class Watcher(Protocol):
    """What keeps a variable's Weight from call to call."""

    def forget(self) -> None: ...


class Variable(Versioned):
    """What a resource handle and a reference both are at run time.

    Its value is a C-ordered array, or an opaque value. A read lends that very array out, and the
    next write in place copies it first. Once native code has read the array, a `Weight` holds it.
    """

    __slots__ = ("__weakref__", "_lent", "_value", "_watchers", "declared_shape", "name")

    def __init__(
        self, name: str = "", declared_shape: Shape = UNKNOWN_SHAPE, *, is_shared: bool = True
    ) -> None:
        super().__init__(is_shared=is_shared)
        self.name = name
        self.declared_shape = declared_shape
        self._value: Any = None
        self._lent = False
        self._watchers: weakref.WeakSet[Watcher] | None = None

    def __str__(self) -> str:
        return f"variable {self.name!r}" if self.name else "variable"

    @property
    def is_initialized(self) -> bool:
        return self.history()[0]._value is not None

    def watch(self, watcher: Watcher) -> Weight | None:
        """The Weight that every call sees, if there is one. The watcher is told when that ends."""
        if type(value := self._value) is not Weight or self.pasts:
            return None
        self._watchers = self._watchers or weakref.WeakSet()
        self._watchers.add(watcher)
        return value

    def _tell_watchers(self) -> None:
        watchers, self._watchers = self._watchers, None
        for watcher in watchers or ():
            watcher.forget()

    @property
    def nbytes(self) -> int:
        return int(self._value.size * self._value.dtype.itemsize)

    def copy(self) -> Self:
        copy = type(self)(self.name, self.declared_shape)
        copy.take_value(self)
        return copy

    def take_value(self, copy: Self) -> None:
        self._tell_watchers()
        self._value, self._lent = copy._value, True

    def read(self, *, keep: bool = True) -> Any:
        """A read-only snapshot, which no later update changes. `keep` is as for a `Weight`."""
        seen = self.seen() if self.pasts else self
        if type(value := seen._value) is Weight:
            return value.lend(keep=keep)
        if value is None or isinstance(value, np.ndarray):
            seen.check().flags.writeable = False
        seen._lent = True
        return value

    def read_weight(self, dtype: DType, missing: Code) -> Weight:
        """Read the value as a Weight, which native code may pack."""
        if type(latest := self._value) is Weight and not self.pasts and latest.dtype is dtype:
            return latest
        if type(value := self.check(dtype, missing)) is not Weight:
            self.seen()._value = value = Weight(value)
        weight: Weight = value
        return weight

    def check(self, dtype: DType | None = None, missing: Code = Code.FAILED_PRECONDITION) -> Any:
        """What has the value's dtype and shape. With no value, fail with `missing`."""
        value = self.seen()._value if self.pasts else self._value
        if value is None:
            raise Error(
                missing,
                f"The {self} has no value: it was never assigned on this device, or it was "
                "destroyed. Run its initializer or restore it first.",
            )
        if dtype is not None:
            _check_dtype(self, value, dtype)
        return value

    def peek(self, dtype: DType | None = None, missing: Code = Code.FAILED_PRECONDITION) -> Any:
        """Check the value and return it uncopied, for a kernel that keeps no view of it."""
        value = self.check(dtype, missing)
        return value.array(keep=True) if type(value) is Weight else value

    def assign(self, value: Any) -> None:
        """Take a copy of `value`, which may be anybody's."""
        self._replace(frozen_copy(value), is_lent=True)

    def adopt(self, value: Any) -> None:
        """Take a new array that nothing else refers to."""
        self._replace(np.asarray(value, order="C"), is_lent=False)

    def clear(self) -> None:
        self._replace(None, is_lent=False)

    def _replace(self, value: Any, *, is_lent: bool) -> None:
        self._tell_watchers()
        self.before_replacing()
        self._value, self._lent = value, is_lent

    def writable(self, part: Any) -> Any:
        """The array that `peek` has found, made safe to change in place at the index `part`."""
        if type(self._value) is Weight:
            self._tell_watchers()
            weight, is_lent = weakref.ref(self._value), self._value.is_lent
            self._value = self._value.array()
            # A run in flight that has read the weight keeps it alive.
            self._lent |= is_lent or weight() is not None or not self._value.flags.writeable
        if self._lent:
            self.adopt(self._value.copy())
        self.before_changing(partial(self._saved, part))
        return self._value

    def _saved(self, part: Any) -> tuple[Undo, int]:
        old = np.array(self._value[part], self._value.dtype)
        return _Overwritten(part, old), old.nbytes

    def gather(self, take: Callable[[Any, Any], Any], indices: Any, dtype: DType) -> Any:
        """Return `take(value, indices)`, which reads only the rows `indices[..., 0]`."""
        newer, undos = self.history()
        records = [undo for undo in undos if isinstance(undo, _Overwritten) and undo.is_by_rows]
        is_patchable = undos and len(records) == len(undos) and indices.ndim and indices.size
        if not (is_patchable and type(latest := newer._value) is not Weight):
            return take(self.peek(dtype, Code.NOT_FOUND), indices)
        _check_dtype(self, latest, dtype)
        take(latest, indices)  # This raises the error for bad indices.
        rows, renumbered = np.unique(indices[..., 0], return_inverse=True)
        excerpt, indices = latest[rows], indices.copy()
        for record in records:
            record.undo_in_rows(excerpt, rows)
        indices[..., 0] = renumbered.reshape(indices.shape[:-1])
        return take(excerpt, indices)


@frozen(eq=False)
class _Overwritten:
    part: Any
    old: Any

    def __call__(self, variable: Variable) -> None:
        variable.writable(self.part)[self.part] = self.old

    @property
    def _coordinates(self) -> tuple[Any, ...]:
        return self.part if type(self.part) is tuple else (self.part,)

    @property
    def is_by_rows(self) -> bool:
        return {type(axis) for axis in self._coordinates} == {np.ndarray}

    def undo_in_rows(self, excerpt: Any, rows: Any) -> None:
        """Undo the write in an array that has only these sorted rows of the variable."""
        first, *others = self._coordinates
        places = np.searchsorted(rows, first).clip(max=len(rows) - 1)
        hit = rows[places] == first
        excerpt[places[hit], *(axis[hit] for axis in others)] = self.old[hit]


def _check_dtype(variable: Variable, value: Any, dtype: DType) -> None:
    if value.dtype != dtype:
        raise invalid(f"The {variable} holds {name_of(value.dtype)}, not {name_of(dtype)}.")


@kernel("VarHandleOp", Trait.INSTANT, Trait.NO_EFFECT, outputs="resource", stateful=True, dtype=ANY)
def var_handle(
    *,
    container: str = "",
    shared_name: str = "",
    debug_name: str = "",
    dtype: DType,
    shape: Shape,
    allowed_devices: tuple[str, ...] = (),
    context: Context,
) -> Variable:
    if shared_name == ANONYMOUS:
        return Variable(debug_name, is_shared=False)
    found: Variable | None = context.store.get(context.key)  # A model has hundreds, at each call.
    return found or context.state(partial(Variable, debug_name or shared_name))


@kernel("ReadVariableOp", Trait.INSTANT, Trait.READ_ONLY, outputs="value", stateful=True, dtype=ANY)
def read_variable(resource: Variable, /, *, dtype: DType) -> Tensor[dtype]:
    resource.check(dtype)
    return resource.read()


@kernel("AssignVariableOp", Trait.INITIALIZES, stateful=True, dtype=ANY)
def assign_variable(
    resource: Variable, value: Tensor[dtype], /, *, validate_shape: bool = False
) -> None:
    if resource.is_initialized:
        _check_assignment(resource, value, validate_shape)
    resource.assign(value)


def _check_assignment(variable: Variable, value: Any, validate_shape: bool) -> None:
    current = variable.check(value.dtype)
    if validate_shape and current.shape != value.shape:
        raise invalid(f"Cannot assign {describe(value)} to the {variable}, {describe(current)}.")


@kernel("VarIsInitializedOp", Trait.READ_ONLY, outputs="is_initialized", stateful=True)
def var_is_initialized(resource: Variable, /) -> Tensor[np.bool_]:
    return np.bool_(resource.is_initialized)


@kernel("VariableShape", Trait.READ_ONLY, stateful=True, out_type=INDICES)
def variable_shape(input: Variable, /, *, out_type: DType = INT32) -> Tensor[out_type]:
    return np.array(input.check(missing=Code.NOT_FOUND).shape, out_type)


@kernel("DestroyResourceOp", stateful=True)
def destroy_resource(resource: Variable, /, *, ignore_lookup_error: bool = True) -> None:
    if not ignore_lookup_error:
        resource.check(missing=Code.NOT_FOUND)
    resource.clear()


@kernel("DisableCopyOnRead", Trait.READ_ONLY, stateful=True)
def disable_copy_on_read(resource: Variable, /) -> None:
    # A read never copies here, so only the check is left.
    resource.check()


@kernel("Variable", Trait.NO_EFFECT, outputs="ref", stateful=True, dtype=ANY)
@kernel("VariableV2", Trait.INSTANT, Trait.NO_EFFECT, outputs="ref", stateful=True, dtype=ANY)
def ref_variable(
    *, shape: Shape, dtype: DType, container: str = "", shared_name: str = "", context: Context
) -> Ref[dtype]:
    variable = context.state(lambda: Variable(shared_name, shape))
    if variable.is_initialized:  # Perhaps through another node, which declares another dtype.
        variable.check(dtype)
    elif 0 in (sizes := full_sizes(shape) or ()):  # It has no element to initialize.
        variable.adopt(zeros(sizes, dtype))
    return variable


@kernel("TemporaryVariable", outputs="ref", stateful=True, dtype=ARRAYS)
def temporary_variable(*, shape: Shape, dtype: DType, var_name: str = "") -> Ref[dtype]:
    if (sizes := full_sizes(shape)) is None:
        raise invalid(f"A temporary variable needs a fully known shape, not {shape}.")
    variable = Variable(var_name, is_shared=False)
    variable.adopt(zeros(sizes, dtype))
    return variable


@kernel("DestroyTemporaryVariable", Trait.READ_ONLY, outputs="value", stateful=True, T=ARRAYS)
def destroy_temporary_variable(ref: Ref[T], /, *, var_name: str) -> Tensor[T]:
    return ref.read()


@kernel("RefIdentity", Trait.READ_ONLY, stateful=True, T=ANY)
def ref_identity(input: Ref[T], /) -> Ref[T]:
    return input


@kernel(
    "IsVariableInitialized", Trait.READ_ONLY, outputs="is_initialized", stateful=True, dtype=ANY
)
def is_variable_initialized(ref: Ref[dtype], /) -> Tensor[np.bool_]:
    return np.bool_(ref.is_initialized)


@kernel("Assign", outputs="output_ref", stateful=True, T=ANY)
def assign(
    ref: Ref[T], value: Tensor[T], /, *, validate_shape: bool = True, use_locking: bool = True
) -> Ref[T]:
    if ref.is_initialized:
        _check_assignment(ref, value, validate_shape)
    elif validate_shape and not ref.declared_shape.admits(value.shape):
        raise invalid(f"Cannot assign {describe(value)} to the {ref}, {ref.declared_shape}.")
    ref.assign(value)
    return ref


def _declare_update(name: str, combine: Callable[[Any, Any], Any]) -> None:
    def update(variable: Variable, value: Any, missing: Code) -> None:
        current = variable.peek(value.dtype, missing)
        if current.shape != value.shape:
            raise invalid(
                f"Cannot update the {variable}, {describe(current)}, with {describe(value)}: "
                "the shapes must be equal."
            )
        variable.adopt(combine(current, value))

    @kernel(f"{name}VariableOp", stateful=True, dtype=NUMBERS)
    def update_resource(resource: Variable, value: Tensor[dtype], /) -> None:
        update(resource, value, Code.NOT_FOUND)

    @kernel(name, outputs="output_ref", stateful=True, T=NUMBERS)
    def update_ref(ref: Ref[T], value: Tensor[T], /, *, use_locking: bool = False) -> Ref[T]:
        update(ref, value, Code.FAILED_PRECONDITION)
        return ref


_declare_update("AssignAdd", np.add)
_declare_update("AssignSub", np.subtract)


@kernel("CountUpTo", stateful=True, T=INDICES)
def count_up_to(ref: Ref[T], /, *, limit: int) -> Tensor[T]:
    count = ref.read()
    if count.ndim:
        raise invalid(f"A counter must be a scalar, but the {ref} is {describe(count)}.")
    if int(count) >= limit:
        raise Error(Code.OUT_OF_RANGE, f"The {ref} has reached its limit of {limit}.")
    ref.adopt(count + 1)
    return count


@kernel("ResourceCountUpTo", stateful=True, T=INDICES)
def resource_count_up_to(resource: Variable, /, *, limit: int, T: DType) -> Tensor[T]:
    resource.peek(T, Code.NOT_FOUND)
    return count_up_to(resource, limit=limit)
