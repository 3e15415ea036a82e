"""The ASGI app of a guarded Python server: the guard's routes, in front of the operator's own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from authsrv.guard.config import METADATA_PATH, Config
from authsrv.guard.http.asgi import MAX_HEAD_BYTES, Exchange
from authsrv.guard.http.routes import ResourceEndpoint

_ISSUER_METADATA_PATH = "/.well-known/oauth-authorization-server"


class Lifespan:
    """Starts the guard once: with the app, or at the first request if it is mounted in another."""

    def __init__(self, running: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self._running = running
        self._is_running = False
        self._holder: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()

    @asynccontextmanager
    async def __call__(self, app: object = None) -> AsyncIterator[None]:
        async with self._running():
            self._is_running = True
            self._settled.set()
            yield

    async def ensure_started(self) -> None:
        if not self._is_running:
            self._holder = self._holder or asyncio.create_task(self._hold())
            await self._settled.wait()
            if not self._is_running:
                await self._holder  # raises the reason

    async def _hold(self) -> None:
        try:
            async with self():
                await asyncio.Future()  # until the event loop closes
        finally:
            self._settled.set()


def make_app(
    endpoint: ResourceEndpoint, config: Config, lifespan: Lifespan, own_routes: Sequence[BaseRoute]
) -> Starlette:
    endpoint.views[METADATA_PATH] = endpoint.send_metadata
    routes = list(own_routes)
    if not f"{config.resource}/".startswith(f"{config.issuer}/"):
        # Clients of MCP 2025-03-26 read no resource metadata, and look for the issuer's here.
        location = config.issuer + _ISSUER_METADATA_PATH
        routes.insert(0, Route(_ISSUER_METADATA_PATH, lambda _: RedirectResponse(location)))

    def guarded(others: ASGIApp) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await others(scope, receive, send)
            if sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEAD_BYTES:
                why = f"The headers are over {MAX_HEAD_BYTES // 1024} KiB."
                body = {"error": "invalid_request", "error_description": why}
                return await JSONResponse(body, 431, {"Connection": "close"})(scope, receive, send)
            below_mount = scope["path"].removeprefix(scope.get("root_path", ""))
            if view := endpoint.find(scope["path"]) or endpoint.find(below_mount):
                await lifespan.ensure_started()
                await endpoint.serve(view, Exchange(scope, receive, send))
                return None
            return await others(scope, receive, send)

        return app

    methods = ["GET", "POST", "DELETE"]
    cors = Middleware(
        CORSMiddleware, allow_origins=["*"], allow_methods=methods, allow_headers=["*"]
    )
    return Starlette(routes=routes, middleware=[Middleware(guarded), cors], lifespan=lifespan)
