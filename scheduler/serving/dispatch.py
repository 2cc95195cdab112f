"""The steps of every request, in either protocol: read, route, admit, run and reply."""

import trio

from devices.errors import Code, Error
from scheduler.ops.user import on_callers_loop
from scheduler.serving.catalog import Catalog
from scheduler.serving.exchange import Exchange, MemoryUsage, Message, Receive, Reply, Send
from scheduler.serving.grpc import Grpc, is_grpc
from scheduler.serving.request_log import FailureLog, log_access
from scheduler.serving.rest import Rest


class Dispatcher:
    """The ASGI handler for the models of a catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._context = catalog.context
        self._rest, self._grpc = Rest(catalog), Grpc(catalog)
        self._memory = MemoryUsage()
        self._failures = FailureLog()
        self._logs_access = self._context.settings.access_log

    def shed(self, path: str, arrived: float) -> bytes | None:
        """Shed load cheaply: return the body of a 503 if a POST would get one, or else None."""
        if not (refused := self._rest.refusal(path, arrived)):
            return None
        (model, method, cause), protocol, status = refused, self._rest.name, Code.UNAVAILABLE.name
        self._context.metrics.count_request(model, method, protocol, status, 0)
        self._failures.add(path, status, cause, None)
        if self._logs_access:
            log_access(protocol, "POST", path, model, status, trio.current_time() - arrived)
        return b'{"error": "%b"}' % cause.encode()

    async def handle(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._context.settings, self._memory)
        api = self._grpc if is_grpc(exchange) else self._rest
        status = "OK"
        try:
            reply = await self._answer(exchange, api)
        except Error as error:
            status, reply = error.code.name, api.failure(error)
            self._failures.add(exchange.path, status, error, None)
        except Exception as raised:  # It is most likely a user's op's, and may be private.
            message = f"The request raised {type(raised).__name__}. The log has more."
            status, reply = Code.INTERNAL.name, api.failure(Error(Code.INTERNAL, message))
            self._failures.add(exchange.path, status, "It raised an exception.", raised)
        finally:
            exchange.release()
        took = trio.current_time() - exchange.arrived
        if self._logs_access:
            log_access(api.name, scope["method"], exchange.path, exchange.model, status, took)
        if exchange.method:
            self._context.metrics.count_request(
                exchange.model, exchange.method, api.name, status, took
            )
        await exchange.reply(reply)

    async def _answer(self, exchange: Exchange, api: Rest | Grpc) -> Reply:
        exchange.deadline = exchange.arrived + api.timeout(exchange)
        routed = await api.route(exchange, await exchange.read())
        if isinstance(routed, Reply):
            return routed
        with routed.version.admission.place(exchange.deadline) as exchange.deadline:
            return await exchange.run_until_deadline(routed.work, self._context.nursery)

    async def handle_for_asyncio(self, scope: Message, receive: Receive, send: Send) -> None:
        """Handle a request on trio's thread, with a `receive` and `send` of asyncio's loop."""
        on_loop = on_callers_loop.get()
        assert on_loop is not None
        await self.handle(scope, lambda: on_loop(receive), lambda m: on_loop(lambda: send(m)))
