"""A ufunc's call, with NumPy's promotion, and its `reduce`, `accumulate`, `outer` and `at`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from devices.dtypes import BOOL, INT64, INTEGERS, STRING, DType
from scheduler.tracing import trees
from scheduler.tracing.lowering.casts import cast, convert, operand, python_type
from scheduler.tracing.lowering.composites import stands_for
from scheduler.tracing.lowering.dispatch import explained, not_traceable, store, with_static_shape
from scheduler.tracing.lowering.indexing import add_at
from scheduler.tracing.lowering.primitives import along, count_of, filled_like, scalar
from scheduler.tracing.lowering.products import GENERALIZED_UFUNCS
from scheduler.tracing.lowering.reductions import REDUCTIONS, as_rows, axes_of, keeping_dims
from scheduler.tracing.lowering.ufuncs import UFUNCS
from scheduler.tracing.scope import unsupported
from scheduler.tracing.tensors import as_tracer
from scheduler.tracing.tracer import Tracer
from scheduler.tracing.views import local_copy

MAX_UNROLLED = 256

_LOWERINGS = UFUNCS | GENERALIZED_UFUNCS
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_TAKE_STRINGS = (np.add, np.equal, np.not_equal)
_SCANS: dict[np.ufunc, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}
_ASSOCIATIVE = frozenset(
    "bitwise_and bitwise_or bitwise_xor fmax fmin hypot logaddexp logaddexp2 logical_and "
    "logical_or logical_xor maximum minimum".split()
)
_OPTIONS = {
    "__call__": {"dtype", "casting"},
    "outer": {"dtype", "casting"},
    "reduce": {"axis", "dtype", "keepdims", "initial", "where"},
    "accumulate": {"axis", "dtype"},
    "at": set(),
}


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    name = f"np.{name}" if hasattr(np, ufunc.__name__) else name
    if method not in _OPTIONS or ufunc.__name__ not in _LOWERINGS:
        raise not_traceable(name)
    options = {key: value for key, value in kwargs.items() if key not in ("order", "subok")}
    outs = options.pop("out", (None,) * ufunc.nout)
    where = options.pop("where", True) if method != "reduce" else True
    if unknown := options.keys() - _OPTIONS[method] - ({"axis"} if ufunc is np.vecdot else set()):
        raise not_traceable(f"{name} with `{min(unknown)}`")
    if where is not True and any(out is None for out in outs):
        raise unsupported(f"{name} with `where` needs `out` too. Or write np.where(...).")
    with explained(name):
        if method == "at":
            return _at(ufunc, *inputs)
        apply: Any = {"__call__": _call, "outer": _outer, "reduce": _reduce}.get(method, _scan)
        casting = options.get("casting", "same_kind")
        results = [
            local_copy(result) if out is None else store(result, out, casting, where)
            for result, out in zip(
                trees.flatten(apply(ufunc, *inputs, **options))[0], outs, strict=True
            )
        ]
        return results[0] if ufunc.nout == 1 else tuple(results)


def _call(
    ufunc: Any, /, *inputs: Any, dtype: Any = None, casting: Any = "same_kind", **options: Any
) -> Any:
    operands = [operand(value) for value in inputs]
    given = [_promotion_type(x) for x in operands]
    if STRING in given and (ufunc not in _TAKE_STRINGS or given[0] != given[1]):
        raise TypeError("strings can only be joined to strings, and compared with them")
    if ufunc in _COMPARISONS and (answer := _beyond_range(ufunc, operands)) is not None:
        return answer
    wanted = () if dtype is None else (np.dtype(dtype),) * ufunc.nout
    signature = {"signature": (*(None,) * ufunc.nin, *wanted)} if wanted else {}
    loop = ufunc.resolve_dtypes((*given, *(None,) * ufunc.nout), casting=casting, **signature)
    if ufunc in _COMPARISONS and loop[0].hasobject and STRING not in given:  # Two Python ints.
        loop = (INT64, INT64)
    return _LOWERINGS[ufunc.__name__](*map(convert, operands, loop), **options)


def _promotion_type(x: Any) -> DType | type:
    kind = python_type(x)
    dtype: DType | type = BOOL if kind is bool else kind or x.dtype
    return dtype


def _beyond_range(ufunc: np.ufunc, operands: list[Any]) -> Any:
    """Compare integers with a Python int that may not fit their dtype, or else give None."""
    for side, (number, other) in enumerate((operands, operands[::-1])):
        if python_type(number) is not int or python_type(other) or other.dtype not in INTEGERS:
            continue
        if isinstance(number, Tracer):
            operands[side] = cast(number, INT64)
            return _call(ufunc, *operands)
        if not np.iinfo(other.dtype).min <= number <= np.iinfo(other.dtype).max:
            sign = 1 if number > 0 else -1
            return filled_like(other, scalar(ufunc(0, sign) if side else ufunc(sign, 0), BOOL))
    return None


def _outer(ufunc: np.ufunc, x: Any, y: Any, **options: Any) -> Any:
    x, y = local_copy(as_tracer(x)), local_copy(as_tracer(y))
    return _call(ufunc, x[(..., *(None,) * y.ndim)], y, **options)


def _reduce(ufunc: np.ufunc, x: Any, axis: Any = 0, **options: Any) -> Any:
    if ufunc in REDUCTIONS:
        return REDUCTIONS[ufunc](x, axis=axis, **options)
    if options.pop("where", True) is not True:
        raise not_traceable(f"np.{ufunc.__name__}.reduce with `where`")
    x = with_static_shape(local_copy(as_tracer(x)), f"np.{ufunc.__name__}.reduce")
    keepdims, initial = options.pop("keepdims", False), options.pop("initial", None)
    # Asking NumPy also refuses what it would: an empty axis with no identity, or several axes.
    probe = np.ones([min(size, 1) for size in x.shape], x.dtype)
    start: dict[str, Any] = {} if initial is None else {"initial": 1}
    dtype = ufunc.reduce(probe, axis, **start, **options).dtype
    axes = axes_of(x, axis)

    @stands_for(ufunc.reduce, f"{ufunc.__name__}.reduce")
    def lower(x: Any, **_: Any) -> Any:
        return _scan(ufunc, as_rows(x, axes), -1, dtype)[..., -1]

    if initial is None and count_of(x, axes):
        return keeping_dims(lower(cast(x, dtype), axis=axes, dtype=dtype), axes, keepdims)
    rows = cast(as_rows(x, axes), dtype)
    first = ufunc.reduce(np.empty(0, dtype)) if initial is None else initial
    rows = np.concatenate([np.full_like(rows, first, shape=(*rows.shape[:-1], 1)), rows], -1)
    return keeping_dims(_reduce(ufunc, rows, -1, dtype=dtype), axes, keepdims)


def _scan(ufunc: np.ufunc, x: Any, axis: int = 0, dtype: Any = None) -> Any:
    x = local_copy(as_tracer(x))
    dtype = ufunc.accumulate(np.ones((1,) * x.ndim, x.dtype), axis, dtype).dtype
    if ufunc in _SCANS:
        return _SCANS[ufunc](x, axis, dtype)
    x = cast(with_static_shape(x, f"np.{ufunc.__name__}.accumulate"), dtype)
    lower = stands_for(ufunc.accumulate, f"{ufunc.__name__}.accumulate")(partial(_unrolled, ufunc))
    return lower(x, axis=normalize_axis_index(axis, x.ndim), dtype=dtype)


def _unrolled(ufunc: np.ufunc, x: Any, *, axis: int, dtype: DType) -> Any:
    length = x.shape[axis]
    if ufunc.__name__ in _ASSOCIATIVE:
        for reach in (1 << power for power in range(max(length - 1, 0).bit_length())):
            joined = ufunc(x[along(axis, slice(-reach))], x[along(axis, slice(reach, None))])
            x = np.concatenate([x[along(axis, slice(reach))], joined], axis)
        return x
    if length > MAX_UNROLLED:
        raise unsupported(
            f"np.{ufunc.__name__} would take a node for each of {length} elements. "
            "Write the loop with scheduler.while_loop."
        )
    totals = [x[along(axis, slice(1))]]
    for position in range(1, length):
        totals.append(ufunc(totals[-1], x[along(axis, slice(position, position + 1))]))
    return np.concatenate(totals, axis)


def _at(ufunc: np.ufunc, x: Any, key: Any, values: Any = None) -> None:
    ops = {np.add: "TensorScatterAdd", np.subtract: "TensorScatterSub"}
    if ufunc not in ops:
        raise not_traceable(f"np.{ufunc.__name__}.at")
    add_at(ops[ufunc], x, key, values)
