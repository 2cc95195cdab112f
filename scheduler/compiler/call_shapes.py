"""What a plan of native code may know of a call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from devices.dtypes import INDICES

MAX_STEERING_SIZE = 16  # Of an argument whose elements are sizes.


class CallShapes(NamedTuple):
    """All that a plan may depend on. It holds no tensor, since planning may outlast the call."""

    shapes: Sequence[tuple[int, ...]]
    elements: Sequence[Sequence[Any]]  # Those of each short argument of integers.

    @staticmethod
    def of(args: Sequence[Any]) -> "CallShapes":
        elements = [arg.ravel().tolist() if may_steer(arg) else () for arg in args]
        return CallShapes([arg.shape for arg in args], elements)

    def find(self, place: tuple[Callable[..., Any], int, int]) -> Any:
        """Look a size up. `place` names one of the two methods below, with its arguments."""
        method, position, index = place
        return method(self, position, index)

    def size(self, position: int, axis: int) -> int:
        return self.shapes[position][axis]

    def element(self, position: int, index: int) -> Any:
        """Give an integer of an argument, or zero if there is none, in which case a guard fails."""
        elements = self.elements[position]
        return elements[index] if index < len(elements) else 0


def may_steer(arg: Any) -> bool:
    is_an_array = isinstance(arg, np.ndarray | np.generic)
    return is_an_array and arg.dtype in INDICES and arg.size <= MAX_STEERING_SIZE
