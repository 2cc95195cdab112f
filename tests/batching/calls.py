"""Concurrent calls, and a record of the runs that serve them."""

from contextlib import contextmanager

import numpy as np
import trio

from scheduler.runtime.watching import make_watcher


async def at_once(instance, calls):
    """Each call's result or exception. A call is an argument, or a tuple or a dict of them."""
    outcomes = [None] * len(calls)

    async def one(number, call):
        args, kwargs = ((), call) if isinstance(call, dict) else (call, {})
        try:
            outcomes[number] = await instance(*(args if type(args) is tuple else [args]), **kwargs)
        except (Exception, SystemExit) as failure:
            outcomes[number] = failure

    async with trio.open_nursery() as nursery:
        for number, call in enumerate(calls):
            nursery.start_soon(one, number, call)
    return outcomes


@contextmanager
def counting_runs():
    """A list that gets the program of each run."""
    programs = []
    token = make_watcher.set(programs.append)
    try:
        yield programs
    finally:
        make_watcher.reset(token)


def rows(*counts, width=6):
    random = np.random.default_rng(0)
    return [random.standard_normal((count, width), np.float32) for count in counts]
