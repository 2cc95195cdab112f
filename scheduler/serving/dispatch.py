"""The steps of every request, in either protocol: read, route, admit, run and reply."""

import trio

from devices.errors import Code, Error
from scheduler.ops.user import on_callers_loop
from scheduler.serving.budget import ServerBudget
from scheduler.serving.catalog import Catalog
from scheduler.serving.exchange import Exchange, Message, Receive, Reply, Send
from scheduler.serving.grpc import Grpc, is_grpc
from scheduler.serving.request_log import FailureLog, log_access
from scheduler.serving.rest import Rest


class Dispatcher:
    """The ASGI handler for the models of a catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._context = catalog.context
        self._rest, self._grpc = Rest(catalog), Grpc(catalog)
        self._budget = ServerBudget(self._context.settings.max_message_bytes)
        self._failures = FailureLog()
        self._logs_access = self._context.settings.access_log

    def shed(self, path: str, arrived: float) -> bytes | None:
        """Shed load cheaply: return the body of a 503 if a POST would get one, or else None."""
        if self._context.settings.cors or not (refused := self._rest.refusal(path, arrived)):
            return None
        (model, method, cause), protocol, status = refused, self._rest.name, Code.UNAVAILABLE.name
        self._context.metrics.count_request(model, method, protocol, status, 0)
        self._failures.add(path, status, cause, None)
        if self._logs_access:
            log_access(protocol, "POST", path, model, status, trio.current_time() - arrived)
        return b'{"error": "%b"}' % cause.encode()

    def drain(self) -> None:
        """Tell the clients that watch the server's health that it is stopping."""
        self._grpc.health.stop()

    async def handle(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._context.settings, self._budget)
        try:
            reply = await self._outcome(exchange)
            exchange.budget.close(keeping=len(reply.body))  # The client may be slow to read it.
            await exchange.reply(reply)
        finally:
            exchange.budget.close()

    async def _outcome(self, exchange: Exchange) -> Reply:
        api = self._grpc if is_grpc(exchange) else self._rest
        status = Code.CANCELLED.name  # Its connection may be closed under it.
        try:
            reply, status = await self._answer(exchange, api), "OK"
        except Error as error:
            status, reply = error.code.name, api.failure(exchange, error)
            self._failures.add(exchange.path, status, error, None)
        except Exception as raised:  # It is most likely a user's op's, and may be private.
            hidden = Error(
                Code.INTERNAL, f"The request raised {type(raised).__name__}. The log has more."
            )
            status, reply = hidden.code.name, api.failure(exchange, hidden)
            self._failures.add(exchange.path, status, "It raised an exception.", raised)
        finally:
            self._record(exchange, api.name, status)
        return reply

    def _record(self, exchange: Exchange, protocol: str, status: str) -> None:
        model, took = exchange.model, trio.current_time() - exchange.arrived
        if self._logs_access:
            log_access(protocol, exchange.scope["method"], exchange.path, model, status, took)
        if exchange.method:
            self._context.metrics.count_request(model, exchange.method, protocol, status, took)

    async def _answer(self, exchange: Exchange, api: Rest | Grpc) -> Reply:
        exchange.deadline = exchange.arrived + api.timeout(exchange)
        routed = await api.route(exchange)
        if isinstance(routed, Reply):
            return routed
        with routed.version.admission.place(exchange.deadline) as exchange.deadline:
            return await exchange.run_until_deadline(routed.work, self._context.nursery)

    async def handle_for_asyncio(self, scope: Message, receive: Receive, send: Send) -> None:
        """Handle a request on trio's thread, with a `receive` and `send` of asyncio's loop."""
        on_loop = on_callers_loop.get()
        assert on_loop is not None
        await self.handle(scope, lambda: on_loop(receive), lambda m: on_loop(lambda: send(m)))
