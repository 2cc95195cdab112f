"""A model's variables, tables and random streams in one runtime, and where each lives."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import trio
from attrs import define

from devices.kernels import Context
from devices.names import DeviceSpec
from devices.transactions import Versioned
from scheduler.graph.definitions import ModelDef
from scheduler.graph.nodes import Node
from scheduler.passes.colocate import REQUESTED, is_handle, resource_name

Slot = dict[Hashable, Any]  # Empty until a kernel makes the resource.


@define
class _Home:
    device: DeviceSpec
    slot: Slot
    # Only the model's setup and visits have used it, so the first function that does may move it.
    is_provisional: bool


class ModelState:
    """Resources by (device, container, name), and the device of each (container, name, request)."""

    def __init__(self, model: ModelDef) -> None:
        self._folder = model.folder
        self._slots: dict[Hashable, Slot] = {}
        self._tenants: Counter[Hashable] = Counter()
        self._homes: dict[Hashable, _Home] = {}
        self._private: Slot = {}
        self._lock = threading.Lock()  # Large functions are compiled on worker threads.
        self._visits = 0  # Those in flight, whose code counts on where each resource is.
        self._moves = 0
        self.setup_steps_done = 0
        self.setting_up = trio.Lock()

    def find(self, handle: Node, *, provisional: bool) -> DeviceSpec | None:
        home = self._homes.get(_identity(handle))
        return home.device if home and (provisional or not home.is_provisional) else None

    def settle(self, handle: Node, device: DeviceSpec, *, provisional: bool) -> DeviceSpec:
        name = resource_name(handle)
        address = (device, *name)
        with self._lock:
            if (home := self._homes.get(_identity(handle))) is None:
                home = _Home(device, self._slots.setdefault(address, {}), provisional)
                self._homes[_identity(handle)] = home
                self._tenants[address] += 1
            elif home.is_provisional and not provisional:
                home.is_provisional = False
                former = (home.device, *name)
                is_alone = self._tenants[former] == 1 and address not in self._slots
                if is_alone and not self._is_visited(home.slot):
                    self._slots[address] = self._slots.pop(former)
                    self._tenants[address] = self._tenants.pop(former)
                    home.device = device
                    self._moves += 1
            return home.device

    def _is_visited(self, slot: Slot) -> bool:
        """Whether a visit is in flight, or has written what its caller may yet cancel."""
        resources = list(slot.values())
        return bool(self._visits) or any(isinstance(r, Versioned) and r.pasts for r in resources)

    @contextmanager
    def visited(self) -> Iterator[int]:
        """Keep every resource where it is. Give a number that changes whenever one has moved."""
        with self._lock:
            self._visits += 1
        try:
            yield self._moves
        finally:
            self._visits -= 1

    def context(self, node: Node) -> Context:
        if is_handle(node):
            return Context(self._homes[_identity(node)].slot, None, self._folder)
        assert node.origin is not None
        model, function, name, _ = node.origin
        # A top-level node is one and the same in every signature and subgraph.
        scope = function if model and function in model.functions else None
        return Context(self._private, (scope, name), self._folder)


def _identity(handle: Node) -> Hashable:
    return *resource_name(handle), handle.attrs[REQUESTED]
