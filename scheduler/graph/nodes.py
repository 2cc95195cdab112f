"""A node, and the name of one of its outputs."""

import re
from typing import TYPE_CHECKING, NamedTuple

from attrs import field, frozen

from devices.dtypes import DType
from devices.errors import Error
from devices.kernels import Op, Trait
from devices.names import ANYWHERE, DeviceSpec
from scheduler.graph.attributes import Attrs, read_only_copy

if TYPE_CHECKING:
    from scheduler.graph.definitions import ModelDef

_TENSOR_NAME = re.compile(r"(.*):([0-9]{1,9})", re.DOTALL)


class Output(NamedTuple):
    """One tensor: a node's name, and a position among that node's outputs."""

    node: str
    slot: int = 0

    @staticmethod
    def parse(name: str) -> "Output":
        """Read `node` or `node:2`."""
        if ":" in name and (match := _TENSOR_NAME.fullmatch(name)):
            return Output(match[1], int(match[2]))
        return Output(name)

    def __str__(self) -> str:
        return f"{self.node}:{self.slot}"


class Origin(NamedTuple):
    """Where a node was written. Inlining renames a node, and leaves this alone."""

    model: "ModelDef | None"  # The node uses this model's state.
    function: str
    name: str
    source: str | None = None  # The user's file and line, for a traced node.


@frozen(eq=False)  # Attrs may hold arrays, whose == is elementwise.
class Node:
    """One operation in a graph. To change it, `evolve` a copy."""

    name: str
    op: str
    inputs: tuple[Output, ...] = ()
    control_inputs: tuple[str, ...] = ()
    device: DeviceSpec = ANYWHERE
    attrs: Attrs = field(factory=dict, converter=read_only_copy)
    colocate_with: tuple[str, ...] = ()
    # Checking fills in the rest.
    schema: Op = field(default=None, repr=False)
    dtypes: tuple[DType, ...] = ()  # One for each output.
    origin: Origin | None = field(default=None, repr=False)

    @property
    def predecessors(self) -> tuple[str, ...]:
        """The names of the nodes that must run before this one."""
        return (*[output.node for output in self.inputs], *self.control_inputs)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return tuple(Output(self.name, slot) for slot in range(len(self.dtypes)))

    def has(self, trait: Trait) -> bool:
        """Whether a checked node's op has this trait."""
        return trait in self.schema.traits

    def blamed_for(self, error: Error) -> Error:
        if self.origin is None:
            return error.at(node=self.name, op=self.op)
        _, function, name, source = self.origin
        return error.at(node=name, op=self.op, function=function, source=source)
