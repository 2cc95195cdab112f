"""What a version offers under a signature's name: part of a model, or the user's function."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from attrs import evolve, field, frozen
from numpy.typing import NDArray

from devices.errors import invalid
from devices.kernels import find_op
from devices.kernels.schema import Op
from scheduler.functions.function import Concrete, Function, by_keyword
from scheduler.functions.model import Model
from scheduler.functions.signature import UncheckedSignature
from scheduler.functions.survey import Survey
from scheduler.functions.values import Spec
from scheduler.graph.attributes import Attrs
from scheduler.graph.graph import reachable
from scheduler.ops.structure import READERS

DEFAULT_SIGNATURE = "serving_default"

Tensors: TypeAlias = Mapping[str, NDArray[Any]]

# Stateful ops that leave nothing behind a call: structure, checks, reads, and a run's own arrays.
_TRACELESS = re.compile(
    r"""Arg|Call|Case|Frame|If|Return|StatefulPartitionedCall|While|Assert|CheckNumerics(V2)?
    |ReadFile|VarHandleOp|Variable(V2)?|\w*HashTable\w*|Stack\w*|TensorArray\w*|"""
    + "|".join(READERS),
    re.VERBOSE,
)


@frozen(eq=False)
class Offer:
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    # Takes the inputs by keyword, and gives a dict of at least the outputs named.
    function: Callable[[Sequence[str]], Function]
    has_effects: bool  # So that no call may be made up, merged with another, or made again.
    defaults: Tensors = field(factory=dict)

    @staticmethod
    def of_signature(model: Model, name: str) -> "Offer":
        signature = model.signatures[name]
        ops = Survey.of(signature.needed_nodes(), model.bodies).ops
        return Offer(
            signature.fed_inputs,
            signature.flat_outputs,
            partial(UncheckedSignature, model, name),
            _has_effects(map(find_op, ops)),
            signature.defaults,
        )


def _has_effects(ops: Iterable[Op | None]) -> bool:
    return any(op is None or (op.stateful and not _TRACELESS.fullmatch(op.name)) for op in ops)


class Endpoint:
    """A `@scheduler.function` to serve, and the Spec of each of its arguments, by name."""

    def __init__(self, function: Function, /, **inputs: Spec) -> None:
        from scheduler.tracing.function import TracedFunction

        if not isinstance(function, TracedFunction):
            raise invalid(f"An Endpoint takes a @scheduler.function, not {function!r:.80}.")
        if not inputs or not all(isinstance(spec, Spec) for spec in inputs.values()):
            raise invalid(
                f"Give a Spec for each argument of {function.name!r}, as in "
                "Endpoint(score, x=Spec('float32', (None, 8)))."
            )
        self._function, self._inputs = function, inputs

    def offer(self) -> Offer:
        """Trace the function, once for every size that its Specs leave open."""
        traced = self._function.fixed_to((), self._inputs)
        function = _ByName(traced, traced.inputs, traced.output_names)
        body = function.concrete({}).body
        outputs = dict(zip(traced.output_names, map(Spec, body.output_dtypes), strict=True))
        ops = (node.schema for graph in reachable(body.graph) for node in graph.nodes)
        return Offer(traced.inputs, outputs, lambda _: function, _has_effects(ops))


class _ByName(Function):
    """A trace, called as a signature is."""

    def __init__(self, traced: Function, inputs: Mapping[str, Spec], outputs: list[str]) -> None:
        self.name, self.models, self._traced = traced.name, traced.models, traced
        self._concrete = evolve(
            traced.concrete({}),
            flatten=by_keyword(self.name, inputs),
            unflatten=lambda results: dict(zip(outputs, results, strict=True)),
        )

    @property
    def identity(self) -> Hashable:
        return self

    @property
    def size(self) -> int:
        return self._traced.size

    def concrete(self, attrs: Attrs) -> Concrete:
        return self._concrete
