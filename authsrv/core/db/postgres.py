"""Connections to PostgreSQL's primary, direct or through a pooler, with timeouts at both ends.

A pooler such as PgBouncer may give each transaction another of the server's sessions, which its
other clients use too. So behind one, nothing is prepared and settings last for one transaction.

A server that takes no writes is never used, because revocations may be going to another. We ask
the server itself: libpq's `target_session_attrs` believes what PgBouncer remembers of it, which
may be from before a failover.
"""

import os
import selectors
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import certifi
import psycopg
from psycopg.conninfo import conninfo_attempts
from psycopg.pq import TransactionStatus

IDLE_SECONDS = 15
_TRUSTED_SECONDS = 1  # a connection whose last ping is older is pinged before it is used
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Windows has no poll

_IS_READ_ONLY = "SHOW transaction_read_only"
_CHANGED_NOTHING = "SELECT pg_current_xact_id_if_assigned() IS NULL"
_CLIENT_OPTIONS = {"connect_timeout": 3, "tcp_user_timeout": 8000, "keepalives_idle": 5}
_SERVER_SETTINGS = (
    # Without this, a query that we gave up on would go on waiting and keep its place on the server.
    "lock_timeout = '4s'",
    # Without these, rows locked by a machine that lost power could not be revoked for two hours.
    "tcp_keepalives_idle = 5",
    "tcp_keepalives_interval = 2",
    "tcp_keepalives_count = 5",
)
_LOOKUP_SETTINGS = (
    # Behind a pooler nothing is prepared, so each query is planned anew. A lookup's joins are
    # written in the best order, and searching for a better one would take most of the time.
    "join_collapse_limit = 1",
    "enable_bitmapscan = off",  # for a few keys, making the bitmap costs more than it saves
)

_TIMED_OUT = "the database did not answer in time"
_NOT_PRIMARY = "the server is a standby, or read-only"


class PostgresConnection(psycopg.Connection[Any]):
    options: dict[str, Any]  # what it was opened with, for the one host that was chosen
    settings: Sequence[str]
    is_pooled = False
    statement_timeout: Callable[[], float | None]
    _pinged_at = float("-inf")

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """Wait for a query with our own timeout. libpq has none, and the server may be frozen."""
        seconds, started = timeout or self.statement_timeout(), time.monotonic()
        try:
            return super().wait(gen, interval, seconds)
        except psycopg.errors.ReadOnlySqlTransaction:
            self.close()  # SQLAlchemy then replaces all of the pool's connections
            raise psycopg.OperationalError(_NOT_PRIMARY) from None
        except psycopg.OperationalError:
            if seconds is None or time.monotonic() - started < seconds:
                raise
            self.close()
            raise psycopg.OperationalError(_TIMED_OUT) from None

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        """Behind a pooler, start each transaction by checking its server and applying settings."""
        if self.is_pooled and not self.autocommit and self._is_idle():
            self._require_primary(_commands("SET LOCAL", self.settings))
        return super().cursor(*args, **kwargs)

    def ping(self) -> bool:
        """Raise if the connection is dead, or its server is no longer the primary.

        After a recent ping this needs no round trip: a server that stops or ends the session says
        so, which makes the socket readable.
        """
        if time.monotonic() - self._pinged_at > _TRUSTED_SECONDS or self._is_readable():
            with self._autocommitting(True):
                self._require_primary()
            self._pinged_at = time.monotonic()
        return True

    def rollback(self) -> None:
        """Commit instead if nothing was changed: a rollback drops psycopg's prepared statements."""
        is_open = self.info.transaction_status is TransactionStatus.INTRANS
        if is_open and not self.is_pooled and self.execute(_CHANGED_NOTHING).fetchone() == (True,):
            self.commit()
        else:
            super().rollback()

    def lone_read(self) -> AbstractContextManager[None]:
        """Let a query run without a transaction, unless a pooler needs one for our settings."""
        return self._autocommitting(not self.is_pooled)

    @contextmanager
    def _autocommitting(self, wanted: bool) -> Iterator[None]:
        if switch := wanted and not self.autocommit and self._is_idle():
            self.autocommit = True
        try:
            yield
        finally:
            if switch and not self.closed:
                self.autocommit = False

    def _require_primary(self, commands: str = "") -> None:
        """Check that the server takes writes, and run `commands` in the same round trip."""
        check = psycopg.Cursor(self).execute(f"{_IS_READ_ONLY};{commands}", prepare=False)
        if check.fetchone() == ("on",):
            self.close()
            raise psycopg.OperationalError(_NOT_PRIMARY)

    def _is_idle(self) -> bool:
        return self.info.transaction_status is TransactionStatus.IDLE

    def _is_readable(self) -> bool:
        socket = _Selector()
        socket.register(self, selectors.EVENT_READ)
        return bool(socket.select(0))


