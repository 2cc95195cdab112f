"""Abstract values, which `scheduler.passes.shapes` defines."""

from scheduler.passes.shapes.abstract_values import AbstractValue as Fact
from scheduler.passes.shapes.abstract_values import key_of

__all__ = ["Fact", "key_of"]
