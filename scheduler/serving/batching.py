"""Running requests of the same trailing shapes together."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import trio

from devices.dtypes import STRING
from devices.errors import Code, Error
from scheduler.functions.values import Spec
from scheduler.serving.admission import AdmissionControl
from scheduler.serving.servable import Servable, Tensors
from scheduler.serving.settings import Batching

Execute = Callable[[Tensors, tuple[str, ...]], Awaitable[Tensors]]


class _Member:
    def __init__(self, inputs: Tensors, rows: int) -> None:
        self.inputs, self.rows = inputs, rows
        self.results: Tensors | None = None


class _Batch:
    def __init__(self, key: Hashable, outputs: tuple[str, ...]) -> None:
        self.key, self.outputs = key, outputs
        self.members: list[_Member] = []
        self.rows = 0
        self.started: float | None = None
        self.gathering, self.running = trio.CancelScope(), trio.CancelScope()
        self.done = trio.Event()


def can_batch(servable: Servable) -> bool:
    """Whether a signature's first axes may all be rows, and its calls may be made again."""
    specs = [*servable.inputs.values(), *servable.outputs.values()]
    has_rows = all(spec.shape is None or spec.shape[:1] == (None,) for spec in specs)
    return has_rows and not servable.has_effects and not _may_pad(servable)


def _may_pad(servable: Servable) -> bool:
    """Whether an output has a size that no input's shape decides, as a row of words does."""

    def is_open(spec: Spec) -> bool:
        return spec.shape is not None and None in spec.shape[1:]

    inputs = servable.inputs.values()
    is_from_data = any(spec.dtype == STRING for spec in inputs) or not any(map(is_open, inputs))
    return is_from_data and any(map(is_open, servable.outputs.values()))


class Batcher:
    """Gathers one signature's requests into batches. If a batch fails, its members run alone."""

    def __init__(
        self,
        servable: Servable,
        run: Execute,
        admission: AdmissionControl,
        batching: Batching,
        nursery: trio.Nursery,
        observe_size: Callable[[float], None],
    ) -> None:
        self._offer, self._run, self._admission, self._batching = servable, run, admission, batching
        self._nursery, self._observe_size = nursery, observe_size
        self._open: dict[Hashable, _Batch] = {}
        self._waiting = 0
        self._slowest = 0.0  # The longest time that a successful batch has taken.

    async def run(self, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors | None:
        """Run a request in a batch. Return its results, or None if it must run alone."""
        if (rows := self._rows(inputs)) is None:
            return None
        member = _Member(inputs, rows)
        batch = self._join(member, outputs)
        try:
            await batch.done.wait()
        except trio.Cancelled:
            self._leave(member, batch)
            raise
        return member.results

    def _rows(self, inputs: Tensors) -> int | None:
        specs = self._offer.inputs
        # In a tensor of another shape than is declared, the first axis may not be rows at all.
        if inputs.keys() != specs.keys() or not all(
            array.ndim and specs[key].partial_shape.admits(array.shape)
            for key, array in inputs.items()
        ):
            return None
        sizes = set(map(len, inputs.values()))
        rows = sizes.pop() if len(sizes) == 1 else 0
        return rows if 0 < rows <= self._batching.max_batch_size else None

    def _join(self, member: _Member, outputs: tuple[str, ...]) -> _Batch:
        key = (outputs, *(member.inputs[name].shape[1:] for name in self._offer.inputs))
        batch = self._open.get(key)
        if batch is None or batch.rows + member.rows > self._batching.max_batch_size:
            if self._waiting == self._batching.max_enqueued_batches:
                raise Error(Code.UNAVAILABLE, "The model's queue of batches is full.")
            if batch:
                self._close(batch)
            batch = self._open[key] = _Batch(key, outputs)
            self._waiting += 1
            self._nursery.start_soon(self._process, batch)
        batch.members.append(member)
        batch.rows += member.rows
        if batch.rows == self._batching.max_batch_size:
            self._close(batch)
        return batch

    def _close(self, batch: _Batch) -> None:
        batch.gathering.cancel()
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]

    def _leave(self, member: _Member, batch: _Batch) -> None:
        batch.members.remove(member)
        batch.rows -= member.rows
        if not batch.members:
            self._close(batch)
            batch.running.cancel()
        elif batch.started is not None:
            # Its rows may be what makes the batch slow. If it is slow, the rest do better alone.
            batch.running.deadline = batch.started + 2 * self._slowest

    async def _process(self, batch: _Batch) -> None:
        # Each member meets its own failure, if it has one, when it runs alone.
        with batch.running, suppress(Exception):
            with batch.gathering:
                await trio.sleep(self._batching.batch_timeout_micros / 1e6)
            await self._admission.in_turn(partial(self._start, batch))
        if batch.started is None:
            self._waiting -= 1
        batch.done.set()

    async def _start(self, batch: _Batch) -> None:
        self._close(batch)  # The batch stayed open, and could grow, while it waited for its turn.
        self._waiting -= 1
        batch.started = trio.current_time()
        if batch.members:
            await self._compute(list(batch.members), batch.outputs)
            self._slowest = max(self._slowest, trio.current_time() - batch.started)

    async def _compute(self, members: Sequence[_Member], outputs: tuple[str, ...]) -> None:
        bounds = [*accumulate((member.rows for member in members), initial=0)]
        self._observe_size(bounds[-1])
        if len(members) == 1:
            members[0].results = await self._run(members[0].inputs, outputs)
            return
        inputs = {k: np.concatenate([m.inputs[k] for m in members]) for k in self._offer.inputs}
        results = await self._run(inputs, outputs)
        if all(array.shape[:1] == (bounds[-1],) for array in results.values()):
            for member, (start, end) in zip(members, pairwise(bounds), strict=True):
                member.results = {key: array[start:end] for key, array in results.items()}
