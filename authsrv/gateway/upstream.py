"""Reaches the operator's MCP server over HTTP, and tells it who is calling."""

import re
from collections.abc import Callable
from urllib.parse import quote, urlsplit

from authsrv.guard.http.connection import HttpConnection, Pool, encode_request
from authsrv.guard.http.parser import HEADER_VALUE
from authsrv.guard.http.upstream import Delivery, UpstreamReply, failed, was_turned_away
from authsrv.guard.protocol.exact_json import encode

_PASSED_ON = (b"user-agent", b"accept-language", b"traceparent", b"tracestate")
_SIGNS_OF_A_RESTART = (404, 502, 503)  # a session is gone, or a proxy finds no server
_NOT_IN_A_URL = re.compile(r"[^!-~]+")
_NOT_PLAIN = re.compile(r"[^!-$&-~]+")  # the same, and %


class HttpUpstream:
    def __init__(self, url: str, headers: dict[str, str], timeout: float | None) -> None:
        parts = urlsplit(url)
        self.on_change: Callable[[], None] = lambda: None  # the server may have restarted
        self.on_unwatched: Callable[[], None] = lambda: None  # no connection would show a restart
        self._pool = Pool(url, lambda hung_up: self.on_change() if hung_up else self.on_unwatched())
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._target = _NOT_IN_A_URL.sub(_percent_encoded, target)
        self._headers = {"host": parts.netloc} | {k.lower(): v for k, v in headers.items()}
        self.name = f"The upstream {parts.scheme}://{parts.netloc}{parts.path}"
        self.timeout, self.sessionless = timeout, False

    async def aclose(self) -> None:
        self._pool.close()

    async def send(self, delivery: Delivery) -> UpstreamReply:
        try:
            connection = await self._request(self._encoded(delivery), delivery)
        except OSError as error:
            self.on_change()
            raise failed(self, f"cannot be reached: {str(error) or 'it timed out'}") from None
        if delivery.message and connection.status in _SIGNS_OF_A_RESTART:
            self.on_change()
        delivery.reached = not was_turned_away(connection.status, delivery)
        return _Reply(connection, self, self._pool)

    async def _request(self, request: bytes, delivery: Delivery) -> HttpConnection:
        if not delivery.caller.write_id:
            return await self._pool.request(request)
        # A write gets a new connection: if an old one failed, nobody could tell whether it ran.
        connection = await self._pool.connect()
        delivery.reached = True
        await connection.request(request)
        return connection

    def _encoded(self, delivery: Delivery) -> bytes:
        headers, who = {"user-agent": "authsrv", **delivery.headers}, delivery.caller
        for name in _PASSED_ON:
            if (value := delivery.origin.header(name)) and HEADER_VALUE.fullmatch(value):
                headers[name.decode()] = value
        if who.credential != "none":
            headers["authsrv-agent-id"] = _NOT_PLAIN.sub(_percent_encoded, who.agent_id)
            headers["authsrv-user-id"] = _NOT_PLAIN.sub(_percent_encoded, who.user_id)
            headers["authsrv-identity"] = _NOT_PLAIN.sub(_percent_encoded, who.identity)
            headers["authsrv-connection-id"] = who.connection_id
            headers["authsrv-scope"] = " ".join(who.scopes)
        if who.write_id:
            headers["authsrv-write-id"] = who.write_id
        body = encode(delivery.message) if delivery.message else b""
        try:
            return encode_request(delivery.method, self._target, headers | self._headers, body)
        except ValueError:
            raise failed(self, "gave a session id or a version that no header can carry") from None


class _Reply:
    """One use of a connection, which may serve another caller once this is closed."""

    def __init__(self, connection: HttpConnection, upstream: HttpUpstream, pool: Pool) -> None:
        self._connection, self._upstream, self._pool = connection, upstream, pool
        self._closed = False
        self.status = connection.status

    def header(self, name: str) -> str:
        return self._connection.header(name)

    async def read(self) -> bytes:
        try:
            return await self._connection.read()
        except ConnectionError:
            raise failed(self._upstream, "broke off its reply") from None

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._pool.release(self._connection)


def _percent_encoded(found: re.Match[str]) -> str:
    return quote(found[0])
