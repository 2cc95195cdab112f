"""The batcher, which takes each call of one instance through a batch, or runs it alone.

A batch of several calls runs in a task of the runtime's, so that no member's cancellation is
another's. If it fails, each half is tried again, and a call that is left by itself runs in its own
task. So a caller only ever sees a failure of its own.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextvars import Context
from functools import partial
from typing import Any

import trio

from devices.errors import Code, Error
from scheduler.background import SerialJobs
from scheduler.batching import padding
from scheduler.batching.queues import Batch, BatchQueue, Member
from scheduler.batching.recipes import Call, Recipe, Recipes
from scheduler.batching.settings import Batching
from scheduler.ops.user import Work, on_callers_loop
from scheduler.runtime.executable import Executable
from scheduler.runtime.isolation import is_within_a_step
from scheduler.runtime.process import ProcessRuntime
from scheduler.runtime.run import enclosing_runs
from scheduler.runtime.specializations import Specializations
from scheduler.runtime.watching import make_watcher
from scheduler.text import printable

EAGER_RECIPES = 8  # These are found even for lone calls, ready for a burst.
ASSUMED_SECONDS = 0.5  # What a batch is taken to need, until one has succeeded.

log = logging.getLogger("trioflow.batching")

# It awaits one run's work, and is told the rows of that run if it is a batch.
Admit = Callable[[Work, int | None], Awaitable[Any]]
Held = Executable | Specializations  # What the instance's handle stands for.


def _at_once(work: Work, rows: int | None) -> Awaitable[Any]:
    return work()


class Batcher:
    """Joins one instance's concurrent calls. Every run that it makes passes through `admit`."""

    def __init__(
        self, process: ProcessRuntime, handle: int, settings: Batching, admit: Admit = _at_once
    ) -> None:
        self._process, self._handle, self._settings, self._admit = process, handle, settings, admit
        self._timeout = settings.batch_timeout_micros / 1e6
        self._recipes = Recipes(settings.max_batch_size)
        # Finding a recipe may trace, and two threads would each make a trace of the same types.
        held = process.executable(handle)
        self._polymorphic = held.function if isinstance(held, Specializations) else None
        self._jobs = (
            held.tracing if isinstance(held, Specializations) else SerialJobs(process.background)
        )
        self._queues: dict[Hashable, BatchQueue] = {}
        self._enqueued: set[Batch] = set()
        # A function with no Specs may have a trace for each length, and they can't be joined.
        has_open_lengths = not self._polymorphic or self._polymorphic.has_examples
        self.pads = settings.pad_variable_length_inputs and has_open_lengths
        self._may_go_alone = not (
            self._timeout or settings.num_batch_threads or settings.allowed_batch_sizes
        )
        self._calls = 0
        self._latest_seconds = self._most_seconds = 0.0  # Of the batches that have succeeded.
        self._has_warned = False
        self.refusal: str | None = None  # Why the latest call could not have joined a batch.

    @trio.lowlevel.enable_ki_protection
    async def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], *, may_pad: bool = True
    ) -> Any:
        """Unless it `may_pad`, the call joins only those of its own lengths."""
        held = self._process.executable(self._handle)
        self._calls += 1
        try:
            call = Call(args, kwargs, *await held.resolve(args, kwargs))
            alone = partial(call.executable.call_flat, call.tensors)
            recipe = self._recipes.find(call) or await self._analyze(call, None)
            self._note(recipe, held.function.name)
            # A batch is no part of a step, so a deadlock between the two would go unseen.
            if not isinstance(recipe, Recipe) or is_within_a_step():
                return await self._admit(alone, None)
            if self._is_lone:
                await trio.lowlevel.cancel_shielded_checkpoint()  # Others may have come with it.
                if self._is_lone:
                    return await self._admit(alone, recipe.count)
            if (tensors := recipe.tensors_of(call)) is None:
                recipe = await self._analyze(call, recipe)
                if not isinstance(recipe, Recipe) or (tensors := recipe.tensors_of(call)) is None:
                    return await self._admit(alone, None)
            key = recipe.key(tensors, pads=self.pads and may_pad)
            member = self._join(recipe, key, tensors, call.executable, held)
            return await self._take_part(member, alone)
        finally:
            self._calls -= 1

    @property
    def _is_lone(self) -> bool:
        """Whether just one call is in flight, and no setting has it wait or be padded."""
        return self._calls == 1 and self._may_go_alone

    async def _analyze(self, call: Call, stale: Recipe | None) -> Recipe | str | None:
        """Find a call's recipe on a thread. A call with no company can do without one."""
        await trio.lowlevel.checkpoint()
        if self._recipes.added >= EAGER_RECIPES and self._is_lone:
            return None
        while self._recipes.find(call) in (None, stale):
            if (job := self._jobs.running) is None:
                await self._jobs.run(partial(self._recipes.add, call, self._polymorphic))
                break
            await job.wait()
        return self._recipes.find(call)

    def _note(self, recipe: Recipe | str | None, name: str) -> None:
        if recipe is not None:
            self.refusal = recipe if isinstance(recipe, str) else None
        if self.refusal and not self._has_warned:
            self._has_warned = True
            log.warning("A call of %r is not batched. %s", name, printable(self.refusal))

    # A member's side.

    def _join(
        self,
        recipe: Recipe,
        key: Hashable,
        tensors: Sequence[Any],
        executable: Executable,
        held: Held,
    ) -> Member:
        settings, member = self._settings, Member(tensors, recipe.count)
        # An op's call must not wait behind a batch that is waiting for that op, or for its slot.
        depth = sum(run in self._process.runs for run in enclosing_runs.get())
        queue = self._queues.get(key := (depth, key))
        batch = queue.open if queue else None
        if batch is None or batch.rows + member.rows > settings.max_batch_size:
            if len(self._enqueued) >= (settings.max_enqueued_batches or math.inf):
                raise Error(Code.UNAVAILABLE, "The queue of batches is full. Try again later.")
            if batch:
                batch.close()
            if queue is None:
                # Each of a function's devices can be at work on another batch.
                program = executable.program
                width = settings.num_batch_threads or (program.threads if program else 1)
                is_strict = settings.num_batch_threads is not None
                queue = self._queues[key] = BatchQueue(key, recipe, width, is_strict=is_strict)
            batch = queue.open = Batch(queue)
            self._enqueued.add(batch)
        batch.add(member)
        if self._timeout:
            batch.wait_at_most(self._timeout, member)
        if batch.rows >= settings.max_batch_size:
            batch.close()
        if len(batch.members) == 1:
            self._start(batch, held)
        return member

    async def _take_part(self, member: Member, alone: Work) -> Any:
        try:
            await member.woken.wait()
            if member.results is None:
                return await self._admit(partial(self._begin, member.batch, alone), member.rows)
            return member.batch.queue.recipe.concrete.unflatten(member.results)
        finally:
            await self._leave(member)

    async def _leave(self, member: Member) -> None:
        batch = member.batch
        batch.remove(member)
        if member.results is not None:
            return
        if not batch.members:
            batch.close()
            batch.scope.cancel()
            with trio.CancelScope(shield=True):  # Nothing of a run outlives its last call.
                await batch.ended.wait()
        elif batch.started is not None and batch.queue.recipe.has_users_ops:
            # An op may be stuck on this member's rows. If the batch is slow, the rest start again.
            usual = max(self._most_seconds or ASSUMED_SECONDS, trio.current_time() - batch.started)
            batch.scope.deadline = min(batch.scope.deadline, batch.started + 2 * usual)

    # A batch's side.

    def _start(self, batch: Batch, held: Held) -> None:
        if self._process.runs.is_closed:  # Each member hears of that when it runs alone.
            self._retire(batch)
            _wake(batch)
        else:
            Context().run(self._process.services.start, self._serve, batch, held, name="batch")

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, batch: Batch, held: Held) -> None:
        try:
            with batch.scope:
                await batch.gather(self._latest_seconds, has_timeout=bool(self._timeout))
                batch.queue.running += 1
                try:
                    await self._run(batch, held)
                finally:
                    batch.queue.end_run()
        except (trio.Cancelled, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as failure:  # Even an op's SystemExit is for one caller alone.
            log.debug("A batch of %r failed, and is split: %r", held.function.name, failure)
        finally:
            self._split([m for m in batch.members if not m.woken.is_set()], batch, held)
            self._retire(batch)

    async def _run(self, batch: Batch, held: Held) -> None:
        needs_filler = batch.members and not batch.is_retry and self._filler(batch.rows)
        if len(batch.members) <= 1 and not needs_filler:
            _wake(batch)
            await trio.sleep_forever()  # It keeps its room in the queue until the member leaves.
        batch.scope.deadline = max(member.deadline for member in batch.members)
        _adopt_context([member.context for member in batch.members])
        executable = await held.executable_for(batch.queue.recipe.function)
        compute = partial(self._compute, batch, executable)
        await self._admit(partial(self._begin, batch, compute), batch.rows)

    def _begin(self, batch: Batch, work: Work) -> Awaitable[Any]:
        self._enqueued.discard(batch)
        return work()

    async def _compute(self, batch: Batch, executable: Executable) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        recipe, members = batch.queue.recipe, [*batch.members]
        calls: padding.Members = [member.tensors for member in members]
        counts = [member.rows for member in members]
        shared = batch.shared or recipe.keep_shared(calls[0])
        if self.pads:
            calls = padding.to_one_length(calls, recipe.rows)
        if count := self._filler(batch.rows):
            calls, counts = (
                [*calls, padding.filler(calls[-1], recipe.rows, count)],
                [*counts, count],
            )
        batch.started = started = trio.current_time()
        tensors = recipe.join(shared, calls)
        if self.pads:
            recipe = await self._recipe_for_lengths(recipe, tensors)
        results = await executable.execute(tensors)
        self._latest_seconds = trio.current_time() - started
        self._most_seconds = max(self._most_seconds, self._latest_seconds)
        for member, own in zip(members, recipe.split(results, counts), strict=False):
            member.results = own
        _wake(batch)

    def _filler(self, rows: int) -> int:
        return padding.rows_of_filler(rows, self._settings.allowed_batch_sizes)

    async def _recipe_for_lengths(self, recipe: Recipe, tensors: Sequence[Any]) -> Recipe:
        find = partial(self._recipes.for_lengths, recipe, tensors)
        while (found := find(may_analyze=False)) is None:
            if job := self._jobs.running:
                await job.wait()
            else:
                await self._jobs.run(partial(find, may_analyze=True))
        return found

    def _split(self, members: Sequence[Member], batch: Batch, held: Held) -> None:
        """Move the members that have no answer to two new batches."""
        middle = len(members) // 2
        for half in filter(None, (members[:middle], members[middle:])):
            again = Batch(batch.queue)
            again.shared, again.is_retry = batch.shared, True
            for member in half:
                batch.remove(member)
                again.add(member)
            self._start(again, held)

    def _retire(self, batch: Batch) -> None:
        batch.close()
        batch.ended.set()
        self._enqueued.discard(batch)
        batch.queue.batches -= 1
        if not batch.queue.batches:
            del self._queues[batch.queue.key]


def _wake(batch: Batch) -> None:
    for member in batch.members:
        member.woken.set()


def _adopt_context(contexts: Sequence[Context]) -> None:
    """Give this task the context variables on which all members agree, and the runtime's own."""
    first, *others = contexts
    for variable, value in first.items():
        is_ours = variable in (enclosing_runs, on_callers_loop)
        if is_ours or all(variable in other and other[variable] is value for other in others):
            variable.set(value)
    make_watcher.set(next(filter(None, (own.get(make_watcher) for own in contexts)), None))
