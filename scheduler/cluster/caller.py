"""The caller's side of a cluster. It numbers the runs, and has the last word on when each ends."""

import itertools
import secrets
import threading
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

import ray
import trio

from devices.device import Device
from devices.device_set import DeviceSet
from devices.dtypes import Resource
from devices.errors import Code, Error
from devices.timeslice import Timeslice
from scheduler.background import closed_runtime
from scheduler.cluster import rpc
from scheduler.cluster.backend import ClusterBackend
from scheduler.cluster.callers_part import CallersPart
from scheduler.cluster.handles import remote_handles
from scheduler.cluster.part import Part
from scheduler.cluster.peer import Peer
from scheduler.cluster.remote import CALLER, Address, ClusterSpec, RemoteDevice, devices_of
from scheduler.cluster.resources import RemoteResources
from scheduler.cluster.session import using_ray
from scheduler.cluster.supervisor import TIMEOUT_AFTER_KILL, WorkerSupervisor
from scheduler.cluster.transactions import RemoteTransactions
from scheduler.cluster.transport import ClusterState, RunId, Sender
from scheduler.ops.protocol import Steps
from scheduler.ops.user import on_callers_loop
from scheduler.runtime.backends import BACKENDS
from scheduler.runtime.run import Run
from scheduler.runtime.services import Services, open_services

if TYPE_CHECKING:
    from scheduler.cluster.jobs import RayCluster

BACKENDS[RemoteDevice] = ClusterBackend


class Caller(Peer):
    def __init__(
        self, cluster: "RayCluster", devices: DeviceSet, timeslice: Timeslice, services: Services
    ) -> None:
        super().__init__(
            CALLER, ClusterSpec(secrets.token_hex(8), cluster.tasks), devices, timeslice
        )
        self.cluster = cluster
        self.services = services
        self.modules = WeakValueDictionary()
        self.backends: WeakValueDictionary[int, ClusterBackend] = WeakValueDictionary()
        self.numbers = itertools.count()  # For modules, slots and backends.
        self.resources = RemoteResources(self)
        self.supervisors = {
            process: WorkerSupervisor(self, process) for process in self.spec.workers
        }
        self.replacements = (0,) * (len(self.supervisors) + 1)
        self.remote_devices: Sequence[Device] = [
            device for p in self.spec.workers for device in devices_of(self, p)
        ]
        self.parts: dict[int, CallersPart] = {}
        self._runs_begun = self._version = 0
        self._held: set[int] = set()
        self.transactions = RemoteTransactions(self)
        self._killers: list[threading.Thread] = []

    # For the runtime.

    async def copies(self, resources: Sequence[Resource]) -> Sequence[Resource]:
        workers = {handle.process for handle in remote_handles(resources)}
        return cast(list[Any], await self._call(workers, rpc.with_copies, resources))

    # Runs.

    def begin(self, workers: Collection[int], may_stall: bool, run: Run) -> CallersPart:
        transaction = self.transactions.join(workers)
        run_id = RunId(self._runs_begun, on_callers_loop.get() is not None, may_stall, *transaction)
        part = CallersPart(workers, self, run_id, run)
        self.parts[run_id.number] = part
        self._runs_begun += 1  # A sender must find the part before it sees this count.
        return part

    def end(self, part: CallersPart, *, has_results: bool) -> None:
        """Note a run's end. With results, it left nothing running, so workers can hear later."""
        del self.parts[part.run_id.number]
        self._version += 1
        for process in () if has_results else part.workers:
            if outbox := self._outboxes.get(process):
                outbox.flush()

    @property
    def state(self) -> ClusterState:
        version, begun = self._version, self._runs_begun
        return ClusterState(
            version, begun, frozenset([*self.parts, *self._held]), self.replacements
        )

    def hold_number(self) -> int:
        """Reserve a run's number for a transaction, which workers keep until `release_number`."""
        self._held.add(self._runs_begun)
        self._runs_begun += 1
        return self._runs_begun - 1

    def release_number(self, number: int) -> None:
        self._held.remove(number)
        self._version += 1

    def is_over(self, run: int) -> bool:
        return run not in self.parts

    def runs_on(self, process: int) -> list[RunId]:
        return [part.run_id for part in list(self.parts.values()) if process in part.workers]

    async def ask(self, process: int, function: Callable[..., Steps], *args: Any) -> Any:
        """Have a worker do something, as a run that takes no slot."""
        return await self._call({process}, Part.ask, Address(process), function, *args)

    async def _call(
        self, workers: Collection[int], function: Callable[..., Steps], *args: Any
    ) -> Any:
        def entry(run: Run) -> Steps:
            return [(yield from function(run.part, *args))]

        self.require_open()
        part = self.begin(workers, False, self._new_run(entry))
        return (await part.execute(()))[0]

    # For the supervisors.

    def lose(self, process: int, error: Error) -> None:
        self.replacements = tuple(n + (p == process) for p, n in enumerate(self.replacements))
        self._version += 1
        self._abort([run_id.number for run_id in self.runs_on(process)], error)

    def release_on(self, process: int, numbers: Sequence[int]) -> None:
        async def forget() -> None:
            with suppress(Error):  # A worker that is lost has forgotten all.
                await self.ask(process, rpc.forget, numbers)

        self.services.start(forget)

    def kill_actor(self, actor: Any, listener: threading.Thread) -> None:
        def kill() -> None:
            if ray.is_initialized():  # Otherwise this would start Ray again.
                ray.kill(actor)
                listener.join(TIMEOUT_AFTER_KILL)

        self._killers = [thread for thread in self._killers if thread.is_alive()]
        self._killers.append(threading.Thread(target=kill, name="trioflow-kill", daemon=True))
        self._killers[-1].start()

    # Closing.

    def require_open(self) -> None:
        if self.services.are_stopped:
            raise closed_runtime()

    def abort_all(self) -> None:
        self._abort(list(self.parts), Error(Code.CANCELLED, "The runtime was closed."))

    def close(self) -> None:
        """Wait for the threads that use Ray, which may be shut down next."""
        for outbox in self._outboxes.values():
            outbox.close()
        senders = [x.thread for x in self._outboxes.values() if isinstance(x, Sender)]
        for thread in (*self._killers, *senders):
            thread.join(TIMEOUT_AFTER_KILL)
        self.resources.clear()


@asynccontextmanager
async def open_caller(
    cluster: "RayCluster", devices: DeviceSet, timeslice: Timeslice
) -> AsyncIterator[Caller]:
    caller = None
    async with using_ray() as begin_closing:
        try:
            async with open_services() as services:
                caller = Caller(cluster, devices, timeslice, services)
                for supervisor in caller.supervisors.values():
                    services.start(supervisor.supervise)
                try:
                    for supervisor in caller.supervisors.values():
                        await supervisor.wait_until_up()
                    yield caller
                finally:
                    begin_closing()
                    caller.abort_all()
        finally:
            if caller:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(caller.close)
