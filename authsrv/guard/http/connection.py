"""A pool of HTTP/1.1 connections: to a gateway's upstream, or from the Python guard to authsrv.

A general client, such as aiohttp, costs about as much CPU for each call as all the rest of the
guard. This one has no cookies, redirects or compression, none of which is wanted here.
"""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast
from urllib.parse import urlsplit

import httptools
from aiohappyeyeballs import start_connection

from authsrv.guard.protocol.addresses import parse_address

_MAX_HEAD_BYTES = 64 * 1024
_BUFFER_BYTES = 64 * 1024  # with more than this unread, the server is made to wait

_CONNECT_SECONDS = 5
_HEAD_START_SECONDS = 0.25  # for each of a name's addresses, before the next is tried (RFC 8305)
_IDLE_SECONDS = 4  # Node and uvicorn close an idle connection after 5
_MOST_IDLE = 128
_END_SECONDS = 0.05  # a stream's end may come just after the event that was awaited


class HttpConnection(asyncio.Protocol):
    """Carries one request at a time. Each of its failures is a `ConnectionError`."""

    _transport: asyncio.Transport

    def __init__(self, on_lost: Callable[[bool], None]) -> None:
        """`on_lost` is told whether the server hung up on a connection that it had agreed to keep.

        It is not called if our side closes one that could have been used again.
        """
        self._on_lost = on_lost
        self._last_chance: asyncio.TimerHandle | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self._headers: dict[bytes, bytes] = {}
        self._unread = bytearray()
        self._head_bytes = self.status = 0
        self._awaited = self._complete = self._keep_alive = False
        self.is_open = True

    async def request(self, message: bytes) -> None:
        """Send a request, and wait for the headers of its reply. Hang up if they do not come."""
        self._head_bytes = self.status = 0
        self._awaited, self._complete = True, False
        self._transport.write(message)
        try:
            while not self.status:
                await self._more()
        except BaseException:
            self.abort()
            raise

    def header(self, name: str) -> str:
        return self._headers.get(name.encode(), b"").decode("latin-1")

    async def read(self) -> bytes:
        while not (self._unread or self._complete):
            await self._more()
        chunk, self._unread = bytes(self._unread), bytearray()
        if len(chunk) > _BUFFER_BYTES and self.is_open:
            self._transport.resume_reading()
        return chunk

    @property
    def is_reusable(self) -> bool:
        return self.is_open and self._ended_cleanly

    @property
    def _ended_cleanly(self) -> bool:
        return self._complete and self._keep_alive and not self._unread

    def finish(self) -> None:
        """Hang up, unless the reply is over or ends in a moment."""
        if not self._keep_alive or self._unread:
            self.abort()
        elif not self._complete:
            self._last_chance = asyncio.get_running_loop().call_later(_END_SECONDS, self.abort)

    def abort(self) -> None:
        self.is_open = False
        self._transport.abort()

    async def _more(self) -> None:
        if not self.is_open:
            raise ConnectionError("the connection was closed")
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # asyncio calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort()
        self._head_bytes += 0 if self.status else len(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.abort()
        elif len(self._unread) > _BUFFER_BYTES and self.is_open:
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self.is_open and self.status and not (framed or error):  # RFC 9112 §6.3, rule 8
            self._complete = True
        hung_up, self.is_open = self.is_open and self._keep_alive, False
        if hung_up or not self._ended_cleanly:
            self._on_lost(hung_up)
        self._wake()

    # httptools calls these.

    def on_message_begin(self) -> None:
        if not self._awaited:  # it would be taken for the reply to the next caller's request
            raise ConnectionError
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are ignored
            self._headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._unread += body

    def on_message_complete(self) -> None:
        if self.status:
            self._awaited, self._complete = False, True
        if self._last_chance:
            self._last_chance.cancel()


class Pool:
    def __init__(self, url: str, on_lost: Callable[[bool], None] = lambda hung_up: None) -> None:
        """`on_lost` is called when no idle connection is left, and told if the server hung up."""
        self._on_lost = on_lost
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host, self._port = str(parts.hostname), parts.port or (443 if self._tls else 80)
        self._is_named = parse_address(self._host) is None
        self._idle: deque[tuple[HttpConnection, float]] = deque()  # with when each expires

    async def request(self, message: bytes) -> HttpConnection:
        """Send a request that is safe to repeat, and wait for its headers. Raise `OSError`."""
        if connection := self._reuse():
            try:
                await connection.request(message)
                return connection
            except ConnectionError:
                pass  # the server closed it just as the request set out
        connection = await self.connect()
        await connection.request(message)
        return connection

    def _reuse(self) -> HttpConnection | None:
        self._close_expired()
        while self._idle:
            if (connection := self._idle.pop()[0]).is_reusable:
                return connection
            connection.abort()
        return None

    def _close_expired(self) -> None:
        while self._idle and self._idle[0][1] < time.monotonic():
            self._idle.popleft()[0].abort()

    def _lost(self, hung_up: bool) -> None:
        if not any(connection.is_open for connection, _ in self._idle):
            self._on_lost(hung_up)

    async def connect(self) -> HttpConnection:
        """Open a new connection, or raise `OSError`."""
        self._close_expired()
        loop = asyncio.get_running_loop()
        to: dict[str, Any] = {"host": self._host, "port": self._port}
        async with asyncio.timeout(_CONNECT_SECONDS):
            if self._is_named:  # the loop would spend all the time on an address that is silent
                found = await loop.getaddrinfo(**to, type=socket.SOCK_STREAM)
                first = await start_connection(found, happy_eyeballs_delay=_HEAD_START_SECONDS)
                to = {"sock": first, "server_hostname": self._host if self._tls else None}
            protocol = partial(HttpConnection, self._lost)
            _, connection = await loop.create_connection(protocol, ssl=self._tls, **to)
        return connection

    def release(self, connection: HttpConnection) -> None:
        """Keep the connection if its reply is read to the end. Otherwise hang up."""
        connection.finish()
        if connection.is_open and len(self._idle) < _MOST_IDLE:
            self._idle.append((connection, time.monotonic() + _IDLE_SECONDS))
        else:
            connection.abort()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].abort()


def encode_request(method: str, target: str, headers: Mapping[str, str], body: bytes) -> bytes:
    """Raise `ValueError` for a value that no header can carry."""
    fields = list(map(": ".join, headers.items()))
    if not "".join(fields).isprintable():
        raise ValueError("a header is not printable")
    fields.append("accept-encoding: identity")  # with none, a server may use any (RFC 9110 §12.5.3)
    if body:
        fields.append(f"content-length: {len(body)}")
    head = "\r\n".join([f"{method} {target} HTTP/1.1", *fields, "\r\n"])
    return head.encode("latin-1", "replace") + body
