"""Run your own async code in virtual time, under a seed that picks the task order and faults."""

from scheduler.testing.faults import Fault, cancellable
from scheduler.testing.running import Outcome, explore, run

__all__ = ["Fault", "Outcome", "cancellable", "explore", "run"]
