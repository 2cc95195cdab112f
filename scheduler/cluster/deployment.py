"""Keep an instantiation's programs, and the resources that they use, installed on its workers."""

import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import trio
from attrs import define, field

from devices.errors import Code, Error
from scheduler.cluster import errands
from scheduler.cluster.code import pack_code
from scheduler.cluster.host import gist
from scheduler.cluster.parcels import Parcel
from scheduler.cluster.remote import CALLER
from scheduler.cluster.tenancies import Tenancy
from scheduler.compiler.module import Module

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller


@define(eq=False)
class _Share:
    """What one worker has of one module. It forgets the module when this is collected."""

    process: int
    number: int
    module: Module
    roots: Collection[str]
    installed_after: int | None = None  # So many replacements of the worker.


@define(eq=False)
class _Attempt:
    ended: trio.Event = field(factory=trio.Event)
    failure: Error | None = None


class Deployment:
    def __init__(self, caller: "Caller") -> None:
        self._caller = caller
        self._shares: list[_Share] = []
        self._ready_for: tuple[int, ...] | None = None  # The caller's `replacements` at the time.
        self._attempt: _Attempt | None = None
        self.workers: set[int] = set()
        self.tenancies: set[Tenancy] = set()

    def add(self, number: int, module: Module, roots: Mapping[int, Collection[str]]) -> None:
        self._caller.modules[number] = module
        for process in roots.keys() - {CALLER}:
            self._shares.append(share := _Share(process, number, module, roots[process]))
            weakref.finalize(share, self._caller.keepers[process].unwanted.append, number)
            self.workers.add(process)
            self._ready_for = None

    def remove(self, number: int) -> None:
        self._shares = [share for share in self._shares if share.number != number]

    @property
    def is_ready(self) -> bool:
        if self._ready_for is not self._caller.replacements and not self._missing():
            self._ready_for = self._caller.replacements
        return self._ready_for is self._caller.replacements

    async def make_ready(self) -> None:
        """A cancelled wait leaves the work for the next, or short deadlines could never pass."""
        while not self.is_ready:
            if (attempt := self._attempt) is None:
                self._caller.require_open()
                attempt = self._attempt = _Attempt()
                self._caller.services.start(self._install_all, attempt)
            await attempt.ended.wait()
            if attempt.failure:
                raise attempt.failure.at()

    def _missing(self) -> list[_Share]:
        replacements = self._caller.replacements
        return [s for s in self._shares if s.installed_after != replacements[s.process]]

    async def _install_all(self, attempt: _Attempt) -> None:
        async def install(share: _Share) -> None:
            try:
                await self._install(share)
            except Exception as failure:
                attempt.failure = attempt.failure or self._explained(failure, share.process)
                nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                for share in self._missing():
                    nursery.start_soon(install, share)
        except BaseException:
            attempt.failure = Error(Code.CANCELLED, "The runtime was closed.")
            raise
        finally:
            self._attempt = None
            attempt.ended.set()

    async def _install(self, share: _Share) -> None:
        caller, process = self._caller, share.process
        tenancies = [tenancy for tenancy in self.tenancies if tenancy.process == process]

        def pack() -> tuple[Parcel, dict[int, Parcel | None]]:
            code = pack_code(share.module, share.roots, caller.roster.device_of(process))
            return code, {tenancy.number: tenancy.first_contents() for tenancy in tenancies}

        code, slots = await trio.to_thread.run_sync(pack)
        await caller.keepers[process].wait_until_up()
        replacements = caller.replacements[process]
        for tenancy in tenancies:
            tenancy.require_intact(replacements)
        await caller.ask(process, errands.install, share.number, code, slots)
        share.installed_after = replacements
        for tenancy in tenancies:
            tenancy.installed_after = replacements

    def _explained(self, failure: Exception, process: int) -> Error:
        device = self._caller.roster.device_of(process)
        if isinstance(failure, Error):
            return failure.at(device=device)  # Whose traceback would keep this alive.
        message = f"The function could not be sent to its worker: {gist(failure)}"
        return Error(Code.INTERNAL, message, device=device)
