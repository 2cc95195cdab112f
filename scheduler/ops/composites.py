"""Composites: groups of TensorFlow's ops that one call of NumPy can stand in for.

A traced NumPy function may take many ops. A file and a gradient need those, but NumPy's own
function is often far quicker. So tracing ends such a group with a *marker*: an IdentityN of its
results and then its inputs, which holds a `Composite` in an attr. Whatever ignores that attr sees a
plain graph. `passes/composites.py` puts the call in the group's place.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from attrs import field, frozen

from devices.dtypes import DType
from devices.errors import invalid
from devices.kernels import Mixed
from devices.kernels.type_attrs import Tin, Tout
from devices.shapes import checked_shape
from scheduler.graph.graph import Graph
from scheduler.graph.structure import internal

COMPOSITE = "_composite"  # The attr of a marker.


@frozen
class Composite:
    """A function of arrays, and the ops that compute the same. Equal ones are interchangeable."""

    name: str
    function: Callable[..., Any]  # It gives an array, or a tuple of them.
    settings: tuple[tuple[str, Hashable], ...]  # Its keyword arguments.
    definition: Graph = field(eq=False, repr=False)
    least_shapes: tuple[tuple[int, ...], ...]  # Of the results, with 1 for each open size.
    fuses: bool = False  # Whether native code does better with the ops, however large the arrays.


@internal("NumPy", stateful=False)
def NUMPY(inputs: Mixed[Tin], /, *, composite: Composite, Tout: tuple[DType, ...]) -> Mixed[Tout]:
    for shape, dtype in zip(composite.least_shapes, Tout, strict=False):
        checked_shape(shape, dtype)
    try:
        returned = composite.function(*inputs, **dict(composite.settings))
    except (ValueError, IndexError) as why:
        raise invalid(f"{composite.name}: {str(why).rstrip('. ')}.") from None
    results = returned if isinstance(returned, tuple) else (returned,)
    return [np.asarray(result, dtype) for result, dtype in zip(results, Tout, strict=True)]
