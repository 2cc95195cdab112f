"""The process runtime's handles, and the function runtime of each device."""

import numpy as np
import pytest
import trio
from trio.testing import assert_checkpoints

import scheduler
from devices import Cpu, DeviceSpec, Timeslice
from devices.dtypes import FLOAT32, INT32
from scheduler.api.runtime import process_of
from scheduler.graph.attributes import AttrPlaceholder, FunctionRef
from tests.graphs import Graph, T
from tests.simulation import Journal, bits, fails, probe


@pytest.fixture
def model():
    g = Graph()
    g.function(FLOAT32, name="Double")(lambda f, x: f.AddV2(x, probe(f, x, "inside")))
    g.function(T, name="Squared")(lambda f, x: f.Mul(x, x))
    return g.model()


@pytest.fixture(params=["/job:localhost", "/job:a"])
async def job(request):
    """Two devices of one job. Without hand-off, a kernel's task is named after its device."""
    names = [f"{request.param}/replica:0/task:0/device:CPU:{number}" for number in range(2)]
    async with scheduler.open_runtime(names, timeslice=Timeslice(hand_off=False)) as runtime:
        yield runtime, names


async def device_that_runs(call):
    with Journal() as journal:
        assert await call(2.0) == (4,)
    ((_, device),) = journal.entries
    return device


async def test_a_function_runtime_runs_a_function_on_the_target(job, model):
    runtime, (first, second) = job
    double = model.library["Double"]
    for caller, target, device in [
        ("CPU:0", "/cpu:1", second),
        ("CPU:1", "/cpu:0", first),
        ("CPU:0", None, first),
        ("CPU:1", None, second),
        ("CPU:1", "/replica:0", second),
    ]:
        call = await runtime.on(caller).instantiate(double, target=target)
        assert await device_that_runs(call) == device
    assert len(process_of(runtime).handles) == 2
    assert await device_that_runs(lambda x: runtime.on("/cpu:1").run(double, x)) == second


async def test_every_spelling_of_a_device_gives_one_handle(job, model):
    runtime, (_, second) = job
    double, name = model.library["Double"], DeviceSpec.parse(second)
    spellings = [*name.aliases, "/cpu:1", "/CPU:1", f"/cpu:1/job:{name.job}", runtime.devices[name]]
    calls = [await runtime.instantiate(double, target=spelling) for spelling in spellings]
    calls += [await runtime.on(spelling).instantiate(double) for spelling in spellings]
    assert {call.handle for call in calls} == {0}
    assert (await runtime.instantiate(double)).handle == 1


async def test_a_handle_is_not_found_after_its_last_release(job, model):
    runtime, _ = job
    first = await runtime.instantiate(model.library["Double"], target="/cpu:1")
    second = await runtime.on("CPU:1").instantiate(model.library["Double"])
    await first.release()
    with fails("NOT_FOUND"):
        await first.release()  # Which must not take the other's reference.
    assert await second(1.0) == (2,)
    await second.release()
    with fails("NOT_FOUND", f"no handle {second.handle}"):
        await second(1.0)
    again = await runtime.instantiate(model.library["Double"], target="/cpu:1")
    assert again.handle > second.handle and await again(1.0) == (2,)


async def test_a_remote_call_resolves_its_target_against_its_own_device(job):
    runtime, (first, second) = job
    g = Graph()
    double = g.function(FLOAT32, name="f")(lambda f, x: f.AddV2(x, probe(f, x, "p", device=first)))
    target, x = g.placeholder("target", np.dtype(object)), g.placeholder("x")
    y = g.call(double, target, x, op="RemoteCall", device="/cpu:1")
    call = await runtime.instantiate(g.subgraph([target, x], [y]))
    for name, device in [("", second), ("CPU:0", first), ("/cpu:1", second), (first, first)]:
        assert await device_that_runs(lambda x, name=name: call(name, x)) == device
    with fails("INTERNAL", "no device .*CPU:9"):
        await call("/cpu:9", 1.0)
    with fails("INVALID_ARGUMENT", "not a device name"):
        await call("cpu 1", 1.0)


async def test_a_call_in_flight_outlives_the_release(runtime):
    g, gate = Graph(), trio.Event()
    call = await runtime.instantiate(g.subgraph([], [g.Neg(g.TestAwait(1.0, action=gate.wait))]))

    async def release():
        await trio.testing.wait_all_tasks_blocked()
        await call.release()
        gate.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(release)
        assert await call() == (-1,)


async def test_what_a_handles_key_holds(runtime):
    g = Graph()
    x, y, z = g.placeholder("x"), g.placeholder("y"), g.Neg(1.0, name="z")
    model = g.model()

    async def handle(fetches, targets=(), model=model, **options):
        function = model.subgraph([x, y], fetches, targets)
        return (await runtime.instantiate(function, **options)).handle

    def nowhere(node):
        return None

    assert await handle([x], [y, z]) == await handle(["x"], ["^z", "y"])
    assert await handle([x], placement=nowhere) == await handle([x], placement=nowhere)
    different = [
        await handle([x]),
        await handle([x, y]),
        await handle([y, x]),
        await handle([x], [z]),
        await handle([x], target="CPU:1"),
        await handle([x], placement=nowhere),
        await handle([x], model=g.model()),
    ]
    assert len(set(different)) == len(different)


