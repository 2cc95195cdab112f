"""The connection between a streaming run and its caller, with a buffer in each direction.

    scheduler.send ──> output ──> stream.receive
    scheduler.recv <── input  <── stream.send

A sender whose buffer is full waits. Each end makes its own attempts on its own thread, so a value
that need not wait costs no trip between an asyncio loop and the runtime's.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import trio

from devices.dtypes import unbox
from devices.errors import Code, Error, invalid
from devices.sizes import size_in_bytes
from rendezvous import DEAD, NOTHING_YET
from rendezvous.signals import Attempt, TrioLoop
from scheduler.compiler.program import Program
from scheduler.functions.values import Spec, copy_of
from scheduler.graph.nodes import Node
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.protocol import Await, Steps, Suspend
from scheduler.ops.streams import STREAM_RECV, Input
from scheduler.runtime.buffers import Buffer
from scheduler.runtime.isolation import begin_step, end_step
from scheduler.runtime.pacing import MAX_ROOM
from scheduler.runtime.producer import Producer, Resolve
from scheduler.runtime.services import Services

BYTES_PER_VALUE = 512  # What one takes besides its tensors.
QUICK = 0.1  # The share of a slice within which values come too quickly to hand over singly.

# A value of the caller's: its buffer, the tensors or the error for each kind of Recv, and its size.
_Offer: TypeAlias = tuple[Buffer, dict[Input, Any], int]

_opening = ContextVar["Connection | None"]("opening", default=None)


class Connection(Producer):
    def __init__(self, resolve: Resolve, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self._resolve = [partial(resolve, args, kwargs)]  # It is dropped with its arguments.
        self._shares_the_loop = trio.lowlevel.in_trio_task()  # Its caller does, with the runtime.
        self._name: str | None = None  # The function's, once its run is about to start.
        self._output = Buffer()
        self._resumed = -math.inf  # When the run last went on from a send, or from a wait.
        # Traced code has one input, under "". A file has one for each tensor's name.
        self._inputs: dict[str, Buffer] = {}
        self._recvs: dict[str, dict[Input, Node]] = {}
        self._has_named_outputs = self._is_input_over = self._has_raised = False
        self._results: list[Any] = []
        self.readers: set[Hashable] = set()  # Its opener and the tasks that read, up to two.

    # The task.

    async def start(self, services: Services) -> None:
        """Start the run. An error in the arguments, or in tracing or compiling, is raised here."""
        await super().start(services)
        await self.to_caller.until(lambda: None if self._name or self.has_ended else NOTHING_YET)
        if not self._name:
            self._end()

    async def _produce(self) -> None:
        self._loop = TrioLoop()
        executable, tensors = await self._resolve.pop()()
        if executable.program:
            self._connect(executable.program)
        for _ in range(2 * self._shares_the_loop):  # Its caller gets as far as its first wait.
            await trio.lowlevel.checkpoint()
        self._results.append(await executable.call_flat(tensors))

    def _connect(self, program: Program) -> None:
        sent = set()
        for node in program.stream_nodes:
            if node.schema is STREAM_RECV:
                self._recvs.setdefault("", {}).setdefault(node.attrs["input"], node)
            elif node.schema.name in RECVS:
                name = node.attrs["tensor_name"]
                self._recvs.setdefault(name, {})[_file_input(Spec(node.dtypes[0]))] = node
            elif node.schema.name in SENDS:
                sent.add(node.attrs["tensor_name"])
        self._inputs = {name: Buffer() for name in self._recvs}
        self._has_named_outputs, self._name = len(sent) > 1, program.name
        _opening.set(self if program.stream_nodes else None)
        self.to_caller.notify()

    # The run's end.

    def send(self, run: Any, tensors: Sequence[Any], unflatten: Callable[..., Any]) -> Steps:
        copies = [*map(copy_of, tensors)]
        return _between_steps(run, self._give(run, unflatten(map(unbox, copies)), _size(copies)))

    def recv(self, run: Any, wanted: Input) -> Steps:
        tensors = yield from _between_steps(run, self._get(run, "", wanted))
        return (np.False_, *wanted.zeros) if tensors is None else (np.True_, *tensors)

    def send_named(self, run: Any, name: str, tensor: Any) -> Steps:
        if tensor is not DEAD:
            value = copy_of(tensor)
            named = {name: value} if self._has_named_outputs else value
            yield from self._give(run, named, _size([value]))

    def recv_named(self, run: Any, name: str, dtype: Any) -> Steps:
        if (tensors := (yield from self._get(run, name, _file_input(Spec(dtype))))) is None:
            raise Error(Code.OUT_OF_RANGE, f"The caller's input ended before {name!r} was sent.")
        return tensors[0]

    def _give(self, run: Any, value: Any, size: int) -> Steps:
        device, run.has_answered = run.current.device, True
        was_slow = run.clock() > self._resumed + QUICK * run.timeslice.length
        if device.has_virtual_time:  # Its clock is ahead of the caller's, except in an Await.
            is_awaited = yield Await(self._deliver_async, (value, size))
        else:
            is_awaited = self._deliver(value, size)
        while self._output.is_full:
            is_awaited = True
            yield self._suspend(lambda: not self._output.is_full)
        if is_awaited and was_slow and self._shares_the_loop and device.takes_turns:
            yield Await(trio.lowlevel.checkpoint)  # Or the reader would wait for the next kernel.
        self._resumed = run.clock()

    def _deliver(self, value: Any, size: int) -> bool:
        self._output.put(value, size)
        return self.to_caller.notify()

    async def _deliver_async(self, value: Any, size: int) -> bool:
        return self._deliver(value, size)

    def _suspend(self, is_ready: Callable[[], bool]) -> Suspend:
        def arrange(resume: Callable[[], None]) -> None:
            wake = partial(self._loop.call, resume)
            self._to_task.watch(wake)
            if is_ready() and self._to_task.unwatch(wake):  # Another thread has just made it so.
                self._loop.call_soon(resume)

        return Suspend(arrange)

    def _get(self, run: Any, name: str, wanted: Input) -> Steps:
        buffer = self._inputs[name]

        while (forms := buffer.take()) is NOTHING_YET:
            if self._is_input_over and not buffer:
                return None
            run.has_answered = True
            yield self._suspend(lambda: bool(buffer) or self._is_input_over)
            self._resumed = run.clock()
        if not buffer.is_full:
            self.to_caller.notify()
        if isinstance(form := forms[wanted], Error):
            raise form
        return form

    # The caller's end.

    def take(self) -> Any:
        has_ended = self.has_ended  # It is read first, as the last value comes before it.
        if (value := self._output.take()) is NOTHING_YET:
            return self._end() if has_ended else value
        if not self._output.is_full:
            self._to_task.notify()
        return value

    def sending(self, value: Any, sender: Hashable) -> Attempt:
        """Check and copy a value. Return the attempt to put it in."""
        if len(self._inputs) == 1:
            [name] = self._inputs
            return partial(self._put, [self._offer(name, value)], sender)
        named = self._by_name(value).items()
        return partial(self._put, [self._offer(*each) for each in named], sender)

    def _by_name(self, value: Any) -> Mapping[str, Any]:
        if not self._inputs:
            self._require_open()
            raise invalid(f"{self._name!r} takes no input: it never calls scheduler.recv.")
        if not isinstance(value, Mapping) or not value.keys() <= self._inputs.keys():
            raise invalid(
                f"{self._name!r} receives several tensors, so send it a dict whose keys are among "
                f"{sorted(self._inputs)}, not {value!r:.80}."
            )
        return value

    def _offer(self, name: str, value: Any) -> _Offer:
        """Convert a value for each kind of Recv, as it is not yet known which will take it."""
        forms: dict[Input, Any] = {}
        sizes = []
        for wanted, node in self._recvs[name].items():
            try:
                forms[wanted] = tensors = wanted.flatten(value)
                sizes.append(_size(tensors))
            except Error as error:
                forms[wanted] = node.blamed_for(error.at())
        if not sizes:
            raise forms.popitem()[1]
        return self._inputs[name], forms, sum(sizes)

    def _put(self, offers: Sequence[_Offer], sender: Hashable) -> Any:
        self._require_open()
        for buffer, _, _ in offers:
            if buffer.is_full and not self._must_overfill(buffer, sender):
                return NOTHING_YET
        for buffer, forms, size in offers:
            buffer.put(forms, size)
        self._to_task.notify()
        return None

    def _must_overfill(self, buffer: Buffer, sender: Hashable) -> bool:
        """Whether the run may be waiting for this very caller: to read, or to send another name."""
        if self.readers != {sender} or not (self._output.is_full or len(self._inputs) > 1):
            return False
        if buffer.bytes + BYTES_PER_VALUE * len(buffer) > MAX_ROOM:
            raise Error(
                Code.RESOURCE_EXHAUSTED,
                f"{self._name!r} has {MAX_ROOM >> 30} GiB of input that it has not taken. "
                "Read the stream between sends, or in another task.",
            )
        return True

    def _require_open(self) -> None:
        if self._is_input_over:
            raise self._refusal("send_eof() has ended its input")
        if self.has_ended:
            self._end()
            raise self._refusal("it has returned")

    def _refusal(self, why: str) -> Error:
        from scheduler.tracing.scope import users_line

        message = f"Nothing more can be sent to {self._name or 'the function'!r}, as {why}."
        return Error(Code.FAILED_PRECONDITION, message, source=users_line())

    def end_input(self) -> None:
        self._is_input_over = True
        self._to_task.notify()
        self.to_caller.notify()

    @property
    def result(self) -> Any:
        if not self.has_ended:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{self._name!r} has not returned yet. Read the stream to its end first.",
            )
        if not self._results:
            self._end()
        return self._results[0]

    def _end(self) -> Any:
        self._has_raised = True
        return super()._end()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Raise a failure that the caller has not met, unless unread values came before it."""
        with super().closing():
            yield
            if not (self._has_raised or self._output or self._scope.cancelled_caught):
                self._end()

    def _drop_values(self) -> None:
        for buffer in (self._output, *self._inputs.values()):
            buffer.clear()


def connection_for(program: Program) -> Connection:
    """Take the stream that this task is opening, for a program that needs one."""
    if (connection := _opening.get()) is None:
        raise program.stream_nodes[0].blamed_for(
            Error(
                Code.FAILED_PRECONDITION,
                f"{program.name!r} sends to its caller or receives from it, so it can't be called "
                "as usual. Use `with runtime.stream(function, ...) as stream`.",
            )
        )
    _opening.set(None)  # A call that one of its ops makes has no part in it.
    return connection


def _between_steps(run: Any, steps: Steps) -> Steps:
    """Hold no turn at the variables while waiting for a caller, who may need one too."""
    return _without_a_turn(steps) if run.program.access else steps


def _without_a_turn(steps: Steps) -> Steps:
    yield from end_step()
    result = yield from steps
    yield from begin_step()
    return result


def _size(arrays: Sequence[Any]) -> int:
    size = 0
    for array in arrays:
        size += array.nbytes if array.dtype.kind in "biufc" else size_in_bytes(array)
    return size


def _file_input(spec: Spec) -> Input:
    return Input(spec, lambda value: [copy_of(spec.accept(value, "The value"))], ())
