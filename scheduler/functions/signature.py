"""A SavedModel's signature, as a function."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from attrs import evolve

from devices.errors import invalid
from devices.shapes import UNKNOWN_SHAPE
from scheduler.functions.function import Concrete, Flatten, by_keyword
from scheduler.functions.model_function import ModelFunction
from scheduler.functions.subgraph import Subgraph
from scheduler.functions.values import Spec
from scheduler.graph.attributes import Attrs, fingerprint
from scheduler.graph.definitions import Composite, SignatureDef
from scheduler.graph.nodes import Node

if TYPE_CHECKING:
    from scheduler.functions.model import Model


class Signature(ModelFunction):
    """A signature. It takes inputs by keyword, some with `defaults`, and gives a dict."""

    def __init__(self, model: "Model", name: str, definition: SignatureDef | None = None) -> None:
        super().__init__(model, name)
        self._definition = definition or model.definition.signatures[name]
        self.defaults = self._definition.defaults
        self.constants: Mapping[str, Any] = {}  # Unlike a saved function, it takes only tensors.
        # The plain tensors, in the body's order, among which are the composite ones' parts.
        self.flat_inputs, self.flat_outputs = (
            {key: Spec(info.dtype, info.shape) for key, info in sorted(infos.items())}
            for infos in (self._definition.inputs, self._definition.outputs)
        )
        self.inputs = _grouped(self.flat_inputs, self._definition.composite_inputs)
        self.outputs = _grouped(self.flat_outputs, self._definition.composite_outputs)

    @property
    def identity(self) -> Hashable:
        return self.model, "signature", self.name

    @cached_property
    def _subgraph(self) -> Subgraph:
        feeds = [*dict.fromkeys(self._definition.inputs[key].tensor for key in self.flat_inputs)]
        fetches = [self._definition.outputs[key].tensor for key in self.flat_outputs]
        return Subgraph(self.model, feeds, fetches, name=self.name)

    @property
    def fed_inputs(self) -> dict[str, Spec]:
        """`flat_inputs` with the graph's dtypes, since old exporters left the signature's unset."""
        fed = self._subgraph.inputs
        return {
            key: Spec(fed[str(info.tensor)].dtype, info.shape)
            for key, info in sorted(self._definition.inputs.items())
        }

    def concrete(self, attrs: Attrs) -> Concrete:
        tensors = {key: str(self._definition.inputs[key].tensor) for key in self.flat_inputs}
        specs = _grouped(self.fed_inputs, self._definition.composite_inputs)
        flatten = by_keyword(self.name, specs)
        if self._definition.composite_inputs:
            flatten = partial(self._taken_apart, flatten)
        if self.defaults:
            flatten = partial(_with_defaults, flatten, self.defaults)
        declared = self.model.definition.signatures[self.name].inputs  # These guide placement.
        shapes = {tensors[key]: declared[key].shape for key in self.flat_inputs}
        if len(shapes) < len(tensors):
            flatten = partial(_feed_once, flatten, tensors)
        return Concrete(
            self._subgraph.body(), flatten, self._put_together, shapes=[*shapes.values()]
        )

    def _taken_apart(
        self, flatten: Flatten, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        values = dict(zip(self.inputs, flatten(args, kwargs), strict=True))
        for key, composite in self._definition.composite_inputs.items():
            values.update(zip(composite.keys.values(), values[key].parts, strict=True))
        return [values[key] for key in self.flat_inputs]

    def _put_together(self, results: Sequence[Any]) -> dict[str, Any]:
        values = dict(zip(self.flat_outputs, results))  # noqa: B905 (A keyword slows it by half.)
        if not self._definition.composite_outputs:
            return values
        for key, composite in self._definition.composite_outputs.items():
            spec: Any = self.outputs[key]
            values[key] = spec.kind.of_parts([*map(values.pop, composite.keys.values())])
        return dict(sorted(values.items()))

    def needed_nodes(self) -> list[Node]:
        return self._subgraph.needed_nodes()


class UncheckedSignature(Signature):
    """A signature as a C++ session runs it: plain tensors of any shape, and the outputs asked for.

    Declared shapes guide only placement, and native code takes any that a call has.
    """

    def __init__(self, model: "Model", name: str, outputs: Sequence[str]) -> None:
        whole = model.definition.signatures[name]
        inputs = {key: evolve(info, shape=UNKNOWN_SHAPE) for key, info in whole.inputs.items()}
        asked_for = {key: whole.outputs[key] for key in outputs}
        super().__init__(model, name, SignatureDef(inputs, asked_for, defaults=whole.defaults))

    @property
    def identity(self) -> Hashable:
        return self.model, "unchecked signature", self.name, frozenset(self.flat_outputs)


def _grouped(flat: Mapping[str, Spec], composites: Mapping[str, Composite]) -> Mapping[str, Spec]:
    """The Specs, with one for each composite tensor in place of its parts'."""
    if not composites:
        return flat
    from scheduler.functions.composite_specs import CompositeSpec  # Few models need it.

    parts = {key for composite in composites.values() for key in composite.keys.values()}
    specs = {key: spec for key, spec in flat.items() if key not in parts}
    specs |= {key: CompositeSpec.of(composite, flat) for key, composite in composites.items()}
    return dict(sorted(specs.items()))


def _with_defaults(
    flatten: Flatten, defaults: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    return flatten(args, {**defaults, **kwargs})


def _feed_once(
    flatten: Flatten, tensors: Mapping[str, str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Flatten a call in which several keys name one tensor, and so must have one value."""
    first: dict[str, tuple[str, Any]] = {}
    for (key, tensor), value in zip(tensors.items(), flatten(args, kwargs), strict=True):
        other, earlier = first.setdefault(tensor, (key, value))
        if fingerprint(earlier) != fingerprint(value):
            raise invalid(f"Inputs {other!r} and {key!r} are one tensor, so they must be equal.")
    return [value for _, value in first.values()]