async def test_two_models_may_use_one_function_name(runtime):
    models = []
    for factor in (2.0, 3.0):
        g = Graph()
        scale = g.function(FLOAT32, name="Scale")(lambda f, x, factor=factor: f.Mul(x, factor))
        g.op(scale, g.placeholder("x"), name="y", _noinline=True)
        models.append(g.model())
    for function in (lambda m: m.library["Scale"], lambda m: m.subgraph(["x"], ["y"])):
        assert [await runtime.run(function(model), 1.0) for model in models] == [(2,), (3,)]


async def test_the_device_less_runtime_instantiates_for_any_target_but_cannot_run(runtime, model):
    nowhere, double = runtime.on(None), model.library["Double"]
    first = await nowhere.instantiate(double)
    second = await nowhere.instantiate(double, target="/job:absent/gpu:7")
    assert nowhere.device is None
    assert first.handle == second.handle != (await runtime.instantiate(double)).handle
    with fails("FAILED_PRECONDITION", "nowhere to run"):
        await first(1.0)
    with fails("NOT_FOUND", "'T'"):
        await nowhere.instantiate(model.library["Squared"])
    await first.release()
    await second.release()
    assert len(process_of(runtime).handles) == 1


async def test_a_type_attr_is_given_by_any_name_or_is_implied(runtime, model):
    squared = model.library["Squared"]
    calls = [await runtime.instantiate(squared, attrs={"T": t}) for t in ("int32", np.int32, INT32)]
    assert len({call.handle for call in calls}) == 1
    assert bits(await calls[0](3)) == bits([np.int32(9)])
    assert bits(await runtime.run(squared, np.float64(0.5))) == bits([np.float64(0.25)])
    assert bits(await runtime.run(squared, np.int32(4))) == bits([np.int32(16)])
    assert len(process_of(runtime).handles) == 2


@pytest.fixture
def configurable():
    """A function of an int, a list, a tensor and a function, which gets the caller's `$T`."""
    g = Graph()
    g.function(T, name="Negated")(lambda f, x: f.Neg(x))
    g.function(FLOAT32, name="Halved")(lambda f, x: f.Mul(x, 0.5))

    @g.function(T, name="F", axis="int", dims="list(int)", offset="tensor", then="func")
    def _(f, x):
        x = f.Pack(x, x, axis=AttrPlaceholder("axis"))
        x = f.Squeeze(x, squeeze_dims=AttrPlaceholder("dims"))
        x = f.AddV2(x, f.Const(value=AttrPlaceholder("offset"), dtype=T))
        x = f.PartitionedCall(x, f=FunctionRef("Negated", {"T": T}), Tout=[T])
        return f.PartitionedCall(x, f=AttrPlaceholder("then"), Tout=[T])

    attrs = {"T": "float32", "axis": 1, "dims": [0], "offset": np.float32(1), "then": "Halved"}
    return g.model().library["F"], attrs


async def test_placeholders_stand_for_attrs_of_any_kind(runtime, configurable):
    function, attrs = configurable
    call = await runtime.instantiate(function, attrs=attrs)
    assert bits(await call([3.0])) == bits([np.float32([-2, -2])])
    same = attrs | {"axis": np.int64(1), "dims": np.array([0])}
    assert (await runtime.instantiate(function, attrs=same)).handle == call.handle


@pytest.mark.parametrize(
    "wrong",
    [
        {"U": "float32"},
        {"T": "floot"},
        {"T": None},
        {"axis": "one"},
        {"axis": [1]},
        {"axis": 1.5},
        {"dims": 0},
        {"dims": [[0]]},
        {"offset": [[1], []]},
        {"offset": np.int32(1)},
        {"then": "Absent"},
        {"then": 7},
    ],
    ids=str,
)
async def test_faulty_attrs(runtime, configurable, wrong):
    function, attrs = configurable
    with fails("INVALID_ARGUMENT"):
        await runtime.instantiate(function, attrs=attrs | wrong)


async def test_every_async_method_is_a_checkpoint(runtime, model):
    double = model.library["Double"]
    for _ in range(2):  # With the handle new, and known.
        with assert_checkpoints():
            call = await runtime.instantiate(double)
        with assert_checkpoints():
            await call(1.0)
        with assert_checkpoints():
            await runtime.run(double, 1.0)
    with assert_checkpoints():
        await call.release()
    with assert_checkpoints():
        await runtime.unload(model)


async def test_a_device_serves_one_open_runtime_at_a_time(model):
    device = Cpu("CPU:4")
    for _ in range(2):
        async with scheduler.open_runtime([device]) as runtime:
            with fails("FAILED_PRECONDITION", "still open"):
                async with scheduler.open_runtime(["CPU:0", device]):
                    pass
            assert await runtime.run(model.library["Double"], 1.0) == (2,)


async def test_a_remote_call_holds_a_handle_for_each_target_until_its_caller_is_released(runtime):
    g = Graph()
    target, x = g.placeholder("target", np.dtype(object)), g.placeholder("x")
    negate = g.function(FLOAT32, name="negate")(lambda f, x: f.Neg(x))
    y = g.call(negate, target, x, op="RemoteCall")
    call = await runtime.instantiate(g.model().subgraph([target, x], [y]))
    for name, handles in ("/cpu:1", 2), ("/cpu:2", 3), ("CPU:1", 3):
        assert await call(name, 1.0) == (-1,)
        assert runtime.statistics().handles == handles
    await call.release()
    assert runtime.statistics().handles == 0
