"""What the cluster's tests share. Workers import this too."""

import gc
import inspect
import os
import socket
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import trio

import scheduler
from scheduler.api.runtime import process_of

A, B = (f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(2))
PATIENCE = 120  # Seconds. It only turns a hang into a failure.


def require_loopback_only():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray is started only where loopback is the only network interface.")


def run_on(thread, work):
    async def in_time():
        with trio.fail_after(PATIENCE):
            return await work(thread.opened.result())

    future, spawn, _ = thread.prepare(in_time)
    thread.start(spawn)
    return future.result()


def on_shared_runtime(test):
    """Run `async def test(runtime, ...)` on the loop of the runtime that tests share."""

    def run(shared, **others):
        run_on(shared, partial(test, **others))

    first, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="shared"), *rest])
    run.__name__ = test.__name__
    return run


class Holdings(NamedTuple):
    parts: int
    modules: frozenset
    slots: frozenset
    pid: int


def _holdings(part):
    yield from ()
    peer = part.peer
    others = len(peer.parts) - 1
    return Holdings(others, frozenset(peer.modules), frozenset(peer.slots), os.getpid())


async def holdings(runtime, device):
    return await process_of(runtime).workers.ask(runtime.on(device).device.process, _holdings)


def open_transactions(part):
    yield from ()
    return len(part.peer.transactions)


def allocated_blocks(part):
    yield from ()
    gc.collect()
    return sys.getallocatedblocks()


async def sleep_milliseconds(count):
    await trio.sleep(count / 1000)


async def eventually(condition):
    """Wait until an async condition holds."""
    with trio.fail_after(PATIENCE / 2):
        while not await condition():  # noqa: ASYNC110
            await trio.sleep(0.05)


async def until_no_parts(runtime):
    async def has_none():
        return not any([(await holdings(runtime, device)).parts for device in (A, B)])

    await eventually(has_none)


@scheduler.op(returns=scheduler.Spec("int64", ()))
def pid_op(x):
    return os.getpid()


@scheduler.function
def chain(x):
    with scheduler.device(A):
        y = x + 1
    with scheduler.device(B):
        return y * 2


def endless_loop(counter, tally):
    """Each iteration visits both workers. On B it counts, in a variable and by a file's length."""

    @scheduler.op(returns=None)
    def mark():
        with tally.open("a") as file:
            file.write("|")

    def step(x):
        with scheduler.device(A):
            x = np.sin(x)
        with scheduler.device(B):
            counter.assign(counter.read() + 1 + 0 * x.astype("int64"))
            mark()
            return np.cos(x)

    return scheduler.function(lambda x: scheduler.while_loop(lambda x: x < 2, step, x))


def reader(variable, device=B):
    @scheduler.function
    def read():
        with scheduler.device(device):
            return variable.read()

    return read


class Refusal(Exception):
    """Its arguments are not its `args`, which trips up pickle."""

    def __init__(self, *, reason, count):
        super().__init__(f"{reason} ({count})")
        self.count = count
