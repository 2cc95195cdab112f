"""Spreading a function's calls over the CPUs that have threads.

Such devices share one memory, and any thread may run a compiled function. So a function that is
placed on one of them can start on any, with the same code and the same copy of its weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from attrs import evolve

from devices.cpu import ThreadedCpu
from devices.device_set import DeviceSet
from scheduler.compiler.program import Program
from scheduler.graph.graph import Graph
from scheduler.passes.choices import PlacedGraph
from scheduler.runtime.executable import Execute
from scheduler.runtime.runs import Runs


class Balancer:
    """Gives each call to the device that has the fewest."""

    def __init__(self, devices: DeviceSet, runs: Runs) -> None:
        self._devices = [device for device in devices if isinstance(device, ThreadedCpu)]
        self._calls = [0] * len(self._devices)
        self._runs = runs

    def can_spread(self, program: Program) -> bool:
        """Whether a program names no device, and is no step, whose calls take turns anyway."""
        return (
            len(self._devices) > 1
            and program.device in self._devices
            and program.threads == 1
            and not (program.join_cluster or (program.access and program.access.writes))
            and not any(map(_names_a_device, program.graphs))
        )

    def spread(self, program: Program) -> tuple[Program, Execute]:
        """The program as it is on several devices, and what calls it there."""
        program = evolve(program, threads=len(self._devices))
        return program, partial(self._execute, [evolve(program, device=d) for d in self._devices])

    async def _execute(self, copies: Sequence[Program], args: Sequence[Any]) -> Sequence[Any]:
        calls = self._calls
        chosen = calls.index(min(calls))
        calls[chosen] += 1
        try:
            return await self._runs.execute(copies[chosen], args)
        finally:
            calls[chosen] -= 1


def _names_a_device(graph: Graph) -> bool:
    """Constants don't count, since they are left unplaced for any device to have."""
    requests = graph.choices.requests if isinstance(graph, PlacedGraph) else ()
    return any(node.device and node.name in requests for node in graph.nodes)
