"""Servable signatures: what a version serves under a name, from a model or a user's function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from attrs import field, frozen
from numpy.typing import NDArray

from devices.errors import invalid
from devices.kernels import find_op
from devices.kernels.schema import Op
from scheduler.functions.function import Function
from scheduler.functions.model import Model
from scheduler.functions.requirements import Requirements
from scheduler.functions.saved_function import FunctionAsSignature, default_function
from scheduler.functions.saved_trace import Form
from scheduler.functions.signature import UncheckedSignature
from scheduler.functions.values import OBJECT, Spec
from scheduler.graph.graph import all_nodes
from scheduler.ops.streams import is_stream_op

DEFAULT_SIGNATURE = "serving_default"

Tensors: TypeAlias = Mapping[str, NDArray[Any]]


@frozen(eq=False)
class Servable:
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    # Takes the inputs by keyword, and gives a dict of at least the outputs named.
    function: Callable[[Sequence[str]], Function]
    has_effects: bool  # If so, no call may be made up.
    defaults: Tensors = field(factory=dict)
    fixed: frozenset[str] = frozenset()  # A saved function's arguments that no request can give.
    streams: bool = False  # It sends values to its caller as it runs.

    def admits(self, inputs: Tensors) -> bool:
        """Whether the inputs have the shapes that are declared."""
        return all(self.inputs[key].partial_shape.admits(x.shape) for key, x in inputs.items())

    @staticmethod
    def of_signature(model: Model, name: str) -> "Servable":
        signature = model.signatures[name]
        ops = Requirements.of(signature.needed_nodes(), model.bodies).ops
        return Servable(
            signature.fed_inputs,
            signature.flat_outputs,
            partial(UncheckedSignature, model, name),
            _has_effects(map(find_op, ops)),
            signature.defaults,
        )

    @staticmethod
    def of_function(model: Model, name: str) -> "Servable":
        """A saved function, with its constants at their defaults."""
        function = FunctionAsSignature(model, name, Form.FLAT)
        nodes = (node for trace in function.traces for node in trace.needed_nodes())
        has_effects = _has_effects(map(find_op, Requirements.of(nodes, model.bodies).ops))
        keys = (key for t in model.functions[name].traces for key in (*t.inputs, *t.constants))
        return Servable(
            function.inputs,
            function.outputs,
            lambda _: function,
            has_effects,
            function.defaults,
            frozenset(keys).difference(function.inputs),
        )


def servables_of(model: Model) -> dict[str, Servable]:
    """A model's signatures or, if it has none, the saved functions that need only tensors."""
    if model.signatures:
        return {name: Servable.of_signature(model, name) for name in model.signatures}
    names = [name for name, function in model.functions.items() if function.usual_traces]
    servables = {name: Servable.of_function(model, name) for name in names}
    if default := default_function(names):
        servables.setdefault(DEFAULT_SIGNATURE, servables[default])
    return servables


def _has_effects(ops: Iterable[Op | None]) -> bool:
    return any(op is None or op.has_effects for op in ops)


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

    def servable(self) -> Servable:
        """Trace the function, once for every size that its Specs leave open."""
        from scheduler.tracing import trees
        from scheduler.tracing.function import function

        served = self._function
        traced: Any = served.for_examples((), self._inputs).for_its_examples()
        names = tuple(traced.output_names)

        def by_name(**inputs: Any) -> dict[str, Any]:
            return dict(zip(names, trees.flatten(served(**inputs))[0], strict=True))

        by_name.__name__ = served.name
        endpoint = function(by_name).for_examples((), traced.inputs)
        body = traced.concrete({}).body
        outputs = dict(zip(names, map(Spec, body.output_dtypes), strict=True))
        for name, spec in (*traced.inputs.items(), *outputs.items()):
            if spec.dtype == OBJECT.dtype:
                raise invalid(
                    f"{name!r} of {served.name!r} is a Python object, which no request or answer "
                    "can hold. Take arrays or strings, and end with an op that has `returns`."
                )
        nodes = list(all_nodes(body.graph))
        streams = any(map(is_stream_op, nodes))
        has_effects = streams or _has_effects(node.schema for node in nodes)
        return Servable(traced.inputs, outputs, lambda _: endpoint, has_effects, streams=streams)
