"""The one hand-off that threaded and simulated devices make.

A queue is first in, first out, so through it a recursion would open every call of one level before
any of the next. The driver therefore keeps what a call makes ready on its own device, and takes the
newest first.
"""

from scheduler.runtime.strand import Strand

OUTERMOST = 2  # The depth of the run's own function's strands, whose order may be a schedule.


def stays_with_driver(strand: Strand, current: Strand | None) -> bool:
    if current is None or strand is current:
        return False
    return strand.device is current.device and strand.depth > OUTERMOST
