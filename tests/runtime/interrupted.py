"""A script that makes a call with no end: `interrupted.py CALLER WORK`.

It prints "running" from inside the call, and "unwound" as an op of its own is ended.
"""

import asyncio
import sys
import time
from contextlib import contextmanager

import trio

import scheduler

CALLER, WORK = sys.argv[1:]
NUMBER = scheduler.Spec("int64", ())


@contextmanager
def announcing():
    try:
        print("running", flush=True)
        yield
    finally:
        print("unwound", flush=True)


@scheduler.op(returns=NUMBER)
def announce(x):
    print("running", flush=True)
    return x


@scheduler.op(returns=NUMBER)
async def waits(x):
    with announcing():
        await (asyncio if CALLER == "asyncio" else trio).sleep(1000)


@scheduler.op(returns=NUMBER)
def sleeps(x):
    with announcing():
        time.sleep(1000)


def loops(x):
    return scheduler.while_loop(lambda x: x > 0, lambda x: x + 1, announce(x))


@scheduler.function
def endless(x):
    return {"waits": waits, "sleeps": sleeps, "loops": loops}[WORK](x)


async def main():
    async with scheduler.open_runtime() as runtime:
        await runtime.run(endless, 1)


if CALLER == "trio":
    trio.run(main)
elif CALLER == "asyncio":
    asyncio.run(main())
else:
    with scheduler.open_blocking_runtime() as runtime:
        runtime.run(endless, 1)
