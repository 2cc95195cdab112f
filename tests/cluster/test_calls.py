"""A function gives the same answers across workers as it does at home."""

import asyncio
import json
import os
import shutil
import threading
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import devices
import scheduler
from devices.dtypes import FLOAT32, INT32, INT64, RESOURCE, STRING
from scheduler.api.runtime import process_of
from scheduler.compiler.stages import NativeRegion
from scheduler.ops.user import supplied_ops
from tests.cluster.helpers import (
    A,
    B,
    Refusal,
    chain,
    eventually,
    holdings,
    on_shared_runtime,
    pid_op,
    reader,
    run_on,
    sleep_milliseconds,
    until_no_parts,
)
from tests.graphs import CPUS, Graph
from tests.simulation import bits, endless_loop, fails
from tests.strategies import examples

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
IMAGES = json.loads((DIGITS / "images.json").read_text())
ONE = np.float32(1)


def scattered(node):
    return (A, B, CPUS[0])[zlib.crc32(node.name.encode()) % 3]


async def at_home(function, *args, **kwargs):
    async with scheduler.open_runtime(CPUS) as runtime:
        return await runtime.run(function, *args, **kwargs)


@st.composite
def quick_examples(draw):
    """Their pauses are meant for virtual time."""
    with patch("tests.strategies.trio", SimpleNamespace(sleep=sleep_milliseconds)):
        return draw(examples(failures=True))


@given(quick_examples())
def test_any_graph_gives_the_same_bits_or_error_wherever_its_nodes_run(shared, example):
    async def outcomes(runtime, placement):
        model = example.graph.model()
        try:
            step = await runtime.instantiate(example.step(model), placement=placement)
            results = [*await step(*example.feeds.values()), *await step(*example.feeds.values())]
            return bits([*results, *await runtime.run(model.subgraph([], example.state))])
        except scheduler.Error as error:
            return error.code
        finally:
            await runtime.unload(model)

    async def compare(runtime):
        assert await outcomes(runtime, scattered) == await outcomes(runtime, lambda _: CPUS[0])

    run_on(shared, compare)


@on_shared_runtime
async def test_a_chain_of_workers_does_not_pass_through_the_caller(runtime, monkeypatch):
    x = np.arange(1_500_000, dtype=np.float32)
    await runtime.run(chain, x)
    caller, sent, heard = process_of(runtime).workers, [], []
    post, read = caller.post, caller.read
    monkeypatch.setattr(caller, "post", lambda to, *message: (sent.append(to), post(to, *message)))
    monkeypatch.setattr(caller, "read", lambda batch: (heard.append(batch), read(batch)))
    result = await runtime.run(chain, x)
    assert np.array_equal(result, (x + 1) * 2)
    assert result.flags.writeable
    large = [e.sender for e in heard for message in e.messages if message.payload.parts[1:]]
    assert large == [2]
    assert sent[0] == 1


@on_shared_runtime
async def test_a_target_is_instantiated_once_and_released_with_its_handle(runtime):
    g = Graph()
    g.function(FLOAT32, name="F")(lambda f, x: f.Neg(x))
    function = g.model().library["F"]
    before = (await holdings(runtime, B)).modules
    first = await runtime.instantiate(function, target="/job:worker/task:1")
    second = await runtime.on(B).instantiate(function)
    assert first.handle == second.handle
    assert await first(1.0) == await second(1.0) == (-1,)
    (module,) = (await holdings(runtime, B)).modules - before
    await first.release()
    assert await second(2.0) == (-2,)
    await second.release()

    async def is_gone():
        return module not in (await holdings(runtime, B)).modules

    await eventually(is_gone)
    with fails("INVALID_ARGUMENT", "no device"):
        await runtime.instantiate(function, target="/job:worker/task:2")


@on_shared_runtime
async def test_a_worker_is_sent_only_its_own_weights(runtime):
    from scheduler.cluster.code import serialize_code

    weights = np.random.default_rng(0).integers(0, 99, (400, 400)).astype(np.float32)  # Exact sums.
    weights.flags.writeable = False

    @scheduler.function
    def layers(x):
        with scheduler.device(A):
            x = x @ weights
        with scheduler.device(B):
            return x * 2

    call = await runtime.instantiate(layers)
    assert bits([await call(weights[:2])]) == bits([weights[:2] @ weights * 2])
    module = process_of(runtime).handles[call.handle].latest.program.module
    names = [name for name in module.globals if name.startswith("Layers_on")]
    sizes = [sum(map(len, serialize_code(module, [name], A).parts)) for name in names]
    assert min(sizes) < weights.nbytes / 10 < weights.nbytes < max(sizes)


