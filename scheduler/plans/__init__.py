"""Where a function's nodes run, and why: as data, as text and as a picture."""

from scheduler.passes.choices import Reason
from scheduler.plans.plan import Plan
from scheduler.plans.records import FunctionPlan, Move, PlacedNode, PlannedTransfer

__all__ = ["FunctionPlan", "Move", "PlacedNode", "Plan", "PlannedTransfer", "Reason"]
