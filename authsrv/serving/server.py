"""Running the front on uvicorn."""

import socket
from itertools import chain
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from authsrv.core import logs
from authsrv.core.errors import Refusal
from authsrv.core.settings import load_settings
from authsrv.services.node import Node
from authsrv.serving.front import WHOLE, Front

MAX_HEAD = 64 * 1024

_TOO_LARGE = "The request's headers are too large."


def _declares_body(header: tuple[bytes, bytes]) -> bool:
    name, value = header
    return name == b"transfer-encoding" or (name == b"content-length" and value != b"0")


class CappedProtocol(HttpToolsProtocol):
    """Refuses what httptools would get wrong.

    It would keep headers and trailers of any size in memory, and would take the body of a request
    that asks for an upgrade for the next request.
    """

    _held = 0
    _fault: str | None = None

    def data_received(self, data: bytes) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > MAX_HEAD and not self.transport.is_closing():
            self.send_400_response(_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if self._held > MAX_HEAD and sum(map(len, chain([self.url], *self.headers))) > MAX_HEAD:
            self._fault = _TOO_LARGE
        elif self.parser.should_upgrade() and any(map(_declares_body, self.headers)):
            self._fault = "Send this request as plain HTTP/1.1, with no Upgrade header."
        if self._fault:
            raise ValueError(self._fault)  # stops the parser, and uvicorn answers 400
        super().on_headers_complete()

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(self._fault or msg)

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._held = 0
        self.scope[WHOLE] = True  # type: ignore[literal-required]
        super().on_message_complete()


UVICORN: dict[str, Any] = {
    "http": f"{__name__}:CappedProtocol",  # by name: a new worker must answer pings as it imports
    "access_log": False,  # query strings hold state and codes
    "log_config": None,
    "proxy_headers": False,  # it would trust loopback; see web.peer
    "server_header": False,
    "lifespan": "on",
    "ws": "none",
    "timeout_keep_alive": 75,  # longer than a proxy's, so that we never close what it is reusing
    "timeout_worker_healthcheck": 30,
    "timeout_graceful_shutdown": 20,
}


def check_port(host: str, port: int) -> None:
    """Refuse in one line, before anything has started."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise Refusal(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None


def create_front() -> Front:
    """What each worker process runs."""
    logs.configure()
    return Front(Node(load_settings()))
