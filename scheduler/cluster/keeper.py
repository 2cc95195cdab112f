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
from scheduler.cluster.host import gist
from scheduler.cluster.mail import BEAT, Envelope
from scheduler.cluster.session import require_ray
from scheduler.cluster.worker import TrioflowWorker

if TYPE_CHECKING:
    from scheduler.cluster.caller import Caller

PAUSE_AFTER_FAILED_START = 1.0  # Seconds.
PATIENCE_AFTER_KILL = 10.0  # Ray gives a process five seconds to go, and then makes it.
BUSY_PERCENT = 5  # Of a core. Ray's own threads take about one.

_OPTIONS: dict[str, Any] = {"concurrency_groups": {"outbox": 1}, "enable_task_events": False}
_Actor: Any = ray.remote(**_OPTIONS)(TrioflowWorker)


@ray.remote(num_cpus=0, max_retries=0)
def _is_computing(pid: int) -> bool:
    import psutil  # type: ignore[import-untyped]  # Ray brings it.

    process = psutil.Process(pid)

    def runnable() -> set[int]:
        """Its threads that have a core, or on a crowded machine wait for one. For Linux."""
        with suppress(psutil.Error):
            threads = (psutil.Process(thread.id) for thread in process.threads())
            return {thread.pid for thread in threads if thread.status() == psutil.STATUS_RUNNING}
        return set()

    before = runnable()
    return bool(process.cpu_percent(BEAT) > BUSY_PERCENT or before & runnable())


@define(eq=False)
class _Life:
    """One actor's. Its listening thread writes here too."""

    settled: trio.Event = field(factory=trio.Event)  # It is up, or never will be.
    ended: trio.Event = field(factory=trio.Event)
    whereabouts: tuple[str, int] | None = None
    silence: float = 0.0
    probe: Future[bool] | None = None
    seen_idle: bool = False  # By a probe, during this silence.
    loss: Error | None = None


class Keeper:
    def __init__(self, caller: "Caller", process: int) -> None:
        self._caller = caller
        self._process = process
        self._device = caller.roster.device_of(process)
        self._life = _Life()
        self.unwanted: deque[int] = deque()  # Modules and slots, as any thread lets go of them.

    async def wait_until_up(self) -> None:
        life = self._life
        await life.settled.wait()
        if life.loss:
            raise life.loss.at()

    async def keep(self) -> None:
        while True:
            life = self._life
            try:
                await self._live(life)
            finally:
                life.loss = life.loss or Error(Code.CANCELLED, "The runtime was closed.")
                life.settled.set()
            if life.whereabouts is None:
                await trio.sleep(PAUSE_AFTER_FAILED_START)

    async def _live(self, life: _Life) -> None:
        try:
            actor = await trio.to_thread.run_sync(self._create)
        except Exception as failure:
            self._lose(life, f"could not start: {gist(failure)}")
            return
        listener = threading.Thread(
            target=self._listen, args=(actor, life), name="trioflow-listener", daemon=True
        )
        listener.start()
        try:
            while not life.loss:
                with trio.move_on_after(BEAT):
                    await life.ended.wait()
                self._check(life)
        finally:
            self._caller.bury(actor, listener)

    def _create(self) -> Any:
        require_ray()
        roster, census = self._caller.roster, self._caller.census
        task = roster.task_of(self._process)
        return _Actor.options(
            name=roster.actor_name(self._process, census),
            num_cpus=task.cpus,
            num_gpus=task.gpus,
            resources=dict(task.resources),
            scheduling_strategy="SPREAD",
        ).remote(self._process, roster, census, sys.path)

    def _listen(self, actor: Any, life: _Life) -> None:
        caller = self._caller
        try:
            life.whereabouts, life.silence = ray.get(actor.whereabouts.remote()), 0.0
            caller.soon(life.settled.set)
            while True:
                self._pass_mail_on(actor, life)
        except Exception as failure:
            what = "died" if life.whereabouts else "could not start"
            caller.soon(self._lose, life, f"{what}: {gist(failure)}")

    def _pass_mail_on(self, actor: Any, life: _Life) -> None:
        try:
            require_ray()
            for item in actor.mail.remote():
                life.silence = 0.0
                self._pass_on(ray.get(item))
                del item  # Or its arrays would stay in the object store until the next.
        except ray.exceptions.RayActorError:
            raise
        except (
            ray.exceptions.RayError
        ) as failure:  # Such as a full object store. Its state is safe.
            self._caller.undelivered(self._caller.tickets_on(self._process), self._process, failure)
            time.sleep(BEAT)

    def _pass_on(self, sealed: Any) -> None:
        envelope = Envelope.opened([sealed] if isinstance(sealed, bytes) else sealed)
        if envelope.letters:
            self._caller.soon(self._caller.read, envelope)

    def _check(self, life: _Life) -> None:
        """Time is counted in beats, so that the caller's own stalls are not held against it."""
        cluster = self._caller.cluster
        life.silence += BEAT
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
        if life.silence > (patience := cluster.timeout * (1 if life.seen_idle else 2)):
            self._lose(life, f"gave no sign of life for {patience:g} s")
        elif self.unwanted and not life.loss:
            numbers = [self.unwanted.popleft() for _ in range(len(self.unwanted))]
            self._caller.have_forgotten(self._process, numbers)

    def _probe(self, life: _Life, node: str, pid: int) -> None:
        """A kernel that holds the GIL silences a worker too, so look at it from outside."""
        if life.probe is None and ray.is_initialized():
            beside_it = NodeAffinitySchedulingStrategy(node, soft=False)
            life.probe = _is_computing.options(scheduling_strategy=beside_it).remote(pid).future()
        elif life.probe and life.probe.done():
            if life.probe.exception() is None and life.probe.result():
                life.silence = 0.0
            life.probe, life.seen_idle = None, life.silence > 0

    def _lose(self, life: _Life, what: str) -> None:
        if life.loss is None:
            message = f"The worker of {self._device} {what.rstrip('.')}."
            life.loss = Error(Code.UNAVAILABLE, message, device=self._device)
            life.settled.set()
            life.ended.set()
            self._life = _Life()
            self._caller.lose(self._process, life.loss)
