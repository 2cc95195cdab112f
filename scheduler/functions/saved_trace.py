"""One saved trace of a `tf.function`: a call of a library function, with what it captures."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from attrs import evolve

from devices.errors import Code, Error
from devices.kernels.schema import flat_dtypes
from scheduler.functions.composite_specs import CompositeSpec
from scheduler.functions.composites import Ragged, Sparse
from scheduler.functions.function import Concrete, by_position
from scheduler.functions.model_function import ModelFunction
from scheduler.functions.requirements import needed_between
from scheduler.functions.values import Spec
from scheduler.graph.attributes import Attrs, FunctionRef
from scheduler.graph.graph import Body
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.saved_functions import (
    CompositeType,
    TensorType,
    TraceDef,
    is_tensor_type,
    leaves,
)

if TYPE_CHECKING:
    from scheduler.functions.model import Model


_MAX_ITEMS = 8


class Form(Enum):
    """How arguments and results are passed."""

    NESTED = auto()  # As in TensorFlow.
    NAMED = auto()  # As for a signature, with a key for each tensor.
    FLAT = auto()  # Likewise, with a key for each part of a sparse or ragged tensor.


class SavedTrace(ModelFunction):
    """What a `SavedFunction` selects for a call. It takes plain tensors by position."""

    def __init__(self, model: "Model", name: str, definition: TraceDef, form: Form) -> None:
        super().__init__(model, name)
        self.definition, self._form = definition, form
        arguments = by_key(leaves(definition.arguments))
        self.constants = {key: leaf for key, leaf in arguments.items() if not is_tensor_type(leaf)}
        self.inputs = {key: spec_of(t) for key, t in arguments.items() if is_tensor_type(t)}
        results = [(path, t) for path, t in leaves(definition.results) if is_tensor_type(t)]
        if not isinstance(definition.results, Mapping):
            results = [(("output", str(n)), t) for n, (_, t) in enumerate(results)]
        self.outputs = {key: spec_of(t) for key, t in by_key(results).items()}
        self.flat_inputs, self.flat_outputs = _in_parts(self.inputs), _in_parts(self.outputs)
        if form is Form.FLAT:
            self.inputs, self.outputs = self.flat_inputs, self.flat_outputs

    @property
    def identity(self) -> Hashable:
        return self.model, "trace", self.name, self.definition.function, self._form

    def __str__(self) -> str:
        """Describe it as `f(x: float32[?], training=False)`."""
        arguments = (
            f"{key}{': ' if is_tensor_type(nest) else '='}{describe(nest)}"
            for key, nest in self.definition.arguments.items()
        )
        return f"{self.name}({', '.join(arguments)})"

    @cached_property
    def _nodes(self) -> list[Node]:
        """A placeholder for each input, the captures that the graph lacks, and then the call."""
        if self.definition.refusal:
            message = f"{self.name!r} can't be called. {self.definition.refusal}"
            raise Error(Code.UNIMPLEMENTED, message)
        fresh = Namer(self.model.graph.nodes).fresh
        nodes = [
            Node(fresh(key), "Placeholder", attrs={"dtype": spec.dtype})
            for key, spec in self.flat_inputs.items()
        ]
        inputs = [Output(node.name) for node in nodes]
        for capture in self.definition.captures:
            if isinstance(capture, Node):
                nodes.append(evolve(capture, name=fresh(capture.name)))
            inputs.append(Output(nodes[-1].name) if isinstance(capture, Node) else capture)
        callee = self.model.definition.functions[self.definition.function]
        takes, gives = flat_dtypes(callee.inputs, {}), flat_dtypes(callee.outputs, {})
        if len(takes) != len(inputs) or len(gives) < len(self.flat_outputs):
            message = f"The saved types of {self.name!r} do not fit its graph. Export it again."
            raise Error(Code.DATA_LOSS, message)
        attrs = {"f": FunctionRef(callee.name), "Tin": takes, "Tout": gives}
        call = Node(fresh(self.name), "StatefulPartitionedCall", tuple(inputs), attrs=attrs)
        return [*nodes, call]

    @property
    def _feeds(self) -> list[Output]:
        return [Output(node.name) for node in self._nodes[: len(self.flat_inputs)]]

    def needed_nodes(self) -> list[Node]:
        nodes = self.model.graph.nodes | {node.name: node for node in self._nodes}
        return needed_between(nodes, {*self._feeds}, (), [self._nodes[-1].name])

    def concrete(self, attrs: Attrs) -> Concrete:
        specs, call = self.flat_inputs.values(), self._nodes[-1].name
        fetches = [Output(call, slot) for slot in range(len(self.flat_outputs))]
        dtypes = [spec.dtype for spec in specs]
        graph = self.model.graph.cut(self.name, self._feeds, dtypes, fetches, [call], self._nodes)
        flatten = by_position(self.name, [*self.flat_inputs.items()])
        shapes = [spec.partial_shape for spec in specs]
        return Concrete(Body.of(graph), flatten, self._put_together, shapes=shapes)

    def _put_together(self, results: Sequence[Any]) -> Any:
        tensors = iter(results)
        values = (_whole(spec, tensors) for spec in self.outputs.values())
        if self._form is Form.NESTED:
            return _filled(self.definition.results, values)
        return dict(zip(self.outputs, values, strict=True))


def by_key(found: Iterable[tuple[tuple[str, ...], Any]]) -> dict[str, Any]:
    """Name leaves as a signature would: `layer_scale` for `layer["scale"]`."""
    namer = Namer()
    return {namer.fresh("_".join(path)): leaf for path, leaf in found}


def spec_of(saved: TensorType | CompositeType) -> Spec:
    if isinstance(saved, TensorType):
        return Spec(saved.dtype, saved.shape)
    parts = {name: spec_of(part) for name, part in saved.parts.items()}
    kind = Sparse if saved.is_sparse else Ragged
    return CompositeSpec(parts["values"].dtype, saved.shape, kind=kind, parts=parts)


def describe(nest: Any) -> str:
    """Describe saved or given values, as `{'x': float32[?], 'training': False}`."""
    if isinstance(nest, Mapping):
        return f"{{{', '.join(f'{key!r}: {describe(item)}' for key, item in nest.items())}}}"
    if isinstance(nest, list | tuple):
        items = ", ".join(map(describe, nest[:_MAX_ITEMS]))
        items += ", ..." * (len(nest) > _MAX_ITEMS)
        return f"[{items}]" if isinstance(nest, list) else f"({items})"
    if is_tensor_type(nest):
        return str(spec_of(nest))
    if isinstance(nest, np.ndarray):
        return str(Spec(nest.dtype, nest.shape))
    return str(nest) if isinstance(nest, Spec) else f"{nest!r:.80}"


def _in_parts(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    flat: dict[str, Spec] = {}
    namer = Namer(specs)
    for key, spec in specs.items():
        if isinstance(spec, CompositeSpec):
            flat |= {namer.fresh(f"{key}.{name}"): part for name, part in spec.parts.items()}
        else:
            flat[key] = spec
    return flat


def _whole(spec: Spec, tensors: Iterator[Any]) -> Any:
    if isinstance(spec, CompositeSpec):
        return spec.kind.of_parts([next(tensors) for _ in spec.parts])
    return next(tensors)


def _filled(nest: Any, values: Iterator[Any]) -> Any:
    if is_tensor_type(nest):
        return next(values)
    if isinstance(nest, dict):
        return {key: _filled(item, values) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([_filled(item, values) for item in nest])
    return nest
