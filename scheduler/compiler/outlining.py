"""Decide which of a function's pure nodes are cached, which go to native code, and which stay."""

import hashlib
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
from attrs import evolve

from devices.dtypes import BOOL, FLOATS, INDICES, INT8, UINT8, name_of
from devices.kernels import Trait
from scheduler.compiler.fallbacks import TOO_LITTLE
from scheduler.compiler.regions import Outliner
from scheduler.graph.graph import Body, Graph, callees
from scheduler.graph.nodes import Node
from scheduler.graph.structure import ARG
from scheduler.graph.traversal import ancestors
from scheduler.ops.regions import REGION, NativeCode
from scheduler.ops.weights import DERIVE, Derivation, Recipe
from scheduler.passes.weights import weight_arithmetic, with_arrays

MIN_NODES = 3  # Fewer gain less than it costs to enter native code, unless one is heavy.
_MANY_ADDENDS = 32

_NATIVE_DTYPES = INDICES | FLOATS | {BOOL, INT8, UINT8}

MakeNative = Callable[[Graph], NativeCode]


def is_heavy(node: Node) -> bool:
    is_long_sum = node.op == "AddN" and len(node.inputs) > _MANY_ADDENDS
    return node.has(Trait.CONTRACTION) or any(callees(node)) or is_long_sum


def why_not_native(node: Node) -> str:
    """The reason why a pure node is in no region."""
    others = (name_of(dtype) for dtype in node.dtypes if dtype not in _NATIVE_DTYPES)
    return next((f"It has no native code for {name}." for name in others), TOO_LITTLE)


def outline(
    group: Sequence[Node], outliner: Outliner, make_native: MakeNative | None
) -> list[Node]:
    """Put a Derive node and a Region in the place of a run of pure nodes, where each would gain."""
    graph, made = outliner.graph, []
    cached = weight_arithmetic(group, graph, outliner.weights)
    if make_native:
        cached -= _last_views(group, cached)
    late = [node for node in group if node.name not in cached]
    work = [n for n in late if not n.has(Trait.INSTANT) and {*n.dtypes} <= _NATIVE_DTYPES]
    calls = [node for node in late if node.schema.waits]
    is_native = len(work) >= MIN_NODES or any(map(is_heavy, (*work, *calls)))
    is_native |= any(node.has(Trait.LOOPS_IN_PYTHON) for node in late)

    def derive(function: Graph) -> dict[str, Any]:
        derivation = Derivation(_recipes(function, group[0]), gives_weights=bool(make_native))
        function = with_arrays(function, keep=False) if make_native else function
        return {"f": Body.of(function), "derivation": derivation}

    def region(function: Graph) -> dict[str, Any]:
        assert make_native is not None
        return {
            "plain": Body.of(with_arrays(function, keep=False)),
            "native": make_native(
                _marked_as_repeated(function) if outliner.is_in_loop else function
            ),
        }

    if early := [node for node in group if node.name in cached]:
        made.append(outliner.outline(early, DERIVE, derive))
    if make_native and is_native:
        made.append(outliner.outline(late, REGION, region))
    return made


def _marked_as_repeated(function: Graph) -> Graph:
    """Such a region repays its compiling however small it is."""
    nodes = (
        evolve(node, attrs={**node.attrs, "repeated": True}) if node.schema is ARG else node
        for node in function.nodes
    )
    return evolve(function, nodes=tuple(nodes))


def _last_views(group: Sequence[Node], cached: Set[str]) -> set[str]:
    """The views that no cached arithmetic reads. Native code packs those from the weight itself."""
    arithmetic = (node.name for node in group if node.name in cached and not _is_view(node))
    return set(cached) - {node.name for node in ancestors(group, arithmetic)}


def _is_view(node: Node) -> bool:
    return node.has(Trait.VIEW) or (node.schema.name == "Pack" and not node.inputs[1:])


def _recipes(function: Graph, member: Node) -> list[Recipe]:
    """A recipe for each result. It omits nodes' names, so that functions can share results."""
    recipes = {name: Recipe(b"", (n,)) for n, name in enumerate(function.parameters)}
    for node in function.nodes[:-1]:
        if node.schema is not ARG:
            inputs = [(recipes[name], slot) for name, slot in node.inputs]
            sources = tuple(dict.fromkeys(n for recipe, _ in inputs for n in recipe.sources))
            wiring = [(r.digest, slot, [*map(sources.index, r.sources)]) for r, slot in inputs]
            attrs = [_described(node.attrs[name]) for name in node.schema.attrs]
            recipes[node.name] = Recipe(_digest(node.schema.name, attrs, wiring), sources)
    return [
        Recipe(_digest(recipes[name].digest, slot, member.device.type), recipes[name].sources)
        for name, slot in function.results
    ]


def _described(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return value.dtype, value.shape, hashlib.sha256(content).digest()


def _digest(*parts: Any) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
