"""Save a function, with a runtime's variables, as a SavedModel."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import trio
from attrs import evolve

from devices.dtypes import ARRAYS, name_of
from devices.errors import Code, Error
from devices.names import ANYWHERE, DeviceSpec
from scheduler.export.constants import store_large_constants
from scheduler.export.edits import legal
from scheduler.export.folders import destination, replacing
from scheduler.export.handles import Captured, Key, find_handles, pass_handles
from scheduler.export.interface import Interface, fix_types, interface_of
from scheduler.export.portable import for_tensorflow
from scheduler.export.snapshot import take_snapshot
from scheduler.export.uncheck import uncheck
from scheduler.formats.writing import SOFT_PLACEMENT, Values, encode_saved_model, write_saved_model
from scheduler.functions.function import Function
from scheduler.graph.attributes import Attrs
from scheduler.graph.definitions import ModelDef, SignatureDef, TensorInfo
from scheduler.graph.graph import Body
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node, Output
from scheduler.graph.structure import make_node
from scheduler.runtime.process import ProcessRuntime

_SIGNATURE = "serving_default"
_CALL = "StatefulPartitionedCall"
_FUNCTION_PREFIX = "__inference_"  # With TensorFlow's prefix, no function has the name of an op.

# Saves take turns, so that of two to one path it is the later values that stay.
_turns = trio.lowlevel.RunVar[trio.Lock]("saves")


async def save(
    runtime: ProcessRuntime,
    function: Function,
    path: str | os.PathLike[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    runtime.runs.require_open()
    folder = destination(path)
    fixing = runtime.background.start(partial(fix_types, function, args, kwargs, {}))
    await fixing.wait()
    function, attrs = fixing.result()
    host = runtime.devices.default
    request = host.name if function.runs_at_target else ANYWHERE
    interface, handles = await trio.to_thread.run_sync(
        _prepare, function, attrs, request, abandon_on_cancel=True
    )

    def write(variables: Mapping[Key, Captured]) -> None:
        model, values = _saved_model(interface, request, variables)
        encoded = encode_saved_model(model, values)
        with replacing(folder, trio.from_thread.check_cancelled) as draft:
            write_saved_model(draft, encoded, values)

    _turns.set(turns := _turns.get(trio.Lock()))
    async with turns:
        variables = await take_snapshot(runtime, host.name, function, handles)
        await trio.to_thread.run_sync(write, variables)  # Never abandoned: it must clean up.


def _prepare(
    function: Function, attrs: Attrs, request: DeviceSpec
) -> tuple[Interface, dict[Key, Node]]:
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
    return interface, find_handles([graph], request)


def _saved_model(
    interface: Interface, request: DeviceSpec, variables: Mapping[Key, Captured]
) -> tuple[ModelDef, Values]:
    """Lay a model out as TensorFlow does: placeholders, handles, and a call that takes them."""
    graph, constants = store_large_constants(interface.graph)
    graph, passed = pass_handles(graph, request, {**variables, **constants})
    body = Body.of(for_tensorflow(graph))
    namer = Namer([_CALL])
    inputs, nodes, values = {}, [], {}
    fed: dict[Output, Output] = {}
    dtypes = dict(zip((port.tensor for port in interface.feeds), body.input_dtypes, strict=False))
    for port in interface.inputs:  # TensorFlow refuses two keys for one placeholder.
        name, dtype = namer.fresh(legal(f"{_SIGNATURE}_{port.key}")), dtypes[port.tensor]
        nodes.append(make_node(name, "Placeholder", [], [], dtype=dtype, shape=port.shape))
        inputs[port.key] = TensorInfo(Output(name), dtype, port.shape)
        fed.setdefault(port.tensor, Output(name))
    arguments = list(fed.values())
    for variable in passed:
        wanted = legal(variable.handle.attrs["shared_name"] or variable.handle.name)
        name = namer.fresh(wanted.replace("save/", "save_"))  # The saver owns that scope.
        nodes.append(evolve(variable.named(name), name=name, device=ANYWHERE))
        arguments.append(Output(name))
        if variable.contents:
            values[name] = variable.contents
    attrs = {"f": body, "Tout": body.output_dtypes, "config_proto": SOFT_PLACEMENT}
    call = make_node(_CALL, _CALL, arguments, body.input_dtypes, **attrs)
    results = zip(interface.outputs, call.outputs, call.dtypes, strict=True)
    signature = SignatureDef(
        inputs,
        {port.key: TensorInfo(tensor, dtype, port.shape) for port, tensor, dtype in results},
        defaults=interface.defaults,
    )
    model = uncheck([*nodes, call], (), _FUNCTION_PREFIX)
    return evolve(model, signatures={_SIGNATURE: signature}), values
