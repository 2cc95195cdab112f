"""NumPy's functions as TensorFlow's ops, with NumPy 2's values, dtypes and shapes.

Importing this package declares them, and registers the functions that a `Tracer` calls.
"""

from scheduler.tracing.lowering import (  # noqa: F401
    attributes,
    casts,
    creation,
    dispatch,
    factoring,
    fourier,
    indexing,
    joining,
    matrices,
    operators,
    pointwise,
    primitives,
    reductions,
    series,
    shapes,
    solving,
    sorting,
    statistics,
    taking,
    ufunc_methods,
)
from scheduler.tracing.tracer import lowering

lowering.ATTRIBUTES = attributes.ATTRIBUTES
lowering.call, lowering.call_ufunc = dispatch.call, ufunc_methods.call_ufunc
lowering.get_item, lowering.set_item = indexing.get_item, indexing.set_item
lowering.operate, lowering.operate_in_place = operators.operate, operators.operate_in_place
lowering.accepted, lowering.convert = casts.accepted, casts.convert
lowering.known_value, lowering.required = primitives.known_value, primitives.required
lowering.as_shape = shapes.as_shape
