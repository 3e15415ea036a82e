"""The ASGI front: read each body in full, answer /introspect, and hand the rest to Flask.

No thread is taken until a request has arrived whole, and introspection uses none of Flask's, so
neither slow uploads nor a slow mail server or chain can stall a tool call.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from authsrv.app import create_app
from authsrv.core.errors import RequestError
from authsrv.core.logs import request_id
from authsrv.core.node import Node
from authsrv.core.secrets import digest
from authsrv.domain.connections import introspection
from authsrv.domain.connections.validation import TOKENS, Unconfirmed
from authsrv.domain.ownership.recheck import Rechecks
from authsrv.domain.writes.waiting import Answers
from authsrv.guard.http.asgi import (
    AsgiMessage,
    Exchange,
    Headers,
    Receive,
    Send,
    read_body,
    send_whole,
)
from authsrv.guard.http.shares import Party, Seat, Shares
from authsrv.guard.http.waiting import wait_with
from authsrv.guard.policy.refusals import Detached, HttpRefusal
from authsrv.guard.protocol.write_fields import MAX_REQUEST_BYTES
from authsrv.server.flask_pool import FlaskPool
from authsrv.server.gateways import Gateways, presented
from authsrv.server.http import raise_file_limit
from authsrv.server.jobs import Scheduler
from authsrv.server.lookups import Lookups
from authsrv.server.parties import Parties
from authsrv.web import monitoring
from authsrv.web.access_log import LogLine, new_request_id
from authsrv.web.api.servers import WAIT, Wait
from authsrv.web.errors import as_refusal, error_body, error_headers

BODY_SECONDS = 10

_JSON = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]


class Front:
    def __init__(self, node: Node, *, run_jobs: bool = True, gateways: Sequence[Path] = ()) -> None:
        self.node = node
        self.app = create_app(node)
        self.shares = Shares(raise_file_limit())
        self._gateways = Gateways(self.app, gateways)
        for gateway in self._gateways.all:
            gateway.endpoint.shares = self.shares
        self._rechecks = node.shared(Rechecks)
        self._tokens = Lookups(TOKENS, node.database_url)
        self._secrets = Lookups(introspection.SECRETS, node.database_url)
        self._parties = Parties(node, self.app, self._secrets)
        self._flask = FlaskPool(self.app, lambda: self._tokens.busy_until)
        self._scheduler = Scheduler(node, run_jobs=run_jobs)

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        elif scope["type"] == "http" and not await self._gateways.serve(scope, receive, send):
            await self._serve(scope, receive, send)

    def start(self) -> None:
        self._scheduler.start()

    async def stop(self) -> None:
        self._rechecks.close()
        await self._tokens.aclose()
        await self._secrets.aclose()
        await self._parties.aclose()
        await asyncio.to_thread(self._scheduler.stop)
        await asyncio.to_thread(self.node.close)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        self.start()
        async with self._gateways.running(self._introspect_for_gateway):
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await self.stop()
        await send({"type": "lifespan.shutdown.complete"})

    async def _serve(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        request_id.set(None)  # a connection's next request may inherit this context
        line = LogLine(method, path if path in ("/introspect", "/healthz") else "unrouted")
        try:
            body = await read_body(scope, receive, MAX_REQUEST_BYTES, BODY_SECONDS)
            if path == "/introspect" and method == "POST":
                content = await self._introspect(scope, body, receive, send)
            elif path == "/healthz" and method == "GET":  # works even if all threads are busy
                content = monitoring.alive()
            else:
                client = Exchange(scope, receive, send)
                async with self._seated(client.seat, await self._parties.of(client, body), body):
                    await self._to_flask(client, body, receive, send)
                return
        except Detached:
            return
        except (RequestError, HttpRefusal) as error:
            line.refusal = refusal = as_refusal(error)
            headers = error_headers(refusal)
            headers["X-Request-Id"] = new_request_id()
            line.write(self.app, refusal.status)
            await _reply(
                scope, send, refusal.status, error_body(refusal), _encoded(headers.items())
            )
        else:
            line.write(self.app, 200)
            await _reply(scope, send, 200, content, [])

    @asynccontextmanager
    async def _seated(self, seat: Seat, party: Party, body: bytes) -> AsyncIterator[None]:
        try:
            await seat.enter(self.shares, party, len(body))
            yield
        finally:
            seat.leave()

    async def _introspect(
        self, scope: AsgiMessage, body: bytes, receive: Receive, send: Send
    ) -> dict[str, Any]:
        authorization = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
        try:
            return await self._answer(introspection.read_query(authorization, body))
        except RequestError as error:
            if error.status >= 500:
                raise
            # A server's introspections have no limit, but a stranger's are paced like any request.
            client = Exchange(scope, receive, send)
            async with self._seated(client.seat, self._parties.network(client), body):
                raise

    def _introspect_for_gateway(self, resource_id: str, token: str) -> Awaitable[dict[str, Any]]:
        return self._answer(introspection.Query(resource_id, None, token))

    async def _answer(self, query: introspection.Query) -> dict[str, Any]:
        context = await self._tokens.find(wanted := digest(query.token))
        if query.secret is None:
            presented.set(context)
        else:
            secrets = introspection.secrets_in(context, query)
            secrets = secrets or await self._secrets.find(query.resource_id)
            introspection.authenticate(query.resource_id, query.secret, secrets, self.node.clock())
            if context:  # a tool call elsewhere wants this worker's time
                self.shares.note(Party("account", context.user_id))
        try:
            return introspection.answer(self.node, query, context)
        except Unconfirmed:
            assert context
            # As `rechecked` does, but any number of calls can wait without a thread.
            recheck = asyncio.wrap_future(self._rechecks.start(context.agent_id))
            await asyncio.wait([recheck], timeout=Rechecks.WAIT_SECONDS)
            return introspection.answer(self.node, query, await self._tokens.find(wanted))

    async def _to_flask(self, client: Exchange, body: bytes, receive: Receive, send: Send) -> None:
        scope, seat, wait = client.scope, client.seat, Wait()
        run_view = partial(self._flask.call, scope, body, {WAIT: wait}, seat)
        status, fields, content = await run_view()
        if wait.seconds and status == 200:
            answer = self.node.shared(Answers).wait(wait.write_id)
            if await wait_with(client, answer, wait.seconds):
                status, fields, content = await run_view()
        if isinstance(content, bytes):
            await send_whole(scope, send, status, _encoded(fields), content)
        else:
            await send(
                {"type": "http.response.start", "status": status, "headers": _encoded(fields)}
            )
            await self._flask.download(content, receive, send, seat)


def _reply(
    scope: AsgiMessage, send: Send, status: int, content: object, headers: Headers
) -> Awaitable[None]:
    body = to_json(content)
    fields = [*_JSON, (b"content-length", b"%d" % len(body)), *headers]
    return send_whole(scope, send, status, fields, body)


def _encoded(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name.lower().encode(), value.strip().encode("latin-1")) for name, value in headers]
