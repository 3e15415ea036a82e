"""How uvicorn speaks HTTP for the front, and the sockets that it needs. `workers.py` runs it."""

import asyncio
import socket
import sys
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from authsrv.core.errors import RequestError
from authsrv.guard.http import asgi
from authsrv.guard.http.asgi import BODY_COMPLETE, MAX_HEAD_BYTES, STOPPING, WRITE_WHOLE, Headers

_MOST_FILES = 65_536
MAX_PIPELINED = 32  # requests that one connection may send ahead of their replies
LINGER_SECONDS = 2  # longer than `keepalive_timeout` in deploy/nginx.conf

_TOO_LARGE = "The request's headers are too large."
_INVALID = "The request is not valid HTTP."


class CappedProtocol(HttpToolsProtocol):
    """Limit the size of headers, drop a client that does not read, and ignore offers to upgrade.

    httptools keeps headers and trailers of any size in memory. It also stops before the body of a
    request that offers an upgrade, as Java's client does, although we may ignore the offer
    (RFC 9110 §7.8). Such a request is parsed again without its Upgrade header.
    """

    _buffered = 0
    _stopping = False
    _head_without_upgrade = b""
    _drop: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop = self.loop.call_later(asgi.UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._drop:
            self._drop.cancel()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Without this option, the kernel keeps megabytes for each client that does not read.
        with suppress(AttributeError, OSError):
            low_water = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * asgi.PIECE_BYTES
            transport.get_extra_info("socket").setsockopt(*low_water)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._buffered += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response(_TOO_LARGE if self._head_is_too_large() else _INVALID)
        if self._buffered > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(_TOO_LARGE)

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as stopped:
                data = self._head_without_upgrade + data[stopped.args[0] :]
                self._head_without_upgrade = b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's

    def _head_is_too_large(self) -> bool:
        if self._buffered <= MAX_HEAD_BYTES:
            return False
        return sum(map(len, chain([self.url], *self.headers))) > MAX_HEAD_BYTES

    def on_headers_complete(self) -> None:
        if self._head_is_too_large() or len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError  # stops the parser
        if self._stopping:
            self.scope[STOPPING] = True  # type: ignore[literal-required]
        if not self.parser.should_upgrade():
            return super().on_headers_complete()
        method, version = self.parser.get_method(), self.parser.get_http_version()
        kept = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):  # CONNECT, which would stop the parser every time
            raise ValueError
        line = b"%s %s HTTP/%s\r\n" % (method, self.url, version.encode())
        self._head_without_upgrade = b"".join([line, *kept, b"\r\n"])
        return None

    def shutdown(self) -> None:
        """At a stop, keep an idle connection open for a moment, and answer one more request on it.

        A proxy may be sending a write on it just then. If we hung up, the proxy could not tell
        whether the write had run, so it would fail the call.
        """
        self._stopping, self.timeout_keep_alive = True, LINGER_SECONDS
        self.retire(within=LINGER_SECONDS)  # the next response says `Connection: close`
        if self.cycle and not self.cycle.response_complete:
            self.cycle.scope[STOPPING] = True  # type: ignore[literal-required]
        else:
            self._unset_keepalive_if_required()
            close = self.timeout_keep_alive_handler
            self.timeout_keep_alive_task = self.loop.call_later(LINGER_SECONDS, close)

    def on_body(self, body: bytes) -> None:
        self._buffered = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
        self._buffered = 0
        self.scope[BODY_COMPLETE] = True  # type: ignore[literal-required]
        if self.scope["method"] == "POST":
            write = partial(_write_whole, self.cycle)
            self.scope[WRITE_WHOLE] = write  # type: ignore[literal-required]
        super().on_message_complete()


def _write_whole(cycle: RequestResponseCycle, status: int, headers: Headers, body: bytes) -> bool:
    """Write a response in one packet, where uvicorn would take two. Return whether it was written.

    Anything unusual is left to uvicorn, such as a header with a line break, which it refuses.
    """
    lines = list(map(b": ".join, (*cycle.default_headers, *headers)))
    if (
        cycle.flow.write_paused
        or cycle.disconnected
        or not cycle.keep_alive
        or cycle.response_started
        or cycle.waiting_for_100_continue
        or (b"content-length", b"%d" % len(body)) not in headers
        or (b"connection", b"close") in headers
        or not b"".join(lines).decode("latin-1").isprintable()
    ):
        return False
    cycle.transport.write(b"%s%s\r\n\r\n%s" % (STATUS_LINE[status], b"\r\n".join(lines), body))
    cycle.response_started = cycle.response_complete = True
    cycle.message_event.set()
    cycle.on_response()
    return True


UVICORN: dict[str, Any] = {
    "http": CappedProtocol,
    # Lookups watch a socket, which the default loop on Windows cannot do.
    "loop": "asyncio:SelectorEventLoop" if sys.platform == "win32" else "auto",
    "access_log": False,  # query strings hold state and codes
    "log_config": None,
    "proxy_headers": False,  # it would trust loopback; see web.context
    "server_header": False,
    "lifespan": "on",
    "ws": "none",
    "timeout_keep_alive": 75,  # longer than a proxy's, so that we never close what it is reusing
    "timeout_worker_healthcheck": 30,
    "timeout_graceful_shutdown": 20,
}


def check_port(host: str, port: int) -> None:
    """Refuse with a one-line message if the port cannot be bound, before any worker starts."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        advice = "Choose another --port, or check the host."
        raise RequestError(f"Cannot listen on {host}:{port}: {error.strerror}. {advice}") from None


def raise_file_limit() -> int:
    """Allow this process as many open files as it may have, and return that. 1,024 is usual."""
    if sys.platform == "win32":
        return _MOST_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _MOST_FILES, hard, 10_240:  # macOS refuses more than the last
        if 0 <= soft < wanted <= _MOST_FILES:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft if 0 <= soft < _MOST_FILES else _MOST_FILES
