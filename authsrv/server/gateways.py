"""The front's gateways: which one a request is for, and its line in the log."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from flask import Flask

from authsrv.core.errors import RequestError, about_field
from authsrv.domain.connections.validation import TokenContext, why_invalid
from authsrv.guard.http.asgi import AsgiMessage, Exchange, Receive, Send
from authsrv.guard.policy.refusals import DeadCredential, HttpRefusal, Refusal, UpstreamFailed
from authsrv.web.access_log import LogLine, new_request_id
from authsrv.web.errors import as_refusal

if TYPE_CHECKING:
    from authsrv.gateway.assembly import Gateway
    from authsrv.gateway.authority import Introspect


# The token that this request came with, valid or not. The front sets it as it looks the token up.
presented: ContextVar[TokenContext | None] = ContextVar("presented", default=None)


class Gateways:
    def __init__(self, app: Flask, files: Sequence[Path]) -> None:
        self._app, self._counts = app, app.extensions.get("metrics")
        self.all = read_gateways(app, files)
        for gateway in self.all:
            gateway.register()
            if self._counts:  # it starts at 0, or Prometheus would not see the first one as a rise
                self._counts.upstream_failures.labels(gateway.resource)

    @asynccontextmanager
    async def running(self, introspect: "Introspect") -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for gateway in self.all:
                await stack.enter_async_context(gateway.running(introspect))
            yield

    async def serve(self, scope: AsgiMessage, receive: Receive, send: Send) -> bool:
        """Answer the request if it is for a gateway, and return whether it was."""
        for gateway in self.all:
            if view := gateway.endpoint.find(path := scope["path"]):
                client = Exchange(scope, receive, send)
                line = LogLine(scope["method"], routine=True)
                is_tool = path not in gateway.endpoint.views
                line.route = f"{gateway.endpoint.tool_prefix}<name>" if is_tool else path
                presented.set(None)  # a connection's next request may inherit this context
                client.reply_headers.append((b"x-request-id", new_request_id().encode()))
                await gateway.endpoint.serve(view, client)
                self._record(gateway, client, line)
                return True
        return False

    def _record(self, gateway: "Gateway", client: Exchange, line: LogLine) -> None:
        token, refusal = presented.get(), client.refusal
        line.ids = {"connection_id": token.connection_id} if token else {}
        line.refusal = self._as_logged(refusal, token) if refusal else None
        line.write(self._app, client.status)
        if refusal and self._counts and _is_the_upstreams_fault(refusal):
            self._counts.upstream_failures.labels(gateway.resource).inc()

    def _as_logged(self, refusal: Refusal, token: TokenContext | None) -> RequestError:
        if not isinstance(refusal, HttpRefusal):  # its message may quote the call's arguments
            return RequestError("The call was refused.", code=str(refusal.body["code"]))
        logged = as_refusal(refusal)
        if token and isinstance(refusal, DeadCredential):
            logged.cause = why_invalid(token, self._app.extensions["node"].clock())
        return logged


def _is_the_upstreams_fault(refusal: Refusal) -> bool:
    return isinstance(refusal, UpstreamFailed) or refusal.body["code"] == "OUTCOME_UNKNOWN"


def read_gateways(app: Flask, files: Sequence[Path]) -> list["Gateway"]:
    """Check the files, alone and together. This registers nothing."""
    if not files:
        return []
    from authsrv.gateway.assembly import Gateway, check_paths  # its libraries slow the start

    gateways, routes = [], app.url_map.bind("")
    for file in files:
        with about_field(str(file)):
            gateways.append(Gateway(app.extensions["node"], file))
    check_paths(gateways, lambda path: bool(routes.allowed_methods(path)))
    return gateways
