"""The app from Python: the user's functions, and other ASGI servers."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, closing, contextmanager

import httpx
import hypercorn
import hypercorn.trio
import numpy as np
import pytest
import trio
import uvicorn
from fastapi import FastAPI

import scheduler
from devices import Cpu
from scheduler import Spec
from scheduler.serving import App, Batching, Endpoint
from tests.serving.models import ENDLESS, predict_request, write_half_plus
from tests.serving.servers import PREDICT, Client, eventually, post, serving
from tests.simulation import fails

IDS = Spec("int64", (None,))


def looking_up(look_up):
    """Twice what the async function gives for the ids."""
    op = scheduler.op(returns=lambda ids: Spec("int64", ids.shape))(look_up)
    return Endpoint(scheduler.function(lambda ids: {"twice": 2 * op(ids), "ids": ids}), ids=IDS)


def test_async_ops_overlap_and_their_exceptions_stay_private(caplog):
    waiting, all_have_come = [], trio.Event()

    async def look_up(ids):
        if ids[0] < 0:
            raise scheduler.Error(scheduler.Code.NOT_FOUND, "No such id.")
        if ids[0] == 99:
            raise KeyError("/a/secret")
        waiting.append(ids)
        if len(waiting) == 20:
            all_have_come.set()
        await all_have_come.wait()
        return ids + 1

    with serving(App({"default": looking_up(look_up)})) as server:
        calls = [server.call_soon("", [n] * (n + 1)) for n in range(20)]
        for n, call in enumerate(calls):
            assert call.result()[1]["outputs"] == {
                "twice": [2 * n + 2] * (n + 1),
                "ids": [n] * (n + 1),
            }
        assert server.call("", [-1]) == (404, {"error": "No such id."})
        status, answer = server.call("", [99])
        assert status == 500 and "KeyError" in answer["error"] and "secret" not in answer["error"]
        assert "/a/secret" in caplog.text
        status, answer = server.call("", [[1]])
        assert status == 400 and "must be int64[?]" in answer["error"]
        metadata = server.ok("/v1/models/default/metadata")["metadata"]["signature_def"]
        signature = metadata["signature_def"]["serving_default"]
        assert signature["inputs"]["ids"]["dtype"] == signature["outputs"]["twice"]["dtype"]


def test_functions_share_variables_and_are_batched_and_placed(tmp_path):
    total, model = scheduler.Variable(0), scheduler.load(write_half_plus(tmp_path / "m", 3))

    @scheduler.function
    def add(ids):
        total.assign(total.read() + ids.sum())
        return ids

    @scheduler.function
    def shifted(ids):
        with scheduler.device("CPU:1"):
            x = (ids + total.read()).astype(np.float32)[:, None]
        return model.signatures["serving_default"](x=x)["y"]

    endpoints = {"add": Endpoint(add, ids=IDS), "shifted": Endpoint(shifted, ids=IDS)}
    app = App({"default": endpoints}, devices=["CPU:0", "CPU:1"], batching=Batching())
    with serving(app) as server:
        assert server.call("add", [1, 3]) == (200, {"outputs": [1, 3]})
        before = server.metric("batch_rows_count")
        assert server.call("shifted", [0, 2]) == (200, {"outputs": [[5], [6]]})
        assert server.metric("batch_rows_count") == before + 1


@contextmanager
def under(run_server):
    """`run_server(listener, stop)` serves until the threading.Event is set."""
    listener, stop = socket.create_server(("127.0.0.1", 0)), threading.Event()
    with closing(Client(listener.getsockname()[1])) as client:
        thread = threading.Thread(target=run_server, args=(listener, stop))
        thread.start()
        try:
            yield client
        finally:
            stop.set()
    thread.join()


def test_under_hypercorn(everything):
    def run_server(listener, stop):
        config = hypercorn.Config.from_mapping(bind=f"fd://{listener.detach()}", errorlog=None)
        app = App({"default": everything}, max_message_bytes=1000, warm_up=False)
        trigger = lambda: trio.to_thread.run_sync(stop.wait)  # noqa: E731
        trio.run(lambda: hypercorn.trio.serve(app, config, shutdown_trigger=trigger))

    with under(run_server) as server:
        assert server.call("", 2) == (200, {"outputs": 4})
        assert server.grpc_failure("Predict", b"\0" * 1_000_000)[0] == "RESOURCE_EXHAUSTED"
        assert server.grpc("Predict", predict_request(x=np.float32(2))).outputs["y"].float_val == [
            4
        ]
        with server.connect(post({"signature_name": "spin", "inputs": [[ENDLESS]]})):
            server.wait_for_in_flight(1)
        server.wait_for_in_flight(0)


def test_under_uvicorn_async_ops_run_on_its_loop_and_are_cancelled():
    cancelled = []

    async def look_up(ids):
        try:
            await asyncio.sleep(ids[0])
        except asyncio.CancelledError:
            cancelled.append(ids[0])
            raise
        return ids + 1

    async def main(listener, stop):
        app = App({"default": looking_up(look_up)})
        server = uvicorn.Server(uvicorn.Config(app, lifespan="on", log_config=None, ws="none"))
        running = asyncio.create_task(server.serve([listener]))
        await asyncio.to_thread(stop.wait)
        server.should_exit = True
        await running

    with under(lambda *args: asyncio.run(main(*args))) as server:
        assert server.call("", [0])[1]["outputs"]["twice"] == [2]
        while not cancelled:  # It may leave before its op starts.
            with server.connect(post({"inputs": [999]})):
                server.wait_for_in_flight(1)
            eventually(lambda: not server.metric("requests_in_flight"))


def test_mounted_in_another_app(tmp_path):
    models = App({"default": write_half_plus(tmp_path / "m", 3)})

    @asynccontextmanager
    async def lifespan(_):
        async with models.running():
            yield

    outer = FastAPI(lifespan=lifespan)
    outer.mount("/models", models)

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(outer)) as client:
            async with lifespan(outer):
                response = await client.post(f"http://test/models{PREDICT}", json={"inputs": 2})
            assert response.json() == {"outputs": 4}
            with pytest.raises(scheduler.Error, match="not running"):
                await client.get("http://test/models/healthz")

    asyncio.run(main())


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: App({}), "dict from names"),
        (lambda: App({"f": scheduler.function(np.tanh)}), "Endpoint"),
        (lambda: App({"m": "m"}, max_queued_requests=-1), "at least 0"),
        (lambda: Endpoint(np.tanh, x=IDS), "takes a @scheduler.function"),
        (lambda: Endpoint(scheduler.function(np.tanh)), "Give a Spec"),
    ],
)
def test_mistakes(make, cause):
    with pytest.raises(scheduler.Error, match=cause):
        make()


@pytest.mark.parametrize("raised", [SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [False, True])
def test_whatever_an_op_raises_ends_only_its_request(raised, is_async):
    def look_up(ids):
        if ids[0]:
            raise raised
        return ids

    async def look_up_later(ids):
        return look_up(ids)

    with serving(App({"default": looking_up(look_up_later if is_async else look_up)})) as server:
        assert [server.call("", [n])[0] for n in (1, 0)] == [500, 200]


async def test_devices_that_no_version_could_use_are_refused_at_once(everything):
    with fails("INVALID_ARGUMENT", "CPU0"):
        async with App({"m": everything}, devices="CPU0").running():
            pass
    with fails("INVALID_ARGUMENT", "must be names"):
        App({"m": everything}, devices=[Cpu()])
