"""The routes of one guarded resource: find who is calling, and hand the request to its server."""

import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from authsrv.guard.config import METADATA_PATH, resource_metadata
from authsrv.guard.http.asgi import MAX_BODY_BYTES, Exchange
from authsrv.guard.http.guarded_server import GuardedServer, Responder, allow
from authsrv.guard.http.shares import Shares, current_seat, party_of
from authsrv.guard.policy.authority import Authority
from authsrv.guard.policy.calls import NOBODY, Caller
from authsrv.guard.policy.refusals import (
    AccessDenied,
    DeadCredential,
    Detached,
    HttpRefusal,
    NoCredential,
    Refusal,
    RpcError,
    UpstreamFailed,
)
from authsrv.guard.protocol.addresses import LOOPBACK_HOSTS, Networks, client_address
from authsrv.guard.protocol.exact_json import Json
from authsrv.guard.protocol.oauth import bearer_token

log = logging.getLogger(__name__)

View = Callable[[Exchange], Awaitable[None]]

_MAX_TOKEN_LENGTH = 8192


class Origins:
    """Where requests may come from. A web page could reach a loopback resource by DNS rebinding.

    A public resource takes any Host and Origin, because no cookie or address lets anyone in.
    """

    def __init__(
        self,
        resource: str,
        hosts: Collection[str],
        origins: Collection[str],
        proxies: Networks = (),
    ) -> None:
        self.proxies = proxies  # those whose X-Forwarded-For is believed
        self._checked = urlsplit(resource).hostname in LOOPBACK_HOSTS
        self._hosts = {*LOOPBACK_HOSTS, *(_hostname(host) for host in hosts)}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    def check(self, host: str, origin: str) -> None:
        if not self._checked:
            return
        if host and _hostname(host) not in self._hosts:
            raise HttpRefusal(
                "This server is on loopback, and allowed_hosts lacks this Host.", status=421
            )
        if (
            origin
            and origin.lower() not in self._origins
            and _hostname(origin) not in LOOPBACK_HOSTS
        ):
            message = "This server is on loopback, and allowed_origins lacks this Origin."
            raise HttpRefusal(message, status=403)


@lru_cache(64)
def _hostname(text: str) -> str:
    try:
        return urlsplit(text if "//" in text else f"//{text}").hostname or ""
    except ValueError:
        return ""


class ResourceEndpoint:
    def __init__(
        self,
        authority: Authority,
        server_for: Callable[[Caller], GuardedServer],
        responder: Responder,
        origins: Origins,
        name: str,
        *,
        public_tool_list: bool = True,
    ) -> None:
        """`server_for` raises a refusal if no server is for that caller."""
        self._authority, self._server_for = authority, server_for
        self._responder, self._origins = responder, origins
        self._public_tool_list = public_tool_list
        self.shares = Shares()  # a host that has other routes sets its own
        self._metadata = resource_metadata(
            responder.resource, name, responder.issuer, responder.scopes.all
        )
        path = urlsplit(responder.resource).path
        mcp, self.folder = unquote(path), unquote(path.rpartition("/")[0])
        self.tool_prefix = f"{self.folder}/tool/"
        # Each path is served with a slash too: behind a TLS proxy, a redirect may name http.
        self.views: dict[str, View] = {
            **dict.fromkeys((mcp or "/", f"{mcp}/"), self._signed_in),
            **dict.fromkeys((f"{mcp}/public", f"{mcp}/public/"), self._public),
            **dict.fromkeys((f"{self.folder}/tools", f"{mcp}/tools"), self._list_tools),
            METADATA_PATH + mcp: self.send_metadata,
        }

    def find(self, path: str) -> View | None:
        view = self.views.get(path)
        return self._call_tool if view is None and path.startswith(self.tool_prefix) else view

    async def serve(self, view: View, client: Exchange) -> None:
        entered = current_seat.set(client.seat)
        try:
            self._origins.check(client.header(b"host"), client.header(b"origin"))
            await (_preflight if client.scope["method"] == "OPTIONS" else view)(client)
        except HttpRefusal as refusal:
            await self._responder.refuse(client, refusal)
        except Refusal as refusal:  # from the operator's code, outside any MCP request
            await self._responder.refuse(client, AccessDenied(refusal.message))
        except RpcError as error:
            await self._responder.fail(client, error)
        except Detached:
            await client.open_stream()
            await client.end()
        except Exception:  # most likely a result of the server's that has the wrong shape
            log.exception("A request to the MCP server failed.")
            await self._responder.refuse(client, UpstreamFailed())
        finally:
            client.seat.leave()
            current_seat.reset(entered)

    async def send_metadata(self, client: Exchange) -> None:
        allow(client, "GET", "HEAD")
        await client.send_json(200, self._metadata)

    async def send_health(self, client: Exchange) -> None:
        """Answer 200, unless there is a server that all callers share and it does not answer."""
        allow(client, "GET", "HEAD")
        who = await self._admit(NOBODY, client)
        with suppress(NoCredential):
            await self._server_for(who).ping(client, who)
        await client.send_json(200, {"status": "ok"})

    async def _signed_in(self, client: Exchange) -> None:
        if (who := await self._identify(client)).credential == "none":
            raise NoCredential
        await self._server_for(who).serve_mcp(client, who)

    async def _public(self, client: Exchange) -> None:
        who = await self._admit(NOBODY, client)
        await self._server_for(who).serve_mcp(client, who)

    async def _list_tools(self, client: Exchange) -> None:
        allow(client, "GET", "HEAD")
        every = self._public_tool_list
        who = await (self._admit(NOBODY, client) if every else self._identify(client))
        tools: list[Json] = []
        with suppress(NoCredential):
            tools = await self._server_for(who).describe_tools(client, who, every=every)
        await client.send_json(200, {"tools": tools})

    async def _call_tool(self, client: Exchange) -> None:
        allow(client, "POST")
        who = await self._identify(client)
        name = client.scope["path"].partition(self.tool_prefix)[2]
        await self._server_for(who).call_tool(client, who, name)

    async def _identify(self, client: Exchange) -> Caller:
        token = _presented_token(client.scope["headers"])
        who = await self._authority.authenticate(token) if token else None
        admitted = await self._admit(who or NOBODY, client)
        if token and not who:
            raise DeadCredential
        return admitted

    async def _admit(self, who: Caller, client: Exchange) -> Caller:
        """Seat the request in its caller's share, and return the caller with its address."""
        hops = client.header(b"x-forwarded-for")
        who = who.at(client_address(client.peer, hops, self._origins.proxies))
        body_bytes = 0 if who.credential == "none" else min(client.declared_bytes, MAX_BODY_BYTES)
        await client.seat.enter(self.shares, party_of(who), body_bytes)
        return who


def _presented_token(headers: list[tuple[bytes, bytes]]) -> str:
    tokens = set()
    for name, value in headers:
        if name == b"x-api-key":
            tokens.add(value.decode("latin-1").strip())
        elif name == b"authorization":
            tokens.add(bearer_token(value.decode("latin-1")))
    tokens.discard("")
    if len(tokens) > 1:  # RFC 6750 §3.1
        raise HttpRefusal("Two different credentials were sent. Send one.")
    if len(token := tokens.pop() if tokens else "") > _MAX_TOKEN_LENGTH:
        raise DeadCredential
    return token


async def _preflight(client: Exchange) -> None:
    asked = client.header(b"access-control-request-headers").encode("latin-1")
    client.reply_headers += [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", asked),
        (b"access-control-max-age", b"600"),
    ]
    await client.send_json(200)
