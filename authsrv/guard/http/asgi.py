"""One client's HTTP request and its response, which is JSON until there is something to stream."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from authsrv.guard.http.shares import Scarce, Seat
from authsrv.guard.http.sse import StreamEvent
from authsrv.guard.policy.calls import MODERN
from authsrv.guard.policy.refusals import Detached, HttpRefusal, Refusal
from authsrv.guard.protocol.exact_json import Json, encode
from authsrv.guard.protocol.write_fields import too_large

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
AsgiApp = Callable[[AsgiMessage, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]
Hold = Callable[[int], None]

MAX_HEAD_BYTES = 64 * 1024
MAX_BODY_BYTES = 4 * 1024 * 1024
BODY_SECONDS = 30
UNREAD_SECONDS = 10  # a client that reads nothing of its reply for this long is dropped
PIECE_BYTES = 64 * 1024
# authsrv's own HTTP server puts these keys in a scope.
BODY_COMPLETE = "authsrv.body_complete"  # all of the request has arrived
STOPPING = "authsrv.stopping"  # the server is shutting down, so a listening stream is to end
WRITE_WHOLE = "authsrv.write_whole"  # a quicker way to send a response that is complete

# A gateway may share its origin with the portal, so no reply may ever be shown as a page.
_ALWAYS = (
    (b"cache-control", b"no-store, no-transform"),
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"sandbox; default-src 'none'"),
)
_CORS = (
    (b"access-control-allow-origin", b"*"),
    (b"access-control-expose-headers", b"WWW-Authenticate, Retry-After, Mcp-Session-Id"),
)
_STREAM = ((b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no"))


async def send_whole(
    scope: AsgiMessage, send: Send, status: int, headers: Headers, body: bytes
) -> None:
    write = scope.pop(WRITE_WHOLE, None)
    if not (write and write(status, headers, body)):
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


def read_body(
    scope: AsgiMessage, receive: Receive, limit: int, seconds: float, hold: Hold | None = None
) -> Awaitable[bytes]:
    """Read a body, telling `hold` its size so far. Raise `Detached` if the client leaves."""
    reading = _read_to_end(receive, limit, hold)
    # A timer adds 5% to an introspection, so skip it if the body has already arrived.
    return reading if BODY_COMPLETE in scope else _in_time(reading, seconds)


async def _read_to_end(receive: Receive, limit: int, hold: Hold | None) -> bytes:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > limit:
            raise HttpRefusal(too_large(limit), status=413)
        if hold:
            hold(len(body))
        if not message.get("more_body"):
            return bytes(body)
    raise Detached


async def _in_time(reading: Awaitable[bytes], seconds: float) -> bytes:
    try:
        async with asyncio.timeout(seconds):
            return await reading
    except TimeoutError:
        raise HttpRefusal("The request took too long to arrive. Try again.", status=408) from None


def number_in(header: str, otherwise: int = 0) -> int:
    return int(header) if header.isdecimal() and len(header) < 20 else otherwise


class Exchange:
    def __init__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self._headers: dict[bytes, bytes] = dict(pairs := scope["headers"])
        if len(self._headers) < len(pairs):
            values = defaultdict(list)
            for name, value in pairs:
                values[name].append(value)
            self._headers = {name: b",".join(each) for name, each in values.items()}
        self.peer = str((scope.get("client") or [""])[0])  # the other end of the socket
        self.version = self.header(b"mcp-protocol-version")
        self.declared_bytes = number_in(self.header(b"content-length"))
        self._accept = self._headers.get(b"accept", b"").lower()
        self.reply_headers = [*_ALWAYS, *_CORS] if b"origin" in self._headers else [*_ALWAYS]
        self.id: str | int | None = None  # of the JSON-RPC request
        self.plain = False  # the client is no MCP client, and gets a result with no envelope
        self.last_event_id: str | None = None  # for the event that carries the result
        self.refusal: Refusal | None = None  # for the host's log
        self.status = 0  # until the response has started
        self.streaming = self.ended = False
        self.seat = Seat()
        self._dropped = self._in_mid_message = False

    def header(self, name: bytes) -> str:
        """Return a header's values joined by commas, or an empty string."""
        return self._headers[name].decode("latin-1").strip() if name in self._headers else ""

    @property
    def takes_stream(self) -> bool:
        return b"text/event-stream" in self._accept and not self.plain

    def body(self, limit: int) -> Awaitable[bytes]:
        def hold(size: int) -> None:
            self.seat.hold_bytes(Scarce.REQUEST_BYTES, max(size, min(self.declared_bytes, limit)))

        return read_body(self.scope, self._receive, limit, BODY_SECONDS, hold)

    async def hangs_up_within(self, seconds: float) -> bool:
        if self._dropped:
            return True
        try:
            async with asyncio.timeout(seconds):
                while (await self._receive())["type"] != "http.disconnect":
                    pass
        except TimeoutError:
            return False
        return True

    # These three encode at once, so that a slow client keeps only the bytes in memory.

    def send_result(self, result: Json) -> Awaitable[None]:
        if self.plain:
            return self.send_json(200, result)
        if self.version >= MODERN:
            result.setdefault("resultType", "complete")
        return self._answer(200, encode({"jsonrpc": "2.0", "id": self.id, "result": result}))

    def send_error(self, error: Json, status: int = 200) -> Awaitable[None]:
        return self._answer(status, encode({"jsonrpc": "2.0", "id": self.id, "error": error}))

    def send_json(self, status: int, value: object = None) -> Awaitable[None]:
        """Send the whole response, unless one has begun."""
        return self._send_json(status, b"" if value is None else encode(value))

    async def open_stream(self) -> None:
        if not self.status:
            self.status, self.streaming, headers = 200, True, [*self.reply_headers, *_STREAM]
            await self._write({"type": "http.response.start", "status": 200, "headers": headers})

    async def send_event(self, event: StreamEvent) -> None:
        await self.open_stream()
        if not (self.ended or self._in_mid_message):
            await self._write_body(event.encode(), more=True)

    async def end(self, body: bytes = b"") -> None:
        if not self.ended:
            self.ended = True
            self._dropped |= self._in_mid_message  # nothing can follow half of an event
            await self._write_body(body, more=False)

    async def _answer(self, status: int, response: bytes) -> None:
        takes_json = b"application/json" in self._accept or b"*/*" in self._accept
        if self.streaming or (status == 200 and not takes_json and self.takes_stream):
            await self.open_stream()
            response = StreamEvent(response, self.last_event_id).encode()
            await self.end(response)
        else:
            await self._send_json(status, response)

    async def _send_json(self, status: int, body: bytes) -> None:
        if self.status:
            return
        kind = [(b"content-type", b"application/json")] if body else []
        headers = [*self.reply_headers, *kind, (b"content-length", b"%d" % len(body))]
        self.status, self.ended = status, True
        if len(body) <= PIECE_BYTES:
            await send_whole(self.scope, self._write, status, headers, body)
        else:
            await self._write({"type": "http.response.start", "status": status, "headers": headers})
            await self._write_body(body, more=False)

    async def _write_body(self, body: bytes, *, more: bool) -> None:
        """Send in pieces. The HTTP server would take it all at once, and keep it uncounted."""
        start = 0
        while len(body) - start > PIECE_BYTES:
            self._in_mid_message, piece = True, body[start : start + PIECE_BYTES]
            await self._write({"type": "http.response.body", "body": piece, "more_body": True})
            start += PIECE_BYTES
        await self._write({"type": "http.response.body", "body": body[start:], "more_body": more})
        if start:
            self._in_mid_message = False

    async def _write(self, message: AsgiMessage) -> None:
        if not self._dropped:
            try:
                async with asyncio.timeout(UNREAD_SECONDS):
                    await self._send(message)
            except OSError:  # the time ran out, or the server says that the client has left
                self._dropped = True
