"""Handles that the runtime holds on the user's behalf, and drops when they fall out of use."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import trio
from attrs import evolve
from outcome import Outcome

from rendezvous import NOTHING_YET
from scheduler.background import SerialJobs, capture
from scheduler.functions.function import Function, Polymorphic
from scheduler.graph.definitions import ModelDef
from scheduler.passes.place import AUTO
from scheduler.runtime.executable import Executable, Request

if TYPE_CHECKING:
    from scheduler.runtime.process import ProcessRuntime

MAX_SPECIALIZATIONS = 64


class HandleCache:
    """References to the handles that it has made and used last. State outlives any handle."""

    def __init__(self, process: "ProcessRuntime", limit: int) -> None:
        self._process = process
        self._limit = limit
        self._held: OrderedDict[int, None] = OrderedDict()
        self._is_freed = False

    def find(self, key: Hashable) -> "Executable | Specializations | None":
        if (handle := self._process.handles.find(key)) is None:
            return None
        if handle in self._held:
            self._held.move_to_end(handle)
        return self._process.handles[handle]

    async def add(self, request: Request) -> "Executable | Specializations":
        await trio.lowlevel.checkpoint_if_cancelled()
        handle = await self._process.delegate(request)
        executable = self._process.handles[handle]
        if handle in self._held or self._is_freed:  # Another task got there first.
            await self._process.drop(handle)
        else:
            self._held[handle] = None
            if len(self._held) > self._limit:
                await self._process.drop(self._held.popitem(last=False)[0])
        return executable

    async def drop(self, handle: int) -> None:
        if handle in self._held:
            del self._held[handle]
            await self._process.drop(handle)

    async def drop_retired(self) -> None:
        for handle in [*filter(self._is_spent, self._held)]:
            await self.drop(handle)

    def _is_spent(self, handle: int) -> bool:
        handles = self._process.handles
        return handle not in handles or handles[handle].function.is_retired

    async def free(self) -> None:
        self._is_freed = True
        while self._held:
            await self._process.drop(self._held.popitem()[0])


class Specializations:
    """What a polymorphic function's handle stands for: a handle for each of its recent types."""

    def __init__(self, process: "ProcessRuntime", request: Request, function: Polymorphic) -> None:
        self._request = request
        self.function = function
        self._needs_sizes = request.placement == AUTO  # It weighs kernels and transfers by them.
        self._background = process.background
        self._cache = HandleCache(process, MAX_SPECIALIZATIONS)
        self.tracing = SerialJobs(process.background)
        self.latest: Executable | None = None  # That of the latest call.
        self._used: WeakSet[ModelDef] = WeakSet()
        self.free = self._cache.free

    @property
    def models(self) -> frozenset[ModelDef]:
        """The models whose unloading removes it. Without examples it stays, and starts afresh."""
        return frozenset(self._used if self.function.has_examples else ())

    def forget(self, model: ModelDef) -> bool:
        """Let go of a model that is being unloaded. Return whether a call had used it."""
        if has_used := model in self._used:
            self.latest = None
            self._used.remove(model)
        return has_used

    async def prepare(self) -> None:
        """Compile for the function's examples, if it has any."""
        if self.function.has_examples:
            job = self._background.start(self.function.for_its_examples)
            await job.wait()
            await self.executable_for(job.result())

    async def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        executable, tensors = await self.resolve(args, kwargs)
        return await executable.call_flat(tensors)

    def speculate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.latest is None or not self.latest.was_quick:
            return NOTHING_YET
        if not (found := self.function.find(args, kwargs, exact=self._needs_sizes)):
            return NOTHING_YET
        function, tensors = found
        if self.latest.function is not function and not self._switch_to(function):
            return NOTHING_YET
        return self.latest.speculate_flat(tensors)

    async def resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Executable, list[Any]]:
        """The executable that serves a call, and its flat tensors."""
        found = self.function.find(args, kwargs, exact=self._needs_sizes)
        function, tensors = found or await self._select(args, kwargs)
        if (executable := self.latest) is None or executable.function is not function:
            executable = await self.executable_for(function)
        return executable, tensors

    async def _select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Function, list[Any]]:
        """Trace on a thread, one call at a time. A cancelled wait leaves its trace for later."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while job := self.tracing.running:
            await job.wait()
            if found := self.function.find(args, kwargs, exact=self._needs_sizes):
                return found
        select = partial(self.function.select, args, kwargs, exact=self._needs_sizes)
        # Not the job's own result, which would keep this call's tensors if it were cancelled.
        outcomes: list[Outcome[tuple[Function, list[Any]]]] = []
        await self.tracing.run(lambda: outcomes.append(capture(select)))
        return outcomes.pop().unwrap()

    async def executable_for(self, function: Function) -> Executable:
        if executable := self._switch_to(function):
            return executable
        await self._cache.drop_retired()
        return self._use(await self._cache.add(evolve(self._request, function=function)))

    def _switch_to(self, function: Function) -> Executable | None:
        executable = self._cache.find(self._request.key_for(function))
        return self._use(executable) if executable else None

    def _use(self, executable: "Executable | Specializations") -> Executable:
        assert isinstance(executable, Executable)
        self.latest = executable
        self._used |= executable.models
        return executable
