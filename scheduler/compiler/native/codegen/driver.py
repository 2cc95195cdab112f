"""The native loop that runs a program's instructions, and the workers that help with large ones.

Each thread has a lane. The caller deals an instruction's cells out to the lanes, and every thread
claims cells from its own lane and then from the others'. So the caller never waits for a worker to
start, only for cells that one has begun; and while it has the lanes, other callers work alone.
"""

import os
import platform
import time
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from scheduler.compiler.native.codegen import objects
from scheduler.compiler.native.codegen.ir import (
    ADDRESS,
    VOID,
    WORD,
    IrFunction,
    Local,
    Pointer,
    Value,
)
from scheduler.compiler.native.codegen.objects import INT, ArrayField

# How threads wait, in nanoseconds. An idle worker looks for work for a while, and then sleeps. It
# yields its core between looks, and so learns whether another thread wants it. If one does, the
# worker sleeps soon and yields no more: that keeps its share of the core for when there is work.
_IDLE_TIME, _CROWDED_IDLE_TIME = 300_000, 30_000
_LONG_YIELD = 500_000
_CROWDED_TIME = 200_000_000
# A caller that waits longer for a worker's cells sleeps, since that worker has lost its core.
_WAITING_TIME, _NAP = 150_000, 20_000
_LOOKS = 64  # Between two readings of the clock.
_IS_X86 = platform.machine() == "x86_64"
_HAS_AFFINITY = hasattr(os, "sched_setaffinity")
_MASK_WORDS = 16  # The size of the C library's set of cores.

# What the driver returns, unless it is a position to go on from.
FINISHED, FAILED, NOT_IN_C_ORDER = -1, -2, -3
# The driver returns after about this many nanoseconds. A longer instruction is done in pieces.
TURN_TIME = 400_000


class Header(NamedTuple):
    """The first words of a program's table. Its instructions come after them."""

    pool: int
    instructions: int
    arrays: int  # How many a run is given. The first is its scratch, which begins with `bases`.


class Instruction(NamedTuple):
    """One row of a program's table of words."""

    kernel: int
    arguments: int  # How many words after this row they begin.
    cells: int
    piece: int  # How many cells are done between two looks at the time.
    grain: int  # How many cells a thread claims at once, or 0 if the caller does them all.
    time: int  # The time that one piece takes.
    target: int  # Where to go on, if the kernel says to jump. One past the end is a failure.


class Pool(IntEnum):
    """The first words of the pool's memory. The lanes come after them."""

    LANES = 0
    IS_STOPPING = 1
    IS_TAKEN = 8
    CALLERS_CORE = 9


class LaneField(IntEnum):
    UNCLAIMED = 0  # The next cell in the low half, and the end in the high half.
    UNFINISHED = 1
    GRAIN = 2
    INSTRUCTION = 3
    BASES = 4
    IS_ASLEEP = 5
    ALARM = 6  # A lock of CPython's, which a sleeping worker waits to acquire.
    POOL = 7
    IS_RUNNING = 8  # Whether it has a thread.


LANE_WORDS = 16  # Two cache lines, since CPUs fetch them in pairs.


def write_driver() -> IrFunction:
    """(table, arrays, position) -> how it ended, or the position at which its turn did.

    `arrays` is a Python tuple of NumPy arrays, whose addresses are quicker to find here than in
    Python. A position has an instruction's number in its low half, and a cell's in its high half.
    """
    code = IrFunction(ADDRESS, WORD, WORD)
    table, arrays, start = code.parameters
    words = Pointer(table, "i64")
    pool = _pointer(words + Header._fields.index("pool"))
    end, count = ((words + Header._fields.index(f)).load() for f in ("instructions", "arrays"))
    given = objects.items_of(arrays)
    bases = objects.field(given.load(), ArrayField.DATA).convert("inttoptr", "ptr")
    with code.loop(0, start.equals(0).choose(count, 0)) as number:
        array = (given + number).load()
        flags = objects.field(array, ArrayField.FLAGS, "i32")
        with code.when((flags & objects.C_CONTIGUOUS).equals(0), rarely=True):
            code.return_(NOT_IN_C_ORDER)
        (Pointer(bases, "i64") + number).store(objects.field(array, ArrayField.DATA))
    (Pointer(bases, "i64") + count).store(code.constant(0))

    position, cell = Local(start & 0xFFFFFFFF), Local(start >> 32)
    time_left = Local(code.constant(TURN_TIME))
    with code.while_(lambda: (position.value < end) & (time_left.value > 0)):
        row = words + (len(Header._fields) + position.value * len(Instruction._fields))
        first, cells = cell.value, _field(row, "cells")
        last = (first + _field(row, "piece")).at_most(cells)
        time_left.value -= _field(row, "time")
        cell.value = (last < cells).choose(last, 0)
        position.value += (last < cells).choose(0, code.constant(1))
        is_alone = Local(_field(row, "grain").equals(0).convert("zext", "i64"))
        with code.when(is_alone.value.equals(0)):
            is_alone.value = _exchange(pool + Pool.IS_TAKEN, "xchg", 1)
            with code.when(is_alone.value.equals(0)):
                _share(code, pool, row, bases, first, last)
                _publish(pool + Pool.IS_TAKEN, 0)
        with (
            code.when(is_alone.value.differs(0) & (first < last)),
            code.when(_call(row, bases, first, last).differs(0)),
        ):
            position.value = _field(row, "target")
    ending = (position.value > end).choose(FAILED, code.constant(FINISHED))
    code.return_((position.value < end).choose(position.value | (cell.value << 32), ending))
    return code


