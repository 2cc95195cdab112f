"""The plan's data. A device is named as `open_runtime` takes it: `CPU:1`, or in full if remote."""

import os
from pathlib import Path

from attrs import frozen

from devices.errors import invalid
from scheduler.formats.files import quoted, writing
from scheduler.functions.values import Spec
from scheduler.passes.choices import Reason


@frozen
class PlacedNode:
    """Constants are left out, since every device has them."""

    name: str
    op: str
    device: str
    reason: Reason
    inputs: tuple[str, ...]  # The nodes whose values it reads.
    control_inputs: tuple[str, ...]


@frozen
class Transfer:
    """One value, on its way to all its readers on another device."""

    node: str
    slot: int | None  # None if all that is sent is that the node has run.
    source: str
    target: str
    spec: Spec | None
    size: int | None  # In bytes, if that is known before the call.

    @property
    def tensor(self) -> str:
        """As TensorFlow writes it."""
        return f"^{self.node}" if self.slot is None else f"{self.node}:{self.slot}"


@frozen
class Move:
    """A node that does not run where it asks to."""

    node: str
    asked_for: str
    device: str
    reason: Reason


@frozen
class FunctionPlan:
    """One that is called from several devices has a plan for each."""

    name: str
    caller: str
    nodes: tuple[PlacedNode, ...]  # Each after those that it needs.
    transfers: tuple[Transfer, ...]
    moves: tuple[Move, ...]


@frozen(repr=False)
class Plan:
    devices: tuple[str, ...]  # The runtime's, used or not.
    functions: tuple[FunctionPlan, ...]  # The one that was instantiated, then those that it calls.
    source: str  # The generated Python.

    @property
    def nodes(self) -> tuple[PlacedNode, ...]:
        return tuple(node for function in self.functions for node in function.nodes)

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        return tuple(transfer for function in self.functions for transfer in function.transfers)

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(move for function in self.functions for move in function.moves)

    @property
    def devices_used(self) -> tuple[str, ...]:
        used = {node.device for node in self.nodes}
        return tuple(device for device in self.devices if device in used)

    def __repr__(self) -> str:
        from scheduler.plans.text import headline

        return f"<{headline(self)}>"

    def __str__(self) -> str:
        from scheduler.plans.text import lines

        return "\n".join(lines(self))

    def _repr_svg_(self) -> str:
        from scheduler.plans.picture import picture

        return picture(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a .svg file, or the text to a .txt file."""
        file = Path(path)
        forms = {".svg": self._repr_svg_, ".txt": self.__str__}
        if (form := forms.get(file.suffix.lower())) is None:
            raise invalid(f"A plan is saved as .svg or .txt, and {quoted(file)} ends in neither.")
        with writing(file) as stream:
            stream.write(f"{form()}\n".encode())
