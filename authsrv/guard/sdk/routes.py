"""The HTTP side: finds out who is calling, then hands the request to the SDK."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from mcp.server.mcpserver import MCPServer
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from authsrv.guard import listing
from authsrv.guard.addresses import client_address
from authsrv.guard.authsrv_client import AuthsrvClient
from authsrv.guard.bearer import as_response, is_chatgpt, presented_token
from authsrv.guard.callers import NOBODY, Caller
from authsrv.guard.config import METADATA_PATH, Config
from authsrv.guard.refusals import CannotCheck, DeadCredential, HttpRefusal, NoCredential, TooLarge
from authsrv.guard.rules import Callback, ScopeOrder, call_operator
from authsrv.guard.sdk.declarations import Declarations
from authsrv.guard.sdk.middleware import VISIT, Visit

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 * 1024 * 1024
_MAX_ANONYMOUS_BYTES = 64 * 1024  # for all the headers, and for a body that has no credential

_ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"
_AS_JSON_RPC = [
    (b"accept", b"application/json"),
    (b"content-type", b"application/json"),
    (b"mcp-protocol-version", b"2025-11-25"),  # the last that needs no routing headers
]


def limit_headers(app: ASGIApp) -> ASGIApp:
    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        size = sum(len(name) + len(value) for name, value in scope.get("headers", ()))
        if size <= _MAX_ANONYMOUS_BYTES:
            return await app(scope, receive, send)
        refusal = {"error": "invalid_request", "error_description": "The headers are over 64 KiB."}
        return await JSONResponse(refusal, 431, {"Connection": "close"})(scope, receive, send)

    return limited


@dataclass(frozen=True)
class Routes:
    server: MCPServer[Any]
    config: Config
    scopes: ScopeOrder
    rules: Declarations
    authsrv: AuthsrvClient
    verify: Callback[Caller | None] | None

    def all(self) -> list[Route]:
        mcp = self.config.mcp_path
        beside = mcp.rpartition("/")[0]
        shares_origin = f"{self.config.resource}/".startswith(f"{self.config.issuer}/")
        signed_in, public = self._endpoint(self._mcp), self._endpoint(self._public_mcp)
        return [
            Route(METADATA_PATH + mcp, self._metadata),
            Route(METADATA_PATH, self._metadata),
            *([] if shares_origin else [Route(_ISSUER_METADATA_PATH, self._to_issuer)]),
            # Serve the path with a slash too: behind a TLS proxy, a redirect may name http.
            *(Route(path, signed_in) for path in (mcp, f"{mcp}/") if path),
            *(Route(path, public) for path in (f"{mcp}/public", f"{mcp}/public/")),
            Route(f"{beside}/tools", self._tools),
            Route(f"{beside}/tool/{{name}}", self._endpoint(self._tool), methods=["POST"]),
        ]

    async def _metadata(self, request: Request) -> Response:
        """RFC 9728 §2."""
        return JSONResponse(
            {
                "resource": self.config.resource,
                "resource_name": self.server.title or self.server.name,
                "authorization_servers": [self.config.issuer],
                "scopes_supported": self.scopes.all,
                "bearer_methods_supported": ["header"],
            }
        )

    async def _to_issuer(self, request: Request) -> Response:
        """Clients of MCP 2025-03-26 read no resource metadata, and look for the issuer's here."""
        return RedirectResponse(self.config.issuer + _ISSUER_METADATA_PATH)

    async def _tools(self, request: Request) -> Response:
        tools = [
            listing.with_rule(tool.model_dump(mode="json", by_alias=True, exclude_none=True), rule)
            for tool in await self.server.list_tools()
            if (rule := self.rules.tool_rule(tool.name))
        ]
        return JSONResponse({"tools": tools})

    async def _mcp(self, request: Request, send: Send) -> None:
        if (who := await self._identify(request)) is NOBODY:
            raise NoCredential
        await self._exchange(_visit(who, request), request, await _body(request, who), send)

    async def _public_mcp(self, request: Request, send: Send) -> None:
        await self._exchange(_visit(NOBODY, request), request, await _body(request, NOBODY), send)

    async def _tool(self, request: Request, send: Send) -> None:
        """Turn a plain call into an MCP one, so that it gets the very same checks."""
        who = await self._identify(request)
        arguments = _arguments(await _body(request, who))
        params = {"name": request.path_params["name"], "arguments": arguments}
        body = to_json({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        replied = bytearray()

        async def collect(message: Message) -> None:
            replied.extend(message.get("body", b""))

        if len(body) > MAX_BODY_BYTES:
            raise TooLarge("The body is over 4 MiB.")
        kept = [pair for pair in request.headers.raw if not _describes_the_body(pair[0])]
        call = Request({**request.scope, "headers": kept + _AS_JSON_RPC}, request.receive)
        await self._exchange(replace(_visit(who, request), chatgpt=False), call, body, collect)
        reply = from_json(replied)
        if "error" in reply:
            raise HttpRefusal(reply["error"]["message"])
        await JSONResponse(reply["result"])(request.scope, request.receive, send)

    async def _identify(self, request: Request) -> Caller:
        if (token := presented_token(request.headers)) is None:
            return NOBODY
        if who := await self.authsrv.introspect(token):
            return who
        try:
            if self.verify and (who := await call_operator(self.verify, token)):
                return replace(who, credential="custom", token=token)
        except Exception:  # a failure of the operator's code does not mean that the token is bad
            log.exception("The verifier of custom credentials failed.")
            raise CannotCheck from None
        raise DeadCredential

    async def _exchange(self, visit: Visit, request: Request, body: bytes, send: Send) -> None:
        """The SDK starts its response after the policy has run, so a refusal can replace it."""
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        async def send_unless_refused(message: Message) -> None:
            if visit.refusal is None:
                await send(message)

        scope = {**request.scope, VISIT: visit}
        await self.server.session_manager.handle_request(scope, receive, send_unless_refused)
        if visit.refusal:
            raise visit.refusal

    def _endpoint(self, view: Callable[[Request, Send], Awaitable[None]]) -> ASGIApp:
        return _Endpoint(view, self.config.metadata_url, self.scopes)


@dataclass(frozen=True)
class _Endpoint:
    """This is a class because Starlette gives `send` only to an endpoint that is no function."""

    view: Callable[[Request, Send], Awaitable[None]]
    metadata_url: str
    scopes: ScopeOrder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.view(Request(scope, receive), send)
        except HttpRefusal as refusal:
            await as_response(refusal, self.metadata_url, self.scopes)(scope, receive, send)
        except ClientDisconnect:
            return


async def _body(request: Request, who: Caller) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if who is NOBODY and len(body) > _MAX_ANONYMOUS_BYTES:
            raise TooLarge("The body is over 64 KiB, and has no credential.")
        if len(body) > MAX_BODY_BYTES:
            raise TooLarge("The body is over 4 MiB.")
    return bytes(body)


def _arguments(body: bytes) -> dict[str, Any]:
    try:
        arguments = from_json(body.decode("utf-8-sig").strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise HttpRefusal(f"The body is not JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise HttpRefusal("The body must be a JSON object of the tool's arguments.")
    return arguments


def _describes_the_body(header: bytes) -> bool:
    return header.startswith((b"accept", b"content-", b"mcp-", b"transfer-encoding"))


def _visit(who: Caller, request: Request) -> Visit:
    chatgpt = is_chatgpt(who, request.headers.get("user-agent", ""))
    peer = request.client.host if request.client else ""
    address = client_address(peer, ",".join(request.headers.getlist("x-forwarded-for")))
    return Visit(replace(who, address=address), peer, chatgpt)
