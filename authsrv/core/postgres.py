"""Connections that each end gives up on when the other falls silent."""

from typing import Any

import psycopg

from authsrv.core.database import PATIENCE

IDLE_SECONDS = 15

_SESSION = (
    # Else each query that we give up on would go on waiting, and keep its place on the server.
    "SET lock_timeout = '4s';"
    # Else the rows locked by a machine that lost power could not be revoked for two hours.
    "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5;"
)


class Connection(psycopg.Connection[Any]):
    """No setting of libpq's bounds a query, and a frozen server enforces none of its own."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or PATIENCE.get())
        except psycopg.errors._WaitTimeout:
            self.close()
            raise psycopg.OperationalError("the database did not answer in time") from None


def connect(_dialect: object, _record: object, args: Any, options: Any) -> Connection:
    defaults = {"connect_timeout": 3, "tcp_user_timeout": 8000, "keepalives_idle": 5}
    connection = Connection.connect(*args, **{**defaults, **options}, autocommit=True)
    connection.execute(_SESSION)
    # For a node that is frozen, or behind a relay. A patient command may be waiting for a pager.
    if PATIENCE.get() is not None:
        connection.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'")
    connection.autocommit = False
    return connection
