"""Compute ahead of time what depends on constants alone."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from attrs import evolve

from devices.dtypes import ARRAYS, STRING
from devices.errors import Error
from devices.kernels import Op
from devices.shapes import max_tensor_bytes
from scheduler.graph.attributes import Attrs
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import is_constant, make_const
from scheduler.ops.deadness import ENTERS, MERGES, SWITCHES
from scheduler.passes.rewrite import Replacement, Rule

# The product of the inputs' sizes bounds the work of a broadcast, a product or a gather.
MAX_WORK = 1 << 24
MAX_GROWTH_BYTES = 1 << 20
MAX_TOTAL_BYTES = 1 << 28


class Folder:
    """Runs nodes ahead of time, within one budget of memory."""

    def __init__(self) -> None:
        self._budget = MAX_TOTAL_BYTES

    def values(self, node: Node, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """A node's outputs, or None if it is too costly or fails. The run may never reach it."""
        if not _is_foldable(node) or self._budget <= 0:
            return None
        if math.prod(max(value.size, 1) for value in inputs) > MAX_WORK:
            return None
        max_bytes = MAX_GROWTH_BYTES + sum(value.nbytes for value in inputs)
        values = attempt(node.schema, node.attrs, inputs, max_bytes)
        self._budget -= sum(map(_bytes, values or ()))  # This ends a chain of ops that double.
        return values


def attempt(
    op: Op, attrs: Attrs, inputs: Sequence[np.ndarray], max_bytes: int
) -> list[np.ndarray] | None:
    """What a pure op gives, or None if it fails or asks for a larger tensor than `max_bytes`."""
    limit = max_tensor_bytes.set(max_bytes)
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(value) for value in op.evaluate(inputs, attrs)]
    except (Error, ValueError, IndexError, TypeError, ArithmeticError, MemoryError):
        return None
    finally:
        max_tensor_bytes.reset(limit)


def fold_constants(namer: Namer) -> Rule:
    """Make the rule that folds constants, with a budget for one graph."""
    folder = Folder()

    def fold(node: Node, nodes: Mapping[str, Node]) -> Replacement | None:
        if node.control_inputs or not all(is_constant(nodes[o.node]) for o in node.inputs):
            return None
        values = folder.values(node, [nodes[output.node].attrs["value"] for output in node.inputs])
        if values is None:
            return None
        constants = [folded(node, value, namer) for value in values]
        return Replacement([Output(constant.name) for constant in constants], (), constants)

    return fold


def folded(node: Node, value: np.ndarray, namer: Namer) -> Node:
    """A Const to stand for one of a node's outputs."""
    return evolve(make_const(namer.fresh(f"{node.name}/folded"), value), origin=node.origin)


def _is_foldable(node: Node) -> bool:
    op = node.schema
    return (
        bool(node.inputs)
        and op.is_pure
        and op.name not in ENTERS | MERGES | SWITCHES
        and all(dtype in ARRAYS for dtype in node.dtypes)
    )


def _bytes(value: np.ndarray) -> int:
    return value.nbytes + (sum(map(len, value.flat)) if value.dtype == STRING else 0)
