"""Bringing the database to this program's schema, once, however many nodes start together."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from authsrv.core import ASSETS
from authsrv.core.db.engine import statement_timeout
from authsrv.core.environment import SettingsError

# Read from the files' names, since importing Alembic would slow every start.
REVISIONS = sorted(path.name[:4] for path in (ASSETS / "alembic" / "versions").glob("[0-9]*.py"))

_LOCK_ID = 0x61757468737276  # "authsrv"


def upgrade(engine: sa.Engine, target: str = REVISIONS[-1]) -> str:
    """Apply missing migrations in one transaction, and return the revision reached."""
    with engine.connect() as connection:
        if connection.dialect.name == "sqlite":
            _use_wal(connection)
        if revision_of(connection) != target:
            with statement_timeout(None), schema_transaction(connection):
                if revision_of(connection) != target:
                    _migrate(connection, target)
    return target


def prepare(engine: sa.Engine, *, migrate: bool) -> str:
    """Make the database ready for use, and return its revision.

    An empty database always gets the schema. An existing schema changes only with `migrate`,
    because nodes of the release that wrote it could not start again afterwards.
    """
    if not migrate:
        with engine.connect() as connection:
            require_current(connection)
    return upgrade(engine)


def require_current(connection: sa.Connection) -> str | None:
    """Return the revision, or None if the database is empty. Raise if it is another release's."""
    found = revision_of(connection)
    if found not in (None, REVISIONS[-1]):
        raise SettingsError(
            f"AUTHSRV_DATABASE_URL: the database (revision {found}) was written by an older"
            " authsrv. Use that release, or back the database up and run `authsrv db upgrade`."
        )
    return found


@contextmanager
def schema_transaction(connection: sa.Connection) -> Iterator[None]:
    """Wait until no other process is changing the schema, and commit if the block succeeds."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK_ID)))
        yield
        connection.commit()
        return
    # SQLite alters a table by copying and dropping it. With foreign keys on, the drop would fail
    # or delete the rows that point to it. They can be switched only outside a transaction.
    connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
    try:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        before = _dangling_rows(connection)
        yield
        if broken := _dangling_rows(connection) - before:
            raise SettingsError(
                "AUTHSRV_DATABASE_URL: the upgrade was undone, because it would leave rows of"
                f" {', '.join(broken)} pointing to rows that do not exist."
            )
        connection.commit()
    finally:
        connection.rollback()
        connection.exec_driver_sql("PRAGMA foreign_keys = ON")


def revision_of(connection: sa.Connection) -> str | None:
    """Return the schema's revision, or None if there is none. Raise if it is a newer release's."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    found: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    if found and found not in REVISIONS:
        raise SettingsError(
            f"AUTHSRV_DATABASE_URL: the database (revision {found}) was written by a newer"
            " authsrv. Upgrade this one."
        )
    return found


def _migrate(connection: sa.Connection, target: str) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(ASSETS / "alembic").replace("%", "%%"))
    command.upgrade(config, target)


def _dangling_rows(connection: sa.Connection) -> Counter[str]:
    """Count, for each SQLite table, the rows that break a foreign key."""
    return Counter(connection.exec_driver_sql("PRAGMA foreign_key_check").scalars())


def _use_wal(connection: sa.Connection) -> None:
    """Turn on WAL, which a restored copy may lack. SQLite does not wait for this lock, so retry."""
    for tries_left in range(100, -1, -1):
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()
            return
        except sa.exc.OperationalError as error:
            if not tries_left or "locked" not in str(error.orig):
                raise
            time.sleep(0.05)
