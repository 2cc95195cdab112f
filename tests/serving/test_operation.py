"""Long requests beside short ones, a cold start, several devices, and the log."""

import logging
import threading
import time

import numpy as np
import pytest
import trio

import scheduler
from devices.shapes import Shape
from devices.weights import Weight
from scheduler import Spec
from scheduler.serving import App, Batching, Endpoint, admission, request_log
from tests.graphs import Graph
from tests.serving.models import ENDLESS, predict_request, write_graph, write_half_plus
from tests.serving.servers import PATIENCE, PREDICT, eventually, post, serving

ROWS, TWO = Spec("float32", (None,)), ["CPU:0", "CPU:1"]


def app_of(function, **settings):
    return App({"default": Endpoint(scheduler.function(function), x=ROWS)}, **settings)


def at_once(server, count, request, timeout=PATIENCE):
    return [server.stub("Predict").future(request, timeout=timeout) for _ in range(count)]


@pytest.mark.parametrize("queued", [None, 0])
def test_endless_calls_keep_no_short_one_out_even_if_they_fill_the_queue(
    everything, monkeypatch, queued
):
    monkeypatch.setattr(admission, "SHORT_SECONDS", 0.5)
    with serving(App({"default": everything}, max_queued_requests=queued)) as server:
        endless = at_once(server, 4, predict_request("spin", x=[[ENDLESS]]), timeout=None)
        server.wait_for_in_flight(4)
        assert eventually(lambda: server.call("spin", [[3]])[0] == 200)
        assert server.call("", 2) == (200, {"outputs": 4})
        if queued == 0:
            failure = server.grpc_failure("Predict", predict_request("spin", x=[[ENDLESS]]))
            assert failure == ("UNAVAILABLE", "The model's queue is full. Try again later.")
        assert all(call.cancel() for call in endless)


@pytest.mark.parametrize("rowwise", [True, False])
def test_a_slow_first_call_makes_a_cold_server_refuse_nothing(rowwise):
    pauses, may_go = [0.2], threading.Event()

    @scheduler.op(returns=ROWS, rowwise=rowwise)
    def lazy(x):
        time.sleep(pauses.pop()) if pauses else may_go.wait(PATIENCE)
        return x

    with serving(app_of(lambda x: lazy(x), batching=Batching())) as server:
        assert server.call("", [1])[0] == 200
        calls = at_once(server, 100, predict_request(x=np.float32([1])), timeout=10)
        eventually(lambda: server.metric("requests_in_flight") + sum(c.done() for c in calls) > 99)
        may_go.set()
        assert [call.exception() for call in calls] == [None] * 100


def test_max_enqueued_batches_sets_the_bound_on_the_queue(monkeypatch):
    monkeypatch.setattr("scheduler.serving.loading.QUEUED_REQUESTS", 0)
    monkeypatch.setattr("scheduler.serving.loading.RUNNING_FUNCTIONS", 1)
    started, may_go = threading.Event(), threading.Event()

    @scheduler.op(returns=ROWS, rowwise=True)
    def held(x):
        started.set()
        may_go.wait(PATIENCE)
        return x

    batching = Batching(max_batch_size=2, max_enqueued_batches=3, num_batch_threads=1)
    with serving(app_of(lambda x: held(x), batching=batching)) as server:
        calls = at_once(server, 1, request := predict_request(x=np.float32([1])))
        assert started.wait(PATIENCE)
        calls += at_once(server, 6, request)
        server.wait_for_in_flight(7)
        assert server.grpc_failure("Predict", request)[0] == "UNAVAILABLE"
        may_go.set()
        assert [call.exception() for call in calls] == [None] * 7


@pytest.mark.parametrize("batching", [None, Batching(max_batch_size=1)])
def test_requests_run_on_all_the_devices_at_once(batching):
    both = threading.Barrier(2, timeout=PATIENCE)

    @scheduler.op(returns=ROWS, rowwise=True)
    def meet(x):
        both.wait()
        return x + int(threading.current_thread().name[-1])

    with serving(app_of(lambda x: meet(x), devices=TWO, batching=batching)) as server:
        calls = [server.call_soon("", [0]) for _ in range(2)]
        assert sorted(call.result()[1]["outputs"] for call in calls) == [[0], [1]]


