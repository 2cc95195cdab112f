"""From a NumPy function to its lowering.

A lowering has NumPy's parameters, but for `out`, and its annotations say what each takes:

    Array      made a tracer, all of whose sizes are known
    AnySize    made a tracer, whose sizes may depend on data
    Operand    passed as it is, traced or not
    any other  a setting, which must not be traced

A lowering ignores in-place writes. `call` makes its results views or copies, as `Result` says.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
from attrs import frozen
from typing_extensions import TypeAliasType

from devices.errors import Error
from scheduler.tracing import trees
from scheduler.tracing.lowering.casts import cast_safely
from scheduler.tracing.lowering.primitives import broadcast_like, count_of, flatten, reshape
from scheduler.tracing.objects import signature_of
from scheduler.tracing.scope import located, refusal, unsupported
from scheduler.tracing.tensors import as_tracer, constant, emit, has_tracer, may_be_equal
from scheduler.tracing.tracer import Tracer, ValueForm
from scheduler.tracing.views import local_copy, make_view, overwrite

F = TypeVar("F", bound=Callable[..., Any])

Array = TypeAliasType("Array", Any)
AnySize = TypeAliasType("AnySize", Any)
Operand = TypeAliasType("Operand", Any)

_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default  # NumPy's <no value>.
_LAYOUT_OPTIONS = {"subok": (True, False), "device": (None, "cpu")}  # These change no value.


class Result(Enum):
    """How the result of a NumPy function is related to the memory of its first argument."""

    NEW = auto()  # New memory, or a scalar if it has no axes.
    NEW_ARRAY = auto()  # New memory, and an array even if it has no axes.
    VIEW = auto()
    READ_ONLY_VIEW = auto()
    VIEW_OR_COPY = auto()
    AS_RETURNED = auto()  # It is no array, or the lowering makes any view itself.


@frozen(slots=False)
class _Lowering:
    function: Callable[..., Any]
    returns: Result

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


LOWERINGS: dict[Any, _Lowering] = {}


def implements(*functions: Any, returns: Result = Result.NEW) -> Callable[[F], F]:
    def declare(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(functions, _Lowering(lowering, returns)))
        return lowering

    return declare


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}".replace("numpy.", "np.", 1)
    if (lowering := LOWERINGS.get(function)) is None:
        raise not_traceable(name)
    args, kwargs = _out_by_keyword(function, args, kwargs)
    options = {
        key: value
        for key, value in kwargs.items()
        if value is not _NOT_GIVEN
        and not (key in _LAYOUT_OPTIONS and value in _LAYOUT_OPTIONS[key])
    }
    out = options.pop("out", None)
    try:
        bound = lowering.signature.bind(*args, **options)
    except TypeError as why:
        raise unsupported(
            f"In a traced function, {name} takes only ({', '.join(lowering.signature.parameters)})"
            f": {why}. Leave that out, or make the call in a @scheduler.op."
        ) from None
    with explained(name):
        first = next(iter(bound.arguments.values()), None)
        for key, value in bound.arguments.items():
            annotation = lowering.signature.parameters[key].annotation
            bound.arguments[key] = _argument(value, annotation, key, name)
        result = lowering.function(*bound.args, **bound.kwargs)
        if out is not None:
            if isinstance(out, Tracer) and not may_be_equal(out.dims, result.dims):
                raise ValueError(f"`out` has the shape {out.dims}, and the result {result.dims}")
            return store(result, out)
        return _as_views(result, first, lowering, bound)


def _out_by_keyword(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Make keywords of NumPy's `out` and of the arguments after it, as lowerings take them."""
    names = _positional_names(function)
    if "out" not in names[: len(args)] or len(args) > len(names):
        return args, kwargs
    first = names.index("out")
    return args[:first], {**dict(zip(names[first:], args[first:], strict=False)), **kwargs}


@cache
def _positional_names(function: Any) -> list[str]:
    parameters = signature_of(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _argument(value: Any, annotation: Any, key: str, name: str) -> Any:
    if annotation is Array or annotation is AnySize:
        x = local_copy(as_tracer(value))
        return with_static_shape(x, name) if annotation is Array else x
    if annotation is not Operand and has_tracer(value):
        raise refusal(
            f"{name} needs the value of `{key}` while tracing, so that can't be traced, as the "
            "arguments of a @scheduler.function are. Close over it, or make it a default."
        )
    return value


def with_static_shape(x: Tracer, name: str) -> Tracer:
    if not x.is_static:
        raise unsupported(
            f"{name} needs all of an array's sizes while tracing, but those of this {x.spec} "
            "depend on data. Keep the shape fixed, as np.where(mask, x, 0) does where x[mask] "
            "doesn't, or do this in a @scheduler.op."
        )
    return x


def _as_views(result: Any, base: Any, lowering: _Lowering, bound: inspect.BoundArguments) -> Any:
    returns = lowering.returns
    if returns is Result.AS_RETURNED:
        return result

    def read(part: int, new_base: Tracer) -> Any:
        return trees.flatten(lowering.function(new_base, *bound.args[1:], **bound.kwargs))[0][part]

    def placed(part: int, value: Any) -> Tracer:
        x = as_tracer(value)
        if returns in (Result.NEW, Result.NEW_ARRAY):
            return local_copy(x, None if returns is Result.NEW else ValueForm.ARRAY)
        if not isinstance(base, Tracer) or not base.is_array:
            return local_copy(x)
        if returns is Result.VIEW_OR_COPY:
            return make_view(x, base, None, None)
        view = make_view(x, base, partial(read, part), partial(_write, partial(read, part)))
        if returns is Result.READ_ONLY_VIEW:
            view.read_only = "NumPy makes this kind of view read-only"
        return view

    leaves, structure = trees.flatten(result)
    return trees.unflatten(structure, map(placed, range(len(leaves)), leaves))


def _write(read: Callable[[Tracer], Any], base: Tracer, value: Tracer) -> Any:
    """Write through any view: the same view of the elements' numbers says where each belongs."""
    size = count_of(with_static_shape(base, "A write through a view"))
    places = reshape(read(constant(np.arange(size).reshape(base.shape))), [count_of(value), 1])
    flat = emit("TensorScatterUpdate", flatten(base), places, flatten(value), dims=(size,))
    return reshape(flat, base.shape)


def store(result: Tracer, out: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    """Write a result into the array that was given as `out`."""
    if not isinstance(out, Tracer):
        raise unsupported(
            "A traced value can't be written into a NumPy array. In place of `total += x` write "
            "`total = total + x`, or make the array traced: np.zeros(shape, like=x)."
        )
    value = cast_safely(result, out.dtype, casting)
    if where is not True:
        value = np.where(where, value, out)
    overwrite(out, broadcast_like(value, out))
    return out


def not_traceable(name: str) -> Error:
    return unsupported(
        f"{name} can't be traced. Write it with other NumPy functions, or call it in a "
        "@scheduler.op, which gets real arrays."
    )


def only(name: str, value: Any, *choices: Any) -> None:
    """Refuse a value of a setting that NumPy has, and its lowering lacks."""
    if value not in choices:
        raise unsupported(
            f"{name}={value!r} can't be traced. Use {' or '.join(map(repr, choices))}, or make "
            "the call in a @scheduler.op."
        )


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn the errors of NumPy's own checks into refusals that name the user's line."""
    try:
        yield
    except Error as error:
        raise (error if error.source else located(error)).with_traceback(None) from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as why:
        raise refusal(f"{name}: {str(why).rstrip('. ')}.") from None
