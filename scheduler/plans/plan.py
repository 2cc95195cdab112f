"""The plan of an instantiated function."""

import os
from pathlib import Path

from attrs import frozen

from devices.errors import invalid
from scheduler.formats.files import quoted, writing
from scheduler.plans.picture import picture
from scheduler.plans.records import FunctionPlan, Move, PlacedNode, PlannedTransfer
from scheduler.plans.text import headline, lines


@frozen(repr=False)
class Plan:
    """Where each node of a function runs, and why. It prints as text, and shows as a picture."""

    devices: tuple[str, ...]  # All the runtime's devices, used or not.
    functions: tuple[FunctionPlan, ...]  # The one that was instantiated, then those that it calls.
    source: str  # The generated Python.

    @property
    def nodes(self) -> tuple[PlacedNode, ...]:
        """The nodes of all the functions."""
        return tuple(node for function in self.functions for node in function.nodes)

    @property
    def transfers(self) -> tuple[PlannedTransfer, ...]:
        """The values that go from one device to another, in all the functions."""
        return tuple(transfer for function in self.functions for transfer in function.transfers)

    @property
    def moves(self) -> tuple[Move, ...]:
        """The nodes that do not run where they ask to, in all the functions."""
        return tuple(move for function in self.functions for move in function.moves)

    @property
    def devices_used(self) -> tuple[str, ...]:
        """The devices that have at least one node."""
        used = {node.device for node in self.nodes}
        return tuple(device for device in self.devices if device in used)

    def __repr__(self) -> str:
        return f"<{headline(self)}>"

    def __str__(self) -> str:
        return "\n".join(lines(self))

    def _repr_svg_(self) -> str:
        return picture(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a .svg file, or the text to a .txt file."""
        file = Path(path)
        forms = {".svg": self._repr_svg_, ".txt": self.__str__}
        if (form := forms.get(file.suffix.lower())) is None:
            raise invalid(f"A plan is saved as .svg or .txt, and {quoted(file)} ends in neither.")
        with writing(file) as stream:
            stream.write(f"{form()}\n".encode())
