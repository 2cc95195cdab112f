"""What a traced function gets in an array's place."""

import sys
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from devices.dtypes import STRING, DType
from devices.errors import Code, Error
from scheduler.background import checkpoint
from scheduler.functions.values import Spec, Symbolic
from scheduler.graph.nodes import Output
from scheduler.tracing import trees
from scheduler.tracing.objects import LIBRARIES, OURS
from scheduler.tracing.scope import TraceScope, package_of, refusal, this_thread, users_line

if TYPE_CHECKING:
    from scheduler.tracing.views import ViewLink

# None stands for a size that depends on data, or for an unknown rank.
Dims: TypeAlias = tuple[int | None, ...] | None

# What tracers call in the package `lowering`, which adds its functions here as it is imported.
lowering = SimpleNamespace()

_PYTHON_CLASSES: dict[str, type] = {"b": bool, "i": int, "f": float, "c": complex, "O": str}


class ValueForm(IntEnum):
    """What plain NumPy would have in a tracer's place."""

    ARRAY = auto()
    SCALAR = auto()  # Such as np.float32: `+=` makes a new one.
    WEAK = auto()  # A Python number, which takes on the dtype of the array that it meets.


class NoSuchAttribute(Error, AttributeError):
    """An Error that is also an AttributeError, so that `hasattr` works on a tracer."""


class NoLength(Error, TypeError):
    """An Error that is also a TypeError, so that `np.iterable` works on a tracer."""


def lowered(name: str, /, *args: Any) -> Any:
    """Call a function of `lowering`. If it fails, the tracers that it was given are blamed."""
    if this_thread.is_lowering or (scope := this_thread.scope) is None:
        return getattr(lowering, name)(*args)
    hook = sys.getprofile()
    sys.setprofile(None)  # The observer would make this three times as slow, and ignore it all.
    this_thread.is_lowering = True
    try:
        checkpoint()
        return getattr(lowering, name)(*args)
    except Error:
        scope.trace.blamed += _tracers_in(args)
        raise
    finally:
        this_thread.is_lowering = False
        sys.setprofile(hook)


def _tracers_in(tree: Any) -> Iterator["Tracer"]:
    for leaf in trees.flatten(tree)[0]:
        if type(leaf) is slice:
            yield from _tracers_in((leaf.start, leaf.stop, leaf.step))
        elif type(leaf) is Tracer:
            yield leaf