def test_a_function_that_names_its_device_stays_there():
    may_go = threading.Event()

    @scheduler.op(returns=ROWS)
    def where(x):
        may_go.wait(PATIENCE)
        return x + int(threading.current_thread().name[-1])

    def pinned(x):
        with scheduler.device("CPU:0"):
            return where(x)

    with serving(app_of(pinned, devices=TWO)) as server:
        calls = [server.call_soon("", [0]) for _ in range(2)]
        server.wait_for_in_flight(2)
        may_go.set()
        assert [call.result()[1]["outputs"] for call in calls] == [[0], [0]]


def test_the_devices_share_one_packed_copy_of_a_models_weights(tmp_path, monkeypatch):
    random, g = np.random.default_rng(0), Graph()
    w, x = (random.standard_normal(shape, np.float32) for shape in [(512, 512), (64, 512)])
    handle = g.VarHandleOp(name="w", shared_name="w", dtype=w.dtype, shape=Shape(w.shape))
    given = g.placeholder("x", shape=(None, 512))
    g.signature("serving_default", {"x": given}, {"y": g.Tanh(g.MatMul(given, g.read(handle)))})
    packed, add_form = set(), Weight.add_form
    monkeypatch.setattr(Weight, "add_form", lambda *a: packed.add(a[0]) or add_form(*a))
    app = App({"default": write_graph(tmp_path / "1", g, w=w)}, devices=TWO, warm_up=False)
    with serving(app) as server:
        for call in at_once(server, 16, predict_request(x=x)):
            y = np.reshape(call.result().outputs["y"].float_val, x.shape)
            np.testing.assert_allclose(y, np.tanh(x @ w), atol=1e-3)
    # Two threads may pack it at once, and then one of their copies is dropped.
    assert [(weight.nbytes, len(weight.forms)) for weight in packed] == [(w.nbytes, 1)]


@pytest.mark.parametrize("access_log", [False, True])
def test_the_log_has_each_failures_cause_and_on_demand_each_request(tmp_path, caplog, access_log):
    app = App({"default": write_half_plus(tmp_path / "1", 3)}, access_log=access_log)
    with serving(app) as server, caplog.at_level(logging.INFO, "trioflow.serving"):
        caplog.clear()
        server.call("", 1)
        server.grpc_failure("Predict", predict_request("two\nlines", x=1))
        server.rest("/nowhere%0Aforged")
        accesses = [r.message for r in caplog.records if r.name.endswith(".access")]
        failures = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert 'FAILED_PRECONDITION: Serving signature key "two\\nlines"' in failures[0]
    assert len(failures) == 2 and "\n" not in "".join(failures + accesses)
    assert [line.rsplit(" ", 2)[0] for line in accesses] == access_log * [
        f"REST POST '{PREDICT}' model='default' OK",
        "gRPC POST '/tensorflow.serving.PredictionService/Predict' model='default' "
        "FAILED_PRECONDITION",
        "REST GET '/nowhere\\nforged' model='' NOT_FOUND",
    ]


def test_a_request_that_is_shed_is_logged_too(everything, caplog):
    settings = {"max_running_requests": 1, "max_queued_requests": 0, "access_log": True}
    caplog.set_level(logging.INFO, "trioflow.serving")
    with (
        serving(App({"default": everything}, warm_up=False, **settings)) as server,
        server.connect(post({"signature_name": "spin", "inputs": [[ENDLESS]]})),
    ):
        server.wait_for_in_flight(1)
        with server.connect(post({"inputs": 1})) as shed:
            assert shed.recv(999).startswith(b"HTTP/1.1 503")
    assert "UNAVAILABLE: The model's queue is full" in caplog.text
    assert "model='default' UNAVAILABLE" in caplog.text


async def test_failures_are_logged_at_a_bounded_rate(autojump_clock, caplog):
    failures = request_log.FailureLog()
    for _ in range(1000):
        failures.add("/path", "INTERNAL", "cause" * 1000, None)
    assert len(caplog.messages) == request_log.MAX_FAILURES_AT_ONCE
    assert max(map(len, caplog.messages)) < 600
    await trio.sleep(1)
    failures.add("/path", "INTERNAL", "the next", None)
    assert "980 failed requests" in caplog.messages[-2] and "the next" in caplog.messages[-1]
