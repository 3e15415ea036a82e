"""Sending a long body no faster than its reader takes it.

A thread is held only while one piece is being made, so a slow reader costs a socket and no more.
"""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

from authsrv.guard.http.asgi import Receive, Send
from authsrv.server.wsgi import close_body

THREADS = 2  # making a piece keeps the interpreter busy, so more would only slow other requests


class Downloads:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "download")

    async def send(self, body: Iterable[bytes], receive: Receive, send: Send) -> None:
        """Raise if a piece fails. That cuts the connection, so the reader sees the failure."""
        pieces, context = iter(body), Context()

        def make_piece() -> bytes | None:
            return context.run(lambda: next(pieces, None))

        hung_up = asyncio.ensure_future(receive())  # the request is read, so nothing else can come
        making = self._threads.submit(make_piece)
        try:
            while (piece := await asyncio.wrap_future(making)) is not None and not hung_up.done():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                making = self._threads.submit(make_piece)
            if piece is None:
                await send({"type": "http.response.body", "body": b""})
        finally:
            hung_up.cancel()
            making.add_done_callback(lambda _: close_body(body))  # not while it is running
