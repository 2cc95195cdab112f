"""An op, and a kind of device, can each be added in one file, such as this one."""

import numpy as np
from attrs import evolve

import scheduler
from devices import Device
from devices.dtypes import FLOATS
from devices.kernels import T, Tensor, Trait, kernel
from scheduler.compiler.backend import Backend
from scheduler.runtime.backends import BACKENDS
from tests.graphs import Graph


@kernel("TestHardShrink", elementwise=True, T=FLOATS)
def hard_shrink(x: Tensor[T], /, *, threshold: float = 0.5) -> Tensor[T]:
    return np.where(abs(x) > threshold, x, x.dtype.type(0))


@kernel("TestMarker", Trait.FORWARDS, Trait.REMOVABLE, T=FLOATS)
def marker(x: Tensor[T], /) -> Tensor[T]:
    return x


async def test_a_new_op_is_checked_placed_and_run_and_passes_go_by_its_traits(runtime):
    g = Graph()
    x = g.placeholder("x")
    shrunk = g.TestHardShrink(g.TestMarker(x), threshold=1.0, device="/cpu:1")
    call = await runtime.instantiate(g.model().subgraph([x], [shrunk]))
    assert (await call([0.75, -2]))[0].tolist() == [0, -2]
    assert "TestHardShrink" in call.source and "TestMarker" not in call.source


class Multiplier(Device):
    """It can only multiply, and it counts how often."""

    products = 0


class MultiplierBackend(Backend):
    has_native_code = False

    def __init__(self, devices, bindings):
        super().__init__(devices, bindings)
        self._host = bindings.devices.default.name

    def relocate(self, graph):
        def moved(node):
            is_misplaced = node.device in self.devices and node.op != "Mul"
            return evolve(node, device=self._host) if is_misplaced else node

        return evolve(graph, nodes=tuple(map(moved, graph.nodes)))

    def wrap(self, node, sources):
        if node.op != "Mul" or node.device not in self.devices:
            return node

        def run(*inputs):
            self.devices[node.device].products += 1
            return node.schema.run(*inputs)

        return evolve(node, schema=evolve(node.schema, run=run))


async def test_a_new_kind_of_device_runs_what_its_backend_says(monkeypatch):
    monkeypatch.setitem(BACKENDS, Multiplier, MultiplierBackend)

    @scheduler.function
    def function(x):
        with scheduler.device("MUL:0"):
            return np.tanh(x * x) * x

    x, multiplier = np.arange(3.0), Multiplier("MUL:0")
    async with scheduler.open_runtime(["CPU:0", multiplier]) as runtime:
        np.testing.assert_allclose(await runtime.run(function, x), np.tanh(x * x) * x)
    assert multiplier.products == 2
