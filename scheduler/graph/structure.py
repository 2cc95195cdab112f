"""The ops that frame a graph, such as Arg and Return, and constructors of checked nodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devices.dtypes import DType
from devices.errors import Code, Error, invalid
from devices.kernels import Mixed, Op, Ref, T, Tensor, Trait, find_op, kernel
from devices.kernels.schema import flat_dtypes
from devices.kernels.type_attrs import dtype
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.graph.nodes import Node, Output

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})


def internal(
    name: str, *traits: Trait, stateful: bool = True
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op that is in no registry, so that no file can name it."""
    return lambda f: Op(name, f, f, ("output",), stateful=stateful, traits=frozenset(traits))


@kernel("Placeholder")
@kernel("PlaceholderV2")
def placeholder(*, dtype: DType, shape: Shape = UNKNOWN_SHAPE) -> Tensor[dtype]:
    raise invalid("This placeholder is needed, but not fed. Add it to the feeds.")


@internal("Arg", Trait.NO_EFFECT)
def ARG(*, dtype: DType, may_be_dead: bool = False) -> Tensor[dtype]:
    raise NotImplementedError("The compiler makes it a parameter.")


@internal("Return", Trait.NO_EFFECT)
def RETURN(results: Mixed[T], /, *, if_dead: Code | None = None) -> None:
    """The end of a graph. A dead result is an error of the code `if_dead`, if there is one."""
    raise NotImplementedError("The compiler makes it a return statement.")


@internal("ReadRef", Trait.INSTANT, Trait.READ_ONLY)
def READ_REF(ref: Ref[T], /) -> Tensor[T]:
    return ref.read()


@internal("LastNonzero", stateful=False)
def LAST_NONZERO(input: Tensor[T], /) -> Tensor[np.int64]:
    """The greatest element of what Where gives, whose shape does not depend on the data."""
    return find_op("Where").run(input).max(initial=-(2**63))  # type: ignore[union-attr]


def dead_result(code: Code, tensor: str) -> Error:
    return Error(code, f"The result {tensor!r} has no value: it is in a branch that was not taken.")


def make_arg(name: str, dtype: DType, *, may_be_dead: bool = False) -> Node:
    attrs = {"dtype": dtype, "may_be_dead": may_be_dead}
    return Node(name, ARG.name, attrs=attrs, schema=ARG, dtypes=(dtype,))


def make_return(
    name: str, results: Sequence[Output], targets: Sequence[str], if_dead: Code | None
) -> Node:
    attrs = {"if_dead": if_dead, "names": tuple(map(str, results))}
    return Node(name, RETURN.name, tuple(results), tuple(targets), attrs=attrs, schema=RETURN)


def make_node(
    name: str, op: str | Op, inputs: Sequence[Output], dtypes: Sequence[DType], /, **attrs: Any
) -> Node:
    """A checked node, from the dtypes of its inputs."""
    schema = find_op(op) if isinstance(op, str) else op
    assert schema is not None, op
    attrs = schema.complete(attrs, dtypes)
    outputs = flat_dtypes(schema.outputs, attrs)
    return Node(name, schema.name, tuple(inputs), attrs=attrs, schema=schema, dtypes=outputs)


def make_identity(name: str, source: Output, dtype: DType) -> Node:
    return make_node(name, "Identity", [source], [dtype])


def make_const(name: str, value: NDArray[Any]) -> Node:
    """A Const, which takes `value` over: nobody may write to it afterwards."""
    value.flags.writeable = False
    return make_node(name, "Const", [], [], value=value, dtype=value.dtype)


def is_constant(node: Node) -> bool:
    """Whether this is a Const that waits for nothing, and so can be had on any device."""
    return node.schema.name == "Const" and not node.control_inputs
