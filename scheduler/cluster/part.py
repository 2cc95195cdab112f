"""One process's part of a run: its strands, and the messages that tie it to the other parts.

Only a Recv that a file holds can leave a run stuck. In a run that has one, each part counts its
messages to and from every other, and a worker's reports those counts whenever it has nothing left
to do. Once the caller's is idle too, and as many messages were received as sent on every channel,
nothing can wake any part again.
"""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from devices.dtypes import Resource
from devices.errors import Code, Error
from devices.names import DeviceSpec
from rendezvous import Key
from scheduler.cluster.remote import Address
from scheduler.cluster.serialization import OnArrival, Payload, serialize_items
from scheduler.cluster.transport import Message, RunId
from scheduler.ops.protocol import Steps
from scheduler.runtime.isolation import poll
from scheduler.runtime.run import Run
from scheduler.runtime.run_state import RUNNING

if TYPE_CHECKING:
    from scheduler.cluster.peer import Peer

KEYS_PER_PROCESS = 1 << 48

Channel = tuple[int, int]  # From one process to another.


class Entry(NamedTuple):
    """A generated function, and where it runs."""

    address: Address
    module: int
    name: str


class Part:
    """The holder of a process's `Run`. A message names one of its methods, with the arguments."""

    def __init__(self, peer: "Peer", run_id: RunId, run: Run) -> None:
        self.peer, self.run_id, self.run = peer, run_id, run
        run.part = self
        run.activate(peer.process * KEYS_PER_PROCESS)  # No two processes may make the same key.
        self._exported: set[Resource] = set()  # Other processes' handles keep these alive.
        if run_id.may_stall:
            self._counting = threading.Lock()
            self._in_transit: Counter[Channel] = Counter()

    def stalled(self) -> None:
        raise NotImplementedError

    def poll(self, is_waiting: bool) -> Steps:
        return poll(is_waiting)

    def feed(self, deliver: Callable[[], None]) -> None:
        """On the loop, act on a message, unless the run has ended."""
        if self.run.state is RUNNING:
            self.run.feed(deliver)

    def abort(self, failure: BaseException) -> None:
        self.feed(partial(self.run.abort, failure))

    def close(self) -> None:
        self._exported.clear()
        self.run.part = None  # The run and the part would otherwise form a cycle.

    # For strands.

    def send_to(self, process: int, key: Key, value: Any, is_last: bool = False) -> None:
        """Send a value. With `is_last`, the strand sends nothing more before it waits or ends."""
        self._post(process, "send", key, value, is_last=is_last)

    def start(self, entry: Entry, *args: Any) -> None:
        (process, device), module, name = entry
        self._post(process, "_start_generated", device, self._next_depth(), module, name, *args)

    def start_with(
        self, entry: Entry, activation: int, key: Key, value: Any, is_last: bool = False
    ) -> None:
        """Start a strand, and send the value that it waits for first, in one message."""
        (process, device), module, name = entry
        start = (device, self._next_depth(), module, name, activation)
        self._post(process, "_start_fed", key, value, *start, is_last=is_last)

    def ask(self, address: Address, function: Callable[..., Steps], *args: Any) -> Steps:
        """Run `function(part, *args)` as a strand at an address, and wait for its result."""
        key, depth = self.run.activate(1), self._next_depth()
        question = (self.peer.process, key, function, *args)
        self._post(
            address.process, "_start_answering", address.device, depth, *question, is_last=True
        )
        return (yield key)

    def _next_depth(self) -> int:
        assert self.run.current is not None
        return self.run.current.depth + 1

    def _post(self, process: int, *message: Any, is_last: bool = False) -> None:
        if process == self.peer.process:
            getattr(self, message[0])(*message[1:])
            return
        payload = serialize_items(message, self._export)
        if self.run_id.may_stall:
            self._count((self.peer.process, process), 1)
        self.peer.post(process, Message(self.run_id, payload), is_last)

    def _export(self, resource: Resource) -> OnArrival:
        self._exported.add(resource)
        return self.peer.exports.handle_for(resource)

    def _count(self, channel: Channel, messages: int) -> None:
        with self._counting:
            self._in_transit[channel] += messages

    # For messages.

    def receive(self, sender: int, payload: Payload) -> None:
        """Act on a message. This only makes strands ready, so it must be called through `feed`."""
        try:
            method, *args = payload.deserialize(self.peer)
            getattr(self, method)(*args)
        except Error as error:
            self.run.abort(error)
        except Exception as failure:
            message = f"A message from another process can't be read: {failure!r:.500}"
            self.run.abort(Error(Code.UNKNOWN, message))
        if self.run_id.may_stall and self.run.state is RUNNING:
            self._spawn_on(None, 1, self._count_received(sender))

    def send(self, key: Key, value: Any) -> None:
        self.run.send(key, value)

    def _count_received(self, sender: int) -> Steps:
        """Count a message. This is a strand, so that the part is seen to fall idle afterwards."""
        self._count((sender, self.peer.process), -1)
        yield from ()

    def _start_generated(
        self, device: str | None, depth: int, module: int, name: str, *args: Any
    ) -> None:
        self._spawn_on(device, depth, self.peer.modules[module].globals[name](self.run, *args))

    def _start_fed(self, key: Key, value: Any, *start: Any) -> None:
        self.send(key, value)
        self._start_generated(*start)

    def _start_answering(self, device: str | None, depth: int, *question: Any) -> None:
        self._spawn_on(device, depth, self._answer(*question))

    def _answer(self, asker: int, key: Key, function: Callable[..., Steps], *args: Any) -> Steps:
        self.send_to(asker, key, (yield from function(self, *args)), is_last=True)

    def _spawn_on(self, device: str | None, depth: int, steps: Steps) -> None:
        devices = self.peer.devices
        self.run.spawn(
            devices[DeviceSpec.parse(device)] if device else devices.default, steps, depth
        )