class _AsyncConnection(psycopg.AsyncConnection[Any]):
    seconds: float

    async def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """Time out here, since psycopg answers `asyncio.timeout` by waiting for the server."""
        started = time.monotonic()
        try:
            return await super().wait(gen, interval, self.seconds)
        except psycopg.OperationalError:
            if time.monotonic() - started < self.seconds:
                raise
            raise psycopg.OperationalError(_TIMED_OUT) from None


class PostgresReader:
    """Reads from the event loop, one query at a time. Close it after any error.

    Handing the query to a thread would add about a third of a millisecond to each tool call.
    """

    def __init__(self, db: _AsyncConnection, local_settings: str) -> None:
        self._db, self._local_settings = db, local_settings
        self._cursor = psycopg.AsyncClientCursor(db) if local_settings else db.cursor(binary=True)

    @classmethod
    async def open(cls, like: PostgresConnection, seconds: float) -> Self:
        """Connect to the same host as `like`, with the same settings."""
        db = await _AsyncConnection.connect(**like.options, autocommit=True)
        db.seconds = seconds
        settings = [*like.settings, *_LOOKUP_SETTINGS]
        if like.is_pooled:
            return cls(db, _commands("SET LOCAL", settings))
        await db.execute(_commands("SET", settings))
        return cls(db, "")

    async def fetch(self, sql: str, values: Sequence[Any]) -> list[Any]:
        if self._local_settings:  # statements that are sent together form one transaction
            await self._cursor.execute(self._local_settings + sql, values, prepare=False)
            await self._cursor.set_result(-1)
        else:
            await self._cursor.execute(sql, values, prepare=True)
        return await self._cursor.fetchall()

    def is_worth_reopening(self, error: Exception) -> bool:
        """Return whether the connection was dropped while idle, or its server was demoted."""
        return self._db.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction)

    async def close(self) -> None:
        await self._db.close()


def _commands(verb: str, settings: Sequence[str]) -> str:
    return "".join(f"{verb} {setting};" for setting in settings)


def connect(timeout: Callable[[], float | None], **options: Any) -> PostgresConnection:
    """Connect to the first host that is the primary.

    `timeout()` gives the seconds allowed for each statement, or None.
    """
    failures = []
    for host in conninfo_attempts(_CLIENT_OPTIONS | options | _system_authorities(options)):
        try:
            return _connect_to(host, timeout)
        except psycopg.OperationalError as error:
            failures.append(str(error).partition("\n")[0])
    raise psycopg.OperationalError("; ".join(dict.fromkeys(failures)))


def _system_authorities(options: dict[str, Any]) -> dict[str, str]:
    """Have `verify-full` trust the authorities that the system does, unless others are named.

    libpq would look only in the home folder, and psycopg's own OpenSSL cannot find the system's.
    """
    mode, named = (
        options.get(name) or os.environ.get(f"PG{name.upper()}")
        for name in ("sslmode", "sslrootcert")
    )
    if named == "system":
        wanted = mode in (None, "verify-full")
    else:
        in_home = os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))
        wanted = mode == "verify-full" and not named and not in_home
    bundle = ssl.get_default_verify_paths().cafile or certifi.where()
    return {"sslmode": "verify-full", "sslrootcert": bundle} if wanted else {}


def _connect_to(host: dict[str, Any], timeout: Callable[[], float | None]) -> PostgresConnection:
    connection = PostgresConnection.connect(**host, autocommit=True)
    connection.options, connection.statement_timeout = host, timeout
    connection.ping()
    connection.settings = settings = list(_SERVER_SETTINGS)
    # This frees the locks of a node that is frozen. Commands get no idle timeout, because their
    # output may be piped to `less`.
    if timeout() is not None:
        settings.append(f"idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'")
    serving = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
    if serving != (connection.info.backend_pid,):  # a pooler reports a process id of its own
        connection.is_pooled, connection.prepare_threshold = True, None
    else:
        connection.execute(_commands("SET", settings))
    connection.autocommit = False
    return connection
