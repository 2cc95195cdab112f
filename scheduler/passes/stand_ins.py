"""Learn a node's output shapes by running its kernel on stand-ins for the inputs."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
from attrs import field, frozen

from devices.dtypes import ARRAYS, INTEGERS, STRING, DType
from devices.kernels import Op
from devices.kernels.operands import MAX_RANK, Ints
from scheduler.graph.attributes import Attrs, fingerprint
from scheduler.passes.facts import Fact, extent
from scheduler.passes.fold import attempt

MAX_BYTES = 1 << 28  # For one tensor. The shapes of a node with a larger one stay unknown.


def output_shapes(
    op: Op, attrs: Attrs, inputs: Sequence[Fact], dtypes: Sequence[DType]
) -> Sequence[Ints]:
    """Empty if the op has no rule, an input is not known well enough, or they don't fit."""
    shapes = tuple([fact.shape for fact in inputs if fact.shape is not None])
    if op.shaped_by is None or not op.is_pure or len(shapes) < len(inputs):
        return ()
    if op.elementwise and op.run is not op.declaration:
        return _broadcast(shapes)
    decides = [arg.name in op.shaped_by for arg in op.inputs for _ in arg.dtypes(attrs)]
    pairs = list(zip(decides, (fact.value for fact in inputs), strict=True))
    if any(needed and value is None for needed, value in pairs):
        return ()
    values = tuple([value if needed or _may_steer(value) else None for needed, value in pairs])
    own = {name: value for name, value in attrs.items() if name in op.attr_names}
    return _run(_Trial(op, shapes, tuple(dtypes), fingerprint((own, *values)), own, values))


def hollow(shape: Ints, dtype: DType) -> np.ndarray:
    """A stand-in that takes no memory."""
    return np.broadcast_to(np.array(b"" if dtype == STRING else 0, dtype), shape)


@frozen
class _Trial:
    op: Op
    shapes: tuple[Ints, ...]
    dtypes: tuple[DType, ...]
    fingerprint: Hashable  # Of the two below.
    attrs: Attrs = field(eq=False)
    values: tuple[np.ndarray | None, ...] = field(eq=False)  # None where zeros will do.


@lru_cache(maxsize=4096)  # Tracing, optimizing and compiling ask the same questions.
def _run(trial: _Trial) -> Sequence[Ints]:
    op, shapes, dtypes = trial.op, trial.shapes, trial.dtypes
    made = [dtype for arg in op.outputs for dtype in arg.dtypes(trial.attrs)]
    # Kernels that broadcast don't vet the size of their result.
    spread = _broadcast(shapes) if op.elementwise or op.broadcasts else ()
    largest = max(map(extent, (*shapes, *spread)), default=0)
    if any(
        dtype not in ARRAYS or largest * dtype.itemsize > MAX_BYTES for dtype in (*dtypes, *made)
    ):
        return ()
    inputs = [
        _zeros(shape, dtype) if value is None else value
        for shape, dtype, value in zip(shapes, dtypes, trial.values, strict=True)
    ]
    return tuple(output.shape for output in attempt(op, trial.attrs, inputs, MAX_BYTES) or ())


def _zeros(shape: Ints, dtype: DType) -> np.ndarray:
    # Pages of zeros are free until they are written, and keep BLAS on its quick path.
    return hollow(shape, dtype) if dtype == STRING else np.zeros(shape, dtype)


def _may_steer(value: np.ndarray | None) -> bool:
    """Whether a constant may be an axis or the like, for which a zero could hide a misfit."""
    return value is not None and value.dtype in INTEGERS and value.size <= MAX_RANK


def _broadcast(shapes: Sequence[Ints]) -> Sequence[Ints]:
    if len(distinct := set(shapes) - {()}) <= 1:
        return [*distinct] or [()]
    try:
        return [np.broadcast_shapes(*distinct)]
    except (ValueError, RuntimeError):  # The second for a rank that NumPy can't broadcast.
        return ()
