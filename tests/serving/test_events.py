"""An Endpoint that streams is served as server-sent events."""

import json

import httpx
import numpy as np
import pytest

import scheduler
from scheduler.serving import App, Batching, Endpoint
from tests.serving.models import predict_request
from tests.serving.servers import PATIENCE, PREDICT, serving


@scheduler.op(returns=lambda i: i)
def unless_13(i):
    if i == 13:
        raise scheduler.Error(scheduler.Code.OUT_OF_RANGE, "Not\n13.")
    return i


@scheduler.function
def count(start, stop):
    def step(i):
        scheduler.send({"i": unless_13(i), "pair": (i * np.ones(2), "a\nb")})
        return i + 1

    return scheduler.while_loop(lambda i: i != stop, step, start)


@pytest.fixture(scope="module")
def server():
    number = scheduler.Spec("int64", ())
    models = {"default": Endpoint(count, start=number, stop=number)}
    with serving(App(models, batching=Batching(), rest_timeout=2)) as client:
        yield client


def events(server, start, stop):
    url, body = (
        f"http://127.0.0.1:{server.port}{PREDICT}",
        {"inputs": {"start": start, "stop": stop}},
    )
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=PATIENCE) as reply:
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream")
        lines = reply.iter_lines()
        for name, data, blank in zip(lines, lines, lines, strict=True):
            assert not blank
            yield name.removeprefix("event: "), json.loads(data.removeprefix("data: "))


def test_each_value_is_an_event_and_the_result_is_the_last(server):
    assert list(events(server, 1, 3)) == [
        ("message", {"outputs": {"i": 1, "pair": [[1, 1], "a\nb"]}}),
        ("message", {"outputs": {"i": 2, "pair": [[2, 2], "a\nb"]}}),
        ("result", {"outputs": 3}),
    ]
    assert list(events(server, 1, 1)) == [("result", {"outputs": 1})]


def test_a_failure_is_a_status_before_the_first_event_and_an_event_after_it(server):
    assert server.rest(PREDICT, {"inputs": {"start": 13, "stop": 20}})[0] == 400
    (first, _), (last, failure) = events(server, 12, 20)
    assert (first, last) == ("message", "error") and "Not\n13." in failure["error"]


def test_an_endless_stream_ends_with_its_client_or_at_its_deadline(server):
    stream = events(server, 14, 0)
    assert next(stream)[1]["outputs"]["i"] == 14
    stream.close()
    server.wait_for_in_flight(0)
    assert server.metric("requests_total", status="CANCELLED") == 1
    *_, (last, failure) = events(server, 14, 0)
    assert last == "error" and "deadline" in failure["error"]


def test_grpc_says_that_it_cannot_stream(server):
    code, message = server.grpc_failure("Predict", predict_request(start=1, stop=2))
    assert code == "UNIMPLEMENTED" and "REST" in message
