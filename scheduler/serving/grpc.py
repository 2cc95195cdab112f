"""TensorFlow Serving's gRPC services, and gRPC's own for health and reflection."""

import math
import re
import string
import struct
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

import trio

from devices.errors import Code, Error, invalid
from scheduler.formats.serving import messages
from scheduler.formats.serving.reflection import reflect
from scheduler.formats.serving.requests import parse_request
from scheduler.serving.budget import TooLarge
from scheduler.serving.catalog import Catalog
from scheduler.serving.exchange import Exchange, PendingRequest, Reply
from scheduler.serving.health import Health
from scheduler.serving.methods import METHODS, model_spec
from scheduler.serving.sizes import convert

MAX_MESSAGE_LENGTH = 1024  # An error's message is cut to this: clients refuse large trailers.
MAX_REFLECTION_BYTES = 16 << 10  # Such a request holds only a name.

_PREDICTION, _MODEL = "/tensorflow.serving.PredictionService", "/tensorflow.serving.ModelService"
_HEALTH = "/grpc.health.v1.Health"
_REFLECTION = "/grpc.reflection.{}.ServerReflection/ServerReflectionInfo"
_PREFIX = struct.Struct(">?I")  # Whether the message is compressed, and its length.
_HEADERS = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"gzip,deflate")]
_OK = [(b"grpc-status", b"0")]
_TIMEOUT = re.compile(rb"(\d{1,16})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = string.punctuation.replace("%", "") + " "
_COPYING_SPEED = 16  # How many bytes are copied in the time that one is converted.
_SIGNATURES = "signature_def"


def is_grpc(exchange: Exchange) -> bool:
    has_trailers = "http.response.trailers" in (exchange.scope.get("extensions") or ())
    return has_trailers and exchange.headers.get(b"content-type", b"").startswith(_HEADERS[0][1])


def _reply(response: Any) -> Reply:
    return _framed([response.SerializeToString()])


def _framed(pieces: list[bytes]) -> Reply:
    prefix = _PREFIX.pack(False, sum(map(len, pieces)))
    return Reply(200, _HEADERS, b"".join([prefix, *pieces]), _OK)


@lru_cache(64)
def _seconds(timeout: bytes) -> float:
    if not (found := _TIMEOUT.fullmatch(timeout)):
        raise invalid("The header grpc-timeout is malformed.")
    return int(found[1]) * _SECONDS[found[2]]


class Grpc:
    """Routes gRPC calls, and encodes their errors."""

    name = "gRPC"

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.health = Health(catalog)
        self._handlers: dict[str, Callable[[Exchange], Awaitable[Reply | PendingRequest]]] = {
            **{f"{_PREDICTION}/{name}": partial(self._infer, name) for name in METHODS},
            f"{_PREDICTION}/GetModelMetadata": self._metadata,
            f"{_MODEL}/GetModelStatus": self._status,
            f"{_HEALTH}/Check": self._check,
            f"{_HEALTH}/Watch": self._watch,
            **{_REFLECTION.format(version): _reflect for version in ("v1", "v1alpha")},
        }

    def timeout(self, exchange: Exchange) -> float:
        given = exchange.headers.get(b"grpc-timeout")
        return math.inf if given is None else _seconds(given)

    def failure(self, exchange: Exchange, error: Error) -> Reply:
        message = quote(str(error).encode(errors="replace")[:MAX_MESSAGE_LENGTH], _UNESCAPED)
        trailers = [(b"grpc-status", b"%d" % error.code.value), (b"grpc-message", message.encode())]
        return Reply(200, _HEADERS, b"", trailers)

    async def route(self, exchange: Exchange) -> Reply | PendingRequest:
        """Find the method before reading its request, which might be a stream with no end."""
        if not (handler := self._handlers.get(exchange.path)):
            raise Error(Code.UNIMPLEMENTED, f"There is no method {exchange.path:.200}.")
        return await handler(exchange)

    async def _infer(self, name: str, exchange: Exchange) -> PendingRequest:
        data, budget = await _unframed(exchange, await exchange.read()), exchange.budget
        exchange.method, method = name, METHODS[name]
        request = await convert(len(data), parse_request, method.request_class, data, budget)
        version = self._catalog.find(*self._choice(exchange, method.model_spec(request.message)))

        async def infer() -> Reply:
            pieces = await method.answer(version, request, budget)
            return await convert(sum(map(len, pieces)) // _COPYING_SPEED, _framed, pieces)

        return PendingRequest(version, infer)

    def _choice(self, exchange: Exchange, spec: Any) -> tuple[str, int | None, str | None]:
        exchange.model = spec.name if spec.name in self._catalog else ""
        number = spec.version.value if spec.HasField("version") else None
        return spec.name, number, spec.version_label if spec.HasField("version_label") else None

    async def _status(self, exchange: Exchange) -> Reply:
        exchange.method = "GetModelStatus"
        spec = model_spec(await _read(exchange, messages.GetModelStatusRequest))
        return _reply(self._catalog.status(*self._choice(exchange, spec)))

    async def _metadata(self, exchange: Exchange) -> Reply:
        exchange.method = "GetModelMetadata"
        request = await _read(exchange, messages.GetModelMetadataRequest)
        choice = self._choice(exchange, model_spec(request))
        if set(request.metadata_field) != {_SIGNATURES}:
            raise invalid(f"GetModelMetadataRequest must have one metadata_field: {_SIGNATURES}")
        version = self._catalog.find(*choice)
        spec = {"name": version.name, "version": {"value": version.number}}
        response = messages.GetModelMetadataResponse(model_spec=spec)
        response.metadata[_SIGNATURES].Pack(version.metadata)
        return _reply(response)

    async def _check(self, exchange: Exchange) -> Reply:
        request = await _read(exchange, messages.HealthCheckRequest)
        return _reply(messages.HealthCheckResponse(status=self.health.check(request.service)))

    async def _watch(self, exchange: Exchange) -> Reply:
        async def report(status: str) -> None:
            await exchange.send_piece(_reply(messages.HealthCheckResponse(status=status)))

        request = await _read(exchange, messages.HealthCheckRequest)
        watch = partial(self.health.watch, request.service, report)
        return await exchange.run_until_deadline(watch, self._catalog.context.nursery)


async def _reflect(exchange: Exchange) -> Reply:
    """Answer each message of a stream as it comes."""
    unread = bytearray()
    while (piece := await exchange.read_piece()) is not None:
        unread += piece
        while len(unread) >= _PREFIX.size:
            if (size := _PREFIX.size + _PREFIX.unpack_from(unread)[1]) > MAX_REFLECTION_BYTES:
                raise TooLarge(MAX_REFLECTION_BYTES)
            if size > len(unread):
                break
            data = await _unframed(exchange, bytes(unread[:size]))
            del unread[:size]
            if len(data) > MAX_REFLECTION_BYTES:
                raise TooLarge(MAX_REFLECTION_BYTES)
            request = parse_request(messages.ServerReflectionRequest, data, exchange.budget).message
            await exchange.send_piece(_reply(reflect(request)))
            await trio.lowlevel.checkpoint()
    if unread:
        raise Error(Code.INTERNAL, "The request ends partway through a gRPC message.")
    return Reply(200, _HEADERS, b"", _OK)


async def _read(exchange: Exchange, kind: Any) -> Any:
    data = await _unframed(exchange, await exchange.read())
    return (await convert(len(data), parse_request, kind, data, exchange.budget)).message


async def _unframed(exchange: Exchange, body: bytes) -> bytes | memoryview:
    data = memoryview(body)[_PREFIX.size :]
    if body[1 : _PREFIX.size] != len(data).to_bytes(4):
        raise Error(Code.INTERNAL, "The request is not one whole gRPC message.")
    if not body[0]:
        return data
    return await exchange.decompress(data, exchange.headers.get(b"grpc-encoding", b""))
