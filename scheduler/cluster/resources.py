"""The caller's record of the resources and seeded random streams that live on workers.

A model is restored in the caller's process, which alone is sure to have its folder. What is to
live on a worker then moves to the object store, from which the worker takes it, and so does any
replacement. That is right only until a call may have changed it.
"""

import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

from devices.errors import Code, Error
from devices.kernels import Context
from devices.names import DeviceSpec
from scheduler.cluster.serialization import OnArrival, Payload, Serializer
from scheduler.cluster.session import require_ray
from scheduler.graph.nodes import Node
from scheduler.runtime.resources import ModelState

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller
    from scheduler.cluster.worker import Worker


class RemoteResource:
    """A resource that lives on a worker, which drops it when this record is collected."""

    def __init__(self, caller: "Caller", process: int, node: Node, context: Context) -> None:
        self.number = next(caller.numbers)
        self.process = process
        self._name = node.attrs.get("debug_name") or node.attrs.get("shared_name") or node.name
        self._device = str(node.device)
        self._context = context
        self._first_contents: Payload | None = None
        self.installed_after: int | None = None  # The worker's count of replacements, at that time.
        self._has_changed = False
        self._lock = threading.Lock()
        weakref.finalize(self, caller.supervisors[process].unwanted.append, self.number)

    @property
    def context(self) -> OnArrival:
        return OnArrival(_context, self.number, self._context.key, self._context.folder)

    def first_contents(self) -> Payload | None:
        """What the model's setup left in it, if anything. This may take long."""
        store, key = self._context.store, self._context.key
        with self._lock:
            if key in store:
                require_ray()
                self._first_contents = Serializer().serialize({key: store[key]}).stored()
                del store[key]
            return self._first_contents

    def note_change(self) -> None:
        self._has_changed = True
        self.let_go()

    def let_go(self) -> None:
        self._first_contents = None

    def require_intact(self, replacements: int) -> None:
        if self._has_changed and self.installed_after != replacements:
            raise Error(
                Code.DATA_LOSS,
                f"The updates to {self._name!r} were lost with the worker that held it. To start "
                "again from its first value, unload its model or Variable from the runtime.",
                device=self._device,
            )


def _context(worker: "Worker", number: int, key: Hashable, folder: Path | None) -> Context:
    return Context(worker.slots[number], key, folder)


class RemoteResources:
    """The records of remote resources, each of which lasts as long as its model's state."""

    def __init__(self, caller: "Caller") -> None:
        self._caller = caller
        self._lock = threading.Lock()  # Large functions are compiled on worker threads.
        self._of: weakref.WeakKeyDictionary[ModelState, dict[Hashable, RemoteResource]]
        self._streams: weakref.WeakKeyDictionary[ModelState, dict[Hashable, DeviceSpec]]
        self._of, self._streams = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()

    def of(self, state: ModelState, node: Node, process: int) -> RemoteResource:
        context = state.context(node)
        key = (id(context.store), context.key)
        with self._lock:
            known = self._of.setdefault(state, {})
            if key not in known:
                known[key] = RemoteResource(self._caller, process, node, context)
            return known[key]

    def home_of_stream(self, state: ModelState, node: Node) -> DeviceSpec:
        """Give the device of a seeded node's random stream, which no function may move."""
        with self._lock:
            homes = self._streams.setdefault(state, {})
            return homes.setdefault(state.context(node).key, node.device)

    def on(self, process: int) -> list[RemoteResource]:
        return [resource for resource in self._all() if resource.process == process]

    def clear(self) -> None:
        for resource in self._all():
            resource.let_go()

    def _all(self) -> list[RemoteResource]:
        with self._lock:
            return [resource for known in self._of.values() for resource in known.values()]
