"""Tell each `scheduler.Variable` which runtimes write it, so that a pickle has its trained value.

Pickling can't await, and may come on any thread, or after the runtime has closed. So the Variable
keeps its state in such a runtime alive, until it is unloaded or a later runtime writes it.
"""

import queue
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from devices import transactions
from devices.errors import Code, Error
from devices.locks import with_locks
from scheduler.compiler.program import Program
from scheduler.functions.function import Function
from scheduler.functions.variable import ModelVariable
from scheduler.graph.definitions import ModelDef
from scheduler.passes.access import overlap
from scheduler.passes.colocate import resource_name
from scheduler.runtime.resources import ModelState
from scheduler.runtime.visits import read

if TYPE_CHECKING:
    from scheduler.functions.model import Model
    from scheduler.runtime.process import ProcessRuntime

TIMEOUT = 60  # Seconds. The loop may be blocked by the very call that is waiting for the pickle.


class Writers:
    """The Variables that one runtime has compiled a write of."""

    def __init__(self, process: "ProcessRuntime") -> None:
        self._process = process
        self._noted = weakref.WeakKeyDictionary[ModelDef, "weakref.ref[Model]"]()

    def note(
        self, function: Function, program: Program, states: Mapping[ModelDef, ModelState]
    ) -> None:
        for model in function.models if program.access else ():
            if model.writers is None or (definition := model.definition) in self._noted:
                continue
            (handle,) = model.graph.variable_handles.values()
            key = (definition, *resource_name(handle))
            if program.access and overlap(program.access.writes, frozenset({key})):
                others = [writer for writer in model.writers if writer.is_open]
                model.writers = [*others, Writer(self._process, states[definition])]
                self._noted[definition] = weakref.ref(model)

    def forget(self, definition: ModelDef) -> None:
        if (noted := self._noted.pop(definition, None)) and (model := noted()) and model.writers:
            model.writers = [w for w in model.writers if w.process() is not self._process]


class Writer:
    """One runtime's state of a Variable."""

    def __init__(self, process: "ProcessRuntime", state: ModelState) -> None:
        self.process, self._state = weakref.ref(process), state
        self._workers = frozenset(device.name for device in process.devices if device.is_remote)
        self._token, self._thread = trio.lowlevel.current_trio_token(), threading.current_thread()

    @property
    def is_open(self) -> bool:
        if process := self.process():
            with suppress(Error):
                process.runs.require_open()
                return True
        return False

    def value_of(self, variable: ModelVariable) -> Any:
        """Give its value between two steps, on any thread."""
        if self.is_open and threading.current_thread() is not self._thread:
            with suppress(trio.RunFinishedError, trio.Cancelled):  # The runtime has just closed.
                return self._ask_the_loop(variable)
        return self._local_value(variable)

    def _ask_the_loop(self, variable: ModelVariable) -> Any:
        answers = queue.SimpleQueue[Any]()
        ask = partial(trio.from_thread.run, self._value_anywhere, variable, trio_token=self._token)
        trio.lowlevel.start_thread_soon(ask, answers.put)  # This thread may have its own loop.
        try:
            return answers.get(timeout=TIMEOUT).unwrap()
        except queue.Empty:
            raise Error(
                Code.DEADLINE_EXCEEDED,
                f"{variable} can't be pickled or copied: its runtime's event loop did not answer "
                f"in {TIMEOUT} seconds. Don't block the loop while another thread pickles.",
            ) from None

    async def _value_anywhere(self, variable: ModelVariable) -> Any:
        if self._is_on_a_worker(variable) and self.is_open and (process := self.process()):
            return (await read(process, [variable]))[0]
        return self._local_value(variable)

    def _is_on_a_worker(self, variable: ModelVariable) -> bool:
        return self._state.find(variable.handle, provisional=True) in self._workers

    def _local_value(self, variable: ModelVariable) -> Any:
        if self._is_on_a_worker(variable):
            advice = (
                "Do it on a thread, as with `await trio.to_thread.run_sync(pickle.dumps, model)`."
                if self.is_open
                else "That has closed: pickle it, or call runtime.save(), inside the block."
            )
            raise Error(
                Code.FAILED_PRECONDITION,
                f"The value of {variable} is on a worker, so pickling or copying it must wait for "
                f"the runtime. {advice}",
            )
        (resource,) = self._state.context(variable.handle).store.values()
        with transactions.apart():
            return with_locks([resource], resource.read, keep=False)
