"""Backing a SQLite database up, copying it to PostgreSQL, and recognising a restored backup.

A restored database lacks later revocations, so nothing is served from it until the operator runs
`user revoke-all` or `db trust`.

On SQLite, `db backup` sets a flag in the header of the file that it writes. On PostgreSQL, the flag
is the materialized view `restore_marker`. pg_dump saves a view's query and not its rows, so a
restore runs the query again, which sets the flag. A standby and pg_upgrade keep the rows.
"""

import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

from authsrv.core.db.engine import OUTAGES, Restored, open_engine, reason_for, statement_timeout
from authsrv.core.db.migrations import prepare, require_current, schema_transaction
from authsrv.core.environment import SettingsError
from authsrv.core.errors import RequestError

# A callback that gets a table's name, the number of rows that are done, and the total.
OnProgress = Callable[[str, int, int], None]
Rows = Sequence[sa.Row[Any]]

_ROWS_AT_ONCE = 2000
MARK_SQLITE_FILE = "PRAGMA user_version = 1"


def sqlite_file(database_url: str) -> Path | None:
    """Return SQLite's file, or None for PostgreSQL. Opening a missing file would create it."""
    if not database_url.startswith("sqlite"):
        return None
    file = Path(str(sa.make_url(database_url).database))
    if not (file.is_file() and file.stat().st_size):
        raise RequestError(f"There is no database at {file}. Run this with the server's settings.")
    return file


def write_backup(source: Path, file: Path) -> None:
    """Write a checked snapshot of any release's database. Only this account can read it.

    The snapshot gets its name last, so an interrupted backup is never taken for a whole one.
    """
    if os.path.lexists(file):
        raise RequestError(f"{file} already exists. Give the name of a new file.")
    try:
        descriptor, partial = tempfile.mkstemp(".partial", f"{file.name}.", file.parent)
        try:
            with closing(sqlite3.connect(source, timeout=30)) as database:
                database.execute("VACUUM INTO ?", (partial,))
            with closing(sqlite3.connect(partial)) as snapshot:
                snapshot.execute(MARK_SQLITE_FILE)
                [verdict] = snapshot.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict)
            os.fsync(descriptor)
            Path(partial).rename(file)
        finally:
            os.close(descriptor)
            Path(partial).unlink(missing_ok=True)
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise RequestError(f"No backup was written to {file}: {reason}.") from None


