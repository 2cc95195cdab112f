"""The settings of batching, which are named as TensorFlow Serving's are."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from attrs import Attribute, field, frozen

from devices.errors import invalid


def at_least(lowest: float) -> Callable[[Any, "Attribute[Any]", Any], None]:
    """Make the validator of a number. It allows None if that is the default."""

    def check(_: Any, attribute: "Attribute[Any]", value: Any) -> None:
        is_unset = value is None and attribute.default is None
        if not is_unset and not (isinstance(value, int | float) and value >= lowest):
            raise invalid(f"{attribute.name} must be at least {lowest:g}, not {value!r:.80}.")

    return check


def _sizes(given: Sequence[int]) -> Sequence[int]:
    is_whole = isinstance(given, Sequence) and all(isinstance(size, int) for size in given)
    if not (is_whole and all(less < more for less, more in pairwise((0, *given)))):
        raise invalid(f"allowed_batch_sizes must be increasing numbers of rows, not {given!r:.80}.")
    return tuple(given)


@frozen(kw_only=True)
class Batching:
    """How to join concurrent calls, for `instantiate` and for the server.

    A batch has at most `max_batch_size` rows, and waits `batch_timeout_micros` for more calls.
    `num_batch_threads` batches of like calls may run at once. A call that would make more than
    `max_enqueued_batches` wait is refused.

    With `pad_variable_length_inputs`, calls of different lengths are joined, and the function sees
    the padding. With `allowed_batch_sizes`, a batch gets rows of filler up to the next of those.
    """

    max_batch_size: int = field(default=1000, validator=at_least(1))
    batch_timeout_micros: int = field(default=0, validator=at_least(0))
    max_enqueued_batches: int | None = field(default=None, validator=at_least(1))
    num_batch_threads: int | None = field(default=None, validator=at_least(1))
    pad_variable_length_inputs: bool = False
    allowed_batch_sizes: Sequence[int] = field(default=(), converter=_sizes)

    def __attrs_post_init__(self) -> None:
        if (sizes := self.allowed_batch_sizes) and sizes[-1] != self.max_batch_size:
            raise invalid(
                f"The last of allowed_batch_sizes must be max_batch_size, {self.max_batch_size}, "
                f"not {sizes[-1]}."
            )
