"""The one exception that Trioflow raises, with TensorFlow's status codes."""

from enum import Enum
from typing import Any


class Code(Enum):
    """Why something failed. Names and numbers are TensorFlow's, which are gRPC's."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15


class Error(Exception):
    """A failure: what happened and, where they are known, at which node, function and device."""

    def __init__(
        self,
        code: Code,
        message: str,
        *,
        node: str | None = None,
        op: str | None = None,
        function: str | None = None,
        device: str | None = None,
        source: str | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.node = node
        self.op = op
        self.function = function
        self.device = device
        self.source = source

    def at(self, **place: Any) -> "Error":
        """The same failure with its place filled in. What is already known stands."""
        fields = ("node", "op", "function", "device", "source")
        known = {name: getattr(self, name) for name in fields if getattr(self, name)}
        return Error(self.code, self.message, **(place | known))

    def __str__(self) -> str:
        # Names come from model files, so they are quoted: one can't pass for a line of a log.
        place = [
            self.node and f"node {self.node!r}",
            self.op and f"op {self.op!r}",
            self.function and f"in function {self.function!r}",
            self.device and f"on {self.device}",
            self.source and f"from {self.source}",
        ]
        where = ", ".join(filter(None, place))
        return f"{self.message} [{where}]" if where else self.message


def invalid(message: str) -> Error:
    """Make an INVALID_ARGUMENT error."""
    return Error(Code.INVALID_ARGUMENT, message)


def missing_extra(needer: str, extra: str, missing: ModuleNotFoundError) -> Error:
    """Make the error for an extra that is not installed. `needer` is like "A cluster needs"."""
    return Error(
        Code.FAILED_PRECONDITION,
        f'{needer} the package {missing.name!r}. Install it with: pip install ".[{extra}]"',
    )
