"""Each run's place in the devices' queues, and the forecasts from which it is decided.

If calls took equal turns, a burst of them would advance together and expire together. So a call
that needs more than a slice stands in line by its age, with three exceptions:

- A *late* run, which would only start in time to be cancelled, goes to the back of the line.
- An *overdue* run has taken far longer than calls of its kind do, and may be endless. It takes
  turns with other overdue runs, and holds up nobody.
- Now and then a new call of a slow function is tried as fresh work, in case this one is short.

Devices' threads update a forecast without a lock, since a lost update only makes it less exact.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import trio

from devices.dtypes import STRING
from devices.queue import OVERDUE
from devices.sizes import size_in_bytes
from devices.timeslice import JOB_OVERHEAD
from scheduler.compiler.program import Program

SLICES_OF_GRACE = 250  # No run is overdue sooner, unless those just before it were.
OVERDUE_FACTOR = 4
LONG_CALLS_IN_A_ROW = 2  # After these, the next call is expected to need more than a slice too.
TRIAL_FACTOR = 24  # Trials take at most one part in this many of the time.
HEADROOM = 1.5  # Times vary, and other lines take their share.
COLD_CALLS = 2  # One of these may pay for what is done only once, so the quickest counts.
SMOOTHING = 0.25  # The weight of the latest call in a forecast.

_places = itertools.count()


class Forecast:
    """What recent calls say of the next, for one function and one size of its arguments."""

    seconds = 0.0  # Of the devices' time.
    calls = 0  # That have answered.
    long_calls = 0  # How many in a row have needed more than a slice.
    overdue_calls = 0  # Likewise.
    first_slice = 0.0  # A slice ends only between kernels, so a trial may cost more than one.
    last_trial = last_cancellation = -math.inf
    patience = math.inf  # The age of the last call that was cancelled.
    runs_before_speculating = 1  # See `speculation`.


class Ticket:
    """One run's place in line. It is made in the caller's task, whose deadline it reads."""

    used = 0.0  # The devices' time that it has had, since it last gave its caller anything.
    is_overdue = is_late = False
    _stages: frozenset[Hashable] = frozenset()  # Those at which it has had a turn.

    def __init__(self, program: Program, args: Sequence[Any], slice_length: float) -> None:
        self.forecast = forecast_for(program, args)
        self._slice, self._may_be_endless = slice_length, program.may_be_endless
        self._now = trio.lowlevel.current_clock().current_time
        self._deadline, self._arrival = trio.current_effective_deadline(), self._now()
        self.place = self.fresh_place = next(_places)
        trial = max(self.forecast.first_slice, slice_length)
        self._is_trial = self._arrival >= self.forecast.last_trial + TRIAL_FACTOR * trial
        if self._is_trial:
            self.forecast.last_trial = self._arrival

    @property
    def line(self) -> Hashable:
        return OVERDUE if self.is_overdue else self.forecast

    @property
    def seconds(self) -> float:
        return max(self.forecast.seconds, self.used)

    @property
    def seconds_left(self) -> float:
        """The time that it is expected to take ahead of a new call."""
        is_aside = self.is_overdue or self.is_late
        return 0.0 if is_aside else max(self.forecast.seconds - self.used, 0.0)

    @property
    def may_be_fresh(self) -> bool:
        """Whether it may go ahead of the line. An overdue run may, for a slice after each wait."""
        is_expected_short = self._is_trial or self.forecast.long_calls < LONG_CALLS_IN_A_ROW
        return self.is_overdue or (self.used < self._slice and is_expected_short)

    def wake(self) -> None:
        self.fresh_place = next(_places)

    def charge(self, seconds: float) -> None:
        forecast, before = self.forecast, self.used
        self.used += seconds
        if before < self._slice <= self.used:
            forecast.long_calls += 1
            forecast.first_slice = self.used
        if not self.is_overdue and self._may_be_endless and self.used > self._allowance():
            self.is_overdue = True
            forecast.overdue_calls += 1
        if self.is_overdue:
            self.place = next(_places)

    def _allowance(self) -> float:
        grace = math.ldexp(SLICES_OF_GRACE, -self.forecast.overdue_calls)
        return max(max(grace, 1) * self._slice, OVERDUE_FACTOR * self.forecast.seconds)

    def has_just_expired(self) -> bool:
        """Whether its deadline has passed. It says so once, as the caller may have moved that."""
        if has_expired := self._deadline < math.inf and self._now() >= self._deadline:
            self._deadline = math.inf
        return has_expired

    def steps_back(self, stage: Hashable, *, may_guess: bool = False) -> bool:
        """Go to the back of the line if the run is late, at its first turn at each stage.

        Only the devices may guess a deadline, since slots and steps are promised their order.
        """
        if stage in self._stages:
            return False
        self._stages |= {stage}
        forecast, now = self.forecast, self._now()
        patience, margin = self._deadline - self._arrival, self.seconds_left
        if forecast.last_cancellation > self._arrival:
            # Calls are expiring in line. Under asyncio, that is all that is known of deadlines.
            if patience == math.inf and may_guess:
                patience = forecast.patience
            share_left = margin / forecast.seconds if forecast.seconds else 1
            margin = max(HEADROOM * margin, share_left * patience / 4)
        self.is_late = 0 < self._arrival + patience - now < min(margin, patience / 2)
        if self.is_late:
            self.place = self.fresh_place = next(_places)
        return self.is_late

    def finish(self) -> None:
        """Learn from a call that has answered. If its run goes on, that counts as a new call."""
        forecast, seconds = self.forecast, self.used + min(JOB_OVERHEAD, self.used)
        if forecast.calls < COLD_CALLS:
            forecast.seconds = min(forecast.seconds or seconds, seconds)
        else:
            forecast.seconds += SMOOTHING * (seconds - forecast.seconds)
        forecast.calls += 1
        forecast.overdue_calls = 0
        if self.used < self._slice:
            forecast.long_calls = 0
        self.used, self.is_overdue = 0.0, False
        self.place = self.fresh_place = next(_places)

    def cancel(self) -> None:
        now = self.forecast.last_cancellation = self._now()
        self.forecast.patience = now - self._arrival


def forecast_for(program: Program, args: Sequence[Any]) -> Forecast:
    """Calls share a forecast if their arguments are within about four times each other's size."""
    size = 0
    for arg in args:
        size += getattr(arg, "size", 1)
        if type(arg) is np.ndarray and arg.dtype is STRING:
            size += size_in_bytes(arg)
    size_class = size.bit_length() // 2
    forecast: Forecast | None = program.forecasts.get(size_class)
    if forecast is None:
        forecast = program.forecasts[size_class] = Forecast()
    return forecast
