"""Running Flask on threads, for a request that the front has read in full.

General bridges to WSGI such as a2wsgi stream, so each request crosses between threads several
times. Most of our bodies are small, and buffering them lets a request cross once. Only a download,
which states no length, is handed back to be read piece by piece.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from functools import partial
from io import BytesIO
from typing import Any
from wsgiref.types import WSGIApplication, WSGIEnvironment

from authsrv.core.errors import Unavailable
from authsrv.guard.http.asgi import Receive, Send
from authsrv.guard.http.shares import Seat

THREADS = 96  # enough that several outside services can hang at once, each in its bulkhead
MAX_IN_FLASK = 4 * THREADS  # past this, a caller would give up before its turn came
SHARE = 0.25  # of the worker's time, for as long as tool calls are queueing
MAX_DELAY = 0.25  # seconds that a request may be held back for them
DOWNLOAD_THREADS = 2  # a download keeps the interpreter busy, so more would only slow the rest

_POLL_SECONDS = 0.002

Reply = tuple[int, list[tuple[str, str]], bytes | Iterable[bytes]]


class FlaskPool:
    """Flask's threads, which give way to tool calls when the worker cannot keep up with both.

    Python runs one thread at a time, and the event loop must queue for its turn after each read of
    a socket. So even one thread that is rendering pages slows it several times over.
    """

    def __init__(self, app: WSGIApplication, busy_until: Callable[[], float]) -> None:
        """`busy_until()` gives the monotonic time until which tool calls count as queueing."""
        self._app, self._busy_until = app, busy_until
        self._threads = ThreadPoolExecutor(THREADS, "flask")
        self._downloads = ThreadPoolExecutor(DOWNLOAD_THREADS, "download")
        self._requests = self._held = 0
        self._over_share_until = 0.0

    async def call(
        self, scope: Mapping[str, Any], body: bytes, extra: WSGIEnvironment, seat: Seat
    ) -> Reply:
        respond = partial(call_wsgi, self._app, scope, body, extra)
        async with seat.thread():
            if self._requests >= MAX_IN_FLASK:
                raise Unavailable("The service is busy. Try again in a moment.")
            self._requests += 1
            try:
                started = await self._wait_for_turn()
                running = self._threads.submit(Context().run, seat.charge, respond)
                reply = await asyncio.wrap_future(running)
            finally:
                self._requests -= 1
        repaid_at = max(self._over_share_until, started) + seat.last_charge / SHARE
        self._over_share_until = min(repaid_at, time.monotonic() + MAX_DELAY)
        return reply

    async def _wait_for_turn(self) -> float:
        """Wait while Flask is over its share and tool calls need the time. Return the time."""
        now = time.monotonic()
        latest = now + MAX_DELAY
        self._held += 1
        try:
            while now < min(self._over_share_until, latest) and self._calls_are_queueing(now):
                await asyncio.sleep(_POLL_SECONDS)
                now = time.monotonic()
        finally:
            self._held -= 1
        return now

    def _calls_are_queueing(self, now: float) -> bool:
        # While a thread runs, tool calls are late because of it, not because they have stopped.
        slack = MAX_DELAY if self._requests > self._held else 0
        return now < self._busy_until() + slack

    async def download(
        self, body: Iterable[bytes], receive: Receive, send: Send, seat: Seat
    ) -> None:
        """Send a long body as its reader takes it, holding a thread only while making a piece.

        If a piece fails, this raises. That cuts the connection, so the reader sees the failure.
        """
        pieces, context = iter(body), Context()

        def make_piece() -> bytes | None:
            return seat.charge(lambda: context.run(lambda: next(pieces, None)))

        hung_up = asyncio.ensure_future(receive())  # the request is read, so nothing else can come
        making: Future[bytes | None] = Future()
        making.set_result(b"")
        try:
            while not hung_up.done():
                async with seat.thread():
                    piece = await asyncio.wrap_future(making := self._downloads.submit(make_piece))
                more = piece is not None
                await send({"type": "http.response.body", "body": piece or b"", "more_body": more})
                if not more:
                    break
        finally:
            hung_up.cancel()
            making.add_done_callback(lambda _: close_body(body))  # not while it is running


def call_wsgi(
    app: WSGIApplication, scope: Mapping[str, Any], body: bytes, extra: WSGIEnvironment
) -> Reply:
    """Return the status, the headers and the body. Call `close_body` on one that is not bytes."""
    code, fields, output = 500, [], BytesIO()

    def start_response(
        status: str, headers: list[tuple[str, str]], _error: object = None
    ) -> Callable[[bytes], int]:
        nonlocal code, fields
        code, fields = int(status[:3]), headers
        return output.write

    chunks = app(_environ(scope, body) | extra, start_response)
    if code == 200 and all(name.lower() != "content-length" for name, _ in fields):
        return code, fields, chunks
    try:
        output.writelines(chunks)
    finally:
        close_body(chunks)
    return code, fields, output.getvalue()


def close_body(chunks: Iterable[bytes]) -> None:
    if hasattr(chunks, "close"):
        chunks.close()


def _environ(scope: Mapping[str, Any], body: bytes) -> WSGIEnvironment:
    headers: dict[str, str] = {}
    for name, value in scope["headers"]:
        # WSGI would read X_Forwarded_For, which a proxy may pass on, as X-Forwarded-For.
        if b"_" in name or name in (b"content-length", b"transfer-encoding"):
            continue
        key = name.decode("latin-1").upper().replace("-", "_")
        key, text = key if key == "CONTENT_TYPE" else f"HTTP_{key}", value.decode("latin-1")
        separator = "; " if name == b"cookie" else ","
        headers[key] = headers[key] + separator + text if key in headers else text
    host, port = scope.get("server") or ("localhost", 80)
    return headers | {
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": "",
        "PATH_INFO": scope["path"].encode().decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "CONTENT_LENGTH": str(len(body)),
        "SERVER_NAME": host,
        "SERVER_PORT": str(port or 0),
        "SERVER_PROTOCOL": f"HTTP/{scope['http_version']}",
        "REMOTE_ADDR": scope["client"][0] if scope.get("client") else "",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope.get("scheme", "http"),
        "wsgi.input": BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
