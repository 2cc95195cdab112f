"""A device's thread that has gone leaves nobody waiting."""

import os
import signal
import threading

import pytest
import trio

import scheduler
from devices import Cpu, Timeslice
from devices.locks import with_locks
from tests.graphs import Graph

LONG = 60  # Seconds, which only a failing test waits.


async def test_what_ends_a_devices_thread_comes_out_of_the_runtimes_block():
    g, only_for_the_loop = Graph(), Timeslice(clock=trio.current_time)
    function = g.subgraph([], [g.Neg(1.0)])
    with trio.fail_after(LONG), pytest.raises(RuntimeError, match="async context"):
        async with scheduler.open_runtime(
            Cpu(threaded=True), timeslice=only_for_the_loop
        ) as runtime:
            await runtime.run(function)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork here.")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_does_not_inherit_a_resources_lock():
    resources, is_held, may_go = [object()], threading.Event(), threading.Event()
    holder = threading.Thread(
        target=with_locks, args=[resources, lambda: is_held.set() or may_go.wait()]
    )
    holder.start()
    is_held.wait()
    if not (child := os.fork()):
        signal.alarm(LONG)
        with_locks(resources, os._exit, 0)
    may_go.set()
    holder.join()
    assert os.waitpid(child, 0)[1] == 0
