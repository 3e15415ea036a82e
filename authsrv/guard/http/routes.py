"""The routes of one guarded resource: find who is calling, apply the policy, and answer."""

import logging
import re
import time
from collections.abc import Awaitable, Callable
from urllib.parse import unquote, urlsplit

from authsrv.guard.addresses import client_address
from authsrv.guard.callers import NOBODY, Caller
from authsrv.guard.config import METADATA_PATH
from authsrv.guard.exact_json import Json, parse_strictly
from authsrv.guard.http.asgi import Exchange
from authsrv.guard.http.bearer import is_openai, presented_token
from authsrv.guard.http.origins import Origins
from authsrv.guard.http.own_session import OwnSession
from authsrv.guard.http.parser import malformed, parse_message
from authsrv.guard.http.relay import Relay, Route
from authsrv.guard.http.responder import Responder
from authsrv.guard.http.routing_headers import routing_headers
from authsrv.guard.http.streams import Streams
from authsrv.guard.http.upstream import Upstream
from authsrv.guard.http.waiting import HttpWaiter, call_id
from authsrv.guard.messages import MODERN, McpRequest
from authsrv.guard.offerings import list_all
from authsrv.guard.policy import Policy
from authsrv.guard.refusals import (
    DeadCredential,
    Detached,
    HttpRefusal,
    NoCredential,
    RpcError,
    UpstreamFailed,
)
from authsrv.guard.rules import CAN_WRITE

log = logging.getLogger(__name__)

View = Callable[[Exchange], Awaitable[None]]

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_ANONYMOUS_BYTES = 64 * 1024  # for a body that comes with no credential

_JSON_TYPES = ("application/json", "application/json;charset=utf-8")
_VERSION = re.compile(r"[!-+\--~]{0,64}")  # one value, that can be sent on as a header


