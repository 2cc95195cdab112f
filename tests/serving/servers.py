"""Servers on loopback, as processes or on a thread, and clients for them."""

import json
import re
import socket
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import grpc
import trio
from prometheus_client.parser import text_string_to_metric_families

from scheduler.formats.serving import messages
from tests.cli.models import start_python

PATIENCE = 60  # Seconds, which only turn a hang into a failure.
PREDICT = "/v1/models/default:predict"
_SERVICES = {"GetModelStatus": "tensorflow.serving.ModelService", "Check": "grpc.health.v1.Health"}
_RESPONSES = {"Classify": "Classification", "Regress": "Regression", "Check": "HealthCheck"}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.005)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Client:
    def __init__(self, port, host="127.0.0.1"):
        self.host, self.port = host, port
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(f"{host}:{port}", options)
        self._pool = ThreadPoolExecutor(32)

    def close(self):
        self.channel.close()
        self._pool.shutdown()

    def fetch(self, path, body=None, headers=None):
        """The status, the content type and the bytes of the reply."""
        if isinstance(body, dict | list):
            body = json.dumps(body)
        with closing(HTTPConnection(self.host, self.port, timeout=PATIENCE)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.headers["content-type"], response.read()

    def rest(self, path, body=None, headers=None):
        status, content_type, text = self.fetch(path, body, headers)
        assert content_type == "application/json"
        return status, json.loads(text)

    def ok(self, path, body=None):
        status, answer = self.rest(path, body)
        assert status == 200, answer
        return answer

    def call(self, signature, inputs):
        return self.rest(PREDICT, {"signature_name": signature, "inputs": inputs})

    def call_soon(self, signature, inputs):
        return self._pool.submit(self.call, signature, inputs)

    def states(self, name="default"):
        statuses = self.rest(f"/v1/models/{name}")[1].get("model_version_status", [])
        return {int(status["version"]): status["state"] for status in statuses}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[2].decode())
        samples = (sample for family in families for sample in family.samples)
        name = f"trioflow_{name}"
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_for_in_flight(self, count):
        eventually(lambda: self.metric("requests_in_flight") == count)

    def stub(self, method):
        service = _SERVICES.get(method, "tensorflow.serving.PredictionService")
        response = getattr(messages, f"{_RESPONSES.get(method, method)}Response")
        return self.channel.unary_unary(
            f"/{service}/{method}",
            lambda request: request if isinstance(request, bytes) else request.SerializeToString(),
            response.FromString,
        )

    def grpc(self, method, request, timeout=PATIENCE, **options):
        return self.stub(method)(request, timeout=timeout, **options)

    def grpc_failure(self, method, request, **options):
        """The name of the status, and the message."""
        try:
            self.grpc(method, request, **options)
        except grpc.RpcError as error:
            return error.code().name, error.details()
        raise AssertionError("It succeeded.")

    def connect(self, data=b""):
        connection = socket.create_connection((self.host, self.port), PATIENCE)
        connection.sendall(data)
        return connection


def post(body, path=PREDICT, headers=b""):
    """The bytes of a request."""
    data = json.dumps(body).encode()
    head = b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n" % (path.encode(), len(data))
    return head + headers + b"\r\n" + data


def read_to_end(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


@contextmanager
def command(*arguments, host="127.0.0.1"):
    """`trioflow serve`. The client also has its `process`, and the lines of its `log`."""
    arguments = ["--port=0", "--rest_api_port=0", *map(str, arguments)]
    log = []
    with start_python(
        "-m", "scheduler.cli", "serve", *arguments, stdout=subprocess.DEVNULL
    ) as process:
        reader = threading.Thread(target=lambda: log.extend(process.stderr))
        reader.start()
        try:
            eventually(lambda: "Listening for gRPC" in "".join(log) or not reader.is_alive())
            port = re.search(rf"gRPC and REST on {host}:(\d+)", "".join(log))
            assert port, log
            with closing(Client(int(port[1]), host)) as client:
                client.process, client.log = process, log
                yield client
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            reader.join()
    assert "Traceback" not in "".join(log), "".join(log)


@contextmanager
def serving(app):
    """`app.serve` on a thread. The client's `stop()` is its SIGTERM."""
    started, stop = Future(), trio.Event()

    async def main():
        async with trio.open_nursery() as nursery:
            serve = lambda **status: app.serve(ports=[0], until=stop.wait, **status)  # noqa: E731
            [port] = await nursery.start(serve)
            started.set_result((port, trio.lowlevel.current_trio_token()))

    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(trio.run, main)
        eventually(lambda: started.done() or (ended.done() and ended.result()))
        port, token = started.result()
        with closing(Client(port)) as client:
            client.stop, client.ended = lambda: token.run_sync_soon(stop.set), ended
            try:
                yield client
            finally:
                if not stop.is_set():
                    client.stop()
        ended.result()