def write_worker() -> IrFunction:
    """(lane): the whole life of a thread."""
    code = IrFunction(ADDRESS)
    lane = Pointer(code.parameters[0], "i64")
    pool = _pointer(lane + LaneField.POOL)
    crowded_until = Local(code.constant(0))

    def is_idle() -> Value:
        return ~_has_work(_observe(lane + LaneField.UNCLAIMED))

    with code.while_(lambda: _observe(pool + Pool.IS_STOPPING).equals(0)):
        now = Local(_clock(code))
        is_crowded = now.value < crowded_until.value
        end = now.value + is_crowded.choose(code.constant(_CROWDED_IDLE_TIME), _IDLE_TIME)
        with code.while_(lambda: _spin(code, is_idle) & (now.value < end)):
            with code.when(~is_crowded):
                code.call(INT, "sched_yield")
            before, now.value = now.value, _clock(code)
            with code.when(now.value - before > _LONG_YIELD, rarely=True):
                has_moved = _leave_callers_core(code, pool)
                crowded_until.value = has_moved.choose(0, now.value + _CROWDED_TIME)
        with code.when(is_idle()):
            # Work that is dealt just now may be missed, and then the caller does it.
            _publish(lane + LaneField.IS_ASLEEP, 1)
            alarm = _pointer(lane + LaneField.ALARM).address
            code.call(INT, "PyThread_acquire_lock", alarm, code.constant(1, INT))
            _leave_callers_core(code, pool)
        _drain(code, lane)
        with code.loop(0, _observe(pool + Pool.LANES)) as number:
            _drain(code, _lane(pool, number))
    _publish(lane + LaneField.IS_RUNNING, 0)
    code.return_()
    return code


def _leave_callers_core(code: IrFunction, pool: Pointer) -> Value:
    """Linux may wake a worker on its caller's core, and leave it there beside an idle one.

    Forbidding that core for a moment moves it. The result says whether it did.
    """
    has_moved = Local(code.constant(0))
    if _HAS_AFFINITY:
        core, mask = _core(code), code.stack("i64", _MASK_WORDS)
        arguments = code.constant(0, INT), code.constant(8 * _MASK_WORDS), mask.address
        is_shared = core.equals(_observe(pool + Pool.CALLERS_CORE))
        with (
            code.when(is_shared & (core >= 0) & (core < 64 * _MASK_WORDS), rarely=True),
            code.when(code.call(INT, "sched_getaffinity", *arguments).equals(0)),
        ):
            allowed = (word := mask + (core >> 6)).load()
            word.store(allowed & ~(code.constant(1) << (core & 63)))
            with code.when(code.call(INT, "sched_setaffinity", *arguments).equals(0)):
                word.store(allowed)
                code.call(INT, "sched_setaffinity", *arguments)
                has_moved.value = code.constant(1)
    return has_moved.value.differs(0)


def _core(code: IrFunction) -> Value:
    return code.call(INT, "sched_getcpu").resize("i64")


