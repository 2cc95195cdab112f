"""Seeded families of task graphs, and what they take on simulated devices under "auto"."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import trio
import trio.testing

import scheduler
from devices import Link, Simulated
from devices.dtypes import FLOAT32
from devices.shapes import Shape
from scheduler.graph.definitions import ModelDef
from scheduler.graph.nodes import Node, Output

MILLISECOND = 1e-3
ELEMENTS = 256  # Of each tensor: a kibibyte.
CHEAP = Link(latency=1e-5, bandwidth=1e9)
DEAR = (Link(latency=2e-3), Link(latency=5e-2), Link(bandwidth=2e5), Link(latency=10.0))


class Task(NamedTuple):
    seconds: float
    needs: Sequence[int] = ()  # Earlier tasks, by position.


def fan(random: Random, devices: int) -> Iterator[Task]:
    """Branches of different lengths."""
    yield Task(MILLISECOND)
    ends, count = [], 1
    for _ in range(5 * devices + 1):
        for step in range(random.randint(1, 8)):
            yield Task(MILLISECOND, [count - 1 if step else 0])
            count += 1
        ends.append(count - 1)
    yield Task(MILLISECOND, ends)


def _layers(
    random: Random, width: int, depth: int, cost: Callable[[], float], reach: int = 1
) -> Iterator[Task]:
    for layer in range(depth):
        earlier = range(max(layer - reach, 0) * width, layer * width)
        for _ in range(width):
            yield Task(cost(), random.sample(earlier, min(random.randint(1, 3), len(earlier))))


def layered(random: Random, devices: int) -> Iterator[Task]:
    return _layers(random, 3 * devices, 10, lambda: random.uniform(0.5, 1.5) * MILLISECOND)


def narrow_layers(random: Random, devices: int) -> Iterator[Task]:
    return _layers(random, 3 * devices // 2, 12, lambda: random.uniform(0.2, 1.8) * MILLISECOND)


def uneven(random: Random, devices: int, width: int) -> Iterator[Task]:
    return _layers(random, width * devices, 6, lambda: random.lognormvariate(0, 1) * MILLISECOND, 3)


def tiny_kernels(random: Random, devices: int) -> Iterator[Task]:
    """Several fit in one slice."""
    return _layers(random, 4 * devices, 8, lambda: random.uniform(0.05, 0.3) * MILLISECOND, 2)


def reduction_tree(random: Random, devices: int, width: int) -> Iterator[Task]:
    leaves = width * devices
    for position in range(2 * leaves - 1):
        first = 2 * (position - leaves)
        yield Task(random.uniform(0.5, 1.5) * MILLISECOND, (first, first + 1) if first >= 0 else ())


def spreading_tree(random: Random, devices: int) -> Iterator[Task]:
    for position in range(24 * devices):
        parents = [(position - 1) // 3] if position else []
        yield Task(random.uniform(0.5, 1.5) * MILLISECOND, parents)


def fork_and_join(random: Random, devices: int) -> Iterator[Task]:
    width = 6 * devices
    for fork in range(0, 4 * (width + 1), width + 1):
        yield Task(MILLISECOND / 10, range(max(fork - width, 0), fork))
        yield from (Task(random.uniform(0.2, 2) * MILLISECOND, [fork]) for _ in range(width))


Family = Callable[[Random, int], Iterator[Task]]

WIDE: dict[str, Family] = {
    "fan": fan,
    "fork and join": fork_and_join,
    "layers": layered,
    "layers of tiny kernels": tiny_kernels,
    "layers of uneven costs": partial(uneven, width=16),
    "reduction tree": partial(reduction_tree, width=32),
    "spreading tree": spreading_tree,
}
# The bound's two terms are about equal in these, so an order that is not the best costs the most.
NARROW: dict[str, Family] = {
    "narrow layers": narrow_layers,
    "narrow layers of uneven costs": partial(uneven, width=6),
    "narrow reduction tree": partial(reduction_tree, width=12),
}


def lower_bound(tasks: Sequence[Task], devices: int) -> float:
    ends: list[float] = []
    for task in tasks:
        ends.append(task.seconds + max((ends[need] for need in task.needs), default=0))
    return max(*ends, sum(task.seconds for task in tasks) / devices)


def seconds(tasks: Sequence[Task], count: int, link: Link) -> float:
    """What one call takes, in virtual time."""
    devices = [
        Simulated(f"CPU:{n}", cost=lambda kernel: tasks[int(kernel.name)].seconds, link=link)
        for n in range(count)
    ]

    async def call() -> float:
        async with scheduler.open_runtime(devices) as runtime:
            instance = await runtime.instantiate(as_function(tasks), placement="auto")
            start = trio.current_time()
            await instance(np.zeros(ELEMENTS, np.float32))
            return trio.current_time() - start

    return trio.run(call, clock=trio.testing.MockClock(autojump_threshold=0))


def as_function(tasks: Sequence[Task]) -> scheduler.Function:
    """A sum for each task, named by its position. Its own constant keeps it from being merged."""
    nodes = [Node("x", "Placeholder", attrs={"dtype": FLOAT32, "shape": Shape((ELEMENTS,))})]
    for position, task in enumerate(tasks):
        value = np.broadcast_to(np.float32(position), ELEMENTS)
        nodes.append(Node(f"own_{position}", "Const", attrs={"dtype": FLOAT32, "value": value}))
        inputs = tuple(map(Output, (nodes[-1].name, *map(str, task.needs or ["x"]))))
        nodes.append(Node(str(position), "AddN", inputs, attrs={"T": FLOAT32, "N": len(inputs)}))
    ends = set(range(len(tasks))).difference(*(task.needs for task in tasks))
    model = scheduler.Model(ModelDef("tasks", tuple(nodes), {}))
    return model.subgraph(["x"], [*map(str, sorted(ends))])
