"""Where a function's nodes run, and why: as data, as text and as a picture."""

from scheduler.passes.choices import Reason
from scheduler.plans.plan import FunctionPlan, Move, PlacedNode, Plan, Transfer

__all__ = ["FunctionPlan", "Move", "PlacedNode", "Plan", "Reason", "Transfer"]
