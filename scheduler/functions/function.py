"""What a runtime needs of anything that it can instantiate."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from attrs import field, frozen
from typing_extensions import ParamSpec, TypeVar

from devices.errors import Code, Error, invalid
from devices.names import DeviceSpec
from devices.shapes import Shape
from scheduler.functions.values import Spec
from scheduler.graph.attributes import Attrs
from scheduler.graph.graph import Body

if TYPE_CHECKING:
    from scheduler.functions.model import Model

# A function's parameters and result. Those of a loaded function are known only at run time.
P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any, covariant=True)

# From a call's positional and keyword arguments to checked tensors.
Flatten = Callable[[Sequence[Any], Mapping[str, Any]], list[Any]]


@frozen(eq=False)
class Concrete:
    """A function with its types fixed: a body, and the way in and out of its flat tensors."""

    body: Body
    flatten: Flatten
    unflatten: Callable[[Sequence[Any]], Any]
    # The devices that the user's code names, which must exist, each with its file and line.
    named_devices: Mapping[DeviceSpec, str] = field(factory=dict)
    shapes: Sequence[Shape] = ()  # Those declared for the body's arguments, if any are.


class Function(ABC, Generic[P, R]):
    """Something that a runtime can instantiate and call: a loaded function or a traced one."""

    name: str
    models: "Sequence[Model]" = ()  # The models whose state it may use.
    # Whether the resources that it names are its target's own, as a RemoteCall's are.
    runs_at_target = False
    # Whether it only visits resources, and leaves their devices to the first function to use them.
    is_visit = False
    is_retired = False  # If so, no call will select it again, and its handles may go.
    # How a trace records a call. `scheduler.tracing` builds on this module, and sets it.
    _call_in_trace: ClassVar[Callable[..., Any] | None] = None

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """A key that is equal only for the same function of the same model."""

    @abstractmethod
    def concrete(self, attrs: Attrs) -> Concrete:
        """Its body and calling convention, for these attrs."""

    @property
    def size(self) -> int:
        """A bound on its nodes, which says whether instantiating it is worth a thread."""
        return 0

    def checked_attrs(self, attrs: Attrs) -> Attrs:
        """Check the user's attrs, and convert them to the values that a graph holds."""
        if attrs:
            raise invalid(f"{self.name!r} takes no attrs, but got {', '.join(map(repr, attrs))}.")
        return attrs

    def implied_attrs(self, args: Sequence[Any]) -> Attrs:
        """The attrs that a call's arguments imply, for `run`, which is given none."""
        return {}

    def array_arguments(self, tensors: Sequence[Any]) -> Sequence[int]:
        """The positions among a call's flat tensors of the arguments that may have rows."""
        return range(len(tensors))

    def unsupported_ops(self, attrs: Attrs) -> list[str]:
        """The ops that a call would need, and that have no kernel."""
        return []

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Add a call of this function to the current trace. Elsewhere, use `runtime.run`."""
        if Function._call_in_trace is None:  # Nothing has been traced.
            raise outside_any_trace(f"The loaded function {self.name!r}")
        result: R = Function._call_in_trace(self, args, kwargs)
        return result

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class Polymorphic(Function[P, R]):
    """A function that has a graph for each set of argument types, such as one traced from NumPy."""

    has_examples = False  # Whether `for_examples` made it.

    def for_its_examples(self) -> Function:
        """The function of fixed types that `instantiate` compiles ahead. It may be slow."""
        raise NotImplementedError

    @abstractmethod
    def find(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool = False
    ) -> tuple[Function, list[Any]] | None:
        """Quickly give what `select` would, or None if that needs a new graph."""

    @abstractmethod
    def select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, exact: bool = False
    ) -> tuple[Function, list[Any]]:
        """The function of fixed types that serves this call, and its flat tensors. It may be slow.

        Unless it is to be `exact`, it may leave open the sizes that have varied.
        """

    @abstractmethod
    def fixed_to(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
        """The function to export for these examples or Specs, with its captures as constants."""

    @abstractmethod
    def for_examples(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Polymorphic":
        """The function that takes only arguments like these examples or Specs."""

    @abstractmethod
    def with_open_rows(self, selected: Function, are_rows: Sequence[bool]) -> "Polymorphic":
        """The function that takes what `selected` does, with any first size where `are_rows`.

        That has a flag for each of the array arguments.
        """

    def concrete(self, attrs: Attrs) -> Concrete:
        raise invalid(f"{self.name!r} has no graph until it is given example arguments.")


def needs_a_runtime(what: str) -> Error:
    return Error(
        Code.FAILED_PRECONDITION,
        f"{what} needs a runtime, so it can't run as plain NumPy. Use it in a "
        "@scheduler.function, and call that with `await runtime.run(function, ...)`.",
    )


def outside_any_trace(what: str) -> Error:
    """The error for a method that only traced code may call, with the line that called it."""
    caller = sys._getframe(2)
    return needs_a_runtime(what).at(source=f"{caller.f_code.co_filename}:{caller.f_lineno}")


def by_position(function: str, specs: Sequence[tuple[str, Spec]]) -> Flatten:
    labelled = [(f"Input {name!r} of {function!r}", spec) for name, spec in specs]

    def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if kwargs or len(args) != len(specs):
            got = f"the keyword {next(iter(kwargs))!r}" if kwargs else len(args)
            raise invalid(
                f"{function!r} takes {len(specs)} inputs, by position ({_list(specs)}), "
                f"but got {got}."
            )
        return [spec.accept(arg, label) for arg, (label, spec) in zip(args, labelled, strict=True)]

    return flatten


def by_keyword(function: str, specs: Mapping[str, Spec]) -> Flatten:
    labelled = [(key, f"Input {key!r} of {function!r}", spec) for key, spec in specs.items()]

    def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if args or kwargs.keys() != specs.keys():
            faults = [
                *(["it got an input with no name"] if args else []),
                *(f"it has no input {key!r}" for key in kwargs if key not in specs),
                *(f"{key!r} is missing" for key in specs if key not in kwargs),
            ]
            raise invalid(
                f"{function!r} takes its inputs by name ({_list([*specs.items()])}), "
                f"but {' and '.join(faults)}."
            )
        return [spec.accept(kwargs[key], label) for key, label, spec in labelled]

    return flatten


def _list(specs: Sequence[tuple[str, Spec]]) -> str:
    return ", ".join(f"{name!r}: {spec}" for name, spec in specs) or "none"
