"""Keep one worker alive: start its actor, listen to it, and replace it when it dies or freezes."""

import sys
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray
import trio
from attrs import define, field
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from devices.errors import Code, Error
from scheduler.cluster.peer import summary_of
from scheduler.cluster.session import require_ray
from scheduler.cluster.transport import HEARTBEAT, MessageBatch
from scheduler.cluster.worker import TrioflowWorker

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller

PAUSE_AFTER_FAILED_START = 1.0  # Seconds.
TIMEOUT_AFTER_KILL = 10.0  # Ray gives a process five seconds to exit, and then kills it.
BUSY_PERCENT = 5  # Of a core. Ray's own threads take about one.

_OPTIONS: dict[str, Any] = {"concurrency_groups": {"outbox": 1}, "enable_task_events": False}
_Actor: Any = ray.remote(**_OPTIONS)(TrioflowWorker)


@ray.remote(num_cpus=0, max_retries=0)
def _is_computing(pid: int) -> bool:
    import psutil  # type: ignore[import-untyped]

    process = psutil.Process(pid)

    def runnable() -> set[int]:
        """List the process's threads that have a core or are waiting for one, on Linux."""
        with suppress(psutil.Error):
            threads = (psutil.Process(thread.id) for thread in process.threads())
            return {thread.pid for thread in threads if thread.status() == psutil.STATUS_RUNNING}
        return set()

    before = runnable()
    return bool(process.cpu_percent(HEARTBEAT) > BUSY_PERCENT or before & runnable())


@define(eq=False)
class _Incarnation:
    """The life of one actor of a worker. Its listening thread writes here too."""

    settled: trio.Event = field(factory=trio.Event)  # It is up, or never will be.
    ended: trio.Event = field(factory=trio.Event)
    whereabouts: tuple[str, int] | None = None
    silence: float = 0.0
    probe: Future[bool] | None = None
    seen_idle: bool = False  # By a probe, during this silence.
    loss: Error | None = None


class WorkerSupervisor:
    def __init__(self, caller: "Caller", process: int) -> None:
        self._caller = caller
        self._process = process
        self._device = caller.spec.device_of(process)
        self._life = _Incarnation()
        self.unwanted: deque[int] = deque()  # Modules and slots, as any thread lets go of them.

    async def wait_until_up(self) -> None:
        life = self._life
        await life.settled.wait()
        if life.loss:
            raise life.loss.at()

    async def supervise(self) -> None:
        while True:
            life = self._life
            try:
                await self._live(life)
            finally:
                life.loss = life.loss or Error(Code.CANCELLED, "The runtime was closed.")
                life.settled.set()
            if life.whereabouts is None:
                await trio.sleep(PAUSE_AFTER_FAILED_START)

    async def _live(self, life: _Incarnation) -> None:
        try:
            actor = await trio.to_thread.run_sync(self._create)
        except Exception as failure:
            self._lose(life, f"could not start: {summary_of(failure)}")
            return
        listener = threading.Thread(
            target=self._listen, args=(actor, life), name="trioflow-listener", daemon=True
        )
        listener.start()
        try:
            while not life.loss:
                with trio.move_on_after(HEARTBEAT):
                    await life.ended.wait()
                self._check(life)
        finally:
            self._caller.kill_actor(actor, listener)

    def _create(self) -> Any:
        require_ray()
        spec, state = self._caller.spec, self._caller.state
        task = spec.task_of(self._process)
        return _Actor.options(
            name=spec.actor_name(self._process, state),
            num_cpus=task.cpus,
            num_gpus=task.gpus,
            resources=dict(task.resources),
            scheduling_strategy="SPREAD",
        ).remote(self._process, spec, state, sys.path)

    def _listen(self, actor: Any, life: _Incarnation) -> None:
        caller = self._caller
        try:
            life.whereabouts, life.silence = ray.get(actor.whereabouts.remote()), 0.0
            caller.soon(life.settled.set)
            while True:
                self._receive_all(actor, life)
        except Exception as failure:
            what = "died" if life.whereabouts else "could not start"
            caller.soon(self._lose, life, f"{what}: {summary_of(failure)}")

    def _receive_all(self, actor: Any, life: _Incarnation) -> None:
        try:
            require_ray()
            for item in actor.outgoing.remote():
                life.silence = 0.0
                self._pass_on(ray.get(item))
                del item  # Its arrays would otherwise stay in the object store until the next.
        except ray.exceptions.RayActorError:
            raise
        except (
            ray.exceptions.RayError
        ) as failure:  # Such as a full object store. Its state is safe.
            self._caller.undelivered(self._caller.runs_on(self._process), self._process, failure)
            time.sleep(HEARTBEAT)

    def _pass_on(self, encoded: Any) -> None:
        batch = MessageBatch.decoded([encoded] if isinstance(encoded, bytes) else encoded)
        if batch.messages:
            self._caller.soon(self._caller.read, batch)

    def _check(self, life: _Incarnation) -> None:
        """Look for a silent worker. Counting in heartbeats leaves out our own stalls."""
        cluster = self._caller.cluster
        life.silence += HEARTBEAT
        if life.whereabouts is None:
            if life.silence > cluster.start_timeout:
                self._lose(
                    life,
                    f"did not start within {cluster.start_timeout:g} s. See that Ray has free "
                    "resources for its job, or raise RayCluster's start_timeout",
                )
            return
        if life.silence > cluster.timeout / 4:
            self._probe(life, *life.whereabouts)
        else:
            life.probe, life.seen_idle = None, False
        # A crowded machine is slow to start the probe, and one that is cut off never does.
        if life.silence > (timeout := cluster.timeout * (1 if life.seen_idle else 2)):
            self._lose(life, f"gave no sign of life for {timeout:g} s")
        elif self.unwanted and not life.loss:
            numbers = [self.unwanted.popleft() for _ in range(len(self.unwanted))]
            self._caller.release_on(self._process, numbers)

    def _probe(self, life: _Incarnation, node: str, pid: int) -> None:
        """Ask whether the worker is computing, as a kernel that holds the GIL silences it."""
        if life.probe is None and ray.is_initialized():
            beside_it = NodeAffinitySchedulingStrategy(node, soft=False)
            life.probe = _is_computing.options(scheduling_strategy=beside_it).remote(pid).future()
        elif life.probe and life.probe.done():
            if life.probe.exception() is None and life.probe.result():
                life.silence = 0.0
            life.probe, life.seen_idle = None, life.silence > 0

    def _lose(self, life: _Incarnation, what: str) -> None:
        if life.loss is None:
            message = f"The worker of {self._device} {what.rstrip('.')}."
            life.loss = Error(Code.UNAVAILABLE, message, device=self._device)
            life.settled.set()
            life.ended.set()
            self._life = _Incarnation()
            self._caller.lose(self._process, life.loss)
