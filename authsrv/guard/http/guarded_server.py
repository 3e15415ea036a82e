"""One MCP server behind the guard: reads a caller's request, applies the policy, and answers."""

import re
import time
from codecs import BOM_UTF8
from collections.abc import Awaitable
from contextlib import aclosing, suppress
from functools import partial
from urllib.parse import urlsplit

from authsrv.guard.config import METADATA_PATH
from authsrv.guard.http.asgi import MAX_BODY_BYTES, Exchange
from authsrv.guard.http.own_session import OwnSession
from authsrv.guard.http.parser import (
    check_param_headers,
    check_routing_headers,
    malformed,
    parse_message,
)
from authsrv.guard.http.relay import Relay, Route
from authsrv.guard.http.shares import Scarce
from authsrv.guard.http.upstream import Upstream
from authsrv.guard.http.waiting import HttpWaiter, call_id
from authsrv.guard.http.watch import Streams
from authsrv.guard.policy.calls import MODERN, Caller, McpRequest
from authsrv.guard.policy.judge import Policy
from authsrv.guard.policy.offerings import list_all
from authsrv.guard.policy.refusals import (
    DeadCredential,
    HttpRefusal,
    InsufficientScope,
    NoCredential,
    Refusal,
    RpcError,
    UpstreamFailed,
    headers_for,
    is_tool_error,
)
from authsrv.guard.policy.rules import CAN_WRITE, ScopeOrder
from authsrv.guard.protocol.exact_json import Json, parse_strictly
from authsrv.guard.protocol.oauth import implied_by

MAX_VALUES = 50_000  # in a client's message
SMALL_BYTES = 64 * 1024  # only a call has a larger body, and only with a credential

_JSON_TYPES = ("application/json", "application/json;charset=utf-8")
_VERSION = re.compile(r"[!-+\--~]{0,64}")  # one value, that can be sent on as a header


class Responder:
    """Puts a result or a refusal to a client: as a tool's error, a JSON-RPC error or a status."""

    def __init__(self, issuer: str, resource: str, scopes: ScopeOrder) -> None:
        self.issuer, self.resource, self.scopes = issuer, resource, scopes
        self._path = urlsplit(resource).path
        self._origin = resource.removesuffix(self._path)

    async def answer(
        self, client: Exchange, request: McpRequest, result: Awaitable[Json], policy: Policy
    ) -> None:
        """Send the result. Raise a refusal again if it is to replace the whole response."""
        try:
            await client.send_result(await result)
        except Refusal as refusal:
            client.refusal = refusal
            who, is_call = request.caller, request.method == "tools/call"
            if isinstance(refusal, InsufficientScope) and who.credential == "app":
                page = f"{self.issuer}/connections/{who.connection_id}"
                refusal = InsufficientScope(refusal.scope, page)
            steps_up = is_call and request.openai and isinstance(refusal, InsufficientScope)
            if isinstance(refusal, HttpRefusal) and not (steps_up or client.streaming):
                raise refusal from None
            if not (client.plain or is_tool_error(request.method, refusal)):
                await client.send_error(refusal.as_error(_error_code(request, refusal)))
                return
            refused = policy.as_result(request, refusal)
            if client.plain:  # no MCP client is there to check it against the output schema
                refused["structuredContent"] = refusal.body
            if isinstance(refusal, InsufficientScope):
                refused["_meta"] = {"mcp/www_authenticate": [self._challenge(client, refusal)]}
            await client.send_result(refused)

    async def fail(self, client: Exchange, error: RpcError) -> None:
        # Before 2026-07-28, a 404 for an unknown method would tell a client that its session ended.
        unknown = error.is_unknown_method and client.id is not None
        status = 200 if unknown and client.version < MODERN else error.status
        await client.send_error(error.error, status)

    async def refuse(self, client: Exchange, refusal: HttpRefusal) -> None:
        client.refusal = refusal
        headers = headers_for(refusal.status, refusal.retry_after)
        if isinstance(refusal, NoCredential | DeadCredential | InsufficientScope):
            headers["WWW-Authenticate"] = self._challenge(client, refusal)
        for name, value in headers.items():
            client.reply_headers.append((name.lower().encode(), value.encode("ascii", "replace")))
        body = {"error": refusal.error, "error_description": refusal.message}
        await client.send_json(refusal.status, body)
        await client.end()  # if a stream had begun instead

    def _challenge(self, client: Exchange, refusal: HttpRefusal) -> str:
        """RFC 6750 §3 and RFC 9728 §5.1. It names lower scopes too: clients ask for just these."""
        # An app that is mounted under a prefix never gets the requests for /.well-known.
        mount = client.scope.get("root_path", "")
        mounted = mount and self._path.startswith(mount)
        path = mount + METADATA_PATH if mounted else METADATA_PATH + self._path  # RFC 9728 §3.1
        needed = refusal.scope if isinstance(refusal, InsufficientScope) else self.scopes.all[0]
        scopes = " ".join(implied_by(needed, self.scopes.all))
        fields = {"resource_metadata": self._origin + path, "scope": scopes}
        if not isinstance(refusal, NoCredential):  # §3.1: no error code if nothing was presented
            fields = {"error": refusal.error, "error_description": refusal.message, **fields}
        return "Bearer " + ", ".join(f'{name}="{value}"' for name, value in fields.items())


