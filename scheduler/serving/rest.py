"""TensorFlow Serving's REST API, and the pages for health and metrics."""

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

from numpy.typing import NDArray

from devices.errors import Code, Error, invalid
from scheduler.formats.serving.messages import as_json
from scheduler.serving import inference, json_input, json_output, metrics
from scheduler.serving.budget import RequestBudget, TooLarge
from scheduler.serving.catalog import Catalog
from scheduler.serving.exchange import Exchange, PendingRequest, Reply, raw_path_of
from scheduler.serving.servable import Tensors
from scheduler.serving.sizes import convert, size_of
from scheduler.serving.version import Version

_MODEL = r"/v1/models(?:/([^/:]+))?(?:/versions/(\d{1,19})|/labels/([^/:]+))?"
_ROUTES = {
    "POST": re.compile(_MODEL + ":(predict|classify|regress)", re.IGNORECASE | re.ASCII),
    "GET": re.compile(_MODEL + "(?:/(metadata))?", re.IGNORECASE | re.ASCII),
}
_STATUSES = {
    Code.CANCELLED: 499,
    Code.INVALID_ARGUMENT: 400,
    Code.DEADLINE_EXCEEDED: 504,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.PERMISSION_DENIED: 403,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.FAILED_PRECONDITION: 400,
    Code.ABORTED: 409,
    Code.OUT_OF_RANGE: 400,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
}
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
# Any other encoding, such as UTF-8, is a client's slip that TensorFlow Serving ignores.
_COMPRESSION = re.compile(rb"gzip|deflate|compress|zstd|\bbr\b", re.IGNORECASE)
_HELD_AT_ONCE = 64 << 10
_JSON_COST = 8  # A byte of a tensor may take as long to write as this many take to parse.


@lru_cache(64)
def _route(verb: str, path: str) -> tuple[tuple[str, int | None, str | None], str] | None:
    """Parse a path into the model's name, version and label, and the method's name in gRPC."""
    if verb not in _ROUTES or not (found := _ROUTES[verb].fullmatch(path)):
        return None
    name, digits, label, action = found.groups()
    by_get = "GetModelMetadata" if action else "GetModelStatus"
    choice = (unquote(name or ""), int(digits) if digits else None, label and unquote(label))
    return choice, by_get if verb == "GET" else action.capitalize()


def _reply(body: bytes, status: int = 200, content_type: bytes = b"application/json") -> Reply:
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
    return Reply(status, headers, body)


def _event(name: bytes, data: bytes) -> Reply:
    """A server-sent event. JSON has no line break of its own, so it is one line of data."""
    return Reply(200, _EVENTS, b"event: %b\ndata: %b\n\n" % (name, data))


def _preflight(exchange: Exchange) -> Reply:
    if not re.search(rb"https?://", exchange.headers.get(b"origin", b"")):
        raise Error(Code.FAILED_PRECONDITION, "Origin header is missing in CORS preflight")
    return _reply(b"")


def _document(value: Any) -> Reply:
    return _reply(json.dumps(value, indent=1).encode() + b"\n")


