"""The steps of every request, in either protocol: read, route, admit, run and reply."""

import trio

from devices.errors import Code, Error
from scheduler.ops.user import on_callers_loop
from scheduler.serving.catalog import Catalog
from scheduler.serving.exchange import Exchange, MemoryUsage, Message, Receive, Reply, Send
from scheduler.serving.grpc import Grpc, is_grpc
from scheduler.serving.rest import Rest
from scheduler.serving.settings import log


class Dispatcher:
    """The ASGI handler for the models of a catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._context = catalog.context
        self._rest, self._grpc = Rest(catalog), Grpc(catalog)
        self._memory = MemoryUsage()
        self.shed = self._rest.shed

    async def handle(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._context.settings, self._memory)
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
            self._context.metrics.count_request(
                exchange.model, exchange.method, api.name, status, took
            )
        await exchange.reply(reply)

    async def _answer(self, exchange: Exchange, api: Rest | Grpc) -> Reply:
        try:
            exchange.deadline = exchange.arrived + api.timeout(exchange)
            routed = await api.route(exchange, await exchange.read())
            if isinstance(routed, Reply):
                return routed
            with routed.version.admission.place(exchange.deadline):
                return await exchange.run_until_deadline(routed.work, self._context.nursery)
        except Error:
            raise
        except Exception as exception:  # It is most likely a user's op's, and may be private.
            log.exception("A request for %r raised an exception.", exchange.model)
            kind = type(exception).__name__
            raise Error(Code.INTERNAL, f"The request raised {kind}. The log has more.") from None

    async def handle_for_asyncio(self, scope: Message, receive: Receive, send: Send) -> None:
        """Handle a request on trio's thread, with a `receive` and `send` of asyncio's loop."""
        on_loop = on_callers_loop.get()
        assert on_loop is not None
        await self.handle(scope, lambda: on_loop(receive), lambda m: on_loop(lambda: send(m)))
