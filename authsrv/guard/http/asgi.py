"""One client's HTTP request and its response, which is JSON until there is something to stream."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import nullcontext, suppress
from typing import Any

from authsrv.guard.exact_json import Json, encode
from authsrv.guard.http.sse import StreamEvent
from authsrv.guard.messages import MODERN
from authsrv.guard.refusals import Detached, HttpRefusal

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
AsgiApp = Callable[[AsgiMessage, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

BODY_SECONDS = 30
# authsrv's own HTTP server puts these keys in a scope.
BODY_COMPLETE = "authsrv.body_complete"  # all of the request has arrived
STOPPING = "authsrv.stopping"  # the server is shutting down, so a listening stream is to end
WRITE_WHOLE = "authsrv.write_whole"  # a quicker way to send a response that is complete

_NO_TIMER = nullcontext()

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
        self.reply_headers = [*_ALWAYS, *_CORS] if b"origin" in self._headers else [*_ALWAYS]
        self.id: str | int | None = None  # of the JSON-RPC request
        self.plain = False  # the client is no MCP client, and gets a result with no envelope
        self.last_event_id: str | None = None  # for the event that carries the result
        self.status = 0  # until the response has started
        self.streaming = self.ended = False

    def header(self, name: bytes) -> str:
        """Return a header's values joined by commas, or an empty string."""
        return value.decode("latin-1").strip() if (value := self._headers.get(name)) else ""

    @property
    def takes_stream(self) -> bool:
        accept = self._headers.get(b"accept", b"").lower()
        return b"text/event-stream" in accept and not self.plain

    async def body(self, limit: int) -> bytes:
        size, parts = 0, []
        try:
            async with _NO_TIMER if BODY_COMPLETE in self.scope else asyncio.timeout(BODY_SECONDS):
                while (message := await self._receive())["type"] == "http.request":
                    parts.append(message.get("body", b""))
                    if (size := size + len(parts[-1])) > limit:
                        raise HttpRefusal(f"The body is over {limit // 1024} KiB.", status=413)
                    if not message.get("more_body"):
                        return b"".join(parts)
        except TimeoutError:
            raise HttpRefusal("The request took too long to arrive.", status=408) from None
        raise Detached

    async def hangs_up_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                while (await self._receive())["type"] != "http.disconnect":
                    pass
        except TimeoutError:
            return False
        return True

    async def send_result(self, result: Json) -> None:
        if self.plain:
            return await self.send_json(200, result)
        if self.version >= MODERN:
            result.setdefault("resultType", "complete")
        return await self._answer(200, {"jsonrpc": "2.0", "id": self.id, "result": result})

    async def send_error(self, error: Json, status: int = 200) -> None:
        await self._answer(status, {"jsonrpc": "2.0", "id": self.id, "error": error})

    async def send_json(self, status: int, value: object = None) -> None:
        """Send the whole response, unless one has begun."""
        if not self.status:
            body = b"" if value is None else encode(value)
            kind = [(b"content-type", b"application/json")] if body else []
            headers = [*self.reply_headers, *kind, (b"content-length", b"%d" % len(body))]
            self.status, self.ended = status, True
            await send_whole(self.scope, self._write, status, headers, body)

    async def open_stream(self) -> None:
        if not self.status:
            self.status, self.streaming, headers = 200, True, [*self.reply_headers, *_STREAM]
            await self._write({"type": "http.response.start", "status": 200, "headers": headers})

    async def send_event(self, event: StreamEvent) -> None:
        await self.open_stream()
        if not self.ended:
            await self._write(
                {"type": "http.response.body", "body": event.encode(), "more_body": True}
            )

    async def end(self, body: bytes = b"") -> None:
        if not self.ended:
            self.ended = True
            await self._write({"type": "http.response.body", "body": body})

    async def _answer(self, status: int, response: Json) -> None:
        accept = self._headers.get(b"accept", b"").lower()
        takes_json = b"application/json" in accept or b"*/*" in accept
        if self.streaming or (status == 200 and not takes_json and self.takes_stream):
            await self.open_stream()
            await self.end(StreamEvent(encode(response), self.last_event_id).encode())
        else:
            await self.send_json(status, response)

    async def _write(self, message: AsgiMessage) -> None:
        with suppress(OSError):  # some servers raise this once the client has left
            await self._send(message)
