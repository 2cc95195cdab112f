"""What gRPC's and HTTP/2's specifications ask of a server, through grpcio, grpcurl and h2."""

import json
import os
import subprocess
import threading
import time
from contextlib import closing

import grpc
import h2.connection
import h2.events
import numpy as np
import pytest
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame

import scheduler
from scheduler.formats.serving import messages
from scheduler.serving import App, Endpoint
from tests.serving.models import ENDLESS, predict_request
from tests.serving.servers import (
    PATIENCE,
    PREDICT,
    Client,
    command,
    eventually,
    read_to_end,
    serving,
)

SERVICE = "tensorflow.serving.PredictionService"


class RawClient:
    def __init__(self, server):
        self.h2, self.events = h2.connection.H2Connection(), []
        self.h2.initiate_connection()
        self.socket = server.connect()

    def close(self):
        self.socket.close()

    def start(self, body, path=PREDICT, headers=()):
        number = self.h2.get_next_available_stream_id()
        pseudo = {"method": "POST", "scheme": "http", "authority": "x", "path": path}
        self.h2.send_headers(number, [*((f":{k}", v) for k, v in pseudo.items()), *headers])
        if body is not None:
            self.h2.send_data(number, json.dumps(body).encode(), end_stream=True)
        return number

    def until(self, kind, count=1):
        while len(found := [event for event in self.events if isinstance(event, kind)]) < count:
            self.socket.sendall(self.h2.data_to_send())
            data = self.socket.recv(1 << 16)
            assert data, self.events
            self.events += self.h2.receive_data(data)
        return found


def test_a_client_with_a_retry_policy_tries_again_after_unavailable():
    tries = []

    @scheduler.op(returns=lambda x: x)
    def flaky(x):
        tries.append(x)
        if len(tries) < 3:
            raise scheduler.Error(scheduler.Code.UNAVAILABLE, "Not yet.")
        return x

    policy = {"maxAttempts": 4, "retryableStatusCodes": ["UNAVAILABLE"], "backoffMultiplier": 1}
    policy |= {"initialBackoff": "0.01s", "maxBackoff": "0.01s"}
    config = {"methodConfig": [{"name": [{"service": SERVICE}], "retryPolicy": policy}]}
    options = [("grpc.service_config", json.dumps(config)), ("grpc.enable_http_proxy", 0)]
    endpoint = Endpoint(scheduler.function(lambda x: flaky(x)), x=scheduler.Spec("float32", ()))
    with serving(App({"default": endpoint})) as server:
        server.channel.close()
        server.channel = grpc.insecure_channel(f"127.0.0.1:{server.port}", options)
        [y] = server.grpc("Predict", predict_request(x=np.float32(7))).outputs.values()
    assert (y.float_val, len(tries)) == ([7], 3)


def test_an_unknown_streaming_method_is_refused_in_one_frame_before_its_request_ends(server):
    with closing(RawClient(server)) as client:
        client.start(None, "/no.Such/Stream", [("content-type", "application/grpc")])
        [reply] = client.until(h2.events.ResponseReceived)
    assert reply.stream_ended and (b"grpc-status", b"12") in reply.headers


def test_a_clients_goaway_lets_its_calls_finish(server):
    with closing(RawClient(server)) as client:
        client.start({"signature_name": "spin", "inputs": [[200_000]]})
        client.socket.sendall(client.h2.data_to_send() + GoAwayFrame(0).serialize())
        [data] = client.until(h2.events.DataReceived)
    assert json.loads(data.data)["outputs"]["y"] == [[200_000]]


def test_a_stream_too_many_is_refused_alone(server):
    with closing(RawClient(server)) as client:
        numbers = [client.start(None) for _ in range(129)]
        [reset] = client.until(h2.events.StreamReset)
        assert (reset.stream_id, reset.error_code) == (numbers[-1], ErrorCodes.REFUSED_STREAM)
        client.h2.send_data(numbers[0], b'{"inputs": 2}', end_stream=True)
        assert client.until(h2.events.DataReceived)[0].data == b'{"outputs":4.0}'


def test_a_flood_of_pings_ends_only_its_connection(server):
    with closing(RawClient(server)) as client:
        for _ in range(20_000):
            client.h2.ping(bytes(8))
        [ended] = client.until(h2.events.ConnectionTerminated)
    assert ended.error_code == ErrorCodes.ENHANCE_YOUR_CALM and server.ok("/healthz")


def test_a_connection_that_is_too_old_is_retired_with_no_call_lost(everything):
    with command(everything, "--grpc_channel_arguments=grpc.max_connection_age_ms=50") as server:
        with closing(RawClient(server)) as client:
            client.socket.sendall(client.h2.data_to_send())
            assert read_to_end(client.socket).count(b"max_age") == 2
        end, request = time.monotonic() + 0.5, predict_request(x=np.float32([2]))
        while time.monotonic() < end:
            assert server.grpc("Predict", request).outputs["y"].float_val == [4]


def test_a_client_that_answers_no_ping_is_dropped_with_its_call(everything):
    arguments = "grpc.keepalive_time_ms=50,grpc.keepalive_timeout_ms=50"
    flag = f"--grpc_channel_arguments={arguments}"
    with command(everything, flag) as server, closing(RawClient(server)) as client:
        client.start({"signature_name": "spin", "inputs": [[ENDLESS]]})
        client.socket.sendall(client.h2.data_to_send())
        eventually(lambda: server.metric("requests_total", status="CANCELLED"))


@pytest.mark.parametrize("name", ["", "PredictionService", "ModelService", SERVICE, "default"])
def test_health_knows_tensorflow_servings_names(server, name):
    assert server.grpc("Check", messages.HealthCheckRequest(service=name)).status == 1


def test_a_watch_hears_of_a_shutdown_and_does_not_delay_it(everything):
    with serving(App({"default": everything})) as server, closing(Client(server.port)) as client:
        watch = client.channel.unary_stream(
            "/grpc.health.v1.Health/Watch", bytes, messages.HealthCheckResponse.FromString
        )
        replies = watch(b"", timeout=PATIENCE)
        assert next(replies).status == 1
        threading.Thread(target=server.stop).start()
        assert next(replies).status == 2
        with pytest.raises(grpc.RpcError, match="stopping"):
            next(replies)


@pytest.mark.skipif("TRIOFLOW_GRPCURL" not in os.environ, reason="TRIOFLOW_GRPCURL is not set.")
def test_grpcurl_needs_no_proto_files(server):
    def grpcurl(*arguments, options=()):
        line = [os.environ["TRIOFLOW_GRPCURL"], "-plaintext", *options, f"127.0.0.1:{server.port}"]
        done = subprocess.run([*line, *arguments], capture_output=True, text=True, timeout=PATIENCE)
        assert not done.returncode, done.stderr
        return done.stdout

    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert "rpc MultiInference" in grpcurl("describe", SERVICE)
    x = {"dtype": "DT_FLOAT", "float_val": [2]}
    request = json.dumps({"model_spec": {"name": "default"}, "inputs": {"x": x}})
    answer = json.loads(grpcurl(f"{SERVICE}/Predict", options=["-d", request]))
    assert answer["outputs"]["y"]["floatVal"] == [4]