@on_shared_runtime
async def test_a_transfer_keeps_strides(runtime):
    strides = scheduler.op(returns=scheduler.Spec("int64", (2,)))(lambda x: x.strides)
    call = await runtime.instantiate(scheduler.function(lambda x: strides(x)), target=A)
    for size in 4, 400:
        x = np.zeros((size, size), np.float32)
        for view in x, x.T, x[::-1], x[:, ::2]:
            assert tuple(await call(view)) == view.strides


def test_a_variable_that_native_code_has_read_can_be_sent():
    pytest.importorskip("ray")
    from devices.kernels.variables import Variable
    from scheduler.cluster.serialization import Serializer

    variable = Variable()
    variable.assign(ONE)
    variable.read_weight(ONE.dtype, scheduler.Code.NOT_FOUND)
    copy = Serializer().serialize(variable).deserialize(None)
    copy.writable(...)[...] += 1
    assert (variable.read(), copy.read()) == (ONE, ONE + 1)


@on_shared_runtime
async def test_loops_and_gradients_span_workers(runtime):
    def power_series(first, second):
        def loss(w):
            def step(state):
                count, x = state
                with scheduler.device(first):
                    x = np.tanh(x @ w)
                with scheduler.device(second):
                    return count + 1, scheduler.cond(count % 2 == 0, np.sin, np.cos, x)

            return scheduler.while_loop(lambda state: state[0] < 5, step, (0, w))[1].sum()

        return scheduler.function(lambda w: (loss(w), scheduler.grad(loss)(w)))

    w = np.random.default_rng(0).random((4, 4), np.float32)
    expected = await at_home(power_series(*CPUS[1:]), w)
    assert bits(await runtime.run(power_series(A, B), w)) == bits(expected)


@on_shared_runtime
async def test_a_model_needs_its_folder_only_in_the_callers_process(runtime, tmp_path):
    expected = await at_home(scheduler.load(DIGITS).signatures["serving_default"], images=IMAGES)
    model = scheduler.load(shutil.copytree(DIGITS, tmp_path / "digits"))
    await runtime.run(model.subgraph([], []))  # Restored, though no variable has a home yet.
    shutil.rmtree(tmp_path / "digits")
    before = (await holdings(runtime, A)).slots
    call = await runtime.instantiate(model.signatures["serving_default"], target=A)
    assert bits((await call(images=IMAGES)).values()) == bits(expected.values())
    slots = (await holdings(runtime, A)).slots - before
    assert slots
    await runtime.unload(model)

    async def are_gone():
        return slots.isdisjoint((await holdings(runtime, A)).slots)

    await eventually(are_gone)


@on_shared_runtime
async def test_variables_stay_on_their_worker_and_are_saved_from_there(runtime, tmp_path):
    total = scheduler.Variable(np.zeros(50_000, np.float32))

    @scheduler.function
    def add(x):
        with scheduler.device(B):
            total.assign(total.read() + x)

    before = (await holdings(runtime, A)).slots
    for _ in range(3):
        await runtime.run(add, ONE)
    assert (await runtime.run(reader(total, A)) == 3).all()
    assert (await holdings(runtime, A)).slots <= before
    await runtime.save(reader(total), tmp_path / "saved")
    (saved,) = (
        await at_home(scheduler.load(tmp_path / "saved").signatures["serving_default"])
    ).values()
    assert (saved == 3).all()
    await runtime.unload(total)
    assert (await runtime.run(reader(total)) == 0).all()


@on_shared_runtime
async def test_a_table_that_was_filled_on_loading_moves_to_its_worker(runtime):
    g = Graph()
    table = g.MutableHashTableV2(key_dtype=STRING, value_dtype=INT64, shared_name="t", device=A)
    key = g.placeholder("key", STRING)
    g.on_load(g.LookupTableInsertV2(table, "one", np.int64(1)))
    insert = g.LookupTableInsertV2(table, key, np.int64(2))
    found = g.LookupTableFindV2(table, key, np.int64(-1))
    model = g.model()
    await runtime.run(model.subgraph([key], [], [insert]), "two")
    find = model.subgraph([key], [found])
    assert (await runtime.run(find, ["one", "two", "three"]))[0].tolist() == [1, 2, -1]


