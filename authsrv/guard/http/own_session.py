"""A relay for callers that do not speak MCP. The guard does the handshake in their place."""

import asyncio
import secrets
from contextlib import aclosing, suppress

from authsrv.guard.http.asgi import AsgiMessage, Exchange
from authsrv.guard.http.relay import Relay, Route, Ticket
from authsrv.guard.http.upstream import Upstream
from authsrv.guard.policy.calls import (
    HANDSHAKE_VERSIONS,
    HELLO,
    MODERN,
    NOBODY,
    PLAIN_ENVELOPE,
    Caller,
)
from authsrv.guard.policy.refusals import Refusal, RpcError
from authsrv.guard.protocol.exact_json import Json
from authsrv.guard.protocol.sealing import Sealer


class OwnSession(Relay):
    """The session opens with the first request, so a call that is refused opens none."""

    def __init__(self, route: Route, client: Exchange, who: Caller) -> None:
        client.plain = True
        super().__init__(route, client, who)
        self._version = HANDSHAKE_VERSIONS[-1]
        self._needs_handshake = not route.upstream.sessionless

    async def aclose(self) -> None:
        if self._session:
            self._client = _nobody_waiting(self._client.scope)  # the client has had its answer
            with suppress(Refusal, RpcError):
                await self.end_session()

    async def _request(self, params: Json, ticket: Ticket, *, streamed: bool) -> Json:
        if self._needs_handshake:
            self._needs_handshake = False
            await self._shake_hands()
        meta = {"_meta": self._meta} if self._meta else {}
        return await super()._request(params | meta, ticket, streamed=streamed)

    async def _shake_hands(self) -> None:
        try:
            agreed = (await self.ask("initialize", HELLO)).get("protocolVersion", self._version)
        except RpcError:  # the server may speak only the versions that have no handshake
            self._version, self._meta = MODERN, PLAIN_ENVELOPE
        else:
            self._version = str(agreed)
            await self.tell({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def _open_session(self, session: str) -> None:
        self._session = session


def own_session(upstream: Upstream) -> aclosing[OwnSession]:
    """Talk to a server with no client and no credential, as a command does."""
    route = Route(upstream, Sealer(secrets.token_hex()))
    return aclosing(OwnSession(route, _nobody_waiting({"headers": []}), NOBODY))


def _nobody_waiting(scope: AsgiMessage) -> Exchange:
    async def discard(message: AsgiMessage) -> None:
        pass

    return Exchange(scope, asyncio.Future, discard)
