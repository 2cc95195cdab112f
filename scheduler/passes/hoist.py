"""Move out of a While what each iteration would otherwise do again."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from attrs import evolve

from devices.dtypes import INT32, DType
from devices.kernels.elements import full_sizes
from devices.shapes import Shape
from scheduler.graph.builder import GraphBuilder
from scheduler.graph.editing import rewired
from scheduler.graph.graph import Body, Graph, all_nodes, callees
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import ARG, RETURN, is_constant, make_arg, make_node
from scheduler.graph.traversal import prune
from scheduler.ops.calls import WHILES
from scheduler.passes import loops
from scheduler.passes.deadness import possibly_dead
from scheduler.passes.inline import inline
from scheduler.passes.simplify import simplify
from scheduler.passes.weights import may_write, read_first

_READS = frozenset({"ReadVariableOp", "ResourceGather"})
_HARMLESS = _READS | {ARG.name, RETURN.name, "Assert", "ReadWeight", "VarHandleOp"}


def hoist_from_loops(graph: Graph, *, for_native: bool = False) -> Graph:
    """Hoist reads of variables, products of a scanned list's items, and invariant arithmetic.

    A loop that then has no reads left is pure, so for native code more of them are hoisted.
    """
    whiles = {node.name for node in graph.nodes if node.schema.name in WHILES}
    if not whiles:
        return graph
    has_effects = cache(lambda: _has_effects(graph))
    assigned = cache(lambda: _surely_assigned(graph))
    names = whiles - possibly_dead(graph)
    editor, changed = GraphBuilder(graph.name, graph.by_name), False
    for node in graph.nodes:
        if node.name in names:
            loop, eagerly = _LoopHoister(node, editor), for_native and not may_write(graph)
            loop.hoist_reads(assigned(), keep_order=has_effects() and not eagerly, eagerly=eagerly)
            loop.hoist_products()
            loop.hoist_arithmetic()
            if loop.has_changed:
                node, changed = loop.rebuilt(), True
        editor.keep(node)
    return prune(editor.edited(graph)) if changed else graph


def _surely_assigned(graph: Graph) -> set[Output]:
    """The variables that must have values: the graph reads them and does not assign them."""
    dead = possibly_dead(graph)
    readers = (node for node in graph.nodes if node.op in _READS)
    reads = {node.inputs[0] for node in readers if node.name not in dead}
    return reads - {node.inputs[0] for node in graph.nodes if node.op == "AssignVariableOp"}


def _has_effects(graph: Graph) -> bool:
    """Whether a graph, or what it calls, might write a variable or wait for one to be written."""
    others = (node for node in all_nodes(graph) if not any(callees(node)))
    return not all(node.schema.is_pure or node.schema.name in _HARMLESS for node in others)


class _LoopHoister:
    """A While that is being rewritten. Each hoisted value becomes a new, invariant variable."""

    def __init__(self, node: Node, outside: GraphBuilder) -> None:
        self._node = node
        self._outside = outside
        self._cond = simplify(inline(node.attrs["cond"].graph))
        self._body = simplify(inline(node.attrs["body"].graph))
        self._inputs = list(node.inputs)
        self._after = list(node.control_inputs)
        initial = [outside.nodes[output.node] for output in node.inputs]
        # Hoisting from a loop that makes no trip could raise an error that it never would.
        self._iterates = loops.surely_iterates(self._cond, initial)

    @property
    def has_changed(self) -> bool:
        return len(self._inputs) > len(self._node.inputs)

    def rebuilt(self) -> Node:
        after = [*dict.fromkeys(self._after)]
        return loops.rebuilt(self._node, self._cond, self._body, self._inputs, after)

    def hoist_reads(self, assigned: set[Output], *, keep_order: bool, eagerly: bool) -> None:
        if _has_effects(self._body):
            return
        # A loop that is not counted may be polling a variable that another branch will write.
        if not loops.is_counted(self._cond, self._body) and not (
            eagerly and self._only_reads_weights()
        ):
            return
        if eagerly:
            self._body = read_first(self._body)
        outer, dead = self._outer_values(), possibly_dead(self._body)
        after = tuple(dict.fromkeys(self._node.predecessors)) if keep_order else ()
        hoisted = {}
        for node in self._body.nodes:
            handle = (
                outer.get(node.inputs[0]) if node.op in _READS and len(node.inputs) == 1 else None
            )
            if handle and node.name not in dead and (self._iterates or handle in assigned):
                read = evolve(self._moved(node, [handle]), control_inputs=after)
                hoisted[Output(node.name)] = Output(self._outside.add(read).name)
        self._substitute(hoisted)

    def _only_reads_weights(self) -> bool:
        """Whether a counter bounds the loop, and no variable that it reads is a mere flag."""
        outer = self._outer_values()
        handles = (outer.get(node.inputs[0]) for node in self._body.nodes if node.op in _READS)
        shapes = (h and self._outside.nodes[h.node].attrs.get("shape") for h in handles)
        are_weights = all(shape and math.prod(full_sizes(shape) or ()) > 1 for shape in shapes)
        return are_weights and loops.is_bounded(self._cond, self._body)

    def hoist_products(self) -> None:
        """Multiply all the items of a list by a matrix at once, as in a recurrent network."""
        outer, outside = self._outer_values(), self._outside
        items = {Output(node.name): node for node in loops.items_scanned(self._body)}
        lists: dict[str, tuple[Node, Output]] = {}
        for node in self._body.nodes:
            if node.op != "MatMul" or node.inputs[0] not in items or node.attrs["transpose_a"]:
                continue
            item, weights = items[node.inputs[0]], self._outer(node.inputs[1], outer)
            maker = outside.nodes[outer[loops.source_of(item.inputs[0], self._body)].node]
            # BatchMatMulV2 can transpose complex weights only by conjugating them too.
            is_conjugated = node.attrs["transpose_b"] and node.dtypes[0].kind == "c"
            if weights and maker.op == "TensorListFromTensor" and not is_conjugated:
                moved = self._moved(node, ())
                products = _all_products(moved, maker.inputs[0], weights, outside)
                any_shape = outside.constant(np.array(-1, INT32), "constant")
                listed = _add_for(moved, outside, "TensorListFromTensor", products, any_shape)
                lists[node.name] = (item, listed)
        if lists:
            parameters = self._extend([listed for _, listed in lists.values()])
            self._take_products(lists, dict(zip(lists, parameters, strict=True)))

    def _take_products(
        self, lists: dict[str, tuple[Node, Output]], parameters: dict[str, Output]
    ) -> None:
        inside = GraphBuilder(self._body.name, self._body.by_name)
        for node in self._body.nodes:
            if node.name in lists:
                item, _ = lists[node.name]
                inputs = (
                    parameters[node.name],
                    item.inputs[1],
                    inside.constant(np.array(-1, INT32), "constant"),
                )
                attrs = {"element_dtype": node.dtypes[0]}
                taken = make_node(node.name, item.op, inputs, [*map(inside.dtype, inputs)], **attrs)
                after = (*item.control_inputs, *node.control_inputs)
                node = evolve(taken, control_inputs=after, device=node.device, origin=item.origin)
            inside.keep(node)
        self._body = prune(inside.edited(self._body))

    def hoist_arithmetic(self) -> None:
        outer = self._outer_values()
        dead = possibly_dead(self._body)
        moved: dict[Output, Output] = {}
        for node in self._body.nodes:
            is_free = node.inputs and not node.control_inputs and node.name not in dead
            if is_free and node.schema.is_pure and node.schema.name != "Identity":
                known = (o in outer or is_constant(self._body[o.node]) for o in node.inputs)
                if all(known) and self._iterates:
                    inputs = [self._outer(output, outer) for output in node.inputs]
                    copy = self._outside.add(self._moved(node, filter(None, inputs)))
                    moved.update(zip(node.outputs, copy.outputs, strict=True))
                    outer.update(zip(node.outputs, copy.outputs, strict=True))
        self._substitute(moved)

    def _outer_values(self) -> dict[Output, Output]:
        """Map each invariant parameter to the value outside the loop that it always has."""
        return {inner: self._inputs[i] for inner, i in loops.invariants(self._body).items()}

    def _outer(self, inner: Output, outer: dict[Output, Output]) -> Output | None:
        if inner not in outer and is_constant(node := self._body[inner.node]):
            outer[inner] = Output(self._outside.add(node).name)
        return outer.get(inner)

    def _moved(self, node: Node, inputs: Iterable[Output]) -> Node:
        return evolve(
            node,
            name=f"{self._node.name}/{node.name}",
            inputs=tuple(inputs),
            device=node.device.filled_from(self._node.device),
            colocate_with=(),
        )

    def _substitute(self, hoisted: dict[Output, Output]) -> None:
        """Have the body read these values from new variables, and drop the nodes that made them."""
        gone = {inner.node for inner in hoisted}
        readers = (node for node in self._body.nodes if node.name not in gone)
        needed = [*dict.fromkeys(o for node in readers for o in node.inputs if o in hoisted)]
        if not needed:
            return
        awaited = {name for node in self._body.nodes for name in node.control_inputs}
        self._after += [outer.node for inner, outer in hoisted.items() if inner.node in awaited]
        given = dict(zip(needed, self._extend([hoisted[inner] for inner in needed]), strict=True))
        kept = (node for node in self._body.nodes if node.name not in gone)
        nodes = tuple(
            rewired(n, given, (c for c in n.control_inputs if c not in gone)) for n in kept
        )
        self._body = simplify(prune(evolve(self._body, nodes=nodes)))

    def _extend(self, values: list[Output]) -> list[Output]:
        """Add invariant loop variables. Return the body's parameters for them."""
        self._inputs += values
        dtypes = [*map(self._outside.dtype, values)]
        self._cond = _with_parameters(self._cond, dtypes)
        body = _with_parameters(self._body, dtypes)
        added = [*map(Output, body.parameters[-len(values) :])]
        *nodes, end = body.nodes
        attrs = {**end.attrs, "names": (*end.attrs["names"], *map(str, added))}
        end = evolve(end, inputs=(*end.inputs, *added), attrs=attrs)
        self._body = evolve(body, nodes=(*nodes, end))
        return added


