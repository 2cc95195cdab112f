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
from scheduler.cluster.parcels import OnArrival, Packer, Parcel
from scheduler.cluster.session import require_ray
from scheduler.graph.nodes import Node
from scheduler.runtime.resources import ModelState

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller
    from scheduler.cluster.worker import Worker


class Tenancy:
    """One of them. Its worker forgets it when this is collected."""

    def __init__(self, caller: "Caller", process: int, node: Node, context: Context) -> None:
        self.number = next(caller.numbers)
        self.process = process
        self._name = node.attrs.get("debug_name") or node.attrs.get("shared_name") or node.name
        self._device = str(node.device)
        self._context = context
        self._first_contents: Parcel | None = None
        self.installed_after: int | None = None  # So many replacements of its worker.
        self._has_changed = False
        self._lock = threading.Lock()
        weakref.finalize(self, caller.keepers[process].unwanted.append, self.number)

    @property
    def context(self) -> OnArrival:
        return OnArrival(_context, self.number, self._context.key, self._context.folder)

    def first_contents(self) -> Parcel | None:
        """What the model's setup left in it, if anything. This may take long."""
        store, key = self._context.store, self._context.key
        with self._lock:
            if key in store:
                require_ray()
                self._first_contents = Packer().pack({key: store[key]}).stored()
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


class Tenancies:
    """Each lasts as long as its model's state."""

    def __init__(self, caller: "Caller") -> None:
        self._caller = caller
        self._lock = threading.Lock()  # Large functions are compiled on worker threads.
        self._of: weakref.WeakKeyDictionary[ModelState, dict[Hashable, Tenancy]]
        self._streams: weakref.WeakKeyDictionary[ModelState, dict[Hashable, DeviceSpec]]
        self._of, self._streams = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()

    def of(self, state: ModelState, node: Node, process: int) -> Tenancy:
        context = state.context(node)
        key = (id(context.store), context.key)
        with self._lock:
            known = self._of.setdefault(state, {})
            if key not in known:
                known[key] = Tenancy(self._caller, process, node, context)
            return known[key]

    def home_of_stream(self, state: ModelState, node: Node) -> DeviceSpec:
        """A seeded node has one stream, whichever function runs it, so it can't change process."""
        with self._lock:
            homes = self._streams.setdefault(state, {})
            return homes.setdefault(state.context(node).key, node.device)

    def on(self, process: int) -> list[Tenancy]:
        return [tenancy for tenancy in self._all() if tenancy.process == process]

    def clear(self) -> None:
        for tenancy in self._all():
            tenancy.let_go()

    def _all(self) -> list[Tenancy]:
        with self._lock:
            return [tenancy for known in self._of.values() for tenancy in known.values()]
