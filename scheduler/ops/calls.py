"""Ops that call functions: plainly, on another device, on a condition, or in a loop."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from devices.dtypes import STRING, DType
from devices.errors import invalid
from devices.kernels import Mixed, T, Tensor, Trait, Waits, kernel
from devices.kernels.type_attrs import Tin, Tout
from devices.shapes import Shape
from scheduler.graph.attributes import FunctionRef
from scheduler.graph.graph import Body
from scheduler.graph.nodes import Node
from scheduler.graph.structure import internal
from scheduler.ops.protocol import RunContext

Tcaptured = TypeVar("Tcaptured")
Tcond = TypeVar("Tcond")

# A checked node's attr is a Body. Its kernel is given that body compiled: (run, *args) -> results.
if TYPE_CHECKING:
    Callee: TypeAlias = Callable[..., Waits[Sequence[Any]]]
else:
    Callee = Body

BATCH_FUNCTION = "BatchFunction"
PARTITIONED_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
WHILES = frozenset({"While", "StatelessWhile"})


@internal("Call", Trait.NO_EFFECT)
def CALL_BY_NAME(
    args: Mixed[Tin], /, *, run: RunContext, f: Callee, Tout: tuple[DType, ...]
) -> Waits[Mixed[Tout]]:
    return (yield from f(run, *args))


@kernel("PartitionedCall")
@kernel("StatefulPartitionedCall", Trait.NO_EFFECT, stateful=True)
def partitioned_call(
    args: Mixed[Tin],
    /,
    *,
    run: RunContext,
    f: Callee,
    Tout: tuple[DType, ...],
    config: bytes = b"",
    config_proto: bytes = b"",
    executor_type: bytes = b"",
) -> Waits[Mixed[Tout]]:
    return (yield from f(run, *args))


@kernel(BATCH_FUNCTION, outputs="out_tensors")
def batch_function(
    in_tensors: Mixed[Tin],
    captured_tensors: Mixed[Tcaptured],
    /,
    *,
    f: FunctionRef,
    Tout: tuple[DType, ...],
) -> Mixed[Tout]:
    """A plain call. TensorFlow's other attrs only say how calls are gathered, and are dropped."""
    raise NotImplementedError("Checking makes it a call.")


@kernel("RemoteCall", stateful=True)
def remote_call(
    target: Tensor[bytes],
    args: Mixed[Tin],
    /,
    *,
    run: RunContext,
    f: Callee,
    Tout: tuple[DType, ...],
) -> Waits[Mixed[Tout]]:
    """Call `f` on the target device. It is compiled for that device, and so takes it first."""
    if target.ndim:
        raise invalid(f"The target must be one string, but has shape {list(target.shape)}.")
    return (yield from f(run, target.item().decode(errors="replace"), *args))


@kernel("StatelessIf")
@kernel("If", Trait.NO_EFFECT, stateful=True)
def if_(
    cond: Tensor[Tcond],
    input: Mixed[Tin],
    /,
    *,
    run: RunContext,
    then_branch: Callee,
    else_branch: Callee,
    Tout: tuple[DType, ...],
    output_shapes: tuple[Shape, ...] = (),
    _lower_using_switch_merge: bool = False,
) -> Waits[Mixed[Tout]]:
    branch = then_branch if is_true(cond, _lower_using_switch_merge) else else_branch
    return (yield from branch(run, *input))


@kernel("StatelessCase")
@kernel("Case", Trait.NO_EFFECT, stateful=True)
def case(
    branch_index: Tensor[np.int32],
    input: Mixed[Tin],
    /,
    *,
    run: RunContext,
    branches: tuple[Callee, ...],
    Tout: tuple[DType, ...],
    output_shapes: tuple[Shape, ...] = (),
) -> Waits[Mixed[Tout]]:
    if branch_index.ndim:
        raise invalid(f"The index must be a scalar, but has shape {list(branch_index.shape)}.")
    branch = branches[branch_index if 0 <= branch_index < len(branches) else -1]
    return (yield from branch(run, *input))


@kernel("StatelessWhile", Trait.LOOP)
@kernel("While", Trait.LOOP, Trait.NO_EFFECT, stateful=True)
def while_(
    input: Mixed[T],
    /,
    *,
    run: RunContext,
    cond: Callee,
    body: Callee,
    output_shapes: tuple[Shape, ...] = (),
    parallel_iterations: int = 10,
    _lower_using_switch_merge: bool = False,
) -> Waits[Mixed[T]]:
    while True:
        (go_on,) = yield from cond(run, *input)
        if not is_true(go_on, _lower_using_switch_merge):
            return input
        if run.clock() > run.slice_end:
            yield
        input = yield from body(run, *input)
        if run.clock() > run.slice_end:
            yield


def polling(callee: Callee, has_a_flag: bool, progress: Sequence[int]) -> Callee:
    """Wrap a callee for one execution of a loop that polls, as `passes.polling` describes."""
    before: Sequence[Any] = ()

    def call(run: RunContext, *args: Any) -> Waits[Sequence[Any]]:
        nonlocal before
        earlier, before = before, [args[position] for position in progress]
        is_stalled = bool(earlier) and all(map(_may_be_equal, earlier, before))
        yield from run.poll(has_a_flag or is_stalled)
        return (yield from callee(run, *args))

    return call


def _may_be_equal(first: Any, second: Any) -> bool:
    """Whether a value may be unchanged. So may any that can't be compared, such as a list."""
    if not all(isinstance(value, np.ndarray | np.generic) for value in (first, second)):
        return isinstance(first, np.ndarray | np.generic) is isinstance(
            second, np.ndarray | np.generic
        )
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")


@kernel("ToBool", shaped_by="")
def to_bool(input: Tensor[T], /) -> Tensor[np.bool_]:
    return np.bool_(is_true(input))


def is_true(condition: Any, is_lowered: bool = False) -> bool:
    """TensorFlow's truth: a scalar is true unless zero or empty, any other if it has elements.

    But an If or a While that it lowers becomes Switches, which take only a scalar.
    """
    if type(condition) is np.bool_:
        return bool(condition)
    if condition.ndim:
        if is_lowered:
            raise invalid(f"The condition must be a scalar, but has shape {list(condition.shape)}.")
        return bool(condition.size)
    return bool(condition.item() if condition.dtype == STRING else condition)


def spans_devices(node: Node) -> bool:
    """Whether a call obeys its callee's `device` fields. If not, the callee runs where it does."""
    if node.op in PARTITIONED_CALLS or node.op == BATCH_FUNCTION:
        return True
    return node.attrs.get("_lower_using_switch_merge") is True


def is_plain_call(node: Node) -> bool:
    return node.schema is CALL_BY_NAME or node.schema.name in PARTITIONED_CALLS