class GuardedServer:
    def __init__(self, policy: Policy, upstream: Upstream, responder: Responder) -> None:
        self._policy, self._responder = policy, responder
        self._authority, offered = policy.writes.authority, policy.offered
        streams = Streams(self._authority, offered.rules)
        self._route = Route(upstream, policy.writes.sealer, offered.schemas.known_tool, streams)

    async def serve_mcp(self, client: Exchange, who: Caller) -> None:
        if not _VERSION.fullmatch(client.version):
            raise malformed("Send one MCP-Protocol-Version.")
        if allow(client, "POST", "GET", "DELETE") != "POST":
            return await self._listen_or_end(client, who)
        content_type = client.header(b"content-type").lower().replace(" ", "").replace('"', "")
        if content_type not in _JSON_TYPES:
            raise HttpRefusal("Send the message as application/json, in UTF-8.", status=415)
        body, counted = await self._read(client, who)
        message = parse_message(body)
        method, params = message.get("method"), message.get("params", {})
        if method is None or "id" not in message:
            return await self._pass_on(client, who, message)
        client.id = message["id"]
        check_routing_headers(client, method, params)
        relay = Relay(self._route, client, who, params.get("_meta"))
        request = self._request(client, who, method, params)
        request.waiter = HttpWaiter(client, relay, params.get("_meta"), time.monotonic())
        if client.version >= MODERN:
            request.check_headers = partial(check_param_headers, client)
        request.counted = counted
        if method == "subscriptions/listen":
            _become_listener(client)
        result = self._policy.apply(request, relay)
        return await self._responder.answer(client, request, result, self._policy)

    async def _pass_on(self, client: Exchange, who: Caller, message: Json) -> None:
        """Take a notification or a response. Neither is answered, so a refusal is to drop it."""
        await self._policy.rate_limiter.count(who, client.peer, is_call=False)
        relay, method = Relay(self._route, client, who), message.get("method")
        if method == "notifications/cancelled" and who.credential in CAN_WRITE:
            # This keeps a call that is waiting, on any node, from running its write.
            call = call_id(client, message.get("params", {}).get("requestId"))
            await self._authority.tell(
                "writes/cancelled", {"token": who.token, "call_id": call}, call
            )
        # Outside a session, an id could name a request of another connection's.
        names_a_request = method in (None, "notifications/cancelled", "notifications/progress")
        goes_on = relay.in_session if names_a_request else str(method).startswith("notifications/")
        if goes_on:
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
        if ticket is None or ticket.dispatch.method == "subscriptions/listen":
            _become_listener(client)
        if ticket is None:
            await relay.listen(after, None)
            return
        client.id, dispatch = ticket.client_id, ticket.dispatch
        request = self._request(client, who, dispatch.method, {"name": dispatch.tool})
        result = self._policy.finish(request, dispatch, relay, relay.listen(after, ticket))
        await self._responder.answer(client, request, result, self._policy)

    async def describe_tools(self, client: Exchange, who: Caller, *, every: bool) -> list[Json]:
        """Return the tools that this caller may list, or `every` one, with their rules."""
        await self._policy.rate_limiter.count(who, client.peer, is_call=False)
        try:
            async with aclosing(OwnSession(self._route, client, who)) as session:
                tools = await list_all(session, "tools/list")
        except RpcError:
            raise UpstreamFailed from None
        return self._policy.offered.describe_tools(tools, None if every else who.credential)

    async def ping(self, client: Exchange, who: Caller) -> None:
        await self._policy.rate_limiter.count(who, client.peer, is_call=False)
        with suppress(RpcError):  # an error is an answer too, and not every server has `ping`
            async with aclosing(OwnSession(self._route, client, who)) as session:
                await session.ask("ping", {})

    async def call_tool(self, client: Exchange, who: Caller, name: str) -> None:
        """Turn a plain call into an MCP one, so that it gets the very same checks."""
        body, counted = await self._read(client, who)
        try:
            arguments = parse_strictly(body.removeprefix(BOM_UTF8).strip() or b"{}")
        except ValueError as error:
            raise HttpRefusal(f"The body is not unambiguous JSON: {error}.") from None
        if not isinstance(arguments, dict):
            raise HttpRefusal("The body must be a JSON object of the tool's arguments.")
        params = {"name": name, "arguments": arguments}
        request = McpRequest("tools/call", params, who, peer=client.peer, can_answer=False)
        request.counted = counted
        try:
            async with aclosing(OwnSession(self._route, client, who)) as session:
                request.waiter = HttpWaiter(client, session, None, time.monotonic())
                result = self._policy.apply(request, session)
                await self._responder.answer(client, request, result, self._policy)
        except RpcError as error:
            raise HttpRefusal(str(error)) from None

    async def _read(self, client: Exchange, who: Caller) -> tuple[bytes, bool]:
        """Return a body that may now be parsed, and whether the rate limit has counted it."""
        if client.header(b"content-encoding").lower() not in ("", "identity"):
            raise HttpRefusal("Send the body with no Content-Encoding.", status=415)
        body = await client.body(SMALL_BYTES if who.credential == "none" else MAX_BODY_BYTES)
        if counted := len(body) > SMALL_BYTES:  # so past the limit, it costs no parsing
            await self._policy.rate_limiter.count(who, client.peer)
        try:
            await client.seat.prepare_to_parse(Scarce.REQUEST_BYTES, body, MAX_VALUES)
        except ValueError as error:
            raise HttpRefusal(f"The body is too large: {error}.", status=413) from None
        return body, counted

    def _request(self, client: Exchange, who: Caller, method: str, params: Json) -> McpRequest:
        openai = is_openai(who, client.header(b"user-agent"))
        in_session = bool(client.header(b"mcp-session-id"))
        can_answer = client.version >= MODERN or (in_session and client.takes_stream)
        return McpRequest(method, params, who, client.version, client.peer, openai, can_answer)


