"""Plan a graph, however small, run it without a runtime, and compare it with the evaluator."""

import math
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import trio
from attrs import evolve

from devices.device_set import DeviceSet
from devices.dtypes import INT32
from devices.errors import Error
from devices.timeslice import Timeslice
from scheduler.background import Job
from scheduler.compiler.native.codegen.driver import Header, Instruction
from scheduler.compiler.native.codegen.machine import HOST
from scheduler.compiler.native.codegen.target import Target
from scheduler.compiler.numpy_code import link_plainly
from scheduler.compiler.program import Program
from scheduler.compiler.stages import NativeRegion, Setting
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


class OnTheSpot:
    """In place of a runtime's background. What it opens stays open until the tests here end."""

    opened = ExitStack()

    @staticmethod
    def start(work):
        job = Job()
        job.do(work)
        return job

    @staticmethod
    @cache
    def resource(opener):
        return OnTheSpot.opened.enter_context(opener())


class Lowered:
    """`build(g, *placeholders)`, for arguments like these. The last `steady` are weights.

    With `is_open`, every size of the others is a symbol.
    """

    is_int8 = False

    def __init__(
        self,
        build,
        *arguments,
        steady=0,
        target=HOST,
        however_small=True,
        is_open=False,
        is_int8=False,
    ):
        self.g = Graph()
        self.feeds = [self.g.placeholder(f"x{n}", a.dtype) for n, a in enumerate(arguments)]
        self.fetches = as_tuple(build(self.g, *self.feeds))
        self._options = arguments, steady, target, however_small
        self.is_int8 = is_int8
        self._plan(is_open)

    @staticmethod
    def of(g, feeds, fetches, arguments):
        """A graph that is already built, for open sizes."""
        lowered = object.__new__(Lowered)
        lowered.g, lowered.feeds, lowered.fetches = g, feeds, fetches
        lowered._options = arguments, 0, HOST, True
        return lowered.opened()

    def _plan(self, is_open):
        arguments, steady, target, however_small = self._options
        graph = optimize(self.g.subgraph(self.feeds, self.fetches).body().graph, for_native=True)
        known = {
            name: {"steady": n >= len(arguments) - steady, "dims": None if is_open else a.shape}
            for n, (name, a) in enumerate(zip(graph.parameters, arguments, strict=True))
        }
        nodes = [
            evolve(n, attrs={**n.attrs, **known[n.name]}) if n.name in known else n
            for n in graph.nodes
        ]
        self.graph = evolve(graph, nodes=tuple(nodes))
        devices = DeviceSet(["CPU:0"])
        (device,) = devices
        setting = Setting(device.name, devices, OnTheSpot, self.is_int8)
        setting.target, setting.however_small = target, however_small
        self.region = region = NativeRegion(self.graph, setting)
        plain, module = link_plainly(self.graph, setting, None)

        def entry(run, *args):
            results = yield from region.run(run, list(args))
            return (yield from plain(run, *args)) if results is None else results

        self._program = Program(entry, device, module, (self.graph,), doomed=())

    def opened(self):
        """The same graph, planned afresh for open sizes."""
        other = object.__new__(Lowered)
        vars(other).update(vars(self))
        other._plan(is_open=True)
        return other

    @property
    def programs(self):
        return [plan.program for plan in self.region.plans if plan.program]

    @property
    def fallbacks(self):
        """Those of the last call."""
        return self._program.last_call.fallbacks

    def __call__(self, *arguments):
        run = Run(self._program, Timeslice(math.inf))
        self._program.last_call.records = run.fallbacks
        try:
            return trio.run(run.execute, arguments)
        finally:
            assert not [f for f in self.fallbacks if "could not be compiled" in f.reason]

    def expected(self, *arguments):
        feeds = dict(zip(self.feeds, arguments, strict=True))
        return Evaluator(self.g.definition()).run(feeds, self.fetches)


def check(build, *arguments, **options):
    """Planned for these shapes, and for any, a graph gives what the evaluator does."""
    compared = {key: options.pop(key) for key in ("tolerance", "may_fall_back") if key in options}
    lowered = Lowered(build, *arguments, **options)
    for planned in (lowered, lowered.opened()):
        compare(planned, *arguments, **compared)
    return lowered


def compare(lowered, *arguments, tolerance=1e-5, may_fall_back=False):
    """It gives what the evaluator does, or fails as it does."""
    try:
        expected = lowered.expected(*arguments)
    except Error as error:
        with pytest.raises(Error) as caught:
            lowered(*arguments)
        assert caught.value.code == error.code
        return
    for _ in range(2):  # The second run finds the first one's scratch.
        for result, wanted in zip(lowered(*arguments), expected, strict=True):
            assert_close(result, wanted, tolerance)
        assert may_fall_back or not lowered.fallbacks, lowered.fallbacks


def assert_close(result, wanted, tolerance):
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind != "f" or not tolerance:
        np.testing.assert_array_equal(result, wanted)
    else:
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * scale)


def instructions(program):
    start, width = len(Header._fields), len(Instruction._fields)
    count = Header(*program._table[:start]).instructions
    return [Instruction(*row) for row in program._table[start:][: count * width].reshape(-1, width)]
