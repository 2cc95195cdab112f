"""Instantiations that overlap, fail or are cancelled, on the loop and on the worker thread."""

import contextvars
import gc
import sys
import threading
import weakref
from functools import partial

import pytest
import trio

import scheduler
from devices import sharing
from scheduler.api.runtime import process_of
from scheduler.functions import whole_graph
from scheduler.runtime import builder
from scheduler.runtime.builder import MAX_NODES_ON_THE_LOOP
from tests.graphs import Graph
from tests.runtime.test_process import in_a_child
from tests.simulation import fails, passes

LARGE = MAX_NODES_ON_THE_LOOP + 2


def chain(length):
    """A function that negates `length` times."""
    g = Graph()
    x = y = g.placeholder("x")
    for _ in range(length):
        y = g.Neg(y)
    return g.subgraph([x], [y])


class Turnstile:
    """A placement that counts compilations, and holds those on a worker thread until it opens."""

    def __init__(self):
        self.compilations = 0
        self._entered, self._opened = threading.Event(), threading.Event()
        self.open = self._opened.set

    def __call__(self, node):
        if node.name == "neg":
            self.compilations += 1
            if threading.current_thread() is not threading.main_thread():
                self._entered.set()
                assert self._opened.wait(60)

    async def entered(self):
        assert await trio.to_thread.run_sync(self._entered.wait, 60)


@pytest.fixture
def turnstile():
    turnstile = Turnstile()
    yield turnstile
    turnstile.open()


@pytest.mark.parametrize("length", [2, LARGE])
async def test_concurrent_instantiations_compile_once_and_each_hold_a_reference(
    runtime, turnstile, length
):
    function, calls = chain(length), []

    async def instantiate():
        calls.append(await runtime.instantiate(function, placement=turnstile))

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(instantiate)
        await passes(5)
        turnstile.open()
    assert turnstile.compilations == 1
    for call in calls:
        assert await call(1.0) == (1,)
        await call.release()
    assert len(process_of(runtime).handles) == 0


async def test_an_instantiation_in_a_cancelled_scope_takes_no_reference(runtime):
    function = chain(2)
    call = await runtime.instantiate(function)
    with trio.CancelScope() as scope:
        scope.cancel()
        await runtime.instantiate(function)
    await call.release()
    assert scope.cancelled_caught and len(process_of(runtime).handles) == 0


async def test_the_loop_goes_on_while_a_thread_compiles_and_a_cancelled_wait_wastes_nothing(
    runtime, turnstile
):
    function = chain(LARGE)

    async def instantiate(scope):
        with scope:
            call = await runtime.instantiate(function, placement=turnstile)
            assert await call(1.0) == (1,)

    first, second = trio.CancelScope(), trio.CancelScope()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(instantiate, first)
        await turnstile.entered()
        nursery.start_soon(instantiate, second)
        assert await runtime.run(chain(1), 1.0) == (-1,)
        first.cancel()
        await passes(5)
        assert first.cancelled_caught
        turnstile.open()
    assert turnstile.compilations == 1 and not second.cancelled_caught


async def test_work_that_nobody_comes_back_for_is_not_kept_for_ever(runtime, monkeypatch):
    monkeypatch.setattr(builder, "MAX_COMPILATIONS_KEPT", 1)
    function, abandoned = chain(LARGE), Turnstile()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(runtime.instantiate, function, placement=abandoned))
        await abandoned.entered()
        nursery.cancel_scope.cancel()
    abandoned.open()
    abandoned = weakref.ref(abandoned)
    await runtime.instantiate(function)
    while abandoned():  # Until its thread has finished.
        await trio.sleep(0.01)
        gc.collect()


async def test_an_unload_while_a_thread_compiles(runtime, turnstile):
    function = chain(LARGE)

    async def unload():
        await turnstile.entered()
        await runtime.unload(function.model)
        turnstile.open()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(unload)
        call = await runtime.instantiate(function, placement=turnstile)
    assert await call(1.0) == (1,)


async def test_a_restore_that_was_compiled_for_unloaded_state_is_not_used_again(runtime):
    g, unloads = Graph(), []
    y = g.read(v := g.variable("v"))
    for _ in range(LARGE):
        y = g.Neg(y)

    async def unload_once():
        if not unloads:
            unloads.append(await runtime.unload(function.model))

    g.on_load(g.TestAwait(0, action=unload_once))
    g.on_load(g.AssignVariableOp(v, 1.0))
    function = g.subgraph([], [y])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.instantiate, function)
        while not (
            unloads and process_of(runtime).builder._threads
        ):  # The second step is being compiled.
            await passes(1)
        nursery.cancel_scope.cancel()
    assert await runtime.run(function) == (1,)


async def test_a_close_while_a_thread_compiles(turnstile):
    async def instantiate():
        with fails("FAILED_PRECONDITION", "closed"):
            await runtime.instantiate(chain(LARGE), placement=turnstile)

    async with trio.open_nursery() as nursery:
        async with scheduler.open_runtime() as runtime:
            nursery.start_soon(instantiate)
            await turnstile.entered()
        turnstile.open()
    assert len(process_of(runtime).handles) == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_fork_while_a_thread_compiles(runtime, turnstile, monkeypatch):
    colocate = whole_graph.colocate
    monkeypatch.setattr(
        whole_graph, "colocate", lambda nodes: turnstile(nodes[1]) or colocate(nodes)
    )

    def is_as_usual():
        assert sys.getswitchinterval() > sharing.SWITCH_INTERVAL

    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.instantiate, chain(LARGE))
        await turnstile.entered()
        in_a_child(chain(1).body, is_as_usual)
        turnstile.open()


@pytest.mark.parametrize("length", [2, LARGE])
async def test_each_waiter_gets_the_failure_and_nothing_of_it_is_kept(runtime, length):
    function, device = chain(length), ["CPU:9"]

    def placement(node):
        return device[0]

    async def instantiate():
        with fails("INVALID_ARGUMENT", "CPU:9"):
            await runtime.instantiate(function, placement=placement)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(instantiate)
    device[0] = "CPU:1"
    assert await (await runtime.instantiate(function, placement=placement))(1.0) == (1,)


@pytest.mark.parametrize("length", [2, LARGE])
async def test_a_placement_sees_the_callers_context_and_its_exception_is_its_own(runtime, length):
    variable = contextvars.ContextVar("variable", default="unset")

    def placement(node):
        raise LookupError(variable.get())

    variable.set("the caller's")
    with pytest.raises(LookupError, match="the caller's"):
        await runtime.instantiate(chain(length), placement=placement)