def allow(client: Exchange, *methods: str) -> str:
    if (method := str(client.scope["method"])) not in methods:
        client.reply_headers.append((b"allow", ", ".join(methods).encode()))
        raise HttpRefusal(f"This address takes {' or '.join(methods)}.", status=405)
    return method


def _become_listener(client: Exchange) -> None:
    """Listeners are counted apart, so that they never crowd out calls."""
    client.seat.hold(Scarce.STREAMS, 1)
    client.seat.hold(Scarce.CALLS, 0)


def _error_code(request: McpRequest, refusal: Refusal) -> int:
    """Return the JSON-RPC code. Before 2026-07-28, a missing resource had one of its own."""
    missing = request.method == "resources/read" and refusal.body["code"] == "NOT_AVAILABLE"
    return -32002 if missing and request.version < MODERN else -32602


def is_openai(who: Caller, user_agent: str) -> bool:
    """Recognize ChatGPT and Codex, which must be challenged inside a result and not by a 403.

    ChatGPT steps up only on such a challenge. Codex never does, and hides the text of a 403.
    """
    says_so = user_agent.lower().startswith(("openai-mcp", "chatgpt", "codex"))
    if says_so and who.credential in ("none", "app"):
        return True
    return who.client_id.startswith("https://chatgpt.com/")
