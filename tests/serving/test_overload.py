"""Deadlines, the queue and shutting down, with a kernel that ends when the test says."""

import socket
import threading
from contextlib import contextmanager

import numpy as np

import scheduler
from scheduler.serving import App, Endpoint
from tests.serving.models import predict_request
from tests.serving.servers import PATIENCE, eventually, post, read_to_end, serving

X = np.float32([1])


@contextmanager
def blocking(**settings):
    started, may_end = [], threading.Event()

    @scheduler.op(returns=lambda x: scheduler.Spec(x.dtype, x.shape))
    def long_kernel(x):
        started.append(x.item())
        assert may_end.wait(PATIENCE)
        return x

    function = scheduler.function(lambda x: long_kernel(x))
    endpoint = Endpoint(function, x=scheduler.Spec("float32", (1,)))
    with serving(App({"default": endpoint}, max_running_requests=1, **settings)) as server:
        server.started, server.end_kernel = started, may_end.set
        try:
            yield server
        finally:
            may_end.set()


def test_past_the_queue_requests_are_refused_and_health_checks_go_on():
    with blocking(max_queued_requests=2) as server:
        calls = []
        for number in range(3):
            calls.append(server.call_soon("", [number]))
            server.wait_for_in_flight(number + 1)
        refusal = (503, {"error": "The model's queue is full. Try again later."})
        with server.connect(post({"inputs": [3]})) as at_once:
            assert at_once.recv(999).startswith(b"HTTP/1.1 503")
        assert server.call("", [3] * 99_999) == refusal
        assert server.metric("requests_total", status="UNAVAILABLE", protocol="REST") == 2
        assert server.grpc_failure("Predict", predict_request(x=X))[0] == "UNAVAILABLE"
        assert server.ok("/healthz") and server.ok("/readyz") and server.states()
        assert server.grpc("Check", b"").status == 1
        server.end_kernel()
        assert [call.result() for call in calls] == [(200, {"outputs": [n]}) for n in range(3)]
        assert server.started == [0, 1, 2]


def test_an_expired_request_is_answered_during_a_kernel_and_never_starts():
    with blocking(rest_timeout=0.05) as server:
        first = server.stub("Predict").future(predict_request(x=X), timeout=PATIENCE)
        eventually(lambda: server.started)
        status, answer = server.call("", [2])
        assert status == 504 and "deadline" in answer["error"]
        failure = server.grpc_failure("Predict", predict_request(x=X * 3), timeout=0.05)
        assert failure[0] == "DEADLINE_EXCEEDED"
        server.wait_for_in_flight(1)
        server.end_kernel()
        assert first.result().outputs["output_0"].float_val == [1]
        assert server.started == [1]


def test_a_request_that_expires_in_its_own_kernel_does_not_wait_for_it():
    with blocking(rest_timeout=1) as server:
        data = post({"inputs": [1]}) + b"GET /healthz HTTP/1.0\r\n\r\n"
        replies = read_to_end(server.connect(data))
        assert replies.startswith(b"HTTP/1.1 504") and replies.endswith(b'{"status": "ok"}')
        assert server.started == [1]


def is_refused(server):
    with socket.socket() as probe:
        return probe.connect_ex((server.host, server.port))


def test_stopping_finishes_what_is_in_flight():
    with blocking() as server:
        idle, half_sent = server.connect(b"GET /healthz HTTP/1.1\r\n\r\n"), post({"inputs": [3]})
        uploading = server.connect(half_sent[:-1])
        by_grpc = server.stub("Predict").future(predict_request(x=X), timeout=PATIENCE)
        by_rest = server.call_soon("", [2])
        server.wait_for_in_flight(2)
        server.stop()
        eventually(lambda: is_refused(server))
        assert read_to_end(idle).endswith(b'{"status": "ok"}')
        uploading.sendall(half_sent[-1:])
        server.end_kernel()
        assert by_grpc.result().outputs["output_0"].float_val == [1]
        assert by_rest.result() == (200, {"outputs": [2]})
        assert read_to_end(uploading).endswith(b'connection: close\r\n\r\n{"outputs":[3.0]}')
        server.ended.result(PATIENCE)
