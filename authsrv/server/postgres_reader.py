"""Runs a keyed query on PostgreSQL from the event loop, through libpq's asynchronous calls.

Handing the query to a thread would add about a third of a millisecond to each tool call.
"""

import asyncio
from collections.abc import Collection
from typing import Any, Generic

import psycopg
import sqlalchemy as sa
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from authsrv.core.keyed_query import KeyedQuery, RowT
from authsrv.core.postgres import PostgresConnection

# Behind a pooler nothing is prepared, so each query is planned anew. Our joins are written in the
# best order, and searching for a better one would take most of the time.
_KEEP_JOIN_ORDER = "SET LOCAL join_collapse_limit = 1"


class PostgresReader(Generic[RowT]):
    """Takes over a connection, and runs one query at a time. Close it after any error."""

    def __init__(
        self, query: KeyedQuery[RowT], dialect: sa.Dialect, db: PostgresConnection, seconds: float
    ) -> None:
        self._query, self._dialect, self._db, self._seconds = query, dialect, db, seconds
        self._libpq, self._socket, self._loader = db.pgconn, db.fileno(), Transformer(db)
        self._prepared: set[bytes] = set()
        self._loop = asyncio.get_running_loop()
        self._results: list[PGresult] = []
        self._reply: asyncio.Future[list[PGresult]] | None = None
        self._loop.add_reader(self._socket, self._receive)
        self.is_open, self._timed_out = True, False

    @property
    def was_dropped(self) -> bool:
        return self._db.closed and not self._timed_out

    async def find(self, keys: Collection[Any]) -> dict[Any, RowT]:
        if settings := self._db.local_settings:
            compiled = self._query.compile(self._dialect, len(keys), "%s")
            sql = psycopg.ClientCursor(self._db).mogrify(compiled.sql, compiled.padded(keys))
            self._libpq.send_query(";".join([*settings, _KEEP_JOIN_ORDER, sql]).encode())
        else:
            compiled = self._query.compile(self._dialect, len(keys), "${}")
            if (name := b"keys_%d" % compiled.slots) not in self._prepared:
                self._libpq.send_prepare(name, compiled.sql.encode())
                await self._result()
                self._prepared.add(name)
            values = compiled.padded([k if isinstance(k, bytes) else k.encode() for k in keys])
            binary = [Format.BINARY] * compiled.slots
            self._libpq.send_query_prepared(name, values, binary, Format.BINARY)
        result = await self._result()
        self._loader.set_pgresult(result)
        return self._query.by_key(compiled, self._loader.load_rows(0, result.ntuples, tuple))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._socket)
            self._db.close()

    async def _result(self) -> PGresult:
        """Wait for the results of what was just sent, and return the last."""
        self._reply = reply = self._loop.create_future()
        timer = self._loop.call_later(self._seconds, self._time_out)
        try:
            while self.is_open and self._libpq.flush():  # the socket's buffer is full
                await asyncio.sleep(0.001)
            last: PGresult = (await reply)[-1]
        finally:
            timer.cancel()
        if last.status not in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
            raise psycopg.errors.error_from_result(last)
        return last

    def _receive(self) -> None:
        try:
            # uvloop calls only once for a socket that was reset, so read on until we meet its end.
            while not self._read_reply() and self._db.is_readable():
                pass
        except psycopg.Error as error:
            self._fail(error)

    def _read_reply(self) -> bool:
        """Read from the socket once, and return whether that completed the reply."""
        self._libpq.consume_input()
        while self._reply and not self._reply.done() and not self._libpq.is_busy():
            if (result := self._libpq.get_result()) is None:
                self._reply.set_result(self._results)
                self._results = []
                return True
            self._results.append(result)
        return False

    def _time_out(self) -> None:
        self._timed_out = True
        self._fail(psycopg.OperationalError("the database did not answer in time"))

    def _fail(self, error: psycopg.Error) -> None:
        self.close()
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)
