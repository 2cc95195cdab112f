"""The way of every request, in either protocol."""

import trio

from devices.errors import Code, Error
from scheduler.ops.user import on_callers_loop
from scheduler.serving.catalog import Catalog
from scheduler.serving.exchange import Exchange, Memory, Message, Receive, Reply, Send
from scheduler.serving.grpc import Grpc, is_grpc
from scheduler.serving.rest import Rest
from scheduler.serving.settings import log


class Dispatcher:
    def __init__(self, catalog: Catalog) -> None:
        self._host = catalog.host
        self._rest, self._grpc = Rest(catalog), Grpc(catalog)
        self._memory = Memory()
        self.shed = self._rest.shed

    async def handle(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._host.settings, self._memory)
        api = self._grpc if is_grpc(exchange) else self._rest
        status = "OK"
        try:
            reply = await self._answer(exchange, api)
        except Error as error:
            status, reply = error.code.name, api.failure(error)
        finally:
            exchange.release()
        if exchange.method:
            took = trio.current_time() - exchange.arrived
            self._host.metrics.count_request(
                exchange.model, exchange.method, api.name, status, took
            )
        await exchange.reply(reply)

    async def _answer(self, exchange: Exchange, api: Rest | Grpc) -> Reply:
        try:
            exchange.deadline = exchange.arrived + api.timeout(exchange)
            routed = await api.route(exchange, await exchange.read())
            if isinstance(routed, Reply):
                return routed
            routed.version.gate.admit(exchange.deadline)
            try:
                return await exchange.attend(routed.work, self._host.nursery)
            finally:
                routed.version.gate.leave()
        except Error:
            raise
        except Exception as exception:  # From the user's op, most likely. Its text may be private.
            log.exception("A request for %r raised an exception.", exchange.model)
            kind = type(exception).__name__
            raise Error(Code.INTERNAL, f"The request raised {kind}. The log has more.") from None

    async def handle_for_asyncio(self, scope: Message, receive: Receive, send: Send) -> None:
        """On trio's thread, for a server whose `receive` and `send` belong to another loop."""
        on_loop = on_callers_loop.get()
        assert on_loop is not None
        await self.handle(scope, lambda: on_loop(receive), lambda m: on_loop(lambda: send(m)))
