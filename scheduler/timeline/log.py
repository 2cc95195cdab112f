"""Keep a trace's first events, and sums over all of them."""

from collections.abc import Mapping
from copy import copy, deepcopy
from itertools import starmap
from operator import attrgetter
from typing import Any, TypeVar, get_args

from attrs import define, field

from scheduler.timeline.events import (
    Call,
    Kernel,
    Summary,
    Timeline,
    Total,
    Traffic,
    Transfer,
    Wait,
)

Event = Call | Kernel | Wait | Transfer
E = TypeVar("E", bound=Event)


@define
class _Sums:
    """The totals of a trace. Each field maps a name to a count and an amount."""

    calls: dict[str, list[Any]] = field(factory=dict)
    ops: dict[str, list[Any]] = field(factory=dict)
    devices: dict[str, list[Any]] = field(factory=dict)
    waits: dict[str, list[Any]] = field(factory=dict)
    traffic: dict[tuple[str, str], list[Any]] = field(factory=dict)


class Log:
    """The events of a trace, as they end. Past the limit, only those under way then are kept."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = 0
        # Plain tuples, which the garbage collector soon leaves alone. Its pauses would show.
        self._events: dict[type, list[tuple[Any, ...]]] = {kind: [] for kind in get_args(Event)}
        self._sums = _Sums()
        self._cut_at: float | None = None
        self.latest = 0.0

    def add(self, event: Event, *, times: int = 1) -> None:
        """`times` is 0 for the later parts of a kernel that has already been counted."""
        sums, seconds = self._sums, event.end - event.start
        if isinstance(event, Kernel):
            _count(sums.ops, event.op, times, seconds)
            _count(sums.devices, event.device, times, seconds)
        elif isinstance(event, Wait):
            _count(sums.waits, event.reason, times, seconds)
        elif isinstance(event, Transfer):
            _count(sums.traffic, (event.source, event.target), times, event.size)
        else:
            _count(sums.calls, event.outcome, times, seconds)
        if self._cut_at is None and self._kept >= self._limit:
            self._cut_at = self.latest
        if self._cut_at is None or event.start < self._cut_at:
            self._events[type(event)].append(tuple(event))
            self._kept += 1
        if event.end > self.latest:
            self.latest = event.end

    def copy(self) -> "Log":
        twin = copy(self)
        twin._events = {kind: events.copy() for kind, events in self._events.items()}
        twin._sums = deepcopy(self._sums)
        return twin

    def timeline(self, *, is_virtual: bool) -> Timeline:
        sums = self._sums
        traffic = [Traffic(*ends, *amounts) for ends, amounts in sums.traffic.items()]
        summary = Summary(
            _totals(sums.calls),
            _totals(sums.ops),
            _totals(sums.devices),
            _totals(sums.waits),
            tuple(sorted(traffic, key=attrgetter("size"), reverse=True)),
            self.latest,
        )
        waits = self._in_order(Wait)
        devices = {*sums.devices, *(wait.device for wait in waits)}.union(*sums.traffic)
        return Timeline(
            tuple(sorted(devices, key=lambda name: (len(name), name))),  # CPU:9, then CPU:10.
            self._in_order(Call),
            self._in_order(Kernel),
            waits,
            self._in_order(Transfer),
            summary,
            self._cut_at,
            is_virtual,
        )

    def _in_order(self, kind: type[E]) -> tuple[E, ...]:
        return tuple(sorted(starmap(kind, self._events[kind]), key=attrgetter("start")))


def _count(sums: dict[Any, list[Any]], name: Any, times: int, amount: float) -> None:
    if (so_far := sums.get(name)) is None:
        sums[name] = [times, amount]
    else:
        so_far[0] += times
        so_far[1] += amount


def _totals(sums: Mapping[str, list[Any]]) -> tuple[Total, ...]:
    totals = (Total(name, *amounts) for name, amounts in sums.items())
    return tuple(sorted(totals, key=attrgetter("seconds"), reverse=True))
