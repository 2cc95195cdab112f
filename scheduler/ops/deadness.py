"""TensorFlow 1's control flow, in which the outputs of an untaken branch are dead."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devices.dtypes import DType
from devices.errors import invalid
from devices.kernels import Many, Mixed, N, Ref, T, Tensor, Trait, Waits, kernel
from devices.kernels.type_attrs import Tout
from rendezvous import DEAD
from scheduler.graph.structure import internal
from scheduler.ops.calls import Callee
from scheduler.ops.protocol import RunContext

ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
NEXT_ITERATIONS = frozenset({"NextIteration", "RefNextIteration"})
MERGES = frozenset({"Merge", "RefMerge"})
SWITCHES = frozenset({"Switch", "RefSwitch"})
RECVS = frozenset({"Recv", "_Recv", "_HostRecv"})
SENDS = frozenset({"Send", "_Send", "_HostSend"})


@kernel("Switch", Trait.INSTANT, outputs="output_false output_true")
def switch(data: Tensor[T], pred: Tensor[np.bool_], /) -> tuple[Tensor[T], Tensor[T]]:
    if pred.ndim:
        raise invalid(f"The predicate must be a scalar, but has shape {list(pred.shape)}.")
    return (DEAD, data) if pred else (data, DEAD)


@kernel("Merge", Trait.INSTANT, outputs="output value_index")
def merge(inputs: Many[N, T], /) -> tuple[Tensor[T], Tensor[np.int32]]:
    for index, value in enumerate(inputs):
        if value is not DEAD:
            return value, np.int32(index)
    return DEAD, DEAD


@kernel("ControlTrigger", Trait.INSTANT)
def control_trigger() -> None:
    pass


@kernel("LoopCond", Trait.INSTANT)
def loop_cond(input: Tensor[np.bool_], /) -> Tensor[np.bool_]:
    return input


@kernel("Enter", Trait.INSTANT)
def enter(
    data: Tensor[T], /, *, frame_name: str, is_constant: bool = False, parallel_iterations: int = 10
) -> Tensor[T]:
    return data


@kernel("Exit", Trait.INSTANT)
@kernel("NextIteration", Trait.INSTANT)
def leave_iteration(data: Tensor[T], /) -> Tensor[T]:
    return data


@kernel("RefSwitch", outputs="output_false output_true", run=switch)
def ref_switch(data: Ref[T], pred: Tensor[np.bool_], /) -> tuple[Ref[T], Ref[T]]:
    return switch(data, pred)


@kernel("RefMerge", outputs="output value_index", run=merge)
def ref_merge(inputs: Many[N, Ref[T]], /) -> tuple[Ref[T], Tensor[np.int32]]:
    return merge(inputs)


@kernel("RefEnter")
def ref_enter(
    data: Ref[T], /, *, frame_name: str, is_constant: bool = False, parallel_iterations: int = 10
) -> Ref[T]:
    return data


@kernel("RefExit")
@kernel("RefNextIteration")
def ref_leave_iteration(data: Ref[T], /) -> Ref[T]:
    return data


@internal("Frame", Trait.LOOP, Trait.NO_EFFECT)
def FRAME(
    entering: Mixed[T],
    /,
    *,
    run: RunContext,
    iteration: Callee,
    is_constant: tuple[bool, ...],
    carried: int,
    Tout: tuple[DType, ...],
) -> Waits[Mixed[Tout]]:
    """A loop. `iteration` maps (NextIterations, Enters) to (NextIterations, Exits).

    As in TensorFlow, the loop ends when no NextIteration is live, and an Exit keeps its live value.
    """
    later = [value if keep else DEAD for value, keep in zip(entering, is_constant, strict=True)]
    nexts: Sequence[Any] = [DEAD] * carried
    exits = [DEAD] * len(Tout)
    while True:
        outputs = yield from iteration(run, *nexts, *entering)
        nexts, entering = outputs[:carried], later
        for index, value in enumerate(outputs[carried:]):
            if value is not DEAD:
                exits[index] = value
        if all(value is DEAD for value in nexts):
            return exits
        if run.clock() > run.slice_end:
            yield
