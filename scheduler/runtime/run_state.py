"""The states of a run. `Run._decide`, `Run._report` and `Run._cancel` make every transition.

    RUNNING ──decide──> ENDING ──report──> ENDED
       │                  │
       └──────cancel──────┴──────────────> CANCELLED

The first result or failure *decides* how the run ends, and any later one is ignored. On the event
loop it is reported to the caller at once. A device's thread has to pass that to the loop, and the
caller may be cancelled meanwhile. Strands start, send and receive only while the run is RUNNING.
"""

from enum import Enum, auto


class RunState(Enum):
    RUNNING = auto()
    ENDING = auto()
    ENDED = auto()
    CANCELLED = auto()


RUNNING, ENDING, ENDED, CANCELLED = RunState  # A global is quicker to read than a member.
