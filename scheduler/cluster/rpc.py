"""RPC handlers: what one process asks of another, besides generated code. Each is a strand."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import trio

from devices.dtypes import Resource
from devices.errors import Code, Error, invalid
from devices.kernels import find_op
from devices.kernels.variables import Variable
from devices.locks import with_locks
from devices.transactions import Versioned
from scheduler.cluster.handles import RemoteHandle, remote_handles
from scheduler.cluster.part import Entry, Part
from scheduler.cluster.remote import Address
from scheduler.cluster.serialization import Payload, Serializer
from scheduler.compiler.module import Module
from scheduler.ops.protocol import Await, Steps

if TYPE_CHECKING:
    from scheduler.cluster.worker import Worker


def install(part: Part, number: int, code: Payload, slots: Mapping[int, Payload | None]) -> Steps:
    """Take in a module, and those of its resources that are not here yet."""
    worker = cast("Worker", part.peer)
    for slot, contents in slots.items():
        if slot not in worker.slots:
            first = {} if contents is None else (yield _on_a_thread(contents.deserialize, worker))
            worker.slots.setdefault(slot, first)
    worker.modules[number] = yield _on_a_thread(_load, code, worker)


def _load(code: Payload, worker: "Worker") -> Module:
    try:
        return Module.from_excerpt(code.deserialize(worker))
    except ImportError as failure:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"The worker can't import what one of the function's ops uses: {failure}. "
            "Install it on the worker's machine, or give Ray a runtime_env that has it.",
        ) from None


def _on_a_thread(*call: Any) -> Await:
    return Await(trio.to_thread.run_sync, call)


def forget(part: Part, numbers: Sequence[int]) -> Steps:
    worker = cast("Worker", part.peer)
    for number in numbers:
        worker.modules.pop(number, None)
        worker.slots.pop(number, None)
    yield from ()


def call(part: Part, entry: Entry, *args: Any) -> Steps:
    """Call a program, in whichever process its site is."""
    assert part.run.current is not None
    if entry.address == (part.peer.process, str(part.run.current.device.name)):
        return (yield from _enter(part, entry.module, entry.name, *args))
    return (yield from part.ask(entry.address, _enter, entry.module, entry.name, *args))


def _enter(part: Part, module: int, name: str, *args: Any) -> Steps:
    return (yield part.peer.modules[module].globals[name](part.run, *args))


def with_copies(part: Part, values: Sequence[Any]) -> Steps:
    """The values, with a copy of its resource in place of each remote handle."""
    copies: dict[RemoteHandle, Resource] = {}
    handles = remote_handles(values)
    for process in {handle.process for handle in handles}:
        own = [handle for handle in handles if handle.process == process]
        payload = yield from part.ask(Address(process), _copy, own)
        copies.update(zip(own, payload.deserialize(part.peer), strict=True))
    return [copies[value] if type(value) is RemoteHandle else value for value in values]


def _copy(part: Part, resources: Sequence[Resource]) -> Steps:
    yield from ()
    return with_locks(resources, lambda: Serializer().serialize([*map(_as_seen, resources)]))


def _as_seen(resource: Resource) -> Resource:
    """Copy a resource as the current call sees it. A later write leaves the copy alone."""
    if isinstance(resource, Variable) and resource.is_initialized:
        resource.read(keep=False)
    return resource.seen().copy() if isinstance(resource, Versioned) else resource


def run_at_home(part: Part, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Steps:
    """Run a kernel in the process that has its resources, which placement could not tell."""
    resources = [value for value in inputs if isinstance(value, Resource)]
    homes = {r.process if isinstance(r, RemoteHandle) else part.peer.process for r in resources}
    if len(homes) > 1:
        raise invalid(
            "One op can't use resources that live in different processes. "
            "Put them on one worker in the first function that uses them."
        )
    outputs = yield from part.ask(Address(homes.pop()), _run_kernel, op, inputs, attrs)
    if isinstance(outputs, Error):
        raise outputs
    return outputs


def _run_kernel(part: Part, name: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Steps:
    yield from ()
    op = find_op(name)
    assert op is not None
    resources = [value for value in inputs if isinstance(value, Resource)]
    try:
        return with_locks(resources, op.run, *inputs, **attrs)
    except Error as error:
        return error  # The node that asked raises it.
