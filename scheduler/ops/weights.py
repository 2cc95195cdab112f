"""The ops that pass weights around, and the one that caches arithmetic on weights alone."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from attrs import define

from devices.dtypes import DType
from devices.errors import Code
from devices.kernels import Mixed, T, Tensor, Trait, Waits
from devices.kernels.type_attrs import Tin, Tout, dtype
from devices.kernels.variables import Variable
from devices.weights import Weight, as_weight
from scheduler.graph.structure import internal
from scheduler.ops.calls import Callee
from scheduler.ops.protocol import RunContext

_serial_number = operator.attrgetter("serial_number")
# By recipe and sources, for as long as any function uses them.
_derived: WeakValueDictionary[Hashable, Weight] = WeakValueDictionary()


@internal("ReadWeight", Trait.INSTANT, Trait.READ_ONLY)
def READ_WEIGHT(variable: Variable, /, *, dtype: DType, is_gathered: bool = False) -> Tensor[dtype]:
    """Read a variable as a `Weight`. In a gather's place, it raises the gather's error."""
    return variable.read_weight(dtype, Code.NOT_FOUND if is_gathered else Code.FAILED_PRECONDITION)


@internal("WeightValue", Trait.INSTANT, stateful=False)
def WEIGHT_VALUE(weight: Tensor[T], /, *, keep: bool) -> Tensor[T]:
    return weight.lend(keep=keep) if type(weight) is Weight else weight


class Recipe(NamedTuple):
    """How a value is derived. Equal recipes give equal values from the same weights."""

    digest: bytes
    sources: tuple[int, ...]  # The positions of those weights, among a Derive node's inputs.


@define(eq=False)
class Derivation:
    """One Derive node's recipes, and its latest results, which all runs share."""

    recipes: Sequence[Recipe]
    gives_weights: bool  # Otherwise it gives arrays.
    # The sources' serial numbers, the weights that were derived, and the node's outputs.
    latest: tuple[list[int], Sequence[Weight], Sequence[Any]] | None = None

    def outputs_for(self, weights: Sequence[Any]) -> Sequence[Any] | None:
        """The latest outputs, if they are of these weights."""
        latest = self.latest
        return latest[2] if latest and latest[0] == _serial_numbers(weights) else None


def _serial_numbers(weights: Sequence[Any]) -> list[int]:
    return [*map(_serial_number, map(as_weight, weights))]


@internal("Derive")
def DERIVE(
    weights: Mixed[Tin],
    /,
    *,
    run: RunContext,
    f: Callee,
    derivation: Derivation,
    Tout: tuple[DType, ...],
) -> Waits[Mixed[Tout]]:
    """Give `f(*weights)`, which runs again only once one of them has been written."""
    if (outputs := derivation.outputs_for(weights)) is None:
        numbers = _serial_numbers(weights)
        keys = [(digest, *(numbers[n] for n in own)) for digest, own in derivation.recipes]
        derived = [*map(_derived.get, keys)]
        if None in derived:
            values = yield from f(run, *weights)
            derived = [*map(_derived.setdefault, keys, map(_weight_of, values))]
        found = [weight for weight in derived if weight]
        outputs = found if derivation.gives_weights else [w.lend(keep=True) for w in found]
        derivation.latest = numbers, found, outputs
        yield
    return outputs


def _weight_of(value: Any) -> Weight:
    """Wrap a value in a view of its own, so that the Weight can tell when it is unshared."""
    is_on_the_host = isinstance(value, np.ndarray | np.generic)
    return Weight(np.asarray(value, order="C").view() if is_on_the_host else value)
