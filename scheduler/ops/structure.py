"""The ops that frame a graph, which `scheduler.graph.structure` declares."""

from scheduler.graph.structure import (
    ARG,
    INSTANT,
    PLACEHOLDERS,
    RETURN,
    dead_result,
    internal,
    is_constant,
    make_arg,
    make_const,
    make_node,
    make_return,
)

__all__ = [
    "ARG",
    "INSTANT",
    "PLACEHOLDERS",
    "RETURN",
    "dead_result",
    "internal",
    "is_constant",
    "make_arg",
    "make_const",
    "make_node",
    "make_return",
]
