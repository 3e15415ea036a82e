"""The engine, column types, and the few statements that SQLite and PostgreSQL spell differently.

Both run as READ COMMITTED: Python's sqlite3 opens a transaction only at the first write. Code that
must not race takes row locks in this order: client, user, resource, agent, ownership, connection.
"""

import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from decimal import Decimal
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler
from sqlalchemy.orm import DeclarativeBase, Session, class_mapper
from sqlalchemy.pool import ConnectionPoolEntry

from authsrv.core.environment import SettingsError


class Restored(Exception):
    """The database may not be served from yet. See `core/db/backup.py`."""

    def __str__(self) -> str:
        return (
            "This database was restored from a backup, or left behind by `db copy`, so it lacks"
            " later revocations. Nodes answer 503 until you run `authsrv user revoke-all`, or"
            " `authsrv db trust` if nothing was lost."
        )


# What is raised when the database is down, locked, full, out of connections or out of date.
OUTAGES = (
    Restored,
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.TimeoutError,
)

# The seconds that PostgreSQL has to answer one statement, by default and while someone waits.
STATEMENT_TIMEOUT: ContextVar[float | None] = ContextVar("statement_timeout", default=120)
DATABASE_SECONDS = 5


@contextmanager
def statement_timeout(seconds: float | None) -> Iterator[None]:
    before = STATEMENT_TIMEOUT.set(seconds)
    try:
        yield
    finally:
        STATEMENT_TIMEOUT.reset(before)


def reason_for(error: Exception) -> str:
    """Return the first line of the driver's error. Later lines may quote private data."""
    return " ".join(str(getattr(error, "orig", error)).partition("\n")[0].split())


class UtcDateTime(sa.TypeDecorator[datetime]):
    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Any]:
        """Convert in one step, not SQLAlchemy's three: each introspection reads eleven dates."""
        if dialect.name == "sqlite":
            return lambda text: text and datetime.fromisoformat(text + "Z")
        return lambda moment: moment and moment.astimezone(UTC)


class Money(sa.TypeDecorator[Decimal]):
    """Dollars, stored as whole millionths: SQLite has no exact decimal."""

    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: Decimal | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else int(value.scaleb(6))

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> Decimal | None:
        return None if value is None else Decimal(value).scaleb(-6)


Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # SQLite numbers only INTEGER keys


class Base(DeclarativeBase):
    metadata = sa.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: sa.Text,
        datetime: UtcDateTime,
        Decimal: Money,
        list[str]: sa.JSON(none_as_null=True),
        dict[str, Any]: sa.JSON(none_as_null=True),
        StrEnum: sa.Enum(
            StrEnum, native_enum=False, length=32, values_callable=lambda kind: [*map(str, kind)]
        ),
    }


Model = TypeVar("Model", bound=Base)


def partial_index(name: str, *columns: str, where: str, unique: bool = False) -> sa.Index:
    condition = sa.text(where)
    return sa.Index(
        name, *columns, unique=unique, sqlite_where=condition, postgresql_where=condition
    )


def open_engine(url: str, **options: Any) -> sa.Engine:
    options = {"max_overflow": 0, "pool_size": 24, "pool_timeout": 5, **options}
    options["pool_use_lifo"] = True  # the connection that was used last has the most in its caches
    if url.startswith("sqlite"):
        _require_recent_sqlite()
        engine = sa.create_engine(url, hide_parameters=True, connect_args={"timeout": 8}, **options)
        with suppress(OSError):  # SQLite gives its other files the permissions of this one
            Path(str(engine.url.database)).touch(0o600, exist_ok=False)
        engine.dialect.statement_compiler = _SqliteWithHints
        sa.event.listen(engine, "connect", _configure_sqlite)
        sa.event.listen(engine, "checkin", _end_turn)
        return engine
    try:
        from authsrv.core.db import postgres

        engine = sa.create_engine(
            _hosts_in_query(url), hide_parameters=True, **{"pool_pre_ping": True, **options}
        )
    except ImportError:
        raise SettingsError("AUTHSRV_DATABASE_URL: install the `postgres` extra") from None
    except (ValueError, sa.exc.ArgumentError):
        raise SettingsError("AUTHSRV_DATABASE_URL: is not a URL that can be read") from None

    engine.dialect.do_ping = postgres.PostgresConnection.ping  # type: ignore[method-assign,assignment]

    @sa.event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, _args: object, given: Any) -> Any:
        return postgres.connect(STATEMENT_TIMEOUT.get, **given)

    return engine


