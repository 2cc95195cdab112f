"""Lower a graph, however small, run it without a runtime, and compare it with the evaluator."""

import math

import numpy as np
import pytest
import trio
from attrs import evolve

from devices.device_set import DeviceSet
from devices.dtypes import INT32
from devices.errors import Error
from devices.timeslice import Timeslice
from scheduler.compiler.native import lower
from scheduler.compiler.native.codegen.machine import HOST, Target
from scheduler.compiler.program import Program
from scheduler.compiler.variant import Argument, compile_variant
from scheduler.passes.optimize import optimize
from scheduler.runtime.run import Run
from tests.evaluator import Evaluator
from tests.graphs import Graph, as_tuple

AVX512, AVX2, NEON, SSE = Target(16, 32, 4), Target(8, 16, 2), Target(4, 32, 3), Target(4, 16, 1)
TARGETS = [AVX512, AVX2, NEON, SSE]


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def counted(g, body, limit, *state):
    """Apply `body(f, i, *state)` for each i below `limit`."""
    dtypes = [INT32, INT32, *(x.dtype for x in state)]
    name = f"loop{len(g.library)}"
    cond = g.function(*dtypes, name=f"{name}_cond")(lambda f, i, n, *_: f.Less(i, n))
    step = g.function(*dtypes, name=name)(lambda f, i, n, *s: (f.AddV2(i, 1), n, *body(f, i, *s)))
    return lambda scope: scope.while_(cond, step, 0, limit, *state, op="StatelessWhile")[2:]


class Lowered:
    """`build(g, *placeholders)`, for arguments like these. The last `steady` are weights."""

    def __init__(self, build, *arguments, steady=0, target=HOST, however_small=True):
        self.g = Graph()
        self.feeds = [self.g.placeholder(f"x{n}", a.dtype) for n, a in enumerate(arguments)]
        self.fetches = as_tuple(build(self.g, *self.feeds))
        graph = optimize(self.g.subgraph(self.feeds, self.fetches).body().graph)
        weights = graph.parameters[len(arguments) - steady :]
        nodes = [
            evolve(node, attrs={**node.attrs, "steady": True}) if node.name in weights else node
            for node in graph.nodes
        ]

        def to_native(special):
            self.graph, self.fallbacks = lower(special, target=target, however_small=however_small)
            return self.graph

        devices = DeviceSet(["CPU:0"])
        described = [Argument(a.shape, is_in_c_order=False) for a in arguments]
        region = evolve(graph, nodes=tuple(nodes))
        (device,) = devices
        variant = compile_variant(region, described, device.name, devices, to_native)
        self._program = Program(variant.entry, device, variant.module, (self.graph,), doomed=())

    @property
    def ops(self):
        return [node.op for node in self.graph.nodes if node.op not in ("Arg", "Const", "Return")]

    @property
    def programs(self):
        return [node.attrs["program"] for node in self.graph.nodes if node.op == "Native"]

    def __call__(self, *arguments):
        return trio.run(Run(self._program, Timeslice(math.inf)).execute, arguments)

    def expected(self, *arguments):
        feeds = dict(zip(self.feeds, arguments, strict=True))
        return Evaluator(self.g.definition()).run(feeds, self.fetches)


def check(build, *arguments, tolerance=1e-5, may_fall_back=False, **options):
    """The lowered graph gives what the evaluator does, or fails as it does."""
    lowered = Lowered(build, *arguments, **options)
    try:
        expected = lowered.expected(*arguments)
    except Error as error:
        with pytest.raises(Error) as caught:
            lowered(*arguments)
        assert caught.value.code == error.code
        return lowered
    assert may_fall_back or not lowered.fallbacks, lowered.fallbacks
    for _ in range(2):  # The second run finds the first one's scratch.
        for result, wanted in zip(lowered(*arguments), expected, strict=True):
            assert_close(result, wanted, tolerance)
    return lowered


def assert_close(result, wanted, tolerance):
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind != "f" or not tolerance:
        np.testing.assert_array_equal(result, wanted)
    else:
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * scale)
