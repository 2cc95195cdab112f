"""Python's operators, where they are more than the ufuncs that they call."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from devices.dtypes import FLOAT64, INEXACT, INT64
from scheduler.tracing.lowering.casts import convert, python_type
from scheduler.tracing.lowering.primitives import required
from scheduler.tracing.lowering.ufunc_methods import call_ufunc
from scheduler.tracing.scope import refusal
from scheduler.tracing.tensors import MAX_INTEGER, MAX_UNCHECKED_STEP, as_tracer
from scheduler.tracing.tracer import Tracer, ValueForm
from scheduler.tracing.views import detached

# `x ** exponent` on an array, which differs from np.power at -0.0, at -inf and for bools.
_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}
_KEEP_BOOLS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder, np.divmod)
_GROWING = (np.add, np.subtract, np.multiply, np.power, np.left_shift)
# From bounds on the operands' magnitudes to one on the result's.
_BOUNDS: dict[np.ufunc, Callable[[list[Any]], Any]] = {
    **dict.fromkeys((np.add, np.subtract), sum),
    **dict.fromkeys((np.floor_divide, np.remainder, np.negative, np.absolute), max),
    np.multiply: math.prod,
}


def operate(ufunc: np.ufunc, is_users: bool, /, *operands: Any) -> Any:
    """Apply a Python operator. Only the user's arithmetic is checked, and not ours on sizes."""
    if any(getattr(type(x), "__array_ufunc__", ufunc) is None for x in operands):
        return NotImplemented
    if any(x is None for x in operands):
        raise refusal("An operand is None. To test for that, write `x is None`.")
    if all(map(python_type, operands)):
        return _as_python_does(ufunc, operands, is_checked=is_users)
    result = _apply(ufunc, operands, {})
    if all((x.python_class if type(x) is Tracer else type(x)) is str for x in operands):
        return detached(result, ValueForm.WEAK)
    are_scalars = (python_type(x) or _form_at_run(x) is not None for x in operands)
    if type(result) is Tracer and all(are_scalars):
        if is_users and result.dtype == INT64:  # The op may have returned Python's integers.
            for condition, message in _range_conditions(ufunc, operands):
                result = required(as_tracer(condition), message, result)
        result.form_at_run = next(f for x in operands if (f := _form_at_run(x)) is not None)
    return result


def _form_at_run(x: Any) -> Any:
    return x.form_at_run if type(x) is Tracer else None


def operate_in_place(ufunc: np.ufunc, target: Tracer, other: Any) -> Any:
    return _apply(ufunc, (target, other), {"out": (target,)})


def _apply(ufunc: np.ufunc, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if ufunc is np.power and type(operands[1]) in (int, float):
        base, exponent = operands
        shortcut = _POWERS.get((type(exponent), exponent))
        is_array = base.is_array
        if shortcut and is_array and (shortcut is np.square or base.dtype in INEXACT):
            ufunc, operands = shortcut, (base,)
    return call_ufunc(ufunc, "__call__", operands, options)


def _as_python_does(ufunc: np.ufunc, numbers: tuple[Any, ...], *, is_checked: bool) -> Any:
    """Operate on Python numbers, which gives a Python number. Among them a bool is an int."""
    kinds = set(map(python_type, numbers))
    if ufunc is np.invert and kinds == {bool}:
        raise refusal("`~` on a Python bool gives -1 or -2. Write np.logical_not.")
    if bool in kinds and not (kinds == {bool} and ufunc in _KEEP_BOOLS):
        numbers = tuple(convert(x, INT64) if python_type(x) is bool else x for x in numbers)
    if ufunc is np.power and type(numbers[1]) is int and numbers[1] < 0:
        numbers = (numbers[0], float(numbers[1]))
    results = call_ufunc(ufunc, "__call__", numbers, {})
    if ufunc is np.divmod:
        return tuple(_as_number(ufunc, numbers, result, is_checked) for result in results)
    return _as_number(ufunc, numbers, results, is_checked)


def _as_number(ufunc: np.ufunc, numbers: tuple[Any, ...], result: Any, is_checked: bool) -> Tracer:
    """A result as a Python number. The run fails where Python would raise or pass 64 bits."""
    bound = _bound(ufunc, numbers) if result.dtype == INT64 else None
    for condition, message in _conditions(ufunc, numbers, result, bound) if is_checked else ():
        result = required(as_tracer(condition), message, result)
    number = detached(result, ValueForm.WEAK)
    number.bound = bound if bound is not None and bound < MAX_INTEGER else None
    return number


def _bound(ufunc: np.ufunc, numbers: tuple[Any, ...]) -> int | None:
    bounds = [x.bound if isinstance(x, Tracer) else abs(x) for x in numbers]
    if None in bounds or ufunc not in _BOUNDS:
        return None
    return int(_BOUNDS[ufunc](bounds))


def _conditions(
    ufunc: np.ufunc, numbers: tuple[Any, ...], result: Any, bound: int | None
) -> Iterator[tuple[Any, str]]:
    first, last = numbers[0], numbers[-1]
    is_traced = isinstance(last, Tracer)
    if ufunc in _DIVISIONS and (is_traced or last == 0):
        yield last != 0, "A Python number is divided by zero."
    if ufunc in (np.left_shift, np.right_shift) and (is_traced or last < 0):
        yield last >= 0, "A Python integer is shifted by a negative count."
    if ufunc is np.power and result.dtype != INT64:
        is_due = ~(np.isfinite(first) & np.isfinite(last))
        yield np.isfinite(result) | is_due, "A power of Python numbers has no finite, real value."
    if result.dtype == INT64 and (bound or MAX_INTEGER) >= MAX_INTEGER:
        yield from _range_conditions(ufunc, numbers)


def _range_conditions(ufunc: np.ufunc, numbers: tuple[Any, ...]) -> Iterator[tuple[Any, str]]:
    if ufunc not in _GROWING:
        return
    steps = (x for x in numbers if not isinstance(x, Tracer) and abs(x) <= MAX_UNCHECKED_STEP)
    if ufunc not in (np.add, np.subtract) or next(steps, None) is None:
        a, b = (convert(x, FLOAT64) for x in numbers)
        estimate = a * 2.0**b if ufunc is np.left_shift else ufunc(a, b)
        yield (
            ~(np.abs(estimate) >= MAX_INTEGER),
            "A Python integer has grown past 64 bits, which is all that a traced one has. "
            "Use a float, or do the arithmetic in a @scheduler.op.",
        )
