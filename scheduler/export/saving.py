"""Save functions, with a runtime's variables, as a SavedModel."""

import os
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import trio
from attrs import evolve
from numpy.typing import NDArray

from devices.dtypes import ARRAYS, name_of
from devices.errors import Code, Error, invalid
from devices.names import ANYWHERE, DeviceSpec
from scheduler.export.constants import store_large_constants
from scheduler.export.edits import legal
from scheduler.export.folders import destination, replacing
from scheduler.export.handles import (
    Captured,
    Key,
    find_handles,
    key_of,
    pass_handles,
    require_values,
)
from scheduler.export.interface import Interface, fix_types, interface_of
from scheduler.export.portable import for_tensorflow
from scheduler.export.snapshot import take_snapshot
from scheduler.export.uncheck import uncheck
from scheduler.formats.writing import SOFT_PLACEMENT, Values, encode_saved_model, write_saved_model
from scheduler.functions.function import Function
from scheduler.functions.model import Model
from scheduler.functions.variable import ModelVariable
from scheduler.graph.attributes import Attrs
from scheduler.graph.definitions import ModelDef, SignatureDef, TensorInfo
from scheduler.graph.graph import Body, Graph
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_node
from scheduler.runtime.process import ProcessRuntime
from scheduler.tracing.variable_trees import VariableTree, names_in_a_save

_DEFAULT_SIGNATURE = "serving_default"
_CALL = "StatefulPartitionedCall"
_FUNCTION_PREFIX = "__inference_"  # With TensorFlow's prefix, no function has the name of an op.

_turns = trio.lowlevel.RunVar[trio.Lock]("saves")


def turn_at_files() -> trio.Lock:
    """Saves and restores take turns. Of two saves to one path, it is the later values that stay."""
    _turns.set(turns := _turns.get(trio.Lock()))
    return turns


class _Examples(NamedTuple):
    function: Function
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class _Signature(NamedTuple):
    function: Function
    interface: Interface
    request: DeviceSpec  # What its handles inherit.
    handles: Mapping[Key, Node]


