"""The costliest requests that the limits admit, and how long each keeps a health check waiting.

`python -m benchmarks.serving.stress PORT` is their server, with default settings and capped memory.
"""

import json
import resource
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

import scheduler
from benchmarks.serving.servers import HOST, MAX_WAIT_SECONDS
from scheduler import Spec
from scheduler.formats.serving.messages import PredictRequest
from scheduler.formats.wire import varints

MESSAGE_BYTES = (64 << 20) - 1000
MANY = 500_000
PROBE_SECONDS = 0.005
MEMORY_CAP = 4 << 30

_opaque = scheduler.op(returns=lambda x: x)(lambda x: x)
_vector = Spec("float32", (None,))
SIGNATURES: dict[str, tuple[Callable[..., Any], Spec]] = {
    "floats": (lambda x: x + 1, _vector),
    "integers": (lambda x: x + 1, Spec("int32", (None,))),
    "strings": (lambda x: x, Spec("string", (None,))),
    "image": (lambda x: x.max((1, 2)), Spec("uint8", (None, None, None, 3))),
    "pairs": (lambda x: abs(_opaque(x[:, None] - x[None])).min(0), _vector),
}


def _json(signature: str, item: bytes, count: int = 0) -> bytes:
    items = (item + b",") * (count or MESSAGE_BYTES // (len(item) + 1))
    return b'{"signature_name": "%b", "inputs": [%b]}' % (signature.encode(), items[:-1])


def _protobuf(signature: str, dtype: str, count: int, fields: bytes) -> bytes:
    request = PredictRequest(model_spec={"name": "default", "signature_name": signature})
    request.inputs["x"].MergeFromString(fields)
    request.inputs["x"].dtype = dtype
    request.inputs["x"].tensor_shape.dim.add(size=count)
    data: bytes = request.SerializeToString()
    return data


def _field(number: int, size: int) -> bytes:
    return varints(number << 3 | 2, size) + b"\1" * size


_FLOATS = MESSAGE_BYTES // 4
# Each is its protocol's name, how many are sent at once, and what makes its body.
REQUESTS: dict[str, tuple[str, int, Callable[[], bytes]]] = {
    "64 MiB of floats, and as many back": ("REST", 1, lambda: _json("floats", b"0.12345")),
    "64 MiB of empty lists": ("REST", 1, lambda: _json("floats", b"[]")),
    "500,000 strings, and as many back": ("REST", 1, lambda: _json("strings", b'"ab"', MANY)),
    "one string of 48 MiB, in base64": (
        "REST", 1, lambda: _json("strings", b'{"b64": "%b"}' % (b"////" * (_FLOATS - 99)), 1)
    ),
    "eight images of 2048 x 1536 at once": (
        "REST", 8, lambda: _json("image", json.dumps([[[200] * 3] * 2048] * 1536).encode(), 1)
    ),
    "16 calls that each need 1 GiB": ("REST", 16, lambda: _json("pairs", b"1", 11_000)),
    "16 answers of 64 MiB, unread": ("unread", 16, lambda: _json("floats", b"0.1", _FLOATS)),
    "four times 64 MiB of tensor_content": (
        "gRPC", 4, lambda: _protobuf("floats", "DT_FLOAT", _FLOATS, _field(4, 4 * _FLOATS))
    ),
    "8 million listed integers": (
        "gRPC", 1, lambda: _protobuf("integers", "DT_INT32", 16 * MANY, _field(7, 16 * MANY))
    ),
    "500,000 listed strings": (
        "gRPC", 1, lambda: _protobuf("strings", "DT_STRING", MANY, _field(8, 0) * MANY)
    ),
}  # fmt: skip


def send(port: int, name: str) -> str:
    """Send these requests, in a process of its own. Return the statuses that they got."""
    protocol, count, make = REQUESTS[name]
    body = make()
    with ThreadPoolExecutor(count) as pool:
        sent = [pool.submit(_SENDERS[protocol], port, body) for _ in range(count)]
        return ", ".join(sorted({future.result()[0] for future in sent}))


def _by_rest(port: int, body: bytes, *, reads: bool = True) -> tuple[str, Any]:
    connection = HTTPConnection(HOST, port, timeout=MAX_WAIT_SECONDS)
    connection.request("POST", "/v1/models/default:predict", body)
    response = connection.getresponse()
    return str(response.status), len(response.read()) if reads else response


def _by_grpc(port: int, body: bytes) -> tuple[str, Any]:
    import grpc

    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(f"{HOST}:{port}", options) as channel:
        predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        return predict.future(body, MAX_WAIT_SECONDS).code().name, None


_SENDERS: dict[str, Callable[[int, bytes], tuple[str, Any]]] = {
    "REST": _by_rest,
    "unread": lambda port, body: _by_rest(port, body, reads=False),
    "gRPC": _by_grpc,
}


def health_checks(port: int, is_done: Callable[[], bool]) -> Iterator[float]:
    """The time of each check, on a new connection, as a probe makes it."""
    while not is_done():
        start = time.perf_counter()
        with closing(socket.create_connection((HOST, port), MAX_WAIT_SECONDS)) as connection:
            connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            if not connection.recv(1000).startswith(b"HTTP/1.1 200"):
                raise RuntimeError("A health check failed.")
        yield time.perf_counter() - start
        time.sleep(PROBE_SECONDS)


if __name__ == "__main__":
    from scheduler.serving import App, Endpoint

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    endpoints = {k: Endpoint(scheduler.function(f), x=spec) for k, (f, spec) in SIGNATURES.items()}
    App({"default": endpoints}).run(HOST, [int(sys.argv[1])])
