"""A `tf.function` as a SavedModel keeps it: its parameters, and the traces that were saved.

Arguments and results are *nests*: dicts, lists and tuples, with a type where a tensor belongs. Any
other leaf is a constant, such as the False of `training=False`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import field, frozen

from devices.dtypes import DType
from devices.errors import invalid
from devices.shapes import Shape
from scheduler.graph.nodes import Node, Output


@frozen
class TensorType:
    dtype: DType
    shape: Shape


@frozen
class CompositeType:
    """The type of a sparse or a ragged tensor."""

    is_sparse: bool
    shape: Shape
    parts: Mapping[str, TensorType]  # By name, in the order in which a graph has them.


@frozen(eq=False)
class Parameters:
    positional: tuple[str, ...] = ()
    rest: str | None = None  # The name of `*args`.
    defaults: Mapping[str, Any] = field(factory=dict)

    def bind(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, without defaults. Those of `*args` are numbered."""
        bound = dict(zip(self.positional, args, strict=False))
        if extra := args[len(self.positional) :]:
            if self.rest is None:
                raise invalid(
                    f"{function!r} takes {len(self.positional)} arguments by position, "
                    f"but got {len(args)}."
                )
            bound |= {f"{self.rest}_{number}": value for number, value in enumerate(extra)}
        for name, value in kwargs.items():
            if name in bound:
                raise invalid(f"{function!r} got the argument {name!r} twice.")
            bound[name] = value
        return bound


@frozen(eq=False)
class TraceDef:
    function: str  # In the library. It takes the arguments' tensors, and then the captures.
    arguments: Mapping[str, Any] = field(factory=dict)  # A nest for each, in the function's order.
    results: Any = None
    # Each is a tensor of the model's graph, or a node with no inputs that makes the value.
    captures: tuple[Output | Node, ...] = ()
    refusal: str | None = None  # Why it can't be called, if that is so.


@frozen(eq=False)
class SavedFunctionDef:
    parameters: Parameters
    traces: tuple[TraceDef, ...]  # A call takes the first that fits.


def leaves(nest: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each leaf with the keys that lead to it. A saved dict has its keys in the graph's order."""
    if isinstance(nest, Mapping):
        for key, item in nest.items():
            yield from leaves(item, (*path, key))
    elif isinstance(nest, list | tuple):
        for key, item in zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True):
            yield from leaves(item, (*path, str(key)))
    else:
        yield path, nest


def is_tensor_type(leaf: Any) -> bool:
    return isinstance(leaf, TensorType | CompositeType)
