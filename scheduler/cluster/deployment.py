"""Keep an instantiation's programs, and the resources that they use, installed on its workers."""

import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import trio
from attrs import define, field

from devices.errors import Code, Error
from scheduler.cluster import rpc
from scheduler.cluster.code import serialize_code
from scheduler.cluster.peer import summary_of
from scheduler.cluster.remote import CALLER
from scheduler.cluster.resources import RemoteResource
from scheduler.cluster.serialization import Payload
from scheduler.compiler.module import Module

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller


@define(eq=False)
class _Share:
    """The part of a module that one worker has. The worker drops it when this is collected."""

    process: int
    number: int
    module: Module
    roots: Collection[str]
    installed_after: int | None = None  # The worker's count of replacements, at that time.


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
        self.resources: set[RemoteResource] = set()

    def add(self, number: int, module: Module, roots: Mapping[int, Collection[str]]) -> None:
        self._caller.modules[number] = module
        for process in roots.keys() - {CALLER}:
            self._shares.append(share := _Share(process, number, module, roots[process]))
            weakref.finalize(share, self._caller.supervisors[process].unwanted.append, number)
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
        """Install what is missing. If cancelled, the work goes on, so short deadlines can pass."""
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
        resources = [resource for resource in self.resources if resource.process == process]

        def pack() -> tuple[Payload, dict[int, Payload | None]]:
            code = serialize_code(share.module, share.roots, caller.spec.device_of(process))
            return code, {resource.number: resource.first_contents() for resource in resources}

        code, slots = await trio.to_thread.run_sync(pack)
        await caller.supervisors[process].wait_until_up()
        replacements = caller.replacements[process]
        for resource in resources:
            resource.require_intact(replacements)
        await caller.ask(process, rpc.install, share.number, code, slots)
        share.installed_after = replacements
        for resource in resources:
            resource.installed_after = replacements

    def _explained(self, failure: Exception, process: int) -> Error:
        device = self._caller.spec.device_of(process)
        if isinstance(failure, Error):
            return failure.at(device=device)  # A copy, whose traceback does not hold this object.
        message = f"The function could not be sent to its worker: {summary_of(failure)}"
        return Error(Code.INTERNAL, message, device=device)