def _all_products(product: Node, rows: Output, matrix: Output, outside: GraphBuilder) -> Output:
    """Multiply each of `rows` by `matrix`. With no rows, their shapes need not fit."""
    branch = GraphBuilder(f"{product.name}/all")
    branch.device, branch.origin = product.device, product.origin
    given = [branch.parameter(name, product.dtypes[0]) for name in ("rows", "matrix")]
    checked = [
        branch.op("EnsureShape", [value], shape=Shape((None,) * rank)).outputs[0]
        for value, rank in zip(given, (3, 2), strict=True)
    ]
    products = branch.op("BatchMatMulV2", checked, adj_y=product.attrs["transpose_b"])
    sizes = _add_for(product, outside, "Shape", rows)
    count = _add_for(
        product,
        outside,
        "GatherV2",
        sizes,
        *(outside.constant(np.array(0, INT32), "constant"),) * 2,
    )
    some, none = (Body.of(branch.finish(results)) for results in (products.outputs, given[:1]))
    branches = {"then_branch": some, "else_branch": none, "Tout": product.dtypes}
    return _add_for(product, outside, "StatelessIf", count, rows, matrix, **branches)


def _add_for(node: Node, builder: GraphBuilder, op: str, *inputs: Output, **attrs: Any) -> Output:
    """Add an op that has the device of `node`, and whose errors name `node`."""
    new = make_node(f"{node.name}/{op}", op, inputs, [*map(builder.dtype, inputs)], **attrs)
    return Output(builder.add(evolve(new, device=node.device, origin=node.origin)).name)


def _with_parameters(graph: Graph, dtypes: list[DType]) -> Graph:
    namer, count = Namer(graph.by_name), len(graph.parameters)
    added = [make_arg(namer.fresh("hoisted"), dtype) for dtype in dtypes]
    nodes = (*graph.nodes[:count], *added, *graph.nodes[count:])
    return Graph(graph.name, nodes, (*graph.parameters, *(node.name for node in added)))
