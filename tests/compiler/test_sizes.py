"""Graphs that are deeper than Python's stack, or larger than one generated function."""

import sys

import numpy as np
import pytest

from devices.dtypes import BOOL, FLOAT32, INT32
from scheduler.passes.strands import MAX_NODES
from tests.graphs import Graph

DEEP = max(sys.getrecursionlimit(), MAX_NODES) + 100


@pytest.mark.parametrize("devices", [1, 3])
async def test_a_deep_chain(runtime, devices):
    g = Graph()
    x = y = g.placeholder("x")
    for number in range(DEEP):
        y = g.AddV2(y, x, device=f"/cpu:{number % devices}")
    assert await runtime.run(g.subgraph([x], [y]), 1.0) == (DEEP + 1,)


async def test_a_deep_chain_in_a_branch_with_effects_and_control_edges(runtime):
    g, steps = Graph(), []

    def chain(x):
        last = g.Identity(x)
        for _ in range(DEEP):
            last = g.TestCall(x, action=steps.append, after=[last])
        return last

    taken = g.placeholder("taken", BOOL)
    function = g.subgraph([taken], g.switch_cond(taken, chain, g.Neg, 1.0))
    assert await runtime.run(function, False) == (-1,) and not steps
    assert await runtime.run(function, True) == (1,) and len(steps) == DEEP


async def test_a_wide_graph(runtime):
    g = Graph()
    x = g.placeholder("x")
    parts = g.Unpack(x, num=DEEP)
    negated = [g.Neg(part, device=f"/cpu:{number % 3}") for number, part in enumerate(parts)]
    call = await runtime.instantiate(g.subgraph([x], [g.AddN(*negated), *negated]))
    total, *each = await call(np.arange(DEEP, dtype=np.float32))
    assert each == list(range(0, -DEEP, -1)) and total == sum(each)


@pytest.mark.parametrize("noinline", [False, True])
async def test_a_deep_chain_of_calls(runtime, noinline):
    g = Graph()
    function = g.function(FLOAT32, name="level_0")(lambda f, x: x)
    for level in range(1, DEEP):
        define = g.function(FLOAT32, name=f"level_{level}", noinline=noinline)
        function = define(lambda f, x, below=function: f.AddV2(f.call(below, x), x))
    assert await runtime.run(g.model().library[function], 1.0) == (DEEP,)


async def test_deep_recursion(runtime):
    g = Graph()
    done = g.function(INT32, name="done")(lambda f, n: 0)
    more = g.declare("more", [INT32], [INT32])
    total = g.function(INT32, name="total")(lambda f, n: f.if_(n, more, done, n))
    g.function(INT32, name=more)(lambda f, n: f.AddV2(n, f.op(total, f.Sub(n, 1))))
    assert await runtime.run(g.model().library[total], 5000) == (5000 * 5001 // 2,)


@pytest.mark.parametrize("style", ["While", "frames"])
async def test_more_nested_loops_than_python_allows(runtime, style):
    g = Graph()

    def nest(scope, depth, x):
        if depth == 0:
            return scope.Neg(x)
        if style == "frames":
            step = lambda n, x: (g.AddV2(n, 1), nest(g, depth - 1, x))  # noqa: E731
            return g.frame_loop(lambda n, x: g.Less(n, 1), step, [0, x])[1]
        once = g.function(INT32, FLOAT32, name=f"once_{depth}")(lambda f, n, x: f.Less(n, 1))
        define = g.function(INT32, FLOAT32, name=f"body_{depth}")
        body = define(lambda f, n, x: (f.AddV2(n, 1), nest(f, depth - 1, x)))
        return scope.while_(once, body, 0, x)[1]

    x = g.placeholder("x")
    call = await runtime.instantiate(g.subgraph([x], [nest(g, 25, x)]))
    assert await call(1.0) == (-1,)
