"""Stacks, which carry the tensors of a TF1 loop to its gradient."""

from typing import Any, TypeVar

import numpy as np
from attrs import Factory, define

from devices.dtypes import ANY, DType, Resource, name_of
from devices.errors import invalid
from devices.kernels import T, Tensor, Trait, kernel
from devices.kernels.operands import integer

elem_type = TypeVar("elem_type")


@define(eq=False)
class Stack(Resource):
    """A stack of tensors, made for one run. A negative `max_size` is no limit."""

    elem_type: DType
    max_size: int
    pushed: list[Any] = Factory(list)
    closed: bool = False

    def check_usable(self, dtype: DType) -> None:
        if self.closed:
            raise invalid("The stack has been closed.")
        if dtype != self.elem_type:
            raise invalid(f"The stack holds {name_of(self.elem_type)}, not {name_of(dtype)}.")


@kernel("StackV2", Trait.RUN_LOCAL, outputs="handle", stateful=True, elem_type=ANY)
def new_stack(max_size: Tensor[np.int32], /, *, elem_type: DType, stack_name: str = "") -> Stack:
    return Stack(elem_type, integer(max_size, "max_size"))


@kernel("StackPushV2", Trait.RUN_LOCAL, stateful=True, T=ANY)
def stack_push(handle: Stack, elem: Tensor[T], /, *, swap_memory: bool = False) -> Tensor[T]:
    handle.check_usable(elem.dtype)
    if len(handle.pushed) == handle.max_size:
        raise invalid(f"The stack is full: its max_size is {handle.max_size}.")
    handle.pushed.append(elem)
    return elem


@kernel("StackPopV2", Trait.RUN_LOCAL, outputs="elem", stateful=True, elem_type=ANY)
def stack_pop(handle: Stack, /, *, elem_type: DType) -> Tensor[elem_type]:
    handle.check_usable(elem_type)
    if not handle.pushed:
        raise invalid("Cannot pop from an empty stack.")
    return handle.pushed.pop()


@kernel("StackCloseV2", Trait.RUN_LOCAL, stateful=True)
def stack_close(handle: Stack, /) -> None:
    handle.pushed.clear()
    handle.closed = True
