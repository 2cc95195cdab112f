"""An op's schema, read from its kernel's Python signature.

Inputs come before the `/`, attrs and their defaults after the `*`:

    Tensor[T]          one tensor, whose dtype is the attr named as the TypeVar is
    Tensor[np.int32]   one tensor of a fixed dtype; `Tensor[bytes]` holds strings
    Many[N, T]         a list of N tensors of one dtype
    Mixed[Tin]         a list of tensors, whose dtypes the attr lists
    Ref[T]             a reference variable
    an Opaque class    a resource or a variant of that class

The return annotation is one of these, a tuple of them, or None. The attrs that the inputs imply
(`T`, `N`) need no parameter, and are passed only to a kernel that names them.

Ops that share attrs declare them once: `**attrs: Annotated[Any, f]` stands for the keywords of `f`.

Two keywords are no attrs: `context` gets the node's `Context`, and `run` the run in progress.
A parameter `out`, after the `/`, may be given an array for the result, which may be an input.
A kernel that may wait is a generator of what it waits for, and returns `Waits[...]`.
"""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

import numpy as np
from attrs import field, frozen
from typing_extensions import TypeAliasType

from devices.dtypes import STRING, DType, Opaque, name_of
from devices.errors import Code, Error, invalid

T = TypeVar("T")
N = TypeVar("N")

# To a type checker a tensor is Any: it may be an array of any namespace, or a NumPy scalar.
Tensor = TypeAliasType("Tensor", Any, type_params=(T,))
Many = TypeAliasType("Many", Sequence[Any], type_params=(N, T))
Mixed = TypeAliasType("Mixed", Sequence[Any], type_params=(T,))
Ref = TypeAliasType("Ref", Any, type_params=(T,))
Waits = TypeAliasType("Waits", Generator[Any, Any, T], type_params=(T,))

REQUIRED: Any = inspect.Parameter.empty
MAX_LIST_LENGTH = 1 << 20


class Trait(StrEnum):
    """A property of an op that its signature does not show. Passes ask for these, not for names."""

    # What it computes.
    FORWARDS = auto()  # Each output is the input in the same position.
    REMOVABLE = auto()  # It forwards, and the optimizer may bypass it.
    VIEW = auto()  # Each output is a view of the input.
    MEASURES = auto()  # It reads only the shapes of its inputs.
    BROADCASTS = auto()  # The output's shape is that of all the inputs, broadcast together.
    LOOP = auto()  # It calls its functions again and again.
    MAY_FAIL = auto()  # It fails for some values of its inputs, so a trace keeps it in order.
    FUSED = auto()  # It stands for several ops, which replace it as soon as its graph is checked.
    QUANTIZED = auto()  # In a file, the attrs that allow just `dtypes.QUANTIZED` name such types.
    # What it costs, and where it runs.
    INSTANT = auto()  # It is bookkeeping, which takes no time whatever the sizes of its values.
    CONTRACTION = auto()  # It is a matrix product or a convolution, worth native code by itself.
    LOOPS_IN_PYTHON = auto()  # Its kernel does, so its fast path is worth native code by itself.
    FOLLOWS_INPUT = auto()  # Unless it asks for a device, it goes on that of its first input.
    # What a stateful op does. With none of the first three, it is taken to change shared state.
    READ_ONLY = auto()  # It reads the variable or table that it is given, and does not change it.
    RUN_LOCAL = auto()  # Its resource, such as a stack, lasts for one run.
    NO_EFFECT = auto()  # It leaves nothing behind: it checks, calls, or names a resource.
    INITIALIZES = auto()  # It can give a variable or a table its first value.
    READS_FILE = auto()  # It reads a file in the model's folder.


@frozen
class Arg:
    """An input or output of an op or a function: one tensor, or a list of them."""

    name: str
    dtype: DType | None = None
    type_attr: str | None = None
    number_attr: str | None = None
    type_list_attr: str | None = None
    is_ref: bool = False

    @property
    def is_list(self) -> bool:
        return bool(self.number_attr or self.type_list_attr)

    def count(self, attrs: Mapping[str, Any]) -> int:
        if self.type_list_attr:
            return len(_attr(attrs, self.type_list_attr, tuple))
        if not self.number_attr:
            return 1
        count: int = _attr(attrs, self.number_attr, int)
        if not 0 <= count <= MAX_LIST_LENGTH:
            raise invalid(f"Attr {self.number_attr!r} is {count}: not 0 to {MAX_LIST_LENGTH}.")
        return count

    def dtypes(self, attrs: Mapping[str, Any]) -> tuple[DType, ...]:
        if self.type_list_attr:
            listed: tuple[DType, ...] = _attr(attrs, self.type_list_attr, tuple)
            if not all(isinstance(dtype, np.dtype) for dtype in listed):
                raise invalid(f"Attr {self.type_list_attr!r} must be a list of types.")
            return listed
        dtype = _attr(attrs, self.type_attr, np.dtype) if self.type_attr else self.dtype
        return (dtype,) * self.count(attrs)  # type: ignore[return-value]


