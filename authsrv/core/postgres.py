"""PostgreSQL connections with timeouts at both ends, made directly or through a pooler.

A pooler such as PgBouncer may give each transaction another of the server's sessions, which its
other clients use too. So behind one, nothing is prepared and settings last for one transaction.
"""

import selectors
import time
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus, TransactionStatus

IDLE_SECONDS = 15
_TRUSTED_SECONDS = 1  # a connection that has been idle for longer is pinged before it is used
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # Windows has no poll

_CLIENT_OPTIONS = {"connect_timeout": 3, "tcp_user_timeout": 8000, "keepalives_idle": 5}
_SERVER_SETTINGS = (
    # Without this, a query that we gave up on would go on waiting and keep its place on the server.
    "lock_timeout = '4s'",
    # Without these, rows locked by a machine that lost power could not be revoked for two hours.
    "tcp_keepalives_idle = 5",
    "tcp_keepalives_interval = 2",
    "tcp_keepalives_count = 5",
)


class PostgresConnection(psycopg.Connection[Any]):
    statement_timeout: Callable[[], float | None]
    local_settings: Sequence[str] = ()  # behind a pooler, the commands that start each transaction
    skips_begin = False  # see `database.without_begin`
    _used_at = 0.0

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        """Wait for a query with our own timeout. libpq has none, and the server may be frozen."""
        self._used_at = time.monotonic()
        try:
            return super().wait(gen, interval, timeout or self.statement_timeout())
        except psycopg.errors._WaitTimeout:
            self.close()
            raise psycopg.OperationalError("the database did not answer in time") from None

    def ping(self) -> bool:
        """Raise if the connection is dead. One that has just been used needs no round trip.

        A server that stops or ends the session says so, which makes the socket readable.
        """
        if time.monotonic() - self._used_at > _TRUSTED_SECONDS or self.is_readable():
            with self.lock:
                self.wait(self._exec_command(b"SELECT 1"))
        return True

    def is_readable(self) -> bool:
        socket = _Selector()
        socket.register(self, selectors.EVENT_READ)
        return bool(socket.select(0))

    def rollback(self) -> None:
        """Roll back, and keep the prepared statements unless the transaction failed.

        psycopg drops them at every rollback, which is how each request that only reads ends.
        """
        if self.pgconn.transaction_status == TransactionStatus.INTRANS:
            with self.lock:
                self.wait(self._exec_command(b"ROLLBACK"))
        elif self.pgconn.transaction_status != TransactionStatus.IDLE:
            super().rollback()

    def _start_query(self) -> PQGen[None]:
        """Send the settings along with BEGIN, so that they cost no round trip of their own."""
        idle = self.pgconn.transaction_status == TransactionStatus.IDLE
        if self.skips_begin and not self.local_settings:
            return
        if not self.local_settings or not idle or self.autocommit:
            yield from super()._start_query()
        elif self.pgconn.pipeline_status:  # as in `executemany`; it takes one command at a time
            yield from super()._start_query()
            for command in self.local_settings:
                yield from self._exec_command(command)
        else:
            begin = self._get_tx_start_command().decode()
            self.pgconn.send_query(";".join([begin, *self.local_settings]).encode())
            for result in (yield from generators.execute(self.pgconn)):
                if result.status != ExecStatus.COMMAND_OK:
                    raise psycopg.errors.error_from_result(result)


def connect(timeout: Callable[[], float | None], *args: Any, **options: Any) -> PostgresConnection:
    """Open a connection. `timeout()` gives the seconds allowed for each statement, or None."""
    connection = PostgresConnection.connect(
        *args, **{**_CLIENT_OPTIONS, **options}, autocommit=True
    )
    connection.statement_timeout = timeout
    settings = list(_SERVER_SETTINGS)
    # This frees the locks of a node that is frozen. Commands get no idle timeout, because their
    # output may be piped to `less`.
    if timeout() is not None:
        settings.append(f"idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'")
    if _is_pooled(connection):
        connection.prepare_threshold = None
        connection.local_settings = [f"SET LOCAL {setting}" for setting in settings]
    else:
        connection.execute("".join(f"SET {setting};" for setting in settings))
    connection.autocommit = False
    return connection


def _is_pooled(connection: PostgresConnection) -> bool:
    """Detect a pooler, which reports a process id that differs from the real backend's."""
    serving = connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
    return serving != (connection.info.backend_pid,)