@on_shared_runtime
async def test_a_handle_that_placement_cannot_follow_still_reaches_its_variable(runtime):
    g = Graph()
    handle, given = g.variable("v", device=A), g.placeholder("given", RESOURCE)
    g.on_load(g.AssignVariableOp(handle, 1.0))
    add = g.AssignAddVariableOp(given, 2.0, device=B)
    right, wrong = g.read(given), g.read(given, INT32, name="wrong")
    model = g.model()
    (value,) = await runtime.run(model.subgraph([], [handle]))
    await runtime.run(model.subgraph([given], [], [add]), value)
    with fails("INVALID_ARGUMENT", "holds float32") as caught:
        await runtime.run(model.subgraph([given], [wrong]), value)
    assert caught.value.node == "wrong"
    assert await runtime.run(model.subgraph([given], [right]), value) == (3,)


@on_shared_runtime
async def test_a_seeded_stream_goes_on_whichever_worker_is_asked(runtime):
    g = Graph()
    drawn = g.RandomUniform([3], dtype=FLOAT32, seed=1, seed2=2)

    async def draws(targets):
        function = g.subgraph([], [drawn])
        return [(await runtime.on(target).run(function))[0] for target in targets]

    assert bits(await draws([A, B, CPUS[0], A])) == bits(await draws([CPUS[0]] * 4))


@on_shared_runtime
async def test_a_remote_call_is_instantiated_once_for_each_target(runtime):
    g = Graph()
    target = g.placeholder("target", STRING)
    function = g.function(FLOAT32, name="F")(lambda f, x: f.Neg(x))
    y = g.call(function, target, g.placeholder("x"), op="RemoteCall", name="y", device=A)
    call = await runtime.instantiate(g.subgraph([target, "x"], [y]))
    before = (await holdings(runtime, B)).modules
    for name in B, "/job:worker/task:1", B, CPUS[0], "/cpu:0":
        assert await call(name, 1.0) == (-1,)
    assert len((await holdings(runtime, B)).modules - before) == 1
    with fails("INTERNAL", "no device /job:worker/replica:0/task:7") as caught:
        await call("/task:7", 1.0)
    assert caught.value.node == "y"


def _ping_pong(ends, last_send=True):
    """A sends to B, which answers only after a pause."""
    g = Graph()
    there, back = ({"send_device": a, "recv_device": b} for a, b in (ends, ends[::-1]))
    is_sent = g.placeholder("is_sent", np.dtype(bool))

    @g.function(FLOAT32)
    def sends(f, x):
        f.must_run(f.send("ping", x, **there))
        return x

    skips = g.function(FLOAT32, name="skips")(lambda f, x: x)
    ping = g.if_(is_sent, sends, skips, 1.0, device=ends[0])
    slow = g.Slow(g.recv("ping", name="ping", device=ends[1], **there), device=ends[1])
    pong = g.send("pong", slow, device=ends[1], **back)
    return g.subgraph(
        [is_sent], [g.recv("pong", name="pong", device=ends[0], **back)], [ping, pong]
    )


@pytest.mark.parametrize("ends", [(A, B), (CPUS[0], A), (B, CPUS[0])])
@on_shared_runtime
async def test_a_stuck_run_is_an_error_and_a_slow_one_is_not(runtime, ends, monkeypatch):
    monkeypatch.setitem(supplied_ops, "Slow", None)  # So that it is removed afterwards.

    @scheduler.op(name="Slow", returns=lambda x: x)
    async def slow(x):
        await trio.sleep(0.3)
        return x + 1

    call = await runtime.instantiate(_ping_pong(ends))
    assert await call(True) == (2,)
    with fails("FAILED_PRECONDITION", "can never finish") as caught:
        await call(False)
    assert f"'ping' on {ends[1]}" in caught.value.message
    assert f"'pong' on {ends[0]}" in caught.value.message
    await until_no_parts(runtime)