@frozen
class Attr:
    """A keyword parameter of a kernel."""

    annotation: Any
    default: Any = REQUIRED


@frozen(eq=False, slots=False)
class Op:
    """An op: its kernel, and all that can be known of it without running it."""

    name: str
    declaration: Callable[..., Any]
    run: Callable[..., Any]
    output_names: tuple[str, ...]
    allowed: Mapping[str, frozenset[DType]] = field(factory=dict)
    stateful: bool = False
    elementwise: bool = False
    shaped_by: tuple[str, ...] | None = None
    gpu_dtypes: frozenset[DType] = frozenset()
    host_inputs: tuple[str, ...] = ()
    traits: frozenset[Trait] = frozenset()
    prepare: Callable[..., Callable[[Any], Any] | None] | None = None

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.declaration, eval_str=True)

    @cached_property
    def is_pure(self) -> bool:
        """Whether running it does nothing but compute its outputs from its inputs."""
        return not (self.stateful or self.waits)

    @cached_property
    def has_effects(self) -> bool:
        """Whether anything outside its run could tell that it ran. Its callees are not counted."""
        harmless = (Trait.READ_ONLY, Trait.RUN_LOCAL, Trait.NO_EFFECT)
        return self.stateful and self.traits.isdisjoint(harmless)

    @cached_property
    def broadcasts(self) -> bool:
        """Whether it has that trait, which an elementwise ufunc or unary op need not declare."""
        is_implied = self.elementwise and (self.run is not self.declaration or not self.inputs[1:])
        return is_implied or Trait.BROADCASTS in self.traits

    @cached_property
    def inputs(self) -> tuple[Arg, ...]:
        parameters = self._signature.parameters.values()
        return tuple(_arg(p.name, p.annotation) for p in parameters if p.kind is p.POSITIONAL_ONLY)

    @cached_property
    def outputs(self) -> tuple[Arg, ...]:
        returns = self._signature.return_annotation
        if get_origin(returns) is Waits:
            (returns,) = get_args(returns)
        if returns in (None, type(None)):
            return ()
        parts = get_args(returns) if get_origin(returns) is tuple else (returns,)
        return tuple(_arg(*pair) for pair in zip(self.output_names, parts, strict=True))

    @cached_property
    def attrs(self) -> Mapping[str, Attr]:
        """The attrs that the kernel takes by keyword."""
        return _attrs_of(self._signature)

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        return {name: a.default for name, a in self.attrs.items() if a.default is not REQUIRED}

    @cached_property
    def takes_context(self) -> bool:
        return "context" in self._signature.parameters

    @cached_property
    def takes_run(self) -> bool:
        return "run" in self._signature.parameters

    @cached_property
    def waits(self) -> bool:
        return inspect.isgeneratorfunction(self.run)

    @cached_property
    def attr_names(self) -> frozenset[str]:
        args = (*self.inputs, *self.outputs)
        implied = (name for a in args for name in (a.type_attr, a.number_attr, a.type_list_attr))
        return frozenset({*self.attrs, *filter(None, implied)})

    def complete(self, attrs: Mapping[str, Any], dtypes: Sequence[DType]) -> dict[str, Any]:
        """Check a node's attrs and input dtypes; add the defaults and what the inputs imply."""
        if unknown := [name for name in attrs if name not in self.attr_names and name[:1] != "_"]:
            raise invalid(
                f"{self.name} has no attr {min(unknown)!r}, and ignoring it could change the "
                "result. Export the model without the feature that sets it."
            )
        completed = dict(attrs)
        check_inputs(self.inputs, completed, dtypes)
        for name, attr in self.attrs.items():
            if name in completed:
                completed[name] = _coerce(name, completed[name], attr.annotation)
            elif attr.default is REQUIRED:
                raise invalid(f"Attr {name!r} is missing.")
            else:
                completed[name] = attr.default
        for name, allowed in self.allowed.items():
            value = completed.get(name, ())
            for dtype in value if isinstance(value, tuple) else (value,):
                if dtype not in allowed:
                    raise invalid(
                        f"{self.name} has no kernel for {name}={name_of(dtype)}. "
                        f"It takes {', '.join(sorted(map(name_of, allowed)))}."
                    )
        return completed

    def group_inputs(self, attrs: Mapping[str, Any], flat: Sequence[T]) -> list[T | list[T]]:
        """Arrange a node's inputs as the kernel takes them, with a list for each list."""
        return _group(self.inputs, attrs, flat)

    def group_outputs(self, attrs: Mapping[str, Any], flat: Sequence[T]) -> list[T | list[T]]:
        return _group(self.outputs, attrs, flat)

    def evaluate(
        self, inputs: Sequence[Any], attrs: Mapping[str, Any], context: object = None
    ) -> list[Any]:
        """Run the kernel once, from flat inputs and completed attrs to flat outputs."""
        keywords = {name: attrs[name] for name in self.attrs}
        if self.takes_context:
            keywords["context"] = context
        returned = self.run(*self.group_inputs(attrs, inputs), **keywords)
        parts = (returned,) if len(self.outputs) == 1 else returned or ()
        pairs = zip(self.outputs, parts, strict=True)
        return [value for arg, part in pairs for value in (part if arg.is_list else (part,))]


