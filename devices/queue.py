"""A device's queue of runnable work. Synchronous: the device's task does the waiting."""

from collections import OrderedDict
from typing import Generic, TypeVar

J = TypeVar("J")


class TaskQueue(Generic[J]):
    """Two lines, each first in, first out: fresh jobs, and jobs that have used up a slice."""

    def __init__(self) -> None:
        # Ordered sets, so that a cancelled run's jobs leave in constant time.
        self.fresh: OrderedDict[J, None] = OrderedDict()
        self.spent: OrderedDict[J, None] = OrderedDict()

    def jobs(self, *, fresh: bool) -> OrderedDict[J, None]:
        return self.fresh if fresh else self.spent

    def put(self, job: J, *, fresh: bool) -> None:
        self.jobs(fresh=fresh)[job] = None

    def take(self, *, fresh: bool) -> J:
        return self.jobs(fresh=fresh).popitem(last=False)[0]

    def discard(self, job: J) -> None:
        self.fresh.pop(job, None)
        self.spent.pop(job, None)

    def __contains__(self, job: J) -> bool:
        return job in self.fresh or job in self.spent

    def __len__(self) -> int:
        return len(self.fresh) + len(self.spent)
