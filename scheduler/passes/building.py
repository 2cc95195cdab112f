"""The graph builder, which `scheduler.graph.builder` defines."""

from scheduler.graph.builder import GraphBuilder

__all__ = ["GraphBuilder"]