def copy_database(
    source_url: str, target_url: str, tables: Sequence[sa.Table], on_progress: OnProgress
) -> int:
    """Copy the tables, in the order given, to an empty database. Return the number of rows.

    The source is out of date from then on, so it is marked as if it had been restored.
    """
    with statement_timeout(None), _alone_in(source_url) as source:
        require_current(source)
        total = sum(_count(source, table) for table in tables)
        done = 0

        def read(connection: sa.Connection, table: sa.Table) -> Iterator[Rows]:
            nonlocal done
            everything = sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)
            for rows in connection.execute(everything).partitions():
                yield rows
                done += len(rows)
                on_progress(table.name, done // 2, total)  # each row is read once on each side

        with _filling(target_url, tables) as target:
            for table in tables:
                expected = 0
                for rows in read(source, table):
                    target.execute(table.insert(), [row._asdict() for row in rows])
                    expected += _checksum(rows)
                if sum(map(_checksum, read(target, table))) != expected:
                    raise RequestError(f"The copy of {table.name} differs, so nothing was kept.")
                _continue_sequence(source, target, table)
                target.execute(sa.text(f'ANALYZE "{table.name}"'))
            if is_restored(source):
                mark_restored(target)
        mark_restored(source)
        source.commit()
    return total


@contextmanager
def _alone_in(url: str) -> Iterator[sa.Connection]:
    """Open SQLite's file for this process alone. A revocation made meanwhile would be lost."""
    engine = open_engine(url)
    try:
        with engine.connect() as source:
            source.exec_driver_sql("PRAGMA busy_timeout = 500").close()
            source.exec_driver_sql("PRAGMA locking_mode = EXCLUSIVE").close()
            try:
                source.exec_driver_sql("BEGIN EXCLUSIVE")
            except sa.exc.OperationalError as error:
                if "locked" not in reason_for(error):
                    raise
                raise RequestError(
                    "Another process has the database open. Stop every authsrv node first: what"
                    " was revoked or spent after the copy would be forgotten."
                ) from None
            yield source
    finally:
        engine.dispose()


@contextmanager
def _filling(url: str, tables: Sequence[sa.Table]) -> Iterator[sa.Connection]:
    """Give an empty database the schema, and commit what the block adds if it succeeds."""
    try:
        with ExitStack() as stack:
            engine = open_engine(url)
            stack.callback(engine.dispose)
            prepare(engine, migrate=False)
            target = stack.enter_context(engine.connect())
            stack.enter_context(schema_transaction(target))
            names = ", ".join(f'"{table.name}"' for table in tables)
            target.execute(sa.text(f"LOCK TABLE {names} IN EXCLUSIVE MODE"))
            if used := [table.name for table in tables if _count(target, table)]:
                raise RequestError(
                    f"The new database is not empty: it has rows in {', '.join(used)}."
                )
            yield target
    except SettingsError as error:
        reason = str(error).removeprefix("AUTHSRV_DATABASE_URL: ")
        raise RequestError(f"The new database cannot be used: {reason}") from None
    except (sa.exc.DBAPIError, *OUTAGES) as error:
        raise RequestError(f"The copy to the new database failed: {reason_for(error)}") from None


def _count(connection: sa.Connection, table: sa.Table) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()


def _checksum(rows: Rows) -> int:
    """Add up the rows' digests, since the two databases return them in different orders."""
    encoded = (to_json(tuple(row), bytes_mode="hex") for row in rows)
    return sum(int.from_bytes(hashlib.sha256(row).digest()) for row in encoded)


def _continue_sequence(source: sa.Connection, target: sa.Connection, table: sa.Table) -> None:
    """Skip every id that SQLite has given out. Other rows may refer to one that was deleted."""
    if (column := table.autoincrement_column) is None:
        return
    given_out = sa.text("SELECT seq FROM sqlite_sequence WHERE name = :name")
    last = max(
        source.scalar(given_out, {"name": table.name}) or 0,
        source.scalar(sa.select(sa.func.max(column))) or 0,
    )
    sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
    target.execute(sa.select(sa.func.setval(sequence, last + 1, False)))


def is_restored(db: sa.Connection) -> bool:
    on_sqlite = db.dialect.name == "sqlite"
    query = "PRAGMA user_version" if on_sqlite else "SELECT restored FROM restore_marker"
    return bool(db.exec_driver_sql(query).scalar_one())


def refuse_if_restored(engine: sa.Engine) -> None:
    with engine.connect() as db:
        if is_restored(db):
            raise Restored


def mark_restored(db: sa.Connection) -> None:
    on_sqlite = db.dialect.name == "sqlite"
    db.exec_driver_sql(
        MARK_SQLITE_FILE if on_sqlite else "REFRESH MATERIALIZED VIEW restore_marker"
    )


def mark_trusted(db: sa.Connection, now: datetime) -> None:
    """Let nodes serve from the database once the caller commits.

    Ids are skipped even if no restore was recognised, since a snapshot loses events too.
    """
    skip_lost_event_ids(db, now)
    if not is_restored(db):
        return
    if db.dialect.name == "sqlite":
        db.exec_driver_sql("PRAGMA user_version = 0")
    else:
        db.exec_driver_sql("SET LOCAL authsrv.trusted = on")  # the view's query reads this
        db.exec_driver_sql("REFRESH MATERIALIZED VIEW restore_marker")


def skip_lost_event_ids(db: sa.Connection, now: datetime) -> None:
    """Give new events higher ids than any that a restore has lost, which a reader may have passed.

    Only the time is sure to have moved on, so ids continue from its count of milliseconds.
    """
    if db.dialect.name == "sqlite":
        skip = "UPDATE sqlite_sequence SET seq = :floor WHERE name = 'events' AND seq < :floor"
    else:  # the margin is for ids that other transactions take between the two calls
        skip = (
            "SELECT setval(name, :floor) FROM pg_get_serial_sequence('events', 'id') AS name"
            " WHERE nextval(name) + 1000 < :floor"
        )
    db.execute(sa.text(skip), {"floor": int(now.timestamp() * 1000)})
