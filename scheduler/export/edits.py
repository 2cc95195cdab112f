"""Small edits to checked nodes, which the steps of an export share."""

import re
from collections.abc import Iterable, Set

from attrs import evolve

from devices.errors import Code, Error
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node
from scheduler.graph.structure import make_node

_ILLEGAL = re.compile(r"[^A-Za-z0-9_./-]+")
_ILLEGAL_START = re.compile(r"^(?![A-Za-z0-9.])")


def legal(name: str) -> str:
    """A name like this one that TensorFlow allows a node to have."""
    return _ILLEGAL_START.sub("x", _ILLEGAL.sub("_", name))


def when_done(names: Iterable[str], dead: Set[str], namer: Namer) -> Node:
    """A node that follows these, and is live even if one of them is dead."""
    after = tuple(dict.fromkeys(names))
    op = "NoOp" if dead.isdisjoint(after) else "ControlTrigger"
    return evolve(make_node(namer.fresh("done"), op, [], []), control_inputs=after)


def refusal(node: Node, message: str) -> Error:
    return node.blamed_for(Error(Code.UNIMPLEMENTED, message))
