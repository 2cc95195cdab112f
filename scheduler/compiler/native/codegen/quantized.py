"""Code for 8-bit products: their sums, the quantizing of rows, and lookups in quantized tables.

Four bytes travel as one int32, a *word*, so a product's tiles and panels are those of floats.
Activations are unsigned, and weights are signed.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from scheduler.compiler.native.codegen.formulas import strip_widths, strips
from scheduler.compiler.native.codegen.ir import Local, Pointer, Type, Value
from scheduler.compiler.native.codegen.launch import BYTE_TIME, KernelScope, Launch, unravel
from scheduler.compiler.native.codegen.maths import multiply_add
from scheduler.compiler.native.codegen.target import Dots, Target
from scheduler.compiler.native.steps import Dequantize, Quantize
from scheduler.compiler.native.symbols import deferred

WORD_BYTES = 4
_LEVELS = 255
_LEAST_STEP = 1e-36  # The reciprocal of a smaller one could overflow.
_IN_FLIGHT = 4
_ROUNDER = float(3 << 22)  # Adding this rounds a small float to an integer, held in the last bits.
_PAIRS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def add_dots(dots: Dots, total: Value, inputs: Sequence[Value], weights: Sequence[Value]) -> Value:
    """Add to each lane the products of its bytes, in each pair of vectors of words."""
    code, lanes = total.code, total.type.lanes
    pairs = list(zip(inputs, weights, strict=True))
    if dots is Dots.PLAIN:
        for x, w in pairs:
            for shift in range(0, 32, 8):
                total += (x >> shift & 0xFF) * (w << 24 - shift >> 24)
        return total
    in_bytes = [[word.reinterpret(Type("i8", WORD_BYTES * lanes)) for word in p] for p in pairs]
    if dots is Dots.VNNI:
        for x, w in in_bytes:
            total = code.call(total.type, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, x, w)
        return total
    (multiply, widen), halves = _PAIRS[lanes], Type("i16", 2 * lanes)
    sums = reduce(operator.add, (code.call(halves, multiply, x, w) for x, w in in_bytes))
    return total + code.call(total.type, widen, sums, sums.like(1))


def launch_quantize(step: Quantize, target: Target) -> Launch:
    *outer, parts, length = step.source.shape
    widths = strip_widths(length, _IN_FLIGHT * target.lanes, target.lanes)
    arguments = tuple(outer[1:]), parts, length, step.source, step.target, step.steps, step.zeros
    time = deferred(operator.mul, step.source.size, 6 * BYTE_TIME)
    return Launch(_write_quantize, widths, arguments, math.prod(outer), time)


def _write_quantize(kernel: KernelScope, widths: tuple[int, ...], arguments: Any) -> None:
    code = kernel.code
    sizes, parts, length, sources, targets, steps, zeros = arguments
    with code.loop(kernel.first, kernel.last) as cell:
        place = unravel(cell, sizes)
        source, target = sources.at(*place), targets.at(*place)
        lowest, highest, nothing = _extremes(source, parts, length, widths)
        step = highest / _LEVELS - lowest / _LEVELS
        factor = (step > _LEAST_STEP).choose(1 / step, 0)
        zero = (-lowest * factor).intrinsic("rint")
        steps.at(*place).start.store(step + nothing)
        zeros.at(*place).start.store(_last_bits(zero + _ROUNDER) & 0xFF)
        with code.loop(0, parts) as part:
            row, result = source.at(part).start, Pointer(target.at(part).start.address, "i8")
            for column, lanes in strips(code.constant(0), length, widths):
                x, offset = (row + column).load(lanes), (zero + _ROUNDER).splat(lanes)
                level = multiply_add(x, factor.splat(lanes), offset).at_most(_ROUNDER + _LEVELS)
                (result + column).store(_last_bits(level.at_least(_ROUNDER)).resize("i8"))


def _last_bits(x: Value) -> Value:
    return x.convert("bitcast", "i32")


def _extremes(source: Any, parts: Value, length: Value, widths: tuple[int, ...]) -> list[Value]:
    """The least and the greatest of the elements and zero; and 0, or NaN if any is not finite."""
    code, folds = parts.code, (Value.at_most, Value.at_least, operator.add)
    totals = {n: [Local(code.constant(0, Type("float", n))) for _ in folds] for n in widths}
    with code.loop(0, parts) as part:
        for column, lanes in strips(code.constant(0), length, widths):
            x = (source.at(part).start + column).load(lanes)
            for total, fold, term in zip(totals[lanes], folds, (x, x, x * 0), strict=True):
                total.value = fold(total.value, term)
    return [
        reduce(fold, (own[number].value.fold(fold) for own in totals.values()))
        for number, fold in enumerate(folds)
    ]


def launch_dequantize(step: Dequantize) -> Launch:
    count, length = step.target.shape
    arguments = step.panels, step.steps, step.indices, step.target, length
    time = deferred(operator.mul, step.target.size, 40 * BYTE_TIME)
    return Launch(_write_dequantize, step.panels.shape[-1], arguments, count, time)


def _write_dequantize(kernel: KernelScope, width: int, arguments: Any) -> None:
    code = kernel.code
    panels, steps, indices, target, length = arguments
    with code.loop(kernel.first, kernel.last) as position:
        index = indices.at(position).start.load().resize("i64")
        step = steps.at(index).start.load().convert("bitcast", "float").splat(WORD_BYTES)
        with code.loop(0, length // WORD_BYTES) as word:
            place = panels.at(index // width, word).start + index % width
            levels = Pointer(place.address, "i8").load(WORD_BYTES).convert("sitofp", "float")
            (target.at(position).start + word * WORD_BYTES).store(levels * step)
