"""TensorFlow Serving's gRPC services, and gRPC's own health check."""

import math
import re
import string
import struct
from typing import Any
from urllib.parse import quote

from devices.errors import Code, Error, invalid
from scheduler.formats.serving import messages
from scheduler.serving.catalog import Catalog
from scheduler.serving.exchange import Exchange, PendingRequest, Reply
from scheduler.serving.methods import METHODS, model_spec

MAX_MESSAGE_LENGTH = 1024  # An error's message is cut to this: clients refuse large trailers.

_PREDICTION, _MODEL = "/tensorflow.serving.PredictionService", "/tensorflow.serving.ModelService"
_HEALTH = "/grpc.health.v1.Health"
_PATHS = {
    *(f"{_PREDICTION}/{method}" for method in (*METHODS, "GetModelMetadata")),
    f"{_MODEL}/GetModelStatus",
    f"{_HEALTH}/Check",
}
_PREFIX = struct.Struct(">?I")  # Whether the message is compressed, and its length.
_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"gzip,deflate")]
_TIMEOUT = re.compile(rb"(\d{1,16})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = string.punctuation.replace("%", "") + " "
_SIGNATURES = "signature_def"


def is_grpc(exchange: Exchange) -> bool:
    has_trailers = "http.response.trailers" in (exchange.scope.get("extensions") or ())
    return has_trailers and exchange.headers.get(b"content-type", b"").startswith(_HEADERS[0][1])


def _reply(response: Any) -> Reply:
    data = response.SerializeToString()
    return Reply(200, _HEADERS, _PREFIX.pack(False, len(data)) + data, [(b"grpc-status", b"0")])


class Grpc:
    """Routes gRPC calls, and encodes their errors."""

    name = "gRPC"

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def timeout(self, exchange: Exchange) -> float:
        if (given := exchange.headers.get(b"grpc-timeout")) is None:
            return math.inf
        if not (found := _TIMEOUT.fullmatch(given)):
            raise invalid("The header grpc-timeout is malformed.")
        return int(found[1]) * _SECONDS[found[2]]

    def failure(self, error: Error) -> Reply:
        message = quote(str(error).encode(errors="replace")[:MAX_MESSAGE_LENGTH], _UNESCAPED)
        trailers = [(b"grpc-status", b"%d" % error.code.value), (b"grpc-message", message.encode())]
        return Reply(200, _HEADERS, b"", trailers)

    async def route(self, exchange: Exchange, body: bytes) -> Reply | PendingRequest:
        if exchange.path not in _PATHS:
            raise Error(Code.UNIMPLEMENTED, f"There is no method {exchange.path:.200}.")
        name = exchange.path.rpartition("/")[2]
        data = await _unframed(exchange, body)
        if name == "Check":
            return _reply(self._health(messages.parse(messages.HealthCheckRequest, data).service))
        exchange.method = name
        if name == "GetModelStatus":
            spec = model_spec(messages.parse(messages.GetModelStatusRequest, data))
            return _reply(self._catalog.status(*self._choice(exchange, spec)))
        if name == "GetModelMetadata":
            request = messages.parse(messages.GetModelMetadataRequest, data)
            return _reply(self._metadata(exchange, request))
        method = METHODS[name]
        request = messages.parse(method.request_class, data)
        version = self._catalog.find(*self._choice(exchange, method.model_spec(request)))

        async def infer() -> Reply:
            return _reply(await method.answer(version, request, len(data), exchange))

        return PendingRequest(version, infer)

    def _choice(self, exchange: Exchange, spec: Any) -> tuple[str, int | None, str | None]:
        exchange.model = spec.name if spec.name in self._catalog else ""
        number = spec.version.value if spec.HasField("version") else None
        return spec.name, number, spec.version_label if spec.HasField("version_label") else None

    def _metadata(self, exchange: Exchange, request: Any) -> Any:
        choice = self._choice(exchange, model_spec(request))
        if set(request.metadata_field) != {_SIGNATURES}:
            raise invalid(f"GetModelMetadataRequest must have one metadata_field: {_SIGNATURES}")
        version = self._catalog.find(*choice)
        spec = {"name": version.name, "version": {"value": version.number}}
        response = messages.GetModelMetadataResponse(model_spec=spec)
        response.metadata[_SIGNATURES].Pack(version.metadata)
        return response

    def _health(self, service: str) -> Any:
        """The health of the model that `service` names, or else of all the models."""
        is_model = service in self._catalog
        if service and not is_model and f"/{service}" not in (_PREDICTION, _MODEL):
            raise Error(Code.NOT_FOUND, f"There is no service or model {service!r:.200}.")
        is_ready = self._catalog.is_ready(service if is_model else None)
        return messages.HealthCheckResponse(status="SERVING" if is_ready else "NOT_SERVING")


async def _unframed(exchange: Exchange, body: bytes) -> bytes:
    data = body[_PREFIX.size :]
    if body[1 : _PREFIX.size] != len(data).to_bytes(4):
        raise Error(Code.INTERNAL, "The request is not one whole gRPC message.")
    if not body[0]:
        return data
    return await exchange.decompress(data, exchange.headers.get(b"grpc-encoding", b""))
