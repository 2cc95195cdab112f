"""A graph as the scheduler sees it: numbered tasks, what each needs, and what each costs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from devices import Device
from devices.costs import Kernel
from devices.dtypes import STRING
from devices.kernels import Trait
from scheduler.graph.nodes import Node
from scheduler.graph.structure import ARG, RETURN, is_constant
from scheduler.ops.calls import WHILES
from scheduler.ops.deadness import SWITCHES
from scheduler.ops.user import op_name
from scheduler.passes.auto.constraints import ColocationConstraints
from scheduler.passes.auto.machine import Machine
from scheduler.passes.deadness import possibly_dead
from scheduler.passes.shapes.inference import InferredGraph
from scheduler.passes.weights import weight_arithmetic, weights_in

if TYPE_CHECKING:
    from scheduler.passes.place import NativeCost

# Each NumPy kernel holds the interpreter's lock, or waits to get it back, for this long.
LOCKED_SECONDS = 2e-5
SAMPLES = 64  # Devices are told apart by their costs for about this many kernels.

CONTROL = -1  # The slot that stands for a control edge.


def runs_numpy(device: Device) -> bool:
    """Whether a device's time is real. A simulated device takes just what its costs say."""
    return not device.has_virtual_time


class Need(NamedTuple):
    task: int
    slot: int
    size: int  # In bytes.


class TaskGraph:
    """The tasks to schedule. A task is a node, named by its position in the graph."""

    def __init__(
        self,
        inferred: InferredGraph,
        machine: Machine,
        constraints: ColocationConstraints,
        native_cost: "NativeCost | None",
    ) -> None:
        self.inferred, self.machine, self.groups = inferred, machine, constraints.groups
        self.homes = {group: machine.numbers[name] for group, name in constraints.homes.items()}
        graph = inferred.graph
        tasks = {node.name: task for task, node in enumerate(graph.nodes) if not is_constant(node)}
        self._tasks = tasks
        self.needs = [
            [
                Need(tasks[v.node], v.slot, inferred.size(v))
                for v in dict.fromkeys(node.inputs)
                if v.node in tasks
            ]
            + [Need(tasks[name], CONTROL, 0) for name in node.control_inputs if name in tasks]
            for node in graph.nodes
        ]
        self.readers: list[list[int]] = [[] for _ in graph.nodes]
        for task, needs in enumerate(self.needs):
            for producer in dict.fromkeys(need.task for need in needs):
                self.readers[producer].append(task)

        kinds, self.kinds = _kinds(machine.devices, inferred)
        # What may not run at all is no reason to split.
        dead = possibly_dead(graph, lambda node: node.op in SWITCHES)
        # By kind, task and part.
        costs = np.array([_CostModel(d, native_cost).costs(inferred) for d in kinds])
        costs[:, [node.name in dead for node in graph.nodes]] = 0
        self.costs = costs[:, :, 0].T.copy()  # For each task and kind, of what can overlap.
        self.locked_seconds = float(costs[0, :, 1].sum())
        self.least: list[float] = self.costs[:, self.kinds[: machine.usable]].min(axis=1).tolist()
        self.is_free: list[bool] = (self.costs.max(axis=1) == 0).tolist()
        self.is_early: list[bool] = []  # Free, as is all that it needs: an argument, or a weight.
        for is_free, needs in zip(self.is_free, self.needs, strict=True):
            self.is_early.append(is_free and all(self.is_early[need.task] for need in needs))
        self.ranks = self._ranks()
        share = sum(self.least) / len(machine.devices)
        self.lower_bound = self.locked_seconds + max(share, *self.ranks)

    def cost(self, name: str, device: int) -> float:
        task = self._tasks.get(name)
        return 0.0 if task is None else self.costs.item(task, self.kinds[device])

    def _ranks(self) -> list[float]:
        """For each task, the longest way from its start to the end."""
        ranks = list(self.least)
        for task in reversed(range(len(ranks))):
            ranks[task] += max([ranks[reader] for reader in self.readers[task]], default=0)
        return ranks


class Cost(NamedTuple):
    overlapping: float = 0.0
    locked: float = 0.0  # While no other thread of the process can work.


class _CostModel:
    """What nodes cost on one device. A call costs what its callees do, were they kept whole."""

    def __init__(self, device: Device, native_cost: "NativeCost | None") -> None:
        self._device = device
        self._is_numpy = runs_numpy(device)
        self._native_cost = native_cost if self._is_numpy else None
        self._totals: dict[InferredGraph, NDArray[np.float64]] = {}

    def costs(self, inferred: InferredGraph) -> list[Cost]:
        graph = inferred.graph
        cached = weight_arithmetic(graph.nodes, graph, weights_in(graph))  # After the first call.
        return [
            Cost() if node.name in cached else self._cost(node, inferred) for node in graph.nodes
        ]

    def _total(self, inferred: InferredGraph) -> NDArray[np.float64]:
        if inferred not in self._totals:
            self._totals[inferred] = np.sum(self.costs(inferred), axis=0)
        return self._totals[inferred]

    def _cost(self, node: Node, inferred: InferredGraph) -> Cost:
        if calls := inferred.calls.get(node.name):
            each = [times * self._total(callee) for callee, times in calls.values()]
            return Cost(
                *(np.sum(each, axis=0) if node.schema.name in WHILES else min(each, key=sum))
            )
        if not _is_kernel(node):
            return Cost()
        kernel, dtypes = _kernel(node, inferred), [*map(inferred.graph.dtype, node.inputs)]
        if self._native_cost and (native := self._native_cost(node, kernel, dtypes)) is not None:
            return Cost(native)  # It does not hold the interpreter's lock.
        seconds = self._device.cost(kernel)
        if not self._is_numpy:
            return Cost(seconds)
        has_strings = STRING in (*node.dtypes, *dtypes)
        locked = seconds if has_strings else min(seconds, LOCKED_SECONDS)
        return Cost(seconds - locked, locked)


def _kinds(devices: Sequence[Device], inferred: InferredGraph) -> tuple[list[Device], list[int]]:
    """One device of each kind, and each device's kind. Asking all about all would take too long."""
    kernels, graphs, seen = [], [inferred], {inferred}
    for each in graphs:  # The list grows as it is walked.
        kernels += [(node, each) for node in each.graph.nodes if _is_kernel(node)]
        called = {callee: None for calls in each.calls.values() for callee, _ in calls.values()}
        graphs += [callee for callee in called if callee not in seen]
        seen.update(called)
    by_op = {op_name(node): (node, each) for node, each in kernels}
    spread = kernels[:: len(kernels) // SAMPLES + 1]
    samples = [_kernel(*sample) for sample in (*by_op.values(), *spread)]
    keys = [(runs_numpy(device), *map(device.cost, samples)) for device in devices]
    distinct = [*dict.fromkeys(keys)]
    return [devices[keys.index(key)] for key in distinct], [*map(distinct.index, keys)]


def _is_kernel(node: Node) -> bool:
    op = node.schema
    return not (op.waits or node.has(Trait.INSTANT) or op in (ARG, RETURN))


def _kernel(node: Node, inferred: InferredGraph) -> Kernel:
    inputs, outputs = (tuple(map(inferred.shape, values)) for values in (node.inputs, node.outputs))
    return Kernel(node.name, op_name(node), inputs, outputs)
