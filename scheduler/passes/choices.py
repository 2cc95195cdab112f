"""What placing a graph leaves behind, so that a plan can say why each node is where it is."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from attrs import field, frozen

from devices.names import DeviceSpec
from devices.shapes import Shape
from scheduler.graph.graph import Graph


class Reason(StrEnum):
    """Why a node is on its device."""

    RESOURCE = "resource"
    COLOCATION = "colocation"
    PLACEMENT = "placement function"
    AUTO = "auto"
    ASKED = "asked for"
    FOLLOWS = "follows its input"
    DEFAULT = "default"
    NO_SUCH_DEVICE = "no such device"  # It is on the device nearest to its request.
    OFF_GPU = "moved off a GPU"


@frozen(eq=False)
class Choices:
    """The tables that placing makes anyway, by nodes' names."""

    caller: DeviceSpec
    shapes: Sequence[Shape]  # Those declared for the arguments.
    devices: Mapping[str, DeviceSpec]
    reasons: Mapping[str, Reason]
    requests: Mapping[str, DeviceSpec]


@frozen(eq=False)
class PlacedGraph(Graph):
    choices: Choices = field(kw_only=True)
