"""One version of a model, ready for calls."""

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import trio
from attrs import field, frozen
from numpy.typing import NDArray

from devices.errors import Code, Error
from scheduler.api.instance import Instance
from scheduler.api.runtime import Runtime, process_of
from scheduler.batching.batcher import Batcher
from scheduler.ops.user import Work
from scheduler.runtime.runs import refuses_late_calls
from scheduler.serving.admission import AdmissionControl, LoopLoad
from scheduler.serving.budget import outputs_too_large
from scheduler.serving.metrics import Metrics
from scheduler.serving.servable import Servable, Tensors
from scheduler.serving.settings import Settings, log
from scheduler.serving.sizes import sizes_of
from scheduler.tracing import trees

if TYPE_CHECKING:
    from scheduler.runtime.memory import MemoryLimit

MAX_INSTANCES = 64  # Past this many, a new choice of outputs runs the whole signature.

# This matches the folders of a quoted path, but not a device's name such as '/job:a/cpu:0'.
_FOLDERS = re.compile(r"""(['"])/(?!\w+:)(?:(?!\1).)*/""")


def redacted(error: Error) -> Error:
    """Copy an error for a client, without the paths of this machine."""
    message = _FOLDERS.sub(r"\1", error.message)
    return Error(error.code, message, node=error.node, op=error.op, function=error.function)


@frozen
class AppContext:
    """What the versions of one app share."""

    settings: Settings
    metrics: Metrics
    nursery: trio.Nursery
    memory: "MemoryLimit | None"
    load: LoopLoad = field(factory=LoopLoad)


class Version:
    """Runs one version's signatures, behind its admission control and its batchers."""

    def __init__(
        self,
        name: str,
        number: int,
        servables: Mapping[str, Servable],
        metadata: Any,
        runtime: Runtime,
        context: AppContext,
        admission: AdmissionControl,
    ) -> None:
        self.name, self.number, self.servables = name, number, servables
        self.metadata = metadata  # A SignatureDefMap.
        self.runtime, self.settings = runtime, context.settings
        self._instances: dict[tuple[str, tuple[str, ...]], Instance | Batcher] = {}
        self.compile_errors: dict[str, Error] = {}  # The keys are signatures' names.
        self.loss: Error | None = (
            None  # Set once a lost worker has taken updated variables with it.
        )
        self.admission = admission
        self._observe_rows = context.metrics.batch_rows.labels(name).observe

    def __str__(self) -> str:
        return f"Version {self.number} of {self.name!r}"

    async def compile(self) -> None:
        """Instantiate each signature, the first of which restores the model's variables."""
        for signature, servable in self.servables.items():
            try:
                await self._instance(signature, tuple(servable.outputs))
            except Error as error:
                self.compile_errors[signature] = error.at()  # A copy, with no traceback.

    async def run(self, signature: str, inputs: Tensors, outputs: tuple[str, ...]) -> Tensors:
        """Compute the `outputs`, alone or in a batch."""
        if signature in self.compile_errors:
            raise redacted(self.compile_errors[signature])
        with self._for_clients():
            instance = await self._instance(signature, outputs)
            if isinstance(instance, Batcher):
                may_pad = instance.pads and self.servables[signature].admits(inputs)
                results = await instance.call((), inputs, may_pad=may_pad)
            else:
                results = await self._admit(partial(instance, **inputs))
        results = {key: results[key] for key in outputs}
        self._checked_size(results.values())
        return results

    async def stream(
        self, signature: str, inputs: Tensors, send: Callable[[Any, int], Awaitable[None]]
    ) -> Tensors:
        """Give `send` each value that the function sends, with its size, and return the outputs."""
        with self._for_clients():
            instance = await self._instance(signature, tuple(self.servables[signature].outputs))
            assert isinstance(instance, Instance)
            async with instance.stream(**inputs) as stream:
                await stream.send_eof()
                async for value in stream:
                    leaves = map(np.asarray, trees.flatten(value)[0])
                    await send(value, self._checked_size(leaves))
        results: Tensors = stream.result
        self._checked_size(results.values())
        return results

    @contextmanager
    def _for_clients(self) -> Iterator[None]:
        """Turn what a run raises into what a client may see."""
        try:
            yield
        except Error as error:
            if error.code is Code.DATA_LOSS and not error.node:
                raise self._record_data_loss(error) from None
            raise redacted(error) from None
        except (Exception, trio.Cancelled, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as raised:  # An op's SystemExit, say, must end only its request.
            raise RuntimeError(f"An op raised {type(raised).__name__}.") from raised

    async def _admit(self, run: Work, batch_rows: int | None = None) -> Any:
        """Make one run: of a request, which is refused if it would be late, or of a batch."""
        if batch_rows:
            self._observe_rows(batch_rows)
        refuses_late_calls.set(not batch_rows)
        return await run()

    def _record_data_loss(self, cause: Error) -> Error:
        if self.loss is None:
            self.loss = Error(
                Code.DATA_LOSS,
                f"Updates to the model's variables were lost with the worker {cause.device}. "
                "To start afresh, touch the version's files, add a version, or restart.",
            )
            log.error("%s is not ready. %s", self, self.loss)
        return self.loss.at()

    async def _instance(self, signature: str, outputs: tuple[str, ...]) -> Instance | Batcher:
        if (signature, outputs) not in self._instances:
            servable, settings = self.servables[signature], self.settings
            if len(self._instances) >= MAX_INSTANCES + len(self.servables):
                return self._instances[signature, tuple(servable.outputs)]
            instance = await self.runtime.instantiate(
                servable.function(outputs),
                placement=settings.placement,
                jit=settings.jit,
                precision=settings.precision,
            )
            process = process_of(self.runtime)
            batching = None if servable.streams else settings.batching
            batcher = batching and Batcher(process, instance.handle, batching, self._admit)
            self._instances.setdefault((signature, outputs), batcher or instance)
        return self._instances[signature, outputs]

    def _checked_size(self, arrays: Iterable[NDArray[Any]]) -> int:
        size = 0
        for size in accumulate(sizes_of(arrays)):
            if size > self.settings.max_message_bytes:
                raise outputs_too_large(self.settings.max_message_bytes)
        return size
