"""Reaches the operator's MCP server over HTTP, and tells it who is calling."""

import asyncio
import ssl
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from urllib.parse import quote, urlsplit

from authsrv.gateway.connection import UpstreamConnection
from authsrv.guard.exact_json import encode
from authsrv.guard.http.upstream import Delivery, UpstreamReply, failed
from authsrv.guard.refusals import RateLimited

CONNECT_SECONDS = 5
MOST_OPEN_EACH = 256  # requests and streams at once, for one connection of an app or a key

_IDLE_SECONDS = 4  # Node and uvicorn close an idle connection after 5
_MOST_IDLE = 128
_PASSED_ON = (b"user-agent", b"accept-language", b"traceparent", b"tracestate")
_UNESCAPED = bytes(range(0x21, 0x7F)).decode()


class HttpUpstream:
    def __init__(self, url: str, headers: dict[str, str], timeout: float | None) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._host, self._port = parts.hostname, parts.port or (443 if self._tls else 80)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._target = quote(target, safe=_UNESCAPED)
        self._headers = {"host": parts.netloc} | {k.lower(): v for k, v in headers.items()}
        self._idle: deque[tuple[UpstreamConnection, float]] = deque()  # with when each expires
        self.name = f"The upstream {parts.scheme}://{parts.netloc}{parts.path}"
        self.timeout, self.sessionless = timeout, False
        self.most_open = 256  # requests and streams at once; the server sets its share of sockets
        self._open = 0
        self._open_by: Counter[str] = Counter()  # by holder, which is empty with no credential

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            while self._idle:
                self._idle.pop()[0].abort()

    async def send(self, delivery: Delivery) -> UpstreamReply:
        request, holder = self._encoded(delivery), delivery.caller.holder
        theirs = self._open_by[holder]
        if self._open >= self.most_open or (not holder and theirs * 4 >= self.most_open):
            raise failed(self, f"has too many open requests: {self._open}")
        if holder and theirs >= MOST_OPEN_EACH:
            raise RateLimited(f"This connection already has {theirs} requests and streams open.")
        self._open += 1
        self._open_by[holder] += 1
        connection = None
        try:
            # A write gets a new connection: if an old one failed, nobody could tell whether it ran.
            connection = (not delivery.caller.write_id and self._reuse()) or await self._connect()
            delivery.reached = True
            await connection.request(request)
        except BaseException as error:
            self._release(connection, holder)
            if isinstance(error, ConnectionError):
                raise failed(self, "gave no HTTP reply") from None
            raise
        return _Reply(connection, self, partial(self._release, connection, holder))

    def _release(self, connection: UpstreamConnection | None, holder: str) -> None:
        self._open -= 1
        self._open_by[holder] -= 1
        if not self._open_by[holder]:
            del self._open_by[holder]
        if connection and connection.is_reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append((connection, time.monotonic() + _IDLE_SECONDS))
        elif connection:
            connection.abort()

    def _reuse(self) -> UpstreamConnection | None:
        while self._idle and self._idle[0][1] < time.monotonic():
            self._idle.popleft()[0].abort()
        while self._idle:
            if (connection := self._idle.pop()[0]).is_open:
                return connection
        return None

    async def _connect(self) -> UpstreamConnection:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    UpstreamConnection, str(self._host), self._port, ssl=self._tls
                )
        except OSError as error:
            raise failed(self, f"cannot be reached: {str(error) or 'it timed out'}") from None
        return connection

    def _encoded(self, delivery: Delivery) -> bytes:
        headers, who, body = dict(delivery.headers), delivery.caller, b""
        for name in _PASSED_ON:
            if (value := delivery.origin.header(name)) and value.isascii() and value.isprintable():
                headers[name.decode()] = value
        if who.connection_id:
            headers["authsrv-agent-id"] = _escaped(who.agent_id)
            headers["authsrv-user-id"] = who.user_id
            headers["authsrv-identity"] = _escaped(who.identity)
            headers["authsrv-connection-id"] = who.connection_id
            headers["authsrv-scope"] = " ".join(who.scopes)
        if who.write_id:
            headers["authsrv-write-id"] = who.write_id
        if delivery.message:
            headers["content-length"] = str(len(body := encode(delivery.message)))
        fields = [f"{name}: {value}" for name, value in (headers | self._headers).items()]
        if not "".join(fields).isprintable():
            raise failed(self, "gave a session id or a version that no header can carry")
        head = "\r\n".join([f"{delivery.method} {self._target} HTTP/1.1", *fields, "\r\n"])
        return head.encode("latin-1", "replace") + body


class _Reply:
    """One use of a connection, which may serve another caller once this is closed."""

    def __init__(
        self, connection: UpstreamConnection, upstream: HttpUpstream, release: Callable[[], None]
    ) -> None:
        self._connection, self._upstream = connection, upstream
        self._release: Callable[[], None] | None = release
        self.status = connection.status

    def header(self, name: str) -> str:
        return self._connection.header(name)

    async def read(self) -> bytes:
        try:
            return await self._connection.read()
        except ConnectionError:
            raise failed(self._upstream, "broke off its reply") from None

    def close(self) -> None:
        if release := self._release:
            self._release = None
            release()


@lru_cache(4096)
def _escaped(text: str) -> str:
    """Percent-encode `%`, spaces, and whatever is not ASCII."""
    return quote(text, safe=_UNESCAPED.replace("%", ""))
