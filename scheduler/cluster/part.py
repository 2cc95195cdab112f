"""One process's part of a run: its strands, and the letters that tie it to the other parts.

Only a Recv that a file holds can leave a run stuck. In a run that has one, each part counts its
letters to and from every other, and tells the caller whenever it has nothing left to do. Once the
caller is idle too, and each count of letters sent equals that of letters received, nothing can
wake any part again.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import trio

from devices.dtypes import Resource
from devices.names import DeviceSpec
from devices.timeslice import Timeslice
from rendezvous import Key
from scheduler.cluster.mail import Letter, Ticket
from scheduler.cluster.parcels import OnArrival, Packer, Parcel
from scheduler.cluster.remote import CALLER, Address
from scheduler.compiler.program import Program
from scheduler.graph.nodes import Node
from scheduler.ops.protocol import Steps
from scheduler.runtime.failures import never_finishes
from scheduler.runtime.run import Run
from scheduler.runtime.threaded_run import ThreadedRun
from scheduler.runtime.watching import Watcher

if TYPE_CHECKING:
    from scheduler.cluster.host import Host

KEYS_PER_PROCESS = 1 << 48

Channel = tuple[int, int]  # From one process to another.


class Entry(NamedTuple):
    """A generated function, and where it runs."""

    address: Address
    module: int
    name: str


class Part(Run):
    """What it starts elsewhere is a function that pickle can name: (part, *args) -> steps."""

    def __init__(
        self,
        host: "Host",
        ticket: Ticket,
        workers: Collection[int],
        program: Program,
        timeslice: Timeslice,
        watcher: Watcher | None = None,
    ) -> None:
        super().__init__(program, timeslice, watcher)
        self.host = host
        self.ticket = ticket
        self.workers = workers  # Those that the run may reach. Only the caller's part knows.
        self._keys_given = host.process * KEYS_PER_PROCESS
        self._exported: set[Resource] = set()  # Elsewhere, a handle may be all that is left of one.
        self._counting = threading.Lock()
        self._in_transit: Counter[Channel] = Counter()
        self._stuck: dict[int, list[Node | None]] = {}  # What each worker last waited for.

    @trio.lowlevel.enable_ki_protection
    async def execute(self, args: Sequence[Any]) -> Sequence[Any]:
        results = None
        try:
            results = await super().execute(args)
            return results
        finally:
            self._exported.clear()
            self.host.end(self, has_results=results is not None)

    # For strands.

    def send_to(self, process: int, key: Key, value: Any) -> None:
        self._post(process, "send", key, value)

    def start(self, entry: Entry, *args: Any) -> None:
        self._start_at(entry.address, generated, entry.module, entry.name, *args)

    def ask(self, address: Address, function: Callable[..., Steps], *args: Any) -> Steps:
        """Run a function at an address, and wait for what it returns."""
        key = self.activate(1)
        self._start_at(address, _answer, self.host.process, key, function, *args)
        return (yield key)

    def _start_at(self, address: Address, function: Callable[..., Steps], *args: Any) -> None:
        assert self.current is not None
        self._post(
            address.process, "_begin", address.device, self.current.depth + 1, function, args
        )

    def _post(self, process: int, method: str, *args: Any) -> None:
        if process == self.host.process:
            getattr(self, method)(*args)
            return
        parcel = Packer(self._export).pack((method, args))
        if self.ticket.may_stall:
            self._count((self.host.process, process), 1)
        self.host.post(process, Letter(self.ticket, parcel))

    def _export(self, resource: Resource) -> OnArrival:
        self._exported.add(resource)
        return self.host.exports.handle_for(resource)

    # For the host.

    def receive(self, sender: int, parcel: Parcel) -> None:
        """Act on a letter. This only makes strands ready, so it is for `feed`."""
        method, args = parcel.unpack(self.host)
        getattr(self, method)(*args)
        if self.ticket.may_stall and method != "abort":
            # By a strand, so that the part is seen to fall idle afterwards.
            count = partial(self._count, (sender, self.host.process), -(method != "_hear_of_stall"))
            self.spawn(self.host.devices.default, _at_once(count), 1)

    def _begin(
        self, device: str | None, depth: int, function: Callable[..., Steps], args: tuple[Any, ...]
    ) -> None:
        devices = self.host.devices
        where = devices[DeviceSpec.parse(device)] if device else devices.default
        self.spawn(where, function(self, *args), depth)

    # Whether the run is stuck.

    def _count(self, channel: Channel, letters: int) -> None:
        with self._counting:
            self._in_transit[channel] += letters

    def _stalled(self) -> None:
        if not self.ticket.may_stall:
            return
        waiting = self._waiting_recvs()
        with self._counting:
            counts = {channel: count for channel, count in self._in_transit.items() if count}
            elsewhere = [node for nodes in self._stuck.values() for node in nodes]
            if self.host.process != CALLER:
                self._in_transit.clear()
        if self.host.process != CALLER:
            report = Packer().pack(("_hear_of_stall", (self.host.process, counts, waiting)))
            self.host.post(CALLER, Letter(self.ticket, report))
        elif not counts:
            self.abort(never_finishes([*waiting, *elsewhere]))

    def _hear_of_stall(
        self, worker: int, counts: dict[Channel, int], waiting: list[Node | None]
    ) -> None:
        with self._counting:
            self._in_transit.update(counts)
            self._stuck[worker] = waiting


class ThreadedPart(Part, ThreadedRun):
    pass


def generated(part: Part, module: int, name: str, *args: Any) -> Steps:
    steps: Steps = part.host.modules[module].globals[name](part, *args)
    return steps


def _answer(part: Part, asker: int, key: Key, function: Callable[..., Steps], *args: Any) -> Steps:
    part.send_to(asker, key, (yield from function(part, *args)))


def _at_once(work: Callable[[], None]) -> Steps:
    work()
    yield from ()
