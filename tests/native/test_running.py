"""Slices, cancellation, threads and forks."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import trio

from devices.dtypes import FLOAT32
from tests.graphs import Graph
from tests.native.lowered import Lowered, floats

X, W = floats(200, 300), floats(300, 300) / np.float32(17)


def hurried():
    """A run whose slice is over whenever it looks."""
    return SimpleNamespace(
        clock=itertools.count(1).__next__, slice_end=0, fallbacks={}, end_speculation=lambda: None
    )


def until(g, limit, x):
    cond = g.function(FLOAT32, FLOAT32, name="cond")(lambda f, x, limit: f.Less(x, limit))
    body = g.function(FLOAT32, FLOAT32, name="body")(lambda f, x, limit: (f.AddV2(x, 1.0), limit))
    return g.while_(cond, body, x, limit, op="StatelessWhile")[0]


def layers(g, x, w):
    for _ in range(12):
        x = g.Tanh(g.MatMul(x, w))
    return x


def test_a_loop_yields_and_runs_in_flight_share_nothing():
    zero, endless = np.float32(0), np.float32(np.inf)
    region = Lowered(until, zero, zero).region
    forever = region.run(hurried(), [endless, zero])
    counting = region.run(hurried(), [np.float32(200_000), zero])
    for _ in range(3):
        assert next(forever) is next(counting) is None
    del forever
    with pytest.raises(StopIteration) as stop:
        while True:
            next(counting)
    assert stop.value.value == [200_000]


def test_a_row_of_kernels_yields_between_them():
    assert sum(1 for _ in Lowered(layers, X, W).region.run(hurried(), [X, W])) >= 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_one_large_product_yields_many_times(dtype, order):
    a = np.asarray(floats(1024, 1024), dtype, order)
    lowered = Lowered(lambda g, a, b: g.MatMul(a, b), a, a, however_small=False)
    assert sum(1 for _ in lowered.region.run(hurried(), [a, a])) >= 3


async def test_a_deadline_stops_an_endless_loop(runtime):
    g = Graph()
    limit = g.placeholder("limit")
    call = await runtime.instantiate(g.subgraph([limit], [until(g, limit, 0.0)]), jit=True)
    assert await call(3.0) == (3.0,)
    assert not call.fallbacks
    started = time.thread_time()  # Which a busy machine does not stretch.
    with trio.move_on_after(0.05) as scope:
        await call(np.inf)
    assert scope.cancelled_caught
    assert time.thread_time() - started < 0.06


def test_threads_may_call_at_once():
    lowered = Lowered(layers, X, W, steady=1)
    inputs = [X + n for n in range(8)]
    expected = [lowered(x, W) for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal([*threads.map(lambda x: lowered(x, W), inputs)], expected)


def test_idle_workers_sleep():
    Lowered(layers, X, W)(X, W)
    time.sleep(0.3)  # Longer than BLAS's own threads spin.
    started = time.process_time()
    time.sleep(0.1)
    assert time.process_time() - started < 0.02


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_run_and_compile():
    lowered = Lowered(layers, X, W)
    expected = lowered(X, W)
    if not (child := os.fork()):
        is_right = False
        try:
            results = lowered(X, W), Lowered(layers, X, W)(X, W)
            is_right = np.array_equal(results, [expected, expected])
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