def _share(
    code: IrFunction, pool: Pointer, row: Pointer, bases: Value, first: Value, last: Value
) -> None:
    grain, cells = _field(row, "grain"), last - first
    lanes = _observe(pool + Pool.LANES).at_most((cells + grain - 1) // grain)
    if _HAS_AFFINITY:
        _publish(pool + Pool.CALLERS_CORE, _core(code))
    with code.loop(0, lanes) as turn:
        number = lanes - 1 - turn
        lane = _lane(pool, number)
        start, stop = first + cells * number // lanes, first + cells * (number + 1) // lanes
        (lane + LaneField.INSTRUCTION).store(row.address)
        (lane + LaneField.BASES).store(bases)
        _publish(lane + LaneField.GRAIN, grain)
        _publish(lane + LaneField.UNFINISHED, stop - start)
        _publish(lane + LaneField.UNCLAIMED, start | (stop << 32))
        with code.when(_observe(lane + LaneField.IS_ASLEEP).differs(0), rarely=True):
            _publish(lane + LaneField.IS_ASLEEP, 0)
            code.call(VOID, "PyThread_release_lock", _pointer(lane + LaneField.ALARM).address)
    with code.loop(0, lanes) as number:
        _drain(code, _lane(pool, number))
    with code.loop(0, lanes) as number:
        unfinished = _lane(pool, number) + LaneField.UNFINISHED
        _wait(code, lambda: _observe(unfinished).differs(0))


def _drain(code: IrFunction, lane: Pointer) -> None:
    with code.while_(lambda: _has_work(_observe(lane + LaneField.UNCLAIMED))):
        grain = _observe(lane + LaneField.GRAIN)
        claim = _exchange(lane + LaneField.UNCLAIMED, "add", grain)
        # Until these cells are finished the lane can't be dealt again, so the rest of it holds.
        with code.when(_has_work(claim)):
            start = claim & 0xFFFFFFFF
            stop = (start + grain).at_most(claim >> 32)
            row, bases = _pointer(lane + LaneField.INSTRUCTION), _pointer(lane + LaneField.BASES)
            _call(row, bases.address, start, stop)
            _exchange(lane + LaneField.UNFINISHED, "sub", stop - start)


def _wait(code: IrFunction, is_waiting: Callable[[], Value]) -> None:
    with code.when(_spin(code, is_waiting)):
        end = _clock(code) + _WAITING_TIME
        with code.while_(lambda: _spin(code, is_waiting)), code.when(_clock(code) > end):
            code.call(INT, "usleep", code.constant(_NAP // 1000, INT))


def _spin(code: IrFunction, is_waiting: Callable[[], Value]) -> Value:
    """Look a few times, and tell whether the wait goes on."""
    looks = Local(code.constant(0))
    with code.while_(lambda: is_waiting() & (looks.value < _LOOKS)):
        looks.value += 1
        if _IS_X86:
            code.call(VOID, "llvm.x86.sse2.pause")
    return looks.value.equals(_LOOKS)


def _clock(code: IrFunction) -> Value:
    reading = code.stack("i64", 2)  # Seconds, and nanoseconds.
    code.call(INT, "clock_gettime", code.constant(time.CLOCK_MONOTONIC, INT), reading.address)
    return reading.load() * 10**9 + (reading + 1).load()


def _has_work(unclaimed: Value) -> Value:
    return (unclaimed & 0xFFFFFFFF) < (unclaimed >> 32)


def _lane(pool: Pointer, number: Value) -> Pointer:
    return pool + (number + 1) * LANE_WORDS


def _field(row: Pointer, name: str) -> Value:
    return (row + Instruction._fields.index(name)).load()


def _pointer(word: Pointer) -> Pointer:
    return Pointer(Pointer(word.address, "ptr").load(), "i64")


def _call(row: Pointer, bases: Value, first: Value, last: Value) -> Value:
    kernel = _field(row, "kernel").convert("inttoptr", "ptr")
    arguments = (row + _field(row, "arguments")).address
    return bases.code.call(WORD, kernel, arguments, bases, first, last)


def _observe(word: Pointer) -> Value:
    return word.address.code.value(WORD, f"load atomic i64, {word.address} acquire, align 8")


def _publish(word: Pointer, value: Value | int) -> None:
    code = word.address.code
    code.do(f"store atomic {code.constant(0).like(value)}, {word.address} release, align 8")


def _exchange(word: Pointer, operation: str, value: Value | int) -> Value:
    """Change a word atomically, and return what it was."""
    code = word.address.code
    operands = f"{word.address}, {code.constant(0).like(value)}"
    return code.value(WORD, f"atomicrmw {operation} {operands} acq_rel")
