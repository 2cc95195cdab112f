"""Find what saved functions capture, such as variables and tables, in a model's graph.

A trace's `bound_inputs` are objects, and the file does not say which node of the graph each object
became. But the graph's own calls of traces show it, and so does the restore op, whose keys are the
objects' paths. Using those nodes gives functions and signatures the same state.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attrs import evolve

from devices.dtypes import RESOURCE, STRING
from devices.errors import Code, Error
from scheduler.formats.wire import Malformed
from scheduler.graph.attributes import FunctionRef
from scheduler.graph.definitions import FunctionDef, ModelDef, Reference
from scheduler.graph.nodes import Node, Output

_ESCAPE = re.compile(r"\.([.S])")


class Objects:
    """A SavedObjectGraph, whose objects are known by their numbers. The root is 0."""

    def __init__(self, proto: Any) -> None:
        self.nodes, self.traces = proto.nodes, proto.concrete_functions
        self._children: dict[int, dict[str, int]] = {}
        named = [child.node_id for node in self.nodes for child in node.children]
        named += [number for trace in self.traces.values() for number in trace.bound_inputs]
        if not all(0 <= number < len(self.nodes) for number in (0, *named)):
            raise Malformed("it names an object that it does not have")

    def children(self, number: int) -> dict[str, int]:
        if number not in self._children:
            self._children[number] = {c.local_name: c.node_id for c in self.nodes[number].children}
        return self._children[number]

    def at(self, path: Iterable[str]) -> int | None:
        number = 0
        for name in path:
            if name not in (children := self.children(number)):
                return None
            number = children[name]
        return number

    def saved_as(self, key: str) -> int | None:
        """The object that a checkpoint's key belongs to."""
        path, _, slot = key.partition("/.ATTRIBUTES/")[0].partition("/.OPTIMIZER_SLOT/")
        number = self.at(_unescaped(path))
        if not slot:
            return number
        *optimizer_path, name = _unescaped(slot)
        optimizer = self.at(optimizer_path)
        for each in () if optimizer is None else self.nodes[optimizer].slot_variables:
            if (each.original_variable_node_id, each.slot_name) == (number, name):
                return int(each.slot_variable_node_id)
        return None


def _unescaped(path: str) -> list[str]:
    return [_ESCAPE.sub(lambda m: "/" if m[1] == "S" else ".", name) for name in path.split("/")]


class Captures:
    """The tensor of the model's graph that stands for each object."""

    def __init__(self, objects: Objects, model: ModelDef, assets: Sequence[Any]) -> None:
        self._objects, self._assets = objects, assets
        self._handles: dict[int, Output] = {}
        if restore := _restore_call(model):
            for key, position in _restored(model.functions[_callee(restore)]):
                if (number := objects.saved_as(key)) is not None and restore.inputs[position:]:
                    self._handles[number] = restore.inputs[position]
        for node in model.nodes:
            if _callee(node) in objects.traces:
                bound = objects.traces[_callee(node)].bound_inputs
                self._handles.update(zip(reversed(bound), reversed(node.inputs), strict=False))
        if restore:
            self._match_by_name(restore.inputs)

    def _match_by_name(self, restored: Iterable[Output]) -> None:
        """Find the shards of a partitioned variable, which have no keys of their own."""
        nodes = enumerate(self._objects.nodes)
        names = {n: node.variable.name for n, node in nodes if node.HasField("variable")}
        counts, handles = Counter(names.values()), {*restored}
        for number, name in names.items():
            if counts[name] == 1 and Output(name) in handles:
                self._handles.setdefault(number, Output(name))

    def find(self, number: int) -> Output | Node:
        node = self._objects.nodes[number]
        match kind := node.WhichOneof("kind"):
            case "constant":
                return Output(node.constant.operation)
            case "asset" if 0 <= node.asset.asset_file_def_index < len(self._assets):
                path = self._assets[node.asset.asset_file_def_index]
                return Node("asset", "Const", attrs={"value": path, "dtype": STRING})
            case _ if number in self._handles:
                return self._handles[number]
            case "resource" if creator := self._creator(number):  # Nothing fills this one.
                attrs = {"f": FunctionRef(creator), "Tin": (), "Tout": (RESOURCE,)}
                return Node("resource", "StatefulPartitionedCall", attrs=attrs)
        what = f"variable {node.variable.name!r:.200}" if kind == "variable" else kind
        raise Error(Code.UNIMPLEMENTED, f"It captures a {what} that nothing in the model restores.")

    def _creator(self, resource: int) -> str | None:
        number = self._objects.children(resource).get("_create_resource", 0)
        return next(iter(self._objects.nodes[number].function.concrete_functions), None)


def _callee(node: Node) -> str:
    return callee.name if isinstance(callee := node.attrs.get("f"), FunctionRef) else ""


def _restore_call(model: ModelDef) -> Node | None:
    targets = {name for step in model.setup if step.name == "restore" for name in step.targets}
    calls = (node for node in model.nodes if node.name in targets)
    return next((node for node in calls if _callee(node) in model.functions), None)


def _restored(function: FunctionDef) -> Iterator[tuple[str, int]]:
    """Each key that a restore function reads, with the position of the handle that it fills."""
    statements = {statement.node.name: statement for statement in function.body}
    positions = {arg.name: n for n, arg in enumerate(function.inputs) if arg.dtype == RESOURCE}

    def key_of(value: Reference) -> str | None:
        source = statements.get(value.source)
        if source and source.node.op == "Identity" and source.inputs:
            source = statements.get((value := source.inputs[0]).source)
        if not (source and source.node.op == "RestoreV2" and source.inputs[1:]):
            return None
        names = statements.get(source.inputs[1].source)
        keys: Any = names and names.node.attrs.get("value")
        if getattr(keys, "dtype", None) != STRING or (value.index or 0) >= keys.size:
            return None
        return str(keys.item(value.index or 0).decode(errors="replace"))

    for statement in function.body:
        handles = [positions[r.source] for r in statement.inputs if r.source in positions]
        if len(handles) == 1:
            yield from ((key, handles[0]) for key in map(key_of, statement.inputs) if key)


def with_copies_merged(model: ModelDef) -> ModelDef:
    """Make one variable of each pair that Keras 3 writes.

    It exports a weight as a variable, which signatures read, and a copy that is initialized from
    it, which alone is restored. The object graph has one object for both, so both get one name.
    """
    if (restore := _restore_call(model)) is None:
        return model
    restored, nodes = {*restore.inputs}, {node.name: node for node in model.nodes}
    names: dict[str, Any] = {}
    for node in model.nodes:
        if node.op == "AssignVariableOp" and len(node.inputs) == 2 and node.inputs[0] in restored:
            read = nodes.get(node.inputs[1].node)
            sources = read.inputs if read and read.op == "ReadVariableOp" else ()
            for original in sources:
                if original not in restored and original.node in nodes:
                    names[node.inputs[0].node] = nodes[original.node].attrs.get("shared_name")
    merged = (
        evolve(node, attrs={**node.attrs, "shared_name": name})
        if (name := names.get(node.name))
        else node
        for node in model.nodes
    )
    return evolve(model, nodes=tuple(merged)) if names else model
