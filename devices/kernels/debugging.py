"""Ops that check what a graph assumes, and fail the run if it is not so."""

from typing import Any

import numpy as np

from devices.dtypes import ANY, FLOATS, STRING, Opaque, name_of
from devices.errors import invalid
from devices.kernels import Mixed, T, Tensor, Trait, kernel
from devices.shapes import Shape

# A model chooses what its messages hold, but not how long they get.
_MAX_ITEMS = 100
_MAX_TEXT = 500


@kernel("Assert", Trait.NO_EFFECT, stateful=True, T=ANY)
def assert_(condition: Tensor[np.bool_], data: Mixed[T], /, *, summarize: int = 3) -> None:
    if condition.shape not in ((), (1,)):
        raise invalid(f"The condition must be a scalar, not of shape {list(condition.shape)}.")
    if not condition:
        count = summarize if 0 <= summarize < _MAX_ITEMS else _MAX_ITEMS
        shown = " ".join(_summary(tensor, count) for tensor in data[:_MAX_ITEMS])
        raise invalid(f"Assertion failed: {shown}")


def _summary(tensor: Any, count: int) -> str:
    if isinstance(tensor, Opaque):
        return f"[<{name_of(tensor.dtype)}>]"
    items = list(map(_quoted if tensor.dtype == STRING else str, tensor.flat[:count]))
    return f"[{' '.join([*items, '...'] if tensor.size > count else items)}]"


def _quoted(text: bytes) -> str:
    quoted = repr(text[:_MAX_TEXT].decode(errors="replace"))
    return f"{quoted}..." if len(text) > _MAX_TEXT else quoted


@kernel("CheckNumerics", Trait.NO_EFFECT, stateful=True, T=FLOATS)
@kernel("CheckNumericsV2", Trait.NO_EFFECT, stateful=True, T=FLOATS)
def check_numerics(tensor: Tensor[T], /, *, message: bytes) -> Tensor[T]:
    if np.count_nonzero(np.isfinite(tensor)) == tensor.size:
        return tensor
    faults = {"-Inf": tensor == -np.inf, "+Inf": tensor == np.inf, "NaN": np.isnan(tensor)}
    found = " and ".join(name for name, where in faults.items() if where.any())
    raise invalid(f"{_quoted(message)}: the tensor has {found} values.")


@kernel("EnsureShape", shaped_by="", T=ANY)
def ensure_shape(input: Tensor[T], /, *, shape: Shape) -> Tensor[T]:
    if not shape.admits(input.shape):
        raise invalid(f"The tensor has the shape {list(input.shape)}, where {shape} is expected.")
    return input
