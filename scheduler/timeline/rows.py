"""Put events that overlap in time on different rows."""

import heapq
from collections.abc import Iterable
from typing import TypeVar

from scheduler.timeline.events import Call, Kernel, Wait

E = TypeVar("E", bound=Call | Kernel | Wait)


def in_rows(events: Iterable[E]) -> list[list[E]]:
    """Each event, given in order of their starts, goes in the first row that is free."""
    rows: list[list[E]] = []
    free: list[int] = []
    busy: list[tuple[float, int]] = []
    for event in events:
        while busy and busy[0][0] <= event.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(rows))
            rows.append([])
        number = heapq.heappop(free)
        rows[number].append(event)
        heapq.heappush(busy, (event.end, number))
    return rows