class ResourceEndpoint:
    def __init__(
        self,
        policy: Policy,
        upstream: Upstream,
        origins: Origins,
        issuer: str,
        resource: str,
        name: str,
    ) -> None:
        self._policy, self._origins = policy, origins
        self._authority = policy.writes.authority
        self._responder = Responder(policy, issuer, resource)
        rules = policy.offered.rules
        self._streams = Streams(self._authority, rules)
        self._route = Route(upstream, policy.writes.sealer, rules.known_tool, self._streams)
        self._metadata = {  # RFC 9728 §2
            "resource": resource,
            "resource_name": name,
            "authorization_servers": [issuer],
            "scopes_supported": policy.offered.scopes.all,
            "bearer_methods_supported": ["header"],
        }
        path = urlsplit(resource).path
        mcp, beside = unquote(path), unquote(path.rpartition("/")[0])
        self.tool_prefix = f"{beside}/tool/"
        # Each path is served with a slash too: behind a TLS proxy, a redirect may name http.
        self.views: dict[str, View] = {
            **dict.fromkeys((mcp or "/", f"{mcp}/"), self._signed_in),
            **dict.fromkeys((f"{mcp}/public", f"{mcp}/public/"), self._public),
            f"{beside}/tools": self._list_tools,
            METADATA_PATH + mcp: self.send_metadata,
        }

    def find(self, path: str) -> View | None:
        view = self.views.get(path)
        return self._call_tool if view is None and path.startswith(self.tool_prefix) else view

    async def serve(self, view: View, client: Exchange) -> HttpRefusal | None:
        """Answer a request, and return the refusal if there was one."""
        try:
            self._origins.check(client.header(b"host"), client.header(b"origin"))
            await (_preflight if client.scope["method"] == "OPTIONS" else view)(client)
        except HttpRefusal as refusal:
            await self._responder.refuse(client, refusal)
            return refusal
        except RpcError as error:
            await self._responder.fail(client, error)
        except Detached:
            await client.open_stream()
            await client.end()
        except Exception:  # most likely a result of the server's that has the wrong shape
            log.exception("A request to the MCP server failed.")
            await self._responder.refuse(client, UpstreamFailed())
        return None

    async def send_metadata(self, client: Exchange) -> None:
        _allow(client, "GET", "HEAD")
        await client.send_json(200, self._metadata)

    async def _signed_in(self, client: Exchange) -> None:
        if (who := await self._identify(client)).credential == "none":
            raise NoCredential
        await self._mcp(client, who)

    async def _public(self, client: Exchange) -> None:
        await self._mcp(client, self._with_address(NOBODY, client))

    async def _mcp(self, client: Exchange, who: Caller) -> None:
        if not _VERSION.fullmatch(client.version):
            raise malformed("Send one MCP-Protocol-Version.")
        if _allow(client, "POST", "GET", "DELETE") != "POST":
            return await self._listen_or_end(client, who)
        content_type = client.header(b"content-type").lower().replace(" ", "").replace('"', "")
        if content_type not in _JSON_TYPES:
            raise HttpRefusal("Send the message as application/json, in UTF-8.", status=415)
        message = parse_message(await _body(client, who))
        method, params = message.get("method"), message.get("params", {})
        if method is None or "id" not in message:
            return await self._pass_on(client, who, message)
        client.id = message["id"]
        if client.version >= MODERN:
            _check_routing_headers(client, method, params)
        relay = Relay(self._route, client, who, params.get("_meta"))
        request = self._request(client, who, method, params)
        request.waiter = HttpWaiter(client, relay, params.get("_meta"), time.monotonic())
        if method != "subscriptions/listen":
            return await self._responder.answer(client, request, self._policy.apply(request, relay))
        with self._streams.counted(who):
            return await self._responder.answer(client, request, self._policy.apply(request, relay))

    async def _pass_on(self, client: Exchange, who: Caller, message: Json) -> None:
        """Take a notification or a response. Neither is answered, so a refusal is to drop it."""
        await self._policy.rate_limiter.count(who, client.peer, is_call=False)
        relay, method = Relay(self._route, client, who), message.get("method")
        if method == "notifications/cancelled" and who.credential in CAN_WRITE:
            cancelled = call_id(client, message.get("params", {}).get("requestId"))
            await self._authority.report_cancellation(who.token, cancelled)
        # Outside a session, an id could name a request of another connection's.
        names_a_request = method in (None, "notifications/cancelled", "notifications/progress")
        if relay.in_session if names_a_request else str(method).startswith("notifications/"):
            await relay.tell(message)
        await client.send_json(202)

    async def _listen_or_end(self, client: Exchange, who: Caller) -> None:
        await self._policy.rate_limiter.count(who, client.peer, is_call=False)
        relay = Relay(self._route, client, who)
        after, ticket = relay.resumed()
        if client.scope["method"] == "DELETE":
            await relay.end_session()
            await client.send_json(200)
            return
        with self._streams.counted(who):
            if ticket is None:
                await relay.listen(after, None)
                return
            client.id, dispatch = ticket.client_id, ticket.dispatch
            request = self._request(client, who, dispatch.method, {"name": dispatch.tool})
            result = self._policy.finish(request, dispatch, relay, relay.listen(after, ticket))
            await self._responder.answer(client, request, result)

    async def _list_tools(self, client: Exchange) -> None:
        _allow(client, "GET", "HEAD")
        who = self._with_address(NOBODY, client)
        await self._policy.rate_limiter.count(who, client.peer, is_call=False)
        try:
            async with OwnSession(self._route, client, who) as session:
                tools = await list_all(session, "tools/list")
        except RpcError:
            raise UpstreamFailed from None
        await client.send_json(200, {"tools": self._policy.offered.describe_tools(tools)})

    async def _call_tool(self, client: Exchange) -> None:
        """Turn a plain call into an MCP one, so that it gets the very same checks."""
        _allow(client, "POST")
        who = await self._identify(client)
        body = (await _body(client, who)).removeprefix(b"\xef\xbb\xbf").strip()
        try:
            arguments = parse_strictly(body or b"{}")
        except ValueError as error:
            raise HttpRefusal(f"The body is not unambiguous JSON: {error}.") from None
        if not isinstance(arguments, dict):
            raise HttpRefusal("The body must be a JSON object of the tool's arguments.")
        name = client.scope["path"].partition(self.tool_prefix)[2]
        params = {"name": name, "arguments": arguments}
        request = McpRequest("tools/call", params, who, peer=client.peer, can_answer=False)
        try:
            async with OwnSession(self._route, client, who) as session:
                request.waiter = HttpWaiter(client, session, None, time.monotonic())
                await self._responder.answer(client, request, self._policy.apply(request, session))
        except RpcError as error:
            raise HttpRefusal(str(error)) from None

    async def _identify(self, client: Exchange) -> Caller:
        if (token := presented_token(client.scope["headers"])) is None:
            return self._with_address(NOBODY, client)
        if (who := await self._authority.authenticate(token)) is None:
            raise DeadCredential
        return self._with_address(who, client)

    def _with_address(self, who: Caller, client: Exchange) -> Caller:
        hops = client.header(b"x-forwarded-for")
        return who.at(client_address(client.peer, hops, self._origins.proxies))

    def _request(self, client: Exchange, who: Caller, method: str, params: Json) -> McpRequest:
        openai = is_openai(who, client.header(b"user-agent"))
        in_session = bool(client.header(b"mcp-session-id"))
        can_answer = client.version >= MODERN or (in_session and client.takes_stream)
        return McpRequest(method, params, who, client.version, client.peer, openai, can_answer)


async def _preflight(client: Exchange) -> None:
    asked = client.header(b"access-control-request-headers").encode("latin-1")
    client.reply_headers += [
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", asked),
        (b"access-control-max-age", b"600"),
    ]
    await client.send_json(200)


def _allow(client: Exchange, *methods: str) -> str:
    if (method := str(client.scope["method"])) not in methods:
        client.reply_headers.append((b"allow", ", ".join(methods).encode()))
        raise HttpRefusal(f"This address takes {' or '.join(methods)}.", status=405)
    return method


async def _body(client: Exchange, who: Caller) -> bytes:
    if client.header(b"content-encoding").lower() not in ("", "identity"):
        raise HttpRefusal("Send the body with no Content-Encoding.", status=415)
    return await client.body(MAX_ANONYMOUS_BYTES if who.credential == "none" else MAX_BODY_BYTES)


def _check_routing_headers(client: Exchange, method: str, params: Json) -> None:
    """A proxy in front may have trusted these, so they must agree with the body."""
    for name, value in routing_headers(method, params).items():
        if (sent := client.header(name.encode())) not in ("", value) and "=?" not in sent:
            raise malformed(f"The {name} header does not match the body.", -32020)
