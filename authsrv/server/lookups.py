"""Database reads for the event loop: all the requests that are waiting share one query."""

import asyncio
import sqlite3
import time
from collections.abc import Collection, Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, Generic

import sqlalchemy as sa

from authsrv.core.db.backup import refuse_if_restored
from authsrv.core.db.engine import open_engine, statement_timeout
from authsrv.core.db.keyed_query import KeyedQuery, RowT
from authsrv.web.errors import as_refusal

if TYPE_CHECKING:
    from authsrv.core.db.postgres import PostgresReader

MAX_BATCH = 256
LOOKUP_SECONDS = 2

_LONG_QUEUE = 5
_SECONDS_EACH = 0.0005  # ample for answering one caller and reading its next request


class Lookups(Generic[RowT]):
    """A lookup never joins a query that has started, so it sees every revocation before it."""

    def __init__(self, query: KeyedQuery[RowT], database_url: str) -> None:
        self._query = query
        self._engine = open_engine(database_url, pool_size=1, pool_pre_ping=False)
        self._reader: _SqliteReader | PostgresReader | None = None
        self._waiting: list[tuple[Any, asyncio.Future[RowT | None]]] = []
        self._draining: asyncio.Task[None] | None = None
        self._has_several_callers = False
        self.busy_until = 0.0  # if lookups keep queueing, the next batch is due by then

    def find(self, key: Any) -> asyncio.Future[RowT | None]:
        loop = asyncio.get_running_loop()
        found: asyncio.Future[RowT | None] = loop.create_future()
        self._waiting.append((key, found))
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        return found

    async def aclose(self) -> None:
        if self._draining:
            await self._draining
        await self._disconnect()

    async def _drain(self) -> None:
        while self._waiting:
            # A query costs as much as several of its rows, so give the loop a few turns to send the
            # last replies, read the requests that have come, and bring them here.
            for _ in range(6 if self._has_several_callers else 0):
                await asyncio.sleep(0)
            batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
            self._has_several_callers = len(batch) > 1
            try:
                rows = await self._read({key for key, _ in batch})
            except Exception as error:
                await self._disconnect()
                # Fail the lookups that arrived meanwhile too, so none waits for two timeouts.
                batch, self._waiting = batch + self._waiting, []
                driver_error = self._engine.dialect.loaded_dbapi.Error
                if isinstance(error, driver_error):
                    error = sa.exc.DBAPIError.instance(None, None, error, driver_error)
                refusal = as_refusal(error)
                for _, found in batch:
                    if not found.done():
                        found.set_exception(refusal)
            else:
                if len(batch) >= _LONG_QUEUE:
                    self.busy_until = time.monotonic() + len(batch) * _SECONDS_EACH
                for key, found in batch:
                    if not found.done():
                        found.set_result(rows.get(key))
        self._draining = None

    async def _read(self, keys: Collection[Any]) -> dict[Any, RowT]:
        compiled = self._query.compile(self._engine.dialect, len(keys))
        padded = tuple(islice(cycle(keys), compiled.slots))
        return self._query.by_key(compiled, await self._fetch(compiled.sql, padded))

    async def _fetch(self, sql: str, values: Sequence[Any]) -> list[Any]:
        if self._reader:
            try:
                return await self._reader.fetch(sql, values)
            except Exception as error:
                if not self._reader.is_worth_reopening(error):
                    raise
            await self._disconnect()
        db = await asyncio.to_thread(self._connect)
        if isinstance(db, sqlite3.Connection):
            self._reader = _SqliteReader(db)
        else:
            from authsrv.core.db.postgres import PostgresReader  # psycopg is optional

            db.close()  # it has found the primary, and whether a pooler is in between
            self._reader = await PostgresReader.open(db, LOOKUP_SECONDS)
        return await self._reader.fetch(sql, values)

    def _connect(self) -> Any:
        with statement_timeout(LOOKUP_SECONDS):
            refuse_if_restored(self._engine)
            pooled = self._engine.raw_connection()
        db = pooled.driver_connection
        pooled.detach()  # from here on, closing it is up to us
        return db

    async def _disconnect(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            await reader.close()
        self._engine.dispose()


class _SqliteReader:
    """Reads on the event loop itself, because an SQLite read never waits for a writer."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    async def fetch(self, sql: str, values: Sequence[Any]) -> list[Any]:
        return self._db.execute(sql, values).fetchall()

    def is_worth_reopening(self, error: Exception) -> bool:
        return False

    async def close(self) -> None:
        self._db.close()
