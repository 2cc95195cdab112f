"""The features that a graph's parsers ask of its Examples."""

import math
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from devices.dtypes import DType
from devices.errors import invalid
from scheduler.graph.graph import Graph, reachable
from scheduler.graph.nodes import Node, Output

PARSERS = frozenset({"ParseExample", "ParseExampleV2", "ParseSingleExample"})


@frozen
class Feature:
    key: str
    dtype: DType
    count: int | None = None  # How many values it has, if that is fixed.
    is_required: bool = False


def declared_features(graph: Graph) -> list[Feature]:
    """Inline the graph's calls first, since only keys that are constants can be read."""
    features: dict[str, Feature] = {}
    for own in reachable(graph):
        for node in (node for node in own.nodes if node.op in PARSERS):
            for feature in _features_of(node, own):
                features.setdefault(feature.key, feature)
    return list(features.values())


def _features_of(node: Node, graph: Graph) -> Iterator[Feature]:
    names = (arg.name for arg in node.schema.inputs)
    inputs: dict[str, Any] = dict(
        zip(names, node.schema.group_inputs(node.attrs, node.inputs), strict=True)
    )

    def keys(name: str) -> list[str]:
        found = node.attrs.get(name, ())
        if name in inputs:
            tensors = inputs[name] if isinstance(inputs[name], list) else [inputs[name]]
            values = [_constant(tensor, graph) for tensor in tensors]
            if any(value is None for value in values):
                raise node.blamed_for(invalid("The parser's keys are computed, and so unknown."))
            found = [key for value in values for key in value.flat]
        return [key.decode(errors="surrogateescape") for key in found]

    yield from map(Feature, keys("sparse_keys"), node.attrs["sparse_types"])
    yield from map(Feature, keys("ragged_keys"), node.attrs.get("ragged_value_types", ()))
    dense = zip(
        keys("dense_keys"), inputs["dense_defaults"], node.attrs["dense_shapes"], strict=False
    )
    for key, default, shape in dense:
        count = None if shape.dims is None or None in shape.dims else math.prod(shape.dims)
        value = _constant(default, graph)
        yield Feature(key, graph.dtype(default), count, value is not None and not value.size)


def _constant(tensor: Output, graph: Graph) -> Any:
    node = graph[tensor.node]
    while node.op == "Identity":
        node = graph[node.inputs[0].node]
    return node.attrs["value"] if node.op == "Const" else None
