"""TensorFlow's device names: full, partial, legacy and local."""

import re
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

from attrs import evolve, frozen

from devices.errors import invalid

_WORD = "[A-Za-z][A-Za-z0-9_]*"
_NUMBER = "[0-9]{1,10}"
_PART = re.compile(
    rf"/job:(?P<job>{_WORD}|\*)"
    rf"|/replica:(?P<replica>{_NUMBER}|\*)"
    rf"|/task:(?P<task>{_NUMBER}|\*)"
    rf"|/device:(?P<type>{_WORD}|\*)(?::(?P<id>{_NUMBER}|\*))?"
    rf"|/(?P<legacy_type>cpu|CPU|gpu|GPU):(?P<legacy_id>{_NUMBER}|\*)"
)
_LOCAL = re.compile(rf"({_WORD}):({_NUMBER})")


@frozen(cache_hash=True)
class DeviceSpec:
    """A device's name, or a constraint on one: a field that is `None` matches anything."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    id: int | None = None

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(name: str) -> "DeviceSpec":
        """Read a full, partial or legacy name, such as `/job:a/task:1` or `/cpu:0`."""
        fields: dict[str, Any] = {}
        position = 1 if name == "/" else 0
        while position < len(name):
            if not (part := _PART.match(name, position)):
                raise invalid(
                    f"{name!r} is not a device name. "
                    "Write one such as '/device:CPU:0' or '/job:a/task:1/device:GPU:0'."
                )
            for field, text in part.groupdict().items():
                if text is not None:
                    text = text.upper() if field == "legacy_type" else text
                    value = None if text == "*" else int(text) if text.isdigit() else text
                    fields[field.removeprefix("legacy_")] = value
            if part["type"] and not part["id"]:
                fields["id"] = None
            position = part.end()
        return DeviceSpec(**fields)

    @staticmethod
    def parse_any(name: str) -> "DeviceSpec":
        """Read a name as `parse` does, or a local one such as `CPU:1`."""
        if not isinstance(name, str):
            raise invalid(f"A device name is a string such as 'CPU:0', not {name!r}.")
        if local := _LOCAL.fullmatch(name):
            return DeviceSpec(type=local[1], id=int(local[2]))
        return DeviceSpec.parse(name)

    def filled_from(self, base: "DeviceSpec") -> "DeviceSpec":
        """Take each unset field from `base`. This is how a target resolves against its caller."""
        if not self or not base:
            return self or base
        pairs = zip(_values(self), _values(base), strict=True)
        return DeviceSpec(*(theirs if ours is None else ours for ours, theirs in pairs))

    def merged(self, other: "DeviceSpec", *, soft: bool = False) -> "DeviceSpec":
        """Unite two constraints. A soft merge forgets a type or id on which they clash."""
        clashes = self.clashes(other)
        if clashes - {"type", "id"} or (clashes and not soft):
            raise invalid(f"No device can be both {self} and {other}.")
        united = self.filled_from(other)
        if "type" in clashes:
            return evolve(united, type=None, id=None)
        return evolve(united, id=None) if clashes else united

    def clashes(self, other: "DeviceSpec") -> set[str]:
        """The fields that both set, to different values."""
        fields = zip(_FIELDS, _values(self), _values(other), strict=True)
        return {name for name, a, b in fields if a is not None and b is not None and a != b}

    def admits(self, other: "DeviceSpec") -> bool:
        """Whether `other` sets every field that this does, to the same value."""
        pairs = zip(_values(self), _values(other), strict=True)
        return all(ours is None or ours == theirs for ours, theirs in pairs)

    @property
    def local_name(self) -> str:
        return f"{self.type}:{self.id}"

    @property
    def short_name(self) -> str:
        """A full name, without the task if that is the usual one."""
        is_local = (self.job, self.replica, self.task) == (LOCALHOST.job, 0, 0)
        return self.local_name if is_local else str(self)

    @property
    def aliases(self) -> tuple[str, ...]:
        """The spellings under which TensorFlow looks up the device with this full name."""
        legacy = f"{evolve(self, type=None)}/{self.local_name.lower()}"
        return (str(self), legacy, f"/device:{self.local_name}", self.local_name)

    def __bool__(self) -> bool:
        return self is not ANYWHERE and self != ANYWHERE

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        address = {"job": self.job, "replica": self.replica, "task": self.task}
        text = "".join(f"/{name}:{value}" for name, value in address.items() if value is not None)
        if self.type is None:
            return text
        return f"{text}/device:{self.type}:{'*' if self.id is None else self.id}"


_FIELDS = ("job", "replica", "task", "type", "id")
_values = attrgetter(*_FIELDS)
ANYWHERE = DeviceSpec()
LOCALHOST = DeviceSpec("localhost", 0, 0, "CPU", 0)
