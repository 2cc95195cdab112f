"""The kernels that follow indices, check them, scan, and choose the next instruction."""

import math
import operator
from typing import Any

from devices.dtypes import DType
from scheduler.compiler.native.codegen.ir import FLAG, VOID, Local, Pointer
from scheduler.compiler.native.codegen.launch import BYTE_TIME, KernelScope, Launch, unravel
from scheduler.compiler.native.codegen.operations import ELEMENTS, OPERATIONS
from scheduler.compiler.native.steps import Check, Gather, Scan, Scatter, Shift
from scheduler.compiler.native.symbols import Size, deferred, is_static
from scheduler.compiler.native.views import View

_INLINE_BYTES = 16  # A row up to this long is copied by code made for its length.


def _time(count: Size, each: float = 1.0) -> Size:
    return deferred(operator.mul, count, each)


def launch_gather(step: Gather) -> Launch:
    outer, count, length = step.target.shape
    row_bytes = length * step.target.dtype.itemsize
    time = _time(outer * count * (row_bytes + 32), 2 * BYTE_TIME)
    if step.from_table:
        arguments = step.source, step.indices, step.target, length
        return Launch(_write_lookup, step.target.dtype, arguments, count, time)
    known_bytes = row_bytes if is_static(row_bytes) and row_bytes <= _INLINE_BYTES else None
    views = step.source, step.indices, step.target
    return Launch(_write_gather, known_bytes, (*views, count, row_bytes), outer * count, time)


def _write_gather(kernel: KernelScope, known_bytes: int | None, arguments: Any) -> None:
    code = kernel.code
    source, indices, target, count, row_bytes = arguments
    length = code.constant(known_bytes) if known_bytes else row_bytes
    with code.loop(kernel.first // count, (kernel.last + count - 1) // count) as outer:
        rows, results, before = source.at(outer), target.at(outer), outer * count
        own = (kernel.first - before).at_least(0), (kernel.last - before).at_most(count)
        with code.loop(*own) as position:
            index = (indices.start + position).load().resize("i64")
            ends = results.at(position).start.address, rows.at(index).start.address
            code.call(VOID, "llvm.memcpy.p0.p0.i64", *ends, length, code.constant(0, FLAG))


def _write_lookup(kernel: KernelScope, dtype: DType, arguments: Any) -> None:
    """Write the kernel that looks up rows. A table that is not packed has panels of one row."""
    code = kernel.code
    description, indices, target, length = arguments
    table = Pointer(Pointer(description.start.address, "ptr").load(), ELEMENTS[dtype])
    width = (description.start + 1).load()
    with code.loop(kernel.first, kernel.last) as position:
        index = (indices.start + position).load().resize("i64")
        result = target.start + position * length
        with code.when(width.equals(1)):
            ends = result.address, (table + index * length).address
            size = length * dtype.itemsize
            code.call(VOID, "llvm.memcpy.p0.p0.i64", *ends, size, code.constant(0, FLAG))
        with code.when(width > 1):
            row = table + (index // width * width * length + index % width)
            with code.loop(0, length) as column:
                (result + column).store((row + column * width).load())


def launch_scatter(step: Scatter) -> Launch:
    count, length = step.updates.shape
    arguments = step.updates, step.indices, step.target, length
    return Launch(_write_scatter, step.op, arguments, count, _time(count * length), is_serial=True)


def _write_scatter(kernel: KernelScope, op: str | None, arguments: Any) -> None:
    code = kernel.code
    updates, indices, target, length = arguments
    with code.loop(kernel.first, kernel.last) as position:
        index = indices.at(position).start.load().resize("i64")
        with code.loop(0, length) as column:
            place, value = target.at(index, column).start, updates.at(position, column).start.load()
            place.store(OPERATIONS[op].write(place.load(), value) if op else value)


def launch_scan(step: Scan) -> Launch:
    *outer, length = step.source.shape
    arguments = step.source, step.target, outer[1], length
    return Launch(_write_scan, step.op, arguments, math.prod(outer), _time(step.source.size))


def _write_scan(kernel: KernelScope, op: str, arguments: Any) -> None:
    code = kernel.code
    sources, targets, rows, length = arguments
    with code.loop(kernel.first, kernel.last) as cell:
        place = unravel(cell, [rows])
        source, target = sources.at(*place), targets.at(*place)
        total = Local(source.start.load())
        target.start.store(total.value)
        with code.loop(1, length) as position:
            total.value = OPERATIONS[op].write(total.value, source.at(position).start.load())
            target.at(position).start.store(total.value)


def launch_check(step: Check) -> Launch:
    """A launch that jumps if an index is out of range."""
    indices, count = View(step.indices.buffer, (), (), step.indices.offset), step.indices.size
    return Launch(_write_check, None, (indices, step.limit), count, _time(count), is_serial=True)


def _write_check(kernel: KernelScope, form: None, arguments: Any) -> None:
    indices, limit = arguments
    with kernel.code.loop(kernel.first, kernel.last) as position:
        index = (indices.start + position).load().resize("i64")
        with kernel.code.when((index < 0) | (index >= limit), rarely=True):
            kernel.code.return_(1)


def launch_shift(step: Shift) -> Launch:
    index = View(step.index.buffer, (), (), step.index.offset)
    return Launch(_write_shift, None, (index, step.starts, step.part))


def _write_shift(kernel: KernelScope, form: None, arguments: Any) -> None:
    index, starts, base = arguments
    base.store(starts.at(index.start.load().resize("i64")).start.address)


def launch_jump(flag: View | None = None) -> Launch:
    """A launch that jumps if the flag is true, or if there is no flag."""
    return Launch(_write_jump, None, flag)


def _write_jump(kernel: KernelScope, form: None, flag: Any) -> None:
    kernel.code.return_(flag.start.load().differs(0).convert("zext", "i64") if flag else 1)
