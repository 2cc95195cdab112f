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
from scheduler.cluster import errands
from scheduler.cluster.backend import ClusterBackend
from scheduler.cluster.callers_part import CallersPart
from scheduler.cluster.handles import remote_handles
from scheduler.cluster.host import Host
from scheduler.cluster.keeper import PATIENCE_AFTER_KILL, Keeper
from scheduler.cluster.mail import Census, Courier, Ticket
from scheduler.cluster.part import Part
from scheduler.cluster.remote import CALLER, Address, RemoteDevice, Roster, devices_of
from scheduler.cluster.session import using_ray
from scheduler.cluster.tenancies import Tenancies
from scheduler.cluster.transactions import RemoteTransactions
from scheduler.ops.protocol import Steps
from scheduler.ops.user import on_callers_loop
from scheduler.runtime.backends import BACKENDS
from scheduler.runtime.run import Run
from scheduler.runtime.services import Services, open_services

if TYPE_CHECKING:
    from scheduler.cluster.jobs import RayCluster

BACKENDS[RemoteDevice] = ClusterBackend


class Caller(Host):
    def __init__(
        self, cluster: "RayCluster", devices: DeviceSet, timeslice: Timeslice, services: Services
    ) -> None:
        super().__init__(CALLER, Roster(secrets.token_hex(8), cluster.tasks), devices, timeslice)
        self.cluster = cluster
        self.services = services
        self.modules = WeakValueDictionary()
        self.backends: WeakValueDictionary[int, ClusterBackend] = WeakValueDictionary()
        self.numbers = itertools.count()  # For modules, slots and backends.
        self.tenancies = Tenancies(self)
        self.keepers = {process: Keeper(self, process) for process in self.roster.workers}
        self.replacements = (0,) * (len(self.keepers) + 1)
        self.remote_devices: Sequence[Device] = [
            device for p in self.roster.workers for device in devices_of(self, p)
        ]
        self.parts: dict[int, CallersPart] = {}
        self._runs_begun = self._version = 0
        self._held: set[int] = set()
        self.transactions = RemoteTransactions(self)
        self._burials: list[threading.Thread] = []

    # For the runtime.

    async def copies(self, resources: Sequence[Resource]) -> Sequence[Resource]:
        workers = {handle.process for handle in remote_handles(resources)}
        return cast(list[Any], await self._run_errand(workers, errands.with_copies, resources))

    # Runs.

    def begin(self, workers: Collection[int], may_stall: bool, run: Run) -> CallersPart:
        transaction = self.transactions.join(workers)
        ticket = Ticket(
            self._runs_begun, on_callers_loop.get() is not None, may_stall, *transaction
        )
        part = CallersPart(workers, self, ticket, run)
        self.parts[ticket.number] = part
        self._runs_begun += 1  # Only now, or a courier could take the run for one that is over.
        return part

    def end(self, part: CallersPart, *, has_results: bool) -> None:
        """A run that has its results left nothing running, so its news can wait for a beat."""
        del self.parts[part.ticket.number]
        self._version += 1
        for process in () if has_results else part.workers:
            if outbox := self._outboxes.get(process):
                outbox.flush()

    @property
    def census(self) -> Census:
        version, begun = self._version, self._runs_begun
        return Census(version, begun, frozenset([*self.parts, *self._held]), self.replacements)

    def hold_number(self) -> int:
        """A run's number, for something else that workers keep until `release_number`."""
        self._held.add(self._runs_begun)
        self._runs_begun += 1
        return self._runs_begun - 1

    def release_number(self, number: int) -> None:
        self._held.remove(number)
        self._version += 1

    def is_over(self, run: int) -> bool:
        return run not in self.parts

    def tickets_on(self, process: int) -> list[Ticket]:
        return [part.ticket for part in list(self.parts.values()) if process in part.workers]

    async def ask(self, process: int, function: Callable[..., Steps], *args: Any) -> Any:
        """Have a worker do something, as a run that takes no slot."""
        return await self._run_errand({process}, Part.ask, Address(process), function, *args)

    async def _run_errand(
        self, workers: Collection[int], function: Callable[..., Steps], *args: Any
    ) -> Any:
        def entry(run: Run) -> Steps:
            return [(yield from function(run.part, *args))]

        self.require_open()
        part = self.begin(workers, False, self._new_run(entry))
        return (await part.execute(()))[0]

    # For the keepers.

    def lose(self, process: int, error: Error) -> None:
        self.replacements = tuple(n + (p == process) for p, n in enumerate(self.replacements))
        self._version += 1
        self._abort([ticket.number for ticket in self.tickets_on(process)], error)

    def have_forgotten(self, process: int, numbers: Sequence[int]) -> None:
        async def forget() -> None:
            with suppress(Error):  # A worker that is lost has forgotten all.
                await self.ask(process, errands.forget, numbers)

        self.services.start(forget)

    def bury(self, actor: Any, listener: threading.Thread) -> None:
        def kill() -> None:
            if ray.is_initialized():  # Or this would start it again.
                ray.kill(actor)
                listener.join(PATIENCE_AFTER_KILL)

        self._burials = [thread for thread in self._burials if thread.is_alive()]
        self._burials.append(threading.Thread(target=kill, name="trioflow-burial", daemon=True))
        self._burials[-1].start()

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
        couriers = [x.thread for x in self._outboxes.values() if isinstance(x, Courier)]
        for thread in (*self._burials, *couriers):
            thread.join(PATIENCE_AFTER_KILL)
        self.tenancies.clear()


@asynccontextmanager
async def open_caller(
    cluster: "RayCluster", devices: DeviceSet, timeslice: Timeslice
) -> AsyncIterator[Caller]:
    caller = None
    async with using_ray() as begin_closing:
        try:
            async with open_services() as services:
                caller = Caller(cluster, devices, timeslice, services)
                for keeper in caller.keepers.values():
                    services.start(keeper.keep)
                try:
                    for keeper in caller.keepers.values():
                        await keeper.wait_until_up()
                    yield caller
                finally:
                    begin_closing()
                    caller.abort_all()
        finally:
            if caller:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(caller.close)