def _operator(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: lowered("operate", ufunc, not this_thread.is_lowering, *operands)


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """The three methods of an operator, as for `x + y`, `y + x` and `x += y`."""
    operate = _operator(ufunc)

    def in_place(self: "Tracer", other: Any) -> Any:
        if self.is_array:
            return lowered("operate_in_place", ufunc, self, other)
        return operate(self, other)

    return operate, lambda self, other: operate(other, self), in_place


class _Featureless:
    __hash__ = None  # type: ignore[assignment]


class _TracerMeta(type):
    @property  # type: ignore[misc]
    def __mro__(cls) -> tuple[type, ...]:
        """Hide a tracer's methods from `Iterable` and `Sized`, which then go by `__class__`."""
        return (_Featureless,)


class Tracer(Symbolic, metaclass=_TracerMeta):
    """A tensor of the graph that is being traced. Only `views` changes one, as `+=` asks."""

    __slots__ = (
        *("bound", "captured_as", "dims", "dtype", "form", "form_at_run", "output", "read_only"),
        *("scope", "view_of", "writes", "written_at"),
    )

    def __init__(
        self,
        scope: TraceScope,
        output: Output,
        dtype: DType,
        dims: Dims,
        form: ValueForm | None = None,
    ) -> None:
        self.scope = scope
        self.output: Output | None = output  # None once a write has left its value undefined.
        self.dtype = dtype
        self.dims = dims
        self.form = form or (ValueForm.SCALAR if dims == () else ValueForm.ARRAY)
        self.view_of: ViewLink | None = None
        self.writes = 0  # The number of writes to its memory, if it is no view.
        self.written_at: str | None = None
        self.read_only: str | None = None  # The reason, if it can't be written.
        self.captured_as: str | None = None  # The label of the captured array that it stands for.
        self.bound: int | None = None  # A bound on a Python int's magnitude, if one is known.
        # For a scalar from an op: a tracer for the ValueForm in which the op returns it.
        self.form_at_run: Tracer | None = None

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.dims)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape. An open size is None to our code, and a traced number to the user's."""
        if self.dims is None:
            raise self.refusal(
                "This array's rank is not known until the run. State a shape in the Spec of the "
                "op that makes it (None is any size), or use x.reshape(...)."
            )
        if None in self.dims and package_of(sys._getframe(1)) != "scheduler":
            return self.sizes()
        return self.dims

    def sizes(self) -> tuple[Any, ...]:
        """The shape with traced numbers for open sizes, since Python would misread a None."""
        sizes = enumerate(self.shape)
        return tuple(np.size(self, axis) if size is None else size for axis, size in sizes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_array(self) -> bool:
        return self.form is ValueForm.ARRAY

    @property
    def is_static(self) -> bool:
        return self.dims is not None and None not in self.dims

    def as_input(self, spec: Spec, name: str) -> "Tracer":
        accepted: Tracer = lowered("accepted", self, spec, name)
        return accepted

    def has_shape(self, sizes: tuple[int | None, ...]) -> bool:
        if self.dims is None or len(self.dims) != len(sizes):
            return False
        differing = [
            ours for ours, size in zip(self.dims, sizes, strict=True) if size not in (None, ours)
        ]
        self.scope.trace.chose_by_size |= {*differing} == {None}
        return not differing

    @property
    def python_class(self) -> type:
        """The class of the value that this tracer stands for."""
        if self.is_array:
            return np.ndarray
        if self.form is ValueForm.WEAK:
            return _PYTHON_CLASSES[self.dtype.kind]
        return bytes if self.dtype == STRING else self.dtype.type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class to show to `isinstance`, which asks when `type` has not matched."""
        if this_thread.is_lowering or package_of(sys._getframe(1)) in OURS:
            return Tracer
        # NumPy's floats are also Python's, so for them the form makes no difference.
        is_unsure = self.form_at_run is not None and self.dtype.kind not in "fc"
        if is_unsure and package_of(sys._getframe(1)) not in LIBRARIES:
            self.refusal(
                "Only the run knows whether this op returns a Python value or a NumPy scalar. "
                "Test its type in an op."
            )
        if self.python_class is str:  # `np.isscalar`, and C code, would not take it for one.
            self.scope.trace.to_specialize.append(self)
        return self.python_class

    def refusal(self, message: str, code: Code = Code.INVALID_ARGUMENT) -> Error:
        """An error that blames this tracer, so that the next attempt may make it a constant."""
        self.scope.trace.blamed.append(self)
        return refusal(message, code)

    def __repr__(self) -> str:
        if package_of(sys._getframe(1)) not in OURS:
            self._refuse_text()
        return f"<traced {self.spec}>"

    def __format__(self, spec: str) -> str:
        self._refuse_text()
        return repr(self)

    def _refuse_text(self) -> None:
        observer = this_thread.scope and getattr(self.scope.trace, "observer", None)
        if observer and not (observer.is_printing or this_thread.is_lowering):
            self._has_no_value("be put in a string")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return lowered("call_ufunc", ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return lowered("call", function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        exists = not name.startswith("_") and hasattr(self.python_class, name)
        if self.python_class is not str and (found := lowering.ATTRIBUTES.get(name)):
            return found(self)
        message = (
            f"A traced array has no `{name}`. To use the array's value in Python, do so in a "
            "@scheduler.op, or return the array."
        )
        if exists:
            self.refusal(message, Code.UNIMPLEMENTED)  # Record it, as `hasattr` would hide it.
        raise NoSuchAttribute(Code.UNIMPLEMENTED, message, source=users_line())

    def __getitem__(self, key: Any) -> Any:
        self._refuse_characters()
        return lowered("get_item", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        lowered("set_item", self, key, value)

    def _refuse_characters(self) -> None:
        if self.python_class is str and not this_thread.is_lowering:
            self._has_no_value("be taken apart")

    def __len__(self) -> int:
        self._refuse_characters()
        if not self.shape:
            message = "A 0-d array has no length, and nothing to loop over."
            raise NoLength(Code.INVALID_ARGUMENT, message, source=users_line())
        if self.shape[0] is None:
            raise self.refusal(
                "This array's length depends on data, so Python can't have it while tracing. "
                "x.shape[0] gives it as a traced number, for scheduler.while_loop or arithmetic."
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def __round__(self, ndigits: int | None = None) -> NoReturn:
        raise self.refusal("Python's round() can't be traced. Write np.round(x).")

    def __bool__(self) -> NoReturn:
        raise self.refusal(
            "Python can't branch on a traced value (`if`, `while`, `and`, `or`, `not`, `max`), "
            "since it has none until the run. Write scheduler.cond, scheduler.while_loop, "
            "np.where, np.maximum, or `&` and `|`."
        )

    def __contains__(self, item: Any) -> NoReturn:
        raise self.refusal(
            "`in` needs a value, which a traced array lacks. Write np.any(x == item)."
        )

    def __index__(self) -> NoReturn:
        raise self.refusal(
            "A traced value can't be a Python int, for `range`, a shape or a list's index. Loop "
            "with scheduler.while_loop, or make the array traced: np.array(a, like=x)[i]."
        )

    def __int__(self) -> NoReturn:
        self._has_no_value("become a Python number")

    __float__ = __complex__ = __int__

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise self.refusal(
            "A traced array can't become a NumPy array, since it has no value until the run. For "
            "np.asarray(x) or np.float32(x), write x or x.astype(...); for a list, as in "
            "np.array([x, y]), np.stack([x, y]); for a[x], a.dot(x) or a[i] = x, first "
            "`a = np.array(a, like=x)`. Code that needs the value belongs in a @scheduler.op."
        )

    def __hash__(self) -> NoReturn:
        self._has_no_value("be a key of a dict or a set")

    def _has_no_value(self, to: str) -> NoReturn:
        raise self.refusal(
            f"A traced array can't {to}, since it has no value until the run. Use np.exp and the "
            "like in place of `math`, and x.astype(...) in place of float(x); for a[i] = x, first "
            "`a = np.array(a, like=x)`. Code that needs the value belongs in a @scheduler.op."
        )

    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)
    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__ = _operators(np.divmod)[:2]