@on_shared_runtime
async def test_a_recv_with_no_send_is_an_error_beside_an_endless_loop(runtime):
    g = Graph()
    fetches = [endless_loop(g, g.const(1.0), device=A), g.recv("never", recv_device=B)]
    with fails("FAILED_PRECONDITION", "never"):
        await runtime.run(g.subgraph([], fetches))


@on_shared_runtime
async def test_objects_pass_between_workers(runtime):
    @scheduler.op
    def visit(record):
        record.pids.append(os.getpid())
        record.large += 1

    @scheduler.op
    async def visited(record):
        return SimpleNamespace(pids=[*record.pids, os.getpid()], large=record.large)

    @scheduler.function
    def tour(record, count):
        def step(state):
            with scheduler.device(B):
                return state[0] + 1, visited(state[1])

        with scheduler.device(A):
            visit(record)
        return scheduler.while_loop(lambda state: state[0] < count, step, (0, record))[1]

    record = await runtime.run(tour, SimpleNamespace(pids=[], large=np.zeros(50_000)), 2)
    a, b = [(await holdings(runtime, worker)).pid for worker in (A, B)]
    assert record.pids == [a, b, b] and record.large.all() and record.large.flags.writeable


@pytest.mark.parametrize(("maker", "user"), [(A, B), (A, CPUS[0]), (CPUS[0], A), (A, None)])
@on_shared_runtime
async def test_an_object_that_cannot_be_pickled_stays_in_its_process(runtime, maker, user):
    make, name = scheduler.op(lambda: threading.Lock()), scheduler.op(lambda x: type(x).__name__)

    @scheduler.function
    def function(user):
        with scheduler.device(maker):
            lock = make()
        with scheduler.device(user or maker):
            return name(lock) if user else lock

    assert await runtime.run(function, maker) == "lock"
    with fails("INVALID_ARGUMENT", "A lock can't be sent to another process") as caught:
        await runtime.run(function, user)
    assert caught.value.source.startswith(__file__)


@on_shared_runtime
async def test_ops_run_on_their_worker_and_keep_their_state_there(runtime):
    calls = np.zeros((), np.int64)

    @scheduler.op(returns=scheduler.Spec("int64", ()))
    async def count(x):
        await trio.lowlevel.checkpoint()
        calls[...] += 1
        return calls

    call = await runtime.instantiate(scheduler.function(lambda x: (pid_op(x), count(x))), target=A)
    await call(ONE)
    assert await call(ONE) == ((await holdings(runtime, A)).pid, 2)
    assert calls == 0


@pytest.mark.parametrize("is_async", [False, True])
@on_shared_runtime
async def test_an_ops_exception_reaches_the_caller_as_itself(runtime, is_async):
    def refuse(x):
        raise Refusal(reason="No", count=3)

    async def refuse_later(x):
        refuse(x)

    op = scheduler.op(returns=lambda x: x)(refuse_later if is_async else refuse)
    with pytest.raises(Refusal, match=r"No \(3\)") as caught:
        await runtime.on(B).run(scheduler.function(lambda x: op(x)), ONE)
    assert caught.value.count == 3
    place, frames = caught.value.__notes__
    assert B in place
    assert "in refuse" in frames


@on_shared_runtime
async def test_what_cannot_be_pickled_is_a_clear_error(runtime):
    lock = threading.Lock()

    @scheduler.op(returns=lambda x: x)
    def guarded(x):
        with lock:
            return x

    @scheduler.op(returns=lambda x: x)
    def fail(x):
        raise ValueError(threading.Lock())

    with fails("INVALID_ARGUMENT", "The op 'guarded' can't be sent to /job:worker"):
        await runtime.on(A).run(scheduler.function(lambda x: guarded(x)), ONE)
    with fails("UNKNOWN", "ValueError.*can't leave its process"):
        await runtime.on(A).run(scheduler.function(lambda x: fail(x)), ONE)


@on_shared_runtime
async def test_a_kernels_error_names_its_node_and_device(runtime):
    g = Graph()
    wrong = g.GatherV2([1.0, 2.0], g.placeholder("i", INT32), 0, name="pick", device=B)
    with fails("INVALID_ARGUMENT") as caught:
        await runtime.run(g.subgraph(["i"], [wrong]), 5)
    assert (caught.value.node, caught.value.device) == ("pick", B)


