"""Batch introspection's database reads: all requests that are waiting share one query."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from authsrv.core.database import STATEMENT_TIMEOUT, open_engine
from authsrv.domain.connections.introspection import Found, Query, look_up
from authsrv.web.errors import as_refusal

MAX_BATCH = 256
DATABASE_SECONDS = 2


class Lookups:
    """A lookup never joins a query that has started, so it sees every revocation before it."""

    def __init__(self, database_url: str) -> None:
        self._engine = open_engine(
            database_url, isolation_level="AUTOCOMMIT", pool_size=1, pool_pre_ping=False
        )
        self._thread = ThreadPoolExecutor(1, "lookups", STATEMENT_TIMEOUT.set, (DATABASE_SECONDS,))
        self._on_loop = self._engine.name == "sqlite"  # SQLite reads never wait for a writer
        self._reading = threading.Lock()  # closing SQLite under a query would crash the process
        self._connection: Connection | None = None  # kept between queries
        self._waiting: list[tuple[Query, asyncio.Future[Found]]] = []
        self._draining: asyncio.Task[None] | None = None

    def find(self, query: Query) -> asyncio.Future[Found]:
        loop = asyncio.get_running_loop()
        found: asyncio.Future[Found] = loop.create_future()
        self._waiting.append((query, found))
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        return found

    def close(self) -> None:
        with self._reading:
            self._on_loop = False
        self._thread.shutdown()
        self._disconnect()
        self._engine.dispose()

    async def _drain(self) -> None:
        while self._waiting:
            # A query costs as much as ten of its rows, so give the loop a turn to send the last
            # replies, one to read the requests that have come, and one to bring them here.
            for _ in range(3):
                await asyncio.sleep(0)
            batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
            try:
                results = await self._run_batch([query for query, _ in batch])
            except Exception as error:
                # Fail the lookups that arrived meanwhile too, so none waits for two timeouts.
                batch, self._waiting = batch + self._waiting, []
                refusal = as_refusal(error)
                for _, found in batch:
                    if not found.done():
                        found.set_exception(refusal)
            else:
                for (_, found), result in zip(batch, results, strict=True):
                    if not found.done():
                        found.set_result(result)
        self._draining = None

    async def _run_batch(self, queries: list[Query]) -> list[Found]:
        with self._reading:
            if self._on_loop:
                return self._read(queries)
        return await asyncio.wrap_future(self._thread.submit(self._read, queries))

    def _read(self, queries: list[Query], *, retry: bool = True) -> list[Found]:
        try:
            self._connection = self._connection or self._engine.connect()
            return look_up(self._connection, queries)
        except DBAPIError as error:
            self._disconnect()
            if retry and error.connection_invalidated:  # the idle connection was dropped
                return self._read(queries, retry=False)
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
