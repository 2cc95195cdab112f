"""One seed's run of the user's function, and a search over many seeds."""

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any, Literal
from unittest.mock import patch

import trio
from attrs import frozen
from trio.testing import MockClock, active_thread_count

from devices.costs import checked_seconds
from devices.errors import Code, Error, invalid
from devices.simulated import substitute_device
from scheduler.functions.function import Function
from scheduler.testing.faults import Fault, Saboteur, cancellable, is_injected

Scenario = Callable[..., Awaitable[Any]]
Ending = Literal["returned", "failed", "cancelled"]

PATIENCE = 1e7  # Virtual seconds, or some four months.


@frozen(eq=False)  # The value may hold arrays.
class Outcome:
    """How a scenario ended under one seed."""

    seed: int
    ending: Ending  # Unless it returned, an injected fault went uncaught.
    value: Any
    seconds: float
    faults: tuple[Fault, ...]


def run(
    scenario: Scenario,
    /,
    *args: Any,
    seed: int = 0,
    delays: bool = True,
    failures: bool = True,
    cancellations: bool = True,
    patience: float = PATIENCE,
) -> Outcome:
    """Run `await scenario(*args)`. Every runtime that it opens has simulated devices.

    Whatever it raises, but for an injected fault, is raised with a note that gives the seed.
    """
    if isinstance(scenario, Function):
        raise invalid("testing.run() takes an async function that opens a runtime and makes calls.")
    if not isinstance(seed, int):
        raise invalid(f"A seed is a whole number, not {seed!r:.80}.")
    patience = checked_seconds("patience", patience)
    # As numbers, the seeds -1 and 1 would be the same.
    random, clock = Random(str(seed)), MockClock(autojump_threshold=0)
    saboteur = Saboteur(random, delays, failures, cancellations)

    async def main() -> tuple[Ending, Any]:
        substitute_device.set(saboteur.substitute)
        with trio.move_on_after(patience) as limit, cancellable():
            try:
                return "returned", await scenario(*args)
            except BaseException as waiting:  # Its traceback shows where.
                if limit.cancel_called:
                    never = f"It has not ended after {patience:g} s of virtual time."
                    raise Error(Code.DEADLINE_EXCEEDED, never) from waiting
                raise
        return "cancelled", None

    try:
        with _task_order(Random(random.random())):
            ending, value = trio.run(main, clock=clock, instruments=[_WaitForThreads(clock)])
    except Exception as failure:
        if not is_injected(failure):
            failure.add_note(f"Replay with seed={seed}. Faults injected: {len(saboteur.faults)}.")
            raise
        ending, value = "failed", None
    return Outcome(seed, ending, value, clock.current_time(), tuple(saboteur.faults))


def explore(
    scenario: Scenario, /, *args: Any, seeds: int | Iterable[int] = 100, **options: Any
) -> list[Outcome]:
    """`run` under each seed, or under so many from 0. The first to raise ends the search."""
    numbers = range(seeds) if isinstance(seeds, int) else seeds
    return [run(scenario, *args, seed=seed, **options) for seed in numbers]


@contextmanager
def _task_order(random: Random) -> Iterator[None]:
    # Trio keeps these two names for test tools, and has no public way to seed its scheduler.
    with patch.multiple("trio._core._run", _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=random):
        yield


@frozen(eq=False)
class _WaitForThreads(trio.abc.Instrument):
    """An instrument that stops time while a thread works, or all timeouts would strike."""

    _clock: MockClock

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._clock.autojump_threshold = math.inf if active_thread_count() else 0