@on_shared_runtime
async def test_jit_compiles_on_the_worker(runtime):
    x = np.linspace(0, 1, 100_000, dtype=np.float32)
    function = scheduler.function(lambda x: np.tanh(x * 2 + 1) * x)
    call = await runtime.instantiate(function, target=A, jit=True)
    np.testing.assert_allclose(await call(x), np.tanh(x * 2 + 1) * x, rtol=1e-5)

    def uses_native_code(part):
        yield from ()
        values = [v for m in part.peer.modules.values() for v in m.globals.values()]
        return any(plan.program for v in values if isinstance(v, NativeRegion) for plan in v.plans)

    assert await process_of(runtime).workers.ask(1, uses_native_code)


@on_shared_runtime
async def test_a_call_across_workers_can_be_traced_and_placed_automatically(runtime, tmp_path):
    call = await runtime.instantiate(chain, placement="auto")
    assert await call(ONE) == 4
    with scheduler.trace() as trace:
        assert await runtime.run(chain, ONE) == 4
    trace.save(tmp_path / "trace.json")
    assert "chain" in (tmp_path / "trace.json").read_text()


def test_asyncio_threads_gpus_and_resources(ray):
    job = {"cpus": 2, "gpus": 1, "resources": {"ssd": 1}}
    cluster = scheduler.RayCluster({"big": job}, start_timeout=120)
    weights = np.random.default_rng(0).random((16, 16), np.float32)
    steps = scheduler.Variable(0)

    @scheduler.op(returns=lambda x: x)
    async def later(x):
        await asyncio.sleep(0.001)
        return x + 1

    @scheduler.op(returns=scheduler.Spec("string", ()))
    def thread_name(x):
        return threading.current_thread().name

    @scheduler.function
    def function(x):
        with scheduler.device("/job:big/gpu:0"):
            y = np.tanh(x @ weights)
        with scheduler.device("/job:big/cpu:1"):
            steps.assign(steps.read() + 1)
            return later(y), thread_name(y), steps.read()

    def launches(part):
        yield from ()
        from tests.gpu import fake_cupy

        return sum(fake_cupy._machine.launches.values())

    async def main():
        own = [devices.Cpu("CPU:0", threaded=True)]
        async with scheduler.open_runtime(own, cluster=cluster) as runtime:
            await runtime.run(function, weights)
            y, thread, count = await runtime.run(function, weights)
            np.testing.assert_allclose(y, np.tanh(weights @ weights) + 1, rtol=1e-5)
            assert (thread, count) == (b"/job:big/replica:0/task:0/device:CPU:1", 2)
            assert await runtime._bridge(process_of(runtime).workers.ask, 1, launches)

    asyncio.run(main())


@on_shared_runtime
async def test_a_worker_calls_numpy_in_the_place_of_its_ops(runtime):
    def summary(x):
        with scheduler.device(A):
            top = np.argsort(-np.tanh(x * 2 + 1))[:, :3]
            return top, np.fft.rfft(x, 8), np.fmax.reduce(x, 1), np.histogram(x)[0], x.argmax(1)

    x = np.random.default_rng(0).random((4, 3000))
    for got, wanted in zip(
        await runtime.run(scheduler.function(summary), x), summary(x), strict=True
    ):
        np.testing.assert_allclose(got, wanted)


@on_shared_runtime
async def test_a_users_resource_is_filled_at_home_and_used_on_its_worker(runtime, monkeypatch):
    for name in ("Handle", "Fill", "Find"):
        monkeypatch.setitem(supplied_ops, name, None)  # So that it is removed afterwards.
    scheduler.op(lambda: [0], name="Handle")
    scheduler.op(lambda items, x: items.append(x + 1), name="Fill", returns=None)
    scheduler.op(lambda items: sum(items), name="Find", returns=scheduler.Spec("float32", ()))
    g = Graph()

    @g.function(RESOURCE, noinline=True)
    def find(f, items):
        return f.Find(items)

    items = g.Handle(device=A)
    items.dtype = RESOURCE
    g.on_load(g.Fill(items, ONE))
    assert await runtime.run(g.subgraph([], [g.Find(items), g.call(find, items)])) == (2, 2)
