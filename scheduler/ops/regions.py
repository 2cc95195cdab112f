"""The op that runs a pure region of a graph: its weights prepared once, its code specialised."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from attrs import define, frozen

from devices.dtypes import DType
from devices.kernels import Mixed, Waits
from scheduler.ops.calls import Callee
from scheduler.ops.protocol import Run, Steps
from scheduler.ops.structure import internal

Tin = TypeVar("Tin")
Tweights = TypeVar("Tweights")
Tout = TypeVar("Tout")


class Code(Protocol):
    """Specialised code, which works only as long as this is held."""

    @property
    def entry(self) -> Callable[..., Steps]: ...


class Specializer(Protocol):
    """A region's code for each layout of arguments that it has met often enough."""

    def find(self, key: Hashable) -> Code | None: ...

    def consider(self, key: Hashable, args: Sequence[Any]) -> Waits[Code | None]: ...


@frozen
class _Prepared:
    weights: Sequence[Any]
    values: Sequence[Any]
    layout: str  # Of the values. A string, which keeps its hash.


@define(eq=False)
class RegionCache:
    """Shared by all runs, which only read what it holds."""

    specializer: Specializer | None = None
    prepared: _Prepared | None = None


@internal("Region")
def REGION(
    inputs: Mixed[Tin],
    weights: Mixed[Tweights],
    /,
    *,
    run: Run,
    prepare: Callee,
    compute: Callee,
    cache: RegionCache,
    Tout: tuple[DType, ...],
) -> Waits[Mixed[Tout]]:
    """`compute(*inputs, *prepare(*weights))`.

    A variable gives the same array until it is written, so identity tells when to prepare again.
    """
    prepared = cache.prepared
    if prepared is None or not all(map(operator.is_, weights, prepared.weights)):
        values = [*map(_frozen, (yield from prepare(run, *weights)))]
        layout = str([(value.shape, value.strides) for value in values])
        prepared = cache.prepared = _Prepared(weights, values, layout)
        yield
    if specializer := cache.specializer:
        key = (prepared.layout, *[(value.shape, value.strides) for value in inputs])
        code = specializer.find(key) or (
            yield from specializer.consider(key, (*inputs, *prepared.values))
        )
        if code:
            compute = code.entry
    return (yield from compute(run, *inputs, *prepared.values))


def _frozen(value: Any) -> Any:
    """As the runtime's own arrays all are, so that a caller is given a copy."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    return value
