"""Cut a function out of a model's top-level graph, between feeds and fetches."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from attrs import evolve, field, frozen

from devices.dtypes import ARRAYS, DType, named
from devices.errors import Code, Error, invalid
from devices.kernels import find_op
from devices.kernels.schema import flat_dtypes
from devices.kernels.variables import ANONYMOUS
from devices.shapes import UNKNOWN_SHAPE, Shape
from scheduler.formats.saved_models import VARIABLE_OPS
from scheduler.functions.library import Library
from scheduler.graph.editing import rewired
from scheduler.graph.graph import Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import PLACEHOLDERS, make_arg, make_node, make_return
from scheduler.passes.check import check_node
from scheduler.passes.colocate import REQUESTED, colocate, is_handle, resource_name
from scheduler.passes.prepare import prepare

UNTYPED = named("unknown")  # The output of an unknown op, fed but read by no known one.
_HANDLE_ATTRS = ("container", "shared_name", "dtype", "shape", REQUESTED)


def as_resource_handle(variable: Node) -> Node:
    """A checked VarHandleOp that names the same variable as this checked node, a reference too."""
    attrs = {key: value for key, value in variable.attrs.items() if key in _HANDLE_ATTRS}
    handle = make_node(variable.name, "VarHandleOp", [], [], **attrs)
    return evolve(handle, device=variable.device, origin=variable.origin)


# In a plain class on Python 3.11, a cached property has one lock for all instances. The loop would
# wait for a thread that compiles another model, and a child forked meanwhile would wait for ever.
@frozen(eq=False, repr=False)
class WholeGraph:
    """A model's top-level nodes, unchecked."""

    _library: Library
    nodes: dict[str, Node] = field(init=False)

    @nodes.default
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self._library.model.nodes}

    @cached_property
    def _colocated(self) -> tuple[Node, ...]:
        """The nodes, with each handle's device fixed, so that all functions mean one resource."""
        return tuple(
            evolve(node, attrs={**node.attrs, REQUESTED: node.device}) if is_handle(node) else node
            for node in colocate(self._library.model.nodes)
        )

    @cached_property
    def variable_handles(self) -> dict[str, Node]:
        """A checked VarHandleOp for each variable of arrays, references too, by a unique name."""
        handles: dict[Hashable, Node] = {}
        # TensorFlow 2 keeps each asset's path in a variable that is none of the model's own.
        model = self._library.model
        paths = {feed for step in model.setup for feed in step.feeds} if model.folder else set()
        assignments = (node.inputs for node in self._colocated if node.op == "AssignVariableOp")
        of_assets = {inputs[0].node for inputs in assignments if paths.intersection(inputs[1:])}
        for node in self._colocated:
            dtype = None if node.name in of_assets else node.attrs.get("dtype")
            if node.op in VARIABLE_OPS and isinstance(dtype, np.dtype) and dtype in ARRAYS:
                origin = self._library.origin(model.name, node.name)
                handle = as_resource_handle(check_node(node, [], self._library, origin))
                if handle.attrs["shared_name"] != ANONYMOUS:
                    handles.setdefault((resource_name(handle), node.device), handle)
        namer = Namer()
        return {namer.fresh(h.attrs["shared_name"] or h.name): h for h in handles.values()}

    def require(self, name: str) -> Node:
        if name not in self.nodes:
            from difflib import get_close_matches

            close = get_close_matches(name, list(self.nodes)[:10_000], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise Error(Code.NOT_FOUND, f"The graph has no node {name!r}.{hint}")
        return self.nodes[name]

    def shape(self, feed: Output) -> Shape:
        node = self.require(feed.node)
        shape = node.attrs.get("shape") if node.op.startswith("Placeholder") else None
        return shape if isinstance(shape, Shape) else UNKNOWN_SHAPE

    def dtype(self, feed: Output) -> DType:
        """A tensor's dtype, from the op that makes it or, if that is unknown, one that reads it."""
        producer = self.require(feed.node)
        if declared := self._library.outputs_of(producer):
            try:
                dtypes = flat_dtypes(*declared)
            except Error as error:
                raise producer.blamed_for(error) from None
            if feed.slot >= len(dtypes):
                raise invalid(f"There is no tensor {str(feed)!r} to feed.")
            return dtypes[feed.slot]
        for node in self.nodes.values():
            if feed in node.inputs and (op := find_op(node.op)):
                with suppress(Error, IndexError):
                    return flat_dtypes(op.inputs, node.attrs)[node.inputs.index(feed)]
        return UNTYPED

    def cut(
        self,
        name: str,
        feeds: Sequence[Output],
        dtypes: Sequence[DType],
        fetches: Sequence[Output],
        targets: Sequence[str],
        added: Sequence[Node] = (),
    ) -> Graph:
        """The function from `feeds` to `fetches`, in the graph with the `added` nodes."""
        known = self.nodes | {node.name: node for node in added} if added else self.nodes
        namer = Namer(known)
        # A placeholder that is fed has run, so its argument takes its place and its name.
        replaced = {feed.node for feed in feeds if known[feed.node].op in PLACEHOLDERS}
        names = [feed.node if feed.node in replaced else namer.fresh(feed.node) for feed in feeds]
        fed = dict(zip(feeds, map(Output, names), strict=True))
        end = make_return(namer.fresh("return"), fetches, targets, Code.INVALID_ARGUMENT)
        whole = (*self._colocated, *added, end)
        kept = (rewired(node, fed) for node in whole if node.name not in replaced)
        nodes = (*map(make_arg, names, dtypes), *kept)
        return prepare(Graph(name, nodes, tuple(names)), self._library)
