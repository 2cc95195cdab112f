"""What the user asks of Ray: jobs, their tasks, and what each task needs."""

import math
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import trio
from attrs import field, frozen

from devices.device_set import DeviceSet
from devices.errors import invalid, missing_extra
from devices.names import LOCALHOST, DeviceSpec
from devices.timeslice import Timeslice
from scheduler.runtime.cluster import Workers

MAX_TASKS = 1_000
MAX_DEVICES_PER_TASK = 1_024

_JOB_NAME = re.compile("[A-Za-z][A-Za-z0-9_]*")


@frozen
class Task:
    """One worker: its devices, and what Ray reserves for it."""

    job: str
    index: int
    cpus: int = 0
    gpus: int = 0
    resources: Mapping[str, float] = field(factory=dict)

    @property
    def devices(self) -> list[DeviceSpec]:
        counts = {"CPU": max(self.cpus, 1), "GPU": self.gpus}
        ids = ((kind, id) for kind, count in counts.items() for id in range(count))
        return [DeviceSpec(self.job, 0, self.index, kind, id) for kind, id in ids]

    @property
    def is_threaded(self) -> bool:
        """Whether each of its CPUs has a thread, so that it can use the cores that it asked for."""
        return self.cpus > 1


class RayCluster:
    """Workers for `open_runtime(cluster=...)`. Each runtime that is given this starts its own.

    `jobs` maps a job's name to its number of tasks, or to a dict of `tasks` and of what each task
    needs: `cpus`, `gpus` and custom `resources`. A worker counts as lost after `timeout` seconds
    with no sign of life, or if it has not started within `start_timeout`.
    """

    def __init__(
        self,
        jobs: Mapping[str, int | Mapping[str, Any]],
        *,
        timeout: float = 10.0,
        start_timeout: float = 60.0,
    ) -> None:
        if not isinstance(jobs, Mapping) or not jobs:
            raise invalid(f"A cluster needs jobs, such as {{'worker': 2}}, not {jobs!r:.80}.")
        self.tasks = [task for name, job in jobs.items() for task in _tasks_of(name, job)]
        if len(self.tasks) > MAX_TASKS:
            raise invalid(f"A cluster has at most {MAX_TASKS:,} tasks, not {len(self.tasks):,}.")
        self.timeout = _at_least(1, timeout, "timeout")
        self.start_timeout = _at_least(0, start_timeout, "start_timeout")
        self._jobs = dict(jobs)

    def __repr__(self) -> str:
        return f"RayCluster({self._jobs!r})"

    @asynccontextmanager
    async def open(self, devices: DeviceSet, timeslice: Timeslice) -> AsyncIterator[Workers]:
        if devices.default.has_virtual_time:
            raise invalid("A cluster is real, so a runtime with simulated devices can't have one.")
        names = {name for task in self.tasks for name in task.devices}
        if taken := [device.name for device in devices if device.name in names]:
            raise invalid(f"The device {taken[0]} is both the caller's and the cluster's.")
        try:  # On a thread, since it takes most of a second.
            await trio.to_thread.run_sync(import_module, "ray", abandon_on_cancel=True)
        except ModuleNotFoundError as missing:
            raise missing_extra("A cluster needs", "ray", missing) from missing
        from scheduler.cluster.caller import open_caller

        async with open_caller(self, devices, timeslice) as caller:
            yield caller


def _tasks_of(name: str, job: int | Mapping[str, Any]) -> list[Task]:
    if not isinstance(name, str) or not _JOB_NAME.fullmatch(name) or name == LOCALHOST.job:
        raise invalid(
            f"{name!r:.80} can't name a job. Begin with a message, go on with messages, digits and "
            f"underscores, and leave {LOCALHOST.job!r} to the caller."
        )
    given = dict(job) if isinstance(job, Mapping) else {"tasks": job}

    def count(key: str, least: int, most: int) -> int:
        value = given.pop(key, least)
        if isinstance(value, bool) or not isinstance(value, Integral):
            value = repr(value)
        elif least <= int(value) <= most:
            return int(value)
        raise invalid(
            f"The {key} of the job {name!r} must be a whole number from {least} to {most:,}, "
            f"not {value!s:.80}."
        )

    tasks = count("tasks", 1, MAX_TASKS)
    cpus, gpus = (count(key, 0, MAX_DEVICES_PER_TASK) for key in ("cpus", "gpus"))
    asked: Any = given.pop("resources", {})
    if given:
        raise invalid(
            f"The job {name!r} has no setting {next(iter(given))!r:.80}, "
            "only 'tasks', 'cpus', 'gpus' and 'resources'."
        )
    if not isinstance(asked, Mapping) or not all(isinstance(key, str) for key in asked):
        raise invalid(
            f"The resources of the job {name!r} must be a dict such as {{'ssd': 1}}, "
            f"not {asked!r:.80}."
        )
    resources = {key: _at_least(0, value, f"The resource {key!r}") for key, value in asked.items()}
    return [Task(name, index, cpus, gpus, resources) for index in range(tasks)]


def _at_least(least: int, value: Any, what: str) -> float:
    if not isinstance(value, Real) or not least <= float(value) < math.inf:
        raise invalid(f"{what} must be a number, {least} or more, not {value!r:.80}.")
    return float(value)
