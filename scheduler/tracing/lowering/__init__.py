"""NumPy's functions as TensorFlow's ops, with NumPy 2's values, dtypes and shapes.

Importing this package declares them. What it exports is what a `Tracer` calls.
"""

from scheduler.tracing.lowering import (
    creation,
    joining,
    matrices,
    pointwise,
    reductions,
    series,
    shapes,
    solving,
    sorting,
    statistics,
    taking,
)
from scheduler.tracing.lowering.attributes import ATTRIBUTES
from scheduler.tracing.lowering.casts import accepted, convert
from scheduler.tracing.lowering.dispatch import call
from scheduler.tracing.lowering.indexing import get_item, set_item
from scheduler.tracing.lowering.operators import operate, operate_in_place
from scheduler.tracing.lowering.primitives import known_value, required
from scheduler.tracing.lowering.shapes import as_shape
from scheduler.tracing.lowering.ufunc_methods import call_ufunc

__all__ = [
    "ATTRIBUTES",
    "accepted",
    "as_shape",
    "call",
    "call_ufunc",
    "convert",
    "creation",
    "get_item",
    "joining",
    "known_value",
    "matrices",
    "operate",
    "operate_in_place",
    "pointwise",
    "reductions",
    "required",
    "series",
    "set_item",
    "shapes",
    "solving",
    "sorting",
    "statistics",
    "taking",
]