async def save(
    runtime: ProcessRuntime,
    saved: Any,
    path: str | os.PathLike[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    runtime.runs.require_open()
    folder = destination(path)
    functions, tree = _contents(saved, args, kwargs)
    signatures = {name: await _signature(runtime, *given) for name, given in functions.items()}
    handles = {key_of(variable.handle, ANYWHERE): variable.handle for variable in tree.leaves}
    models = [variable.model for variable in tree.leaves]
    for signature in signatures.values():
        handles |= signature.handles
        models += signature.function.models

    def write(variables: Mapping[Key, Captured]) -> None:
        model, values = _saved_model(signatures, variables, _names(variables, models, tree))
        encoded = encode_saved_model(model, values)
        with replacing(folder, trio.from_thread.check_cancelled) as draft:
            write_saved_model(draft, encoded, values)

    async with turn_at_files():
        variables = await take_snapshot(runtime, models, handles)
        for variable in tree.leaves:
            if not variables[key_of(variable.handle, ANYWHERE)].contents:
                message = f"The variable {variable.name!r} has no value to save. Assign it first."
                raise Error(Code.FAILED_PRECONDITION, message)
        await trio.to_thread.run_sync(write, variables)  # Never abandoned: it must clean up.


def _contents(
    saved: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, _Examples], VariableTree]:
    """Sort what `save` was given into functions, by their signatures' names, and variables."""
    if not isinstance(saved, Mapping | tuple | list | ModelVariable):
        return {_DEFAULT_SIGNATURE: _Examples(saved, args, kwargs)}, VariableTree.of(None, "save")
    if args or kwargs:
        raise invalid(
            "Examples follow the path only for a single function. With several, write "
            "{'name': (function, *examples)}."
        )
    functions = {}
    entries = saved if isinstance(saved, Mapping) else {}
    for name, entry in entries.items():
        function, *examples = entry if isinstance(entry, tuple) and entry else (entry,)
        if callable(function):
            if not isinstance(name, str) or not name or name.startswith("__saved_model_"):
                raise invalid(f"{name!r:.80} can't name a signature. Write one such as 'train'.")
            functions[name] = _Examples(function, examples, {})
    rest = {k: v for k, v in entries.items() if k not in functions} if functions else saved
    tree = VariableTree.of(rest, "save", also="a function, a dict of functions, or ")
    if not (functions or tree.leaves):
        raise invalid(f"There is no function or variable to save in {saved!r:.80}.")
    return functions, tree


async def _signature(
    runtime: ProcessRuntime, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> _Signature:
    fixing = runtime.background.start(partial(fix_types, function, args, kwargs, {}))
    await fixing.wait()
    function, attrs = fixing.result()
    request = runtime.devices.default.name if function.runs_at_target else ANYWHERE
    return await trio.to_thread.run_sync(_prepare, function, attrs, request, abandon_on_cancel=True)


def _prepare(function: Function, attrs: Attrs, request: DeviceSpec) -> _Signature:
    interface = interface_of(function, attrs).with_an_output()
    graph = interface.graph
    tensors = [*map(Output, graph.parameters), *graph.results]
    for port, tensor in zip((*interface.feeds, *interface.outputs), tensors, strict=True):
        if (dtype := graph.dtype(tensor)) not in ARRAYS:
            raise Error(
                Code.UNIMPLEMENTED,
                f"A signature takes and gives only arrays, but {port.key!r} is a "
                f"{name_of(dtype)}. Save a function that calls this one.",
                function=function.name,
            )
    return _Signature(function, interface, request, find_handles([graph], request))


def _names(
    captured: Mapping[Key, Captured], models: Sequence[Model], tree: VariableTree
) -> dict[Captured, str]:
    """Name the variables that a user can name again, in a `restore`."""
    listed = (variable for model in dict.fromkeys(models) for variable in model.variables.values())
    found = {v: captured[key] for v in listed if (key := key_of(v.handle, ANYWHERE)) in captured}
    keys = {variable: key for key, variable in reversed(tree.by_key().items())}
    return {found[variable]: name for variable, name in names_in_a_save(found, keys).items()}


def _saved_model(
    signatures: Mapping[str, _Signature],
    variables: Mapping[Key, Captured],
    names: Mapping[Captured, str],
) -> tuple[ModelDef, Values]:
    """Lay a model out as TensorFlow does: placeholders, handles, and calls that take them."""
    stored: dict[Hashable, Captured] = {}
    passing = []
    for _, interface, request, handles in signatures.values():
        graph, constants = store_large_constants(interface.graph, stored)
        own = {key: variables[key] for key in handles}
        passing.append(pass_handles(graph, request, {**own, **constants}))
    require_values(passing)
    top = _TopLevel(names)
    for variable in dict.fromkeys((*variables.values(), *stored.values())):
        top.add_variable(variable)
    definitions = {
        name: top.add_call(name, signature.interface, *pair)
        for (name, signature), pair in zip(signatures.items(), passing, strict=True)
    }
    return evolve(uncheck(top.nodes, (), _FUNCTION_PREFIX), signatures=definitions), top.values


class _TopLevel:
    """The top-level nodes of a file in the making, and the values for its checkpoint."""

    def __init__(self, names: Mapping[Captured, str]) -> None:
        self.nodes: list[Node] = []
        self.values: dict[str, tuple[NDArray[Any], ...]] = {}
        self._names = names
        self._node_namer, self._resource_namer = Namer(), Namer(names.values())
        self._handles: dict[Captured, Output] = {}

    def _add(self, wanted: str, node: Node) -> Node:
        name = legal(wanted).replace("save/", "save_")  # The saver owns that scope.
        self.nodes.append(evolve(node, name=self._node_namer.fresh(name)))
        return self.nodes[-1]

    def add_variable(self, variable: Captured) -> None:
        name = self._names.get(variable) or self._resource_namer.fresh(
            legal(variable.handle.attrs["shared_name"] or variable.handle.name)
        )
        handle = self._add(name, evolve(variable.named(name), device=ANYWHERE))
        self._handles[variable] = Output(handle.name)
        if variable.contents:
            self.values[handle.name] = variable.contents

    def add_call(
        self, name: str, interface: Interface, graph: Graph, passed: Sequence[Captured]
    ) -> SignatureDef:
        body = Body.of(for_tensorflow(graph))
        inputs = {}
        fed: dict[Output, Output] = {}
        dtypes = dict(zip((p.tensor for p in interface.feeds), body.input_dtypes, strict=False))
        for port in interface.inputs:  # TensorFlow refuses two keys for one placeholder.
            dtype = dtypes[port.tensor]
            placeholder = make_node("", "Placeholder", [], [], dtype=dtype, shape=port.shape)
            tensor = Output(self._add(f"{name}_{port.key}", placeholder).name)
            inputs[port.key] = TensorInfo(tensor, dtype, port.shape)
            fed.setdefault(port.tensor, tensor)
        arguments = [*fed.values(), *(self._handles[variable] for variable in passed)]
        attrs = {"f": body, "Tout": body.output_dtypes, "config_proto": SOFT_PLACEMENT}
        call = self._add(_CALL, make_node("", _CALL, arguments, body.input_dtypes, **attrs))
        results = zip(interface.outputs, call.outputs, call.dtypes, strict=True)
        return SignatureDef(
            inputs,
            {port.key: TensorInfo(tensor, dtype, port.shape) for port, tensor, dtype in results},
            defaults=interface.defaults,
        )
