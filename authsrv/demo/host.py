"""authsrv and the paper-trading server on one port, so that one tunnel reaches both.

The demo has its own settings, data folder and resource, and shares none with a real deployment.
"""

import asyncio
import logging
import socket
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from authsrv.core import logs
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.core.settings import Settings, load_settings
from authsrv.demo import tour
from authsrv.demo.server import create_app, server_url, serves
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.operator.servers import enable_onboarding
from authsrv.domain.resources import resources
from authsrv.domain.resources.models import Confirm
from authsrv.guard import Config
from authsrv.guard.protocol.urls import origin, split_secure_url
from authsrv.server.front import Front
from authsrv.server.http import UVICORN, check_port

FOLDER = "authsrv-demo"
NAME = "Paper trading"
ONBOARDED_DAILY_USD = Decimal(10_000)
_IGNORED: dict[str, Any] = {
    "database_url": None,
    "secret_key": None,
    "metrics_token": None,
    "agents_url": None,
    "agents_token": None,
    "agent_registry": None,
    "allow_signup": True,
    "allow_agent_creation": True,
}


def run(port: int, public_url: str | None, *, with_tour: bool) -> None:
    settings = demo_settings(port, public_url)
    check_port("127.0.0.1", port)
    listener = socket.create_server(("127.0.0.1", port))  # the guard calls it as it starts
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener, sole_use(settings), suppress(KeyboardInterrupt):
        logs.configure(logging.WARNING)  # a printed sign-in code must be easy to see
        node = Node(settings, demo=True)
        client_id, client_secret = register(node)
        config = Config(
            issuer=settings.issuer,
            resource=server_url(settings.issuer),
            client_id=client_id,
            client_secret=client_secret,
            internal_url=f"http://127.0.0.1:{port}",
        )
        _DemoServer(Front(node), create_app(config), port, with_tour).run([listener])


def _to_localhost(node: Node, scope: Scope) -> Response | None:
    """Send a browser that opens a page at 127.0.0.1 to where its cookies and passkeys are."""
    request = HTTPConnection(scope)
    opens_page = (
        scope.get("method") == "GET" and request.headers.get("Sec-Fetch-Mode") == "navigate"
    )
    by_address = request.headers.get("Host", "").partition(":")[0] == "127.0.0.1"
    if not (opens_page and by_address and node.settings.issuer.startswith("http://localhost")):
        return None
    target = scope["raw_path"] + b"?" + scope["query_string"]
    return RedirectResponse(node.url("/" + target.decode("latin-1").lstrip("/").rstrip("?")))


class _DemoServer(uvicorn.Server):
    def __init__(self, front: Front, tools: Starlette, port: int, with_tour: bool) -> None:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            for_tools = scope["type"] == "lifespan" or serves(scope["path"])
            handler = tools if for_tools else _to_localhost(front.node, scope) or front
            await handler(scope, receive, send)

        super().__init__(uvicorn.Config(app, port=port, **UVICORN))
        self._front, self._with_tour = front, with_tour

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._front.start()
        await super().startup(sockets)
        if self._with_tour:
            threading.Thread(target=self._tour, name="tour", daemon=True).start()
        else:
            tour.banner(self._front.node, self.config.port)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        tour.console.quiet = True  # or a tour would report that its server has gone
        await super().shutdown(sockets)
        await self._front.stop()

    def _tour(self) -> None:
        asyncio.run(tour.take_tour(self._front.node))
        tour.banner(self._front.node, self.config.port)


def demo_settings(port: int, public_url: str | None) -> Settings:
    # The pages are on localhost, because browsers refuse passkeys on an IP address.
    issuer = f"http://localhost:{port}" if public_url is None else _origin_of(public_url)
    settings = load_settings(issuer=issuer, **_IGNORED)
    parent = settings.data_dir if "data_dir" in settings.model_fields_set else Path()
    return settings.model_copy(update={"data_dir": parent.expanduser() / FOLDER})


def _origin_of(pasted: str) -> str:
    url = pasted.strip()
    try:
        parts = split_secure_url(url if "://" in url else f"https://{url}")
    except ValueError as error:
        raise RequestError(f"--public-url {error}.") from None
    if parts.path.strip("/") not in ("", "mcp") or parts.query:
        raise RequestError(f"--public-url must have no path or query, such as {origin(parts)}")
    return origin(parts)


@contextmanager
def sole_use(settings: Settings) -> Iterator[None]:
    """Lock the data folder. A second demo would take the resource away from the first."""
    settings.resolve_secret_key()  # makes the folder
    # SQLite's lock works on every system, and goes with the process however that ends.
    with closing(sqlite3.connect(settings.data_dir / "lock", timeout=0)) as lock:
        try:
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            raise RequestError(
                f"Another demo is using {settings.data_dir}. Stop it first."
            ) from None
        yield


def register(node: Node) -> tuple[str, str]:
    """Register the MCP server, commit, and return its client id and a new secret.

    One resource follows the demo from address to address, so its connections are kept and an app
    that names no resource can mean only this one.
    """
    url = server_url(node.settings.issuer)
    with node.session.begin() as db:
        resource = next((one for one in resources.all_resources(db) if one.name == NAME), None)
        if resource is None:
            resource, _ = resources.add_resource(db, url, node.clock(), name=NAME)
            limits = Limits(Confirm.NEVER, daily=ONBOARDED_DAILY_USD)
            enable_onboarding(db, url, "mcp:trade", limits, node.clock())
            # The guard declares its write tools a moment after the port opens. Until then, an empty
            # list already tells the consent page that this server confirms its writes.
            resource.write_tools = []
        resource.url = url
        return resource.id, resources.rotate_secret(resource)