def _attrs_of(signature: inspect.Signature) -> dict[str, Attr]:
    attrs: dict[str, Attr] = {}
    for p in signature.parameters.values():
        if p.kind is p.VAR_KEYWORD:
            attrs |= _attrs_of(inspect.signature(p.annotation.__metadata__[0]))
        elif p.kind is p.KEYWORD_ONLY and p.name not in ("context", "run"):
            attrs[p.name] = Attr(p.annotation, p.default)
    return attrs


def flat_dtypes(args: Sequence[Arg], attrs: Mapping[str, Any]) -> tuple[DType, ...]:
    return tuple(dtype for arg in args for dtype in arg.dtypes(attrs))


def check_inputs(args: Sequence[Arg], attrs: dict[str, Any], dtypes: Sequence[DType]) -> None:
    """Check that inputs of these dtypes fit `args`, and add to `attrs` what they imply."""
    position = 0
    for index, arg in enumerate(args):
        if arg.is_list:
            rest = dtypes[position : len(dtypes) - (len(args) - index - 1)]
            if arg.number_attr:
                attrs.setdefault(arg.number_attr, len(rest))
            elif arg.type_list_attr:
                attrs.setdefault(arg.type_list_attr, tuple(rest))
        count = arg.count(attrs)
        given = tuple(dtypes[position : position + count])
        position += count
        if given and len(given) == count:
            if arg.type_attr:
                attrs.setdefault(arg.type_attr, given[0])
            if given != (wanted := arg.dtypes(attrs)):
                raise invalid(f"Input {arg.name!r} must be {_list(wanted)}, not {_list(given)}.")
    if position != len(dtypes):
        raise invalid(f"Expected {position} inputs, but got {len(dtypes)}.")


def _list(dtypes: Sequence[DType]) -> str:
    return ", ".join(map(name_of, dtypes))


def _group(args: Sequence[Arg], attrs: Mapping[str, Any], flat: Sequence[T]) -> list[T | list[T]]:
    items = iter(flat)
    return [
        [next(items) for _ in range(arg.count(attrs))] if arg.is_list else next(items)
        for arg in args
    ]


def _attr(attrs: Mapping[str, Any], name: str, kind: type) -> Any:
    if name not in attrs:
        raise Error(Code.NOT_FOUND, f"Attr {name!r} is missing.")
    return _coerce(name, attrs[name], kind)


def _coerce(name: str, value: Any, annotation: Any) -> Any:
    """Check an attr against its annotation. Files hold text as bytes, which `str` decodes."""
    origin, options = get_origin(annotation), get_args(annotation)
    if origin is tuple and isinstance(value, tuple):
        return tuple(_coerce(name, item, options[0]) for item in value)
    if (annotation is str or origin is Literal) and isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if origin is Literal:
        if not isinstance(value, str) or value not in options:
            raise invalid(f"Attr {name!r} must be one of {', '.join(options)}, not {value!r:.80}.")
    elif not isinstance(value, kind := origin or annotation):
        raise invalid(f"Attr {name!r} must be of type {kind.__name__}, not {value!r:.80}.")
    return value


def _arg(name: str, annotation: Any) -> Arg:
    origin, parameters = get_origin(annotation), get_args(annotation)
    if origin is None:
        assert issubclass(annotation, Opaque), annotation
        return Arg(name, annotation.dtype)
    element = parameters[-1]
    if origin is Mixed:
        return Arg(name, type_list_attr=element.__name__)
    number = parameters[0].__name__ if origin is Many else None
    if get_origin(element) is Ref:  # Many[N, Ref[T]]
        origin, (element,) = Ref, get_args(element)
    if isinstance(element, TypeVar):
        return Arg(name, None, element.__name__, number, is_ref=origin is Ref)
    dtype = STRING if element is bytes else np.dtype(element)
    return Arg(name, dtype, None, number, is_ref=origin is Ref)