def _hosts_in_query(url: str) -> sa.URL:
    """Parse a URL. libpq's `//one:5432,two:5432/` is `?host=one,two&port=…` to SQLAlchemy."""
    several = re.fullmatch(r"(\S+?//(?:[^@]*@)?)([^@/?]+,[^@/?]+)([/?][^@]*)?", url)
    if not several:
        return sa.make_url(url)
    before, addresses, after = several.groups("")
    hosts = [sa.make_url(f"postgresql://{address}") for address in addresses.split(",")]
    return sa.make_url(before + after).update_query_dict(
        {
            "host": ",".join(str(one.host) for one in hosts),
            "port": ",".join(str(one.port or "") for one in hosts),
        }
    )


def _require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < (3, 35):  # the first with RETURNING
        raise SettingsError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and authsrv needs 3.35 or later. Set"
            " AUTHSRV_DATABASE_URL to a PostgreSQL database, or run authsrv on a Python that has a"
            " newer SQLite, such as the one in its Docker image or from `uv python install`."
        )


class _SqliteWithHints(SQLiteCompiler):
    """A compiler that emits `with_hint` text, which SQLAlchemy's SQLite compiler drops."""

    def get_from_hint_text(self, table: sa.FromClause, text: str | None) -> str | None:
        return text


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.executescript(
        "PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"
    )


_SQLITE_WRITERS = threading.Lock()


def queue_to_write(db: Session) -> None:
    """Make this process's threads take turns to write, because SQLite's own retries are unfair.

    A turn lasts until the transaction ends. The queue is only for speed: after a second, a thread
    goes ahead and waits on SQLite's lock.
    """
    pooled = db.connection().connection
    driver, info = pooled.driver_connection, pooled.record_info
    # A transaction that has written holds SQLite's lock, which the turn's holder may wait for.
    if isinstance(driver, sqlite3.Connection) and not driver.in_transaction and info is not None:
        info["has_turn"] = info.get("has_turn") or _SQLITE_WRITERS.acquire(timeout=1)


def _end_turn(_connection: object, record: ConnectionPoolEntry) -> None:
    if record.record_info and record.record_info.pop("has_turn", False):
        _SQLITE_WRITERS.release()


def upsert(db: Session, model: type[Base]) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT that supports `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return (sqlite if db.get_bind().dialect.name == "sqlite" else postgresql).insert(model)  # type: ignore[no-any-return]


def changed(db: Session, statement: sa.Insert | sa.Update | sa.Delete, **values: object) -> int:
    """Run an INSERT, UPDATE or DELETE, and return the number of rows that it affected."""
    result = db.execute(statement, values, execution_options={"preserve_rowcount": True})
    return cast("sa.CursorResult[Any]", result).rowcount


def insert_new(db: Session, model: type[Base], **values: object) -> bool:
    """Insert a row, unless one has the same key. Return whether it was inserted."""
    return bool(changed(db, _insert_new(db.get_bind().dialect.name, model.__table__), **values))


def insert_or_update(
    db: Session, model: type[Base], only_if: sa.ColumnElement[bool] | None = None, **values: object
) -> bool:
    """Insert a row, or else update the one with the same key. Return whether either was done."""
    row, key = upsert(db, model).values(values), sa.inspect(model).primary_key
    changes = {name: row.excluded[name] for name in values.keys() - {one.name for one in key}}
    return bool(
        changed(db, row.on_conflict_do_update(index_elements=key, set_=changes, where=only_if))
    )


@cache
def _insert_new(database: str, table: sa.Table) -> sa.Insert:
    return (sqlite if database == "sqlite" else postgresql).insert(table).on_conflict_do_nothing()  # type: ignore[no-any-return]


def any_row(db: Session, *where: sa.ColumnElement[bool]) -> bool:
    return db.execute(sa.select(sa.exists().where(*where))).scalar_one()


def lock(db: Session, model: type[Model], *where: sa.ColumnElement[bool]) -> Model | None:
    """Lock a row until the commit, and reload it."""
    if not take_locks(db, locking(model, *where)):
        return None
    # It is read afterwards, because a statement that had to wait sees old rows in its joins.
    row = sa.select(model).where(*where).execution_options(populate_existing=True)
    return db.scalars(row).one_or_none()


def locking(model: type, *where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """Return the query that locks these rows. It goes in order of id, so two cannot deadlock."""
    key = class_mapper(model).primary_key[0]
    return sa.select(key).where(*where).order_by(key).with_for_update(key_share=True)


# SQLite has one lock, which any UPDATE takes, even one that matches no row.
_SQLITE_LOCK = sa.text("UPDATE events SET kind = kind WHERE 0")


def take_locks(db: Session, rows: sa.Select[Any], **values: object) -> bool:
    """Lock rows until the commit. Return False if PostgreSQL found none to lock."""
    if db.get_bind().dialect.name == "sqlite":
        queue_to_write(db)
        db.execute(_SQLITE_LOCK)
        return True
    return db.execute(rows, values).first() is not None
