"""The settings of batching, which are named as TensorFlow Serving's are."""

from collections.abc import Callable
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


@frozen(kw_only=True)
class Batching:
    """How to join concurrent calls, for `instantiate` and for the server.

    A batch has at most `max_batch_size` rows, and waits `batch_timeout_micros` for more calls.
    `num_batch_threads` batches of like calls may run at once. A call that would make more than
    `max_enqueued_batches` wait is refused.
    """

    max_batch_size: int = field(default=1000, validator=at_least(1))
    batch_timeout_micros: int = field(default=0, validator=at_least(0))
    max_enqueued_batches: int | None = field(default=None, validator=at_least(1))
    num_batch_threads: int | None = field(default=None, validator=at_least(1))
