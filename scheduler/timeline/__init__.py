"""Traces: when each kernel ran, what waited for what, and what went between devices."""

from scheduler.timeline.events import Call, Kernel, Timeline, Transfer, Wait
from scheduler.timeline.recording import Trace, trace

__all__ = ["Call", "Kernel", "Timeline", "Trace", "Transfer", "Wait", "trace"]
