"""The partitioned form of a function, as a GraphDef."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import trio
from attrs import evolve

from devices.device import Device
from devices.device_set import DeviceSet
from devices.errors import invalid
from devices.names import ANYWHERE, DeviceSpec
from scheduler.export.boundary import as_graph_def
from scheduler.export.calls import call_partitions
from scheduler.export.handles import Captured, Key, find_handles, pass_handles, require_values
from scheduler.export.initializers import with_initializers
from scheduler.export.interface import fix_types, interface_of
from scheduler.export.placing import place_all
from scheduler.export.snapshot import take_snapshot
from scheduler.formats import encode_graph
from scheduler.functions.function import Function
from scheduler.graph.nodes import Node
from scheduler.passes.place import Placement, Site
from scheduler.runtime.process import open_process_runtime


def partition(
    function: Function,
    devices: Iterable[str | Device],
    *examples: Any,
    target: str | Device | None = None,
    attrs: Mapping[str, Any] | None = None,
    placement: Placement | None = None,
) -> bytes:
    """A binary GraphDef that runs `function` as one PartitionedCall for each device that it uses.

    The devices are only names here, and need not exist. `examples` fix a traced function's types.
    The keywords are those of `instantiate`: `target` is the host, by default the first device.
    """
    if placement is not None and not callable(placement):
        raise invalid("placement must be a function from a node to a device's name.")
    available = DeviceSet(_new_devices(devices))
    host = available.default.name
    if target is not None:
        host = available.require(DeviceSpec.parse_any(_name(target)), host)
    function, attrs = fix_types(function, examples, {}, attrs or {})
    interface = interface_of(function, attrs)
    if inside := [name for name in interface.targets if name not in interface.graph.targets]:
        raise invalid(f"The target {inside[0]!r} is inside a loop. Name one of the loop's Exits.")
    for device, source in interface.named_devices.items():
        if not available.matching(device):
            raise available.no_such_device(device).at(source=source)

    site = Site(host, host if function.runs_at_target else ANYWHERE)
    handles = find_handles([interface.graph], site.request)
    variables = _restored(function, handles, list(available)) if handles else {}
    passing = pass_handles(interface.graph, site.request, variables)
    require_values([passing])
    graph = with_initializers(*passing)
    graph = place_all(graph, [port.device for port in interface.feeds], site, available, placement)
    used = {node.device for node in graph.nodes[:-1] if node.device}
    if len(used) <= 1:
        only = next(iter(used), host)
        graph = evolve(graph, nodes=tuple(evolve(node, device=only) for node in graph.nodes))
        return encode_graph(as_graph_def(evolve(interface, graph=graph), only))
    interface, function_devices = call_partitions(evolve(interface, graph=graph), host)
    return encode_graph(as_graph_def(interface, host), function_devices)


def _new_devices(devices: Iterable[str | Device]) -> list[Device]:
    """New devices with these names, since the caller's may belong to an open runtime."""
    if isinstance(devices, str | Device):
        devices = [devices]
    elif not isinstance(devices, Iterable):
        raise invalid(f"devices must be a list such as ['CPU:0', 'CPU:1'], not {devices!r:.80}.")
    return [Device(_name(device)) for device in devices]


def _name(device: str | Device) -> str:
    return str(device.name) if isinstance(device, Device) else device


def _restored(
    function: Function, handles: Mapping[Key, Node], devices: Sequence[Device]
) -> dict[Key, Captured]:
    """The variables as a new runtime has them."""

    async def restore() -> dict[Key, Captured]:
        async with open_process_runtime(devices) as runtime:
            return await take_snapshot(runtime, function.models, handles)

    with ThreadPoolExecutor(1) as thread:  # The caller's may be running trio already.
        return thread.submit(trio.run, restore).result()