class Rest:
    """Routes REST requests, and encodes their errors."""

    name = "REST"

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._context = catalog, catalog.context

    def timeout(self, exchange: Exchange) -> float:
        return self._context.settings.rest_timeout

    def failure(self, exchange: Exchange, error: Error) -> Reply:
        status = 413 if isinstance(error, TooLarge) else _STATUSES.get(error.code, 500)
        body = b'{"error": %b}' % json.dumps(str(error)).encode()
        return _event(b"error", body) if exchange.is_started else _reply(body, status)

    def refusal(self, path: str, arrived: float) -> tuple[str, str, str] | None:
        """If admission control would refuse a POST, its model, its method and the cause."""
        if not (route := _route("POST", path)):
            return None
        choice, method = route
        try:
            admission = self._catalog.find(*choice).admission
        except Error:
            return None
        cause = admission.refusal(arrived + self._context.settings.rest_timeout)
        return (choice[0], method, cause) if cause else None

    async def route(self, exchange: Exchange) -> Reply | PendingRequest:
        body = await exchange.read()
        verb, path = exchange.scope["method"], exchange.path
        if not (route := _route(verb, raw_path_of(exchange.scope))):
            return _preflight(exchange) if verb == "OPTIONS" else self._page(verb, path)
        choice, exchange.method = route
        exchange.model = choice[0] if choice[0] in self._catalog else ""
        if exchange.method == "GetModelStatus":
            return _document(as_json(self._catalog.status(*choice)))
        version = self._catalog.find(*choice)
        if exchange.method == "GetModelMetadata":
            spec = {"name": version.name, "signature_name": "", "version": str(version.number)}
            metadata = {"signature_def": as_json(version.metadata)}
            return _document({"model_spec": spec, "metadata": metadata})
        return PendingRequest(version, partial(_infer, exchange, version, body))

    def _page(self, verb: str, path: str) -> Reply:
        if path.lower().startswith("/v1/"):
            raise invalid(f"Malformed request: {verb} {path:.200}")
        if verb in ("GET", "HEAD"):
            if path == "/readyz" and not self._catalog.is_ready():
                raise Error(Code.UNAVAILABLE, "A model has no version that it can serve.")
            if path in ("/healthz", "/readyz"):
                return _reply(b'{"status": "ok"}')
            if path in self._context.settings.metrics_paths:
                page = self._context.metrics.page(self._catalog.in_flight())
                return _reply(page, content_type=metrics.CONTENT_TYPE)
        raise Error(Code.NOT_FOUND, f"There is nothing at {path:.200}. Try /v1/models/NAME.")


async def _infer(exchange: Exchange, version: Version, body: bytes) -> Reply:
    encoding, budget = exchange.headers.get(b"content-encoding"), exchange.budget
    if encoding and (compression := _COMPRESSION.search(encoding)):
        body = await exchange.decompress(body, compression[0])
    if exchange.method == "Predict":
        signature, inputs, has_rows = await convert(len(body), _read_inputs, body, version, budget)
        if version.servables[signature].streams:
            return await _stream(exchange, version, signature, inputs)
        results = await inference.predict(version, signature, inputs)
        write = json_output.as_rows if has_rows else json_output.as_columns
        return _reply(await _encode(budget, size_of(results.values()), write, results))
    signature, examples = await convert(len(body), _read_examples, body, budget)
    if exchange.method == "Classify":
        classes = await inference.classify(version, signature, examples)
        return _reply(await _encode(budget, size_of(classes), json_output.as_classes, *classes))
    values = await inference.regress(version, signature, examples)
    return _reply(await _encode(budget, values.nbytes, json_output.as_values, values))


async def _stream(exchange: Exchange, version: Version, signature: str, inputs: Tensors) -> Reply:
    """Answer with an event for each value that the function sends, and one for its result."""

    async def send(value: Any, size: int) -> None:
        with exchange.budget.briefly():
            data = await _encode(exchange.budget, size, json_output.as_streamed, value)
            await exchange.send_piece(_event(b"message", data))

    results = await version.stream(signature, inputs, send)
    size = size_of(results.values())
    return _event(b"result", await _encode(exchange.budget, size, json_output.as_columns, results))


async def _encode(
    budget: RequestBudget, size: int, write: Callable[..., json_output.Pieces], *results: Any
) -> bytes:
    """The JSON for `size` bytes of results. Both count as held, since JSON may be far longer."""

    def encode() -> bytes:
        pieces, unpaid = [], bytearray()
        for piece in write(*results):
            unpaid += piece
            if len(unpaid) > _HELD_AT_ONCE:
                budget.hold(len(unpaid))
                pieces.append(bytes(unpaid))
                unpaid.clear()
        return b"".join([*pieces, bytes(unpaid)])

    budget.hold(size)
    return await convert(_JSON_COST * size, encode)


def _read_inputs(body: bytes, version: Version, budget: RequestBudget) -> tuple[str, Tensors, bool]:
    request, signature = json_input.parse(body)
    if signature not in version.servables:
        raise invalid(f'Serving signature name: "{signature:.200}" not found in signature def')
    inputs = json_input.inputs_of(request, version.servables[signature], budget)
    return signature, inputs, "instances" in request


def _read_examples(body: bytes, budget: RequestBudget) -> tuple[str, NDArray[Any]]:
    request, signature = json_input.parse(body)
    return signature, json_input.examples_of(request, budget)
