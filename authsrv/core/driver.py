"""Statements that SQLAlchemy compiles once and the driver runs, for code that runs all the time.

SQLAlchemy's own `execute` takes longer than the database does to read or write one row.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import DBAPICursor


def execute(
    db: sa.Connection, sql: str, values: Sequence[Any] | Mapping[str, Any]
) -> DBAPICursor | sa.CursorResult[Any]:
    """Do as `db.exec_driver_sql` does, in the same transaction and with the same errors."""
    if db.dispatch.before_cursor_execute:  # a listener, such as a tracer, must see every statement
        return db.exec_driver_sql(sql, values)
    if not db.in_transaction():
        db.begin()
    connection, failure = db.connection, db.dialect.loaded_dbapi.Error
    try:
        cursor = connection.cursor()
        cursor.execute(sql, values)
    except failure as error:
        if dropped := db.dialect.is_disconnect(error, connection, None):
            db.invalidate(error)
        raise sa.exc.DBAPIError.instance(
            sql, None, error, failure, connection_invalidated=dropped, dialect=db.dialect
        ) from error
    return cursor


class _Compiled(NamedTuple):
    sql: str
    converters: Sequence[tuple[str, Callable[[Any], Any] | None]]  # for each parameter, in order


class Change:
    """An INSERT, UPDATE or DELETE in which every value is a named `bindparam`."""

    def __init__(self, statement: sa.Insert | sa.Update | sa.Delete) -> None:
        self._statement = statement
        self._compiled: dict[str, _Compiled] = {}

    def run(self, db: sa.Connection, values: Mapping[str, Any]) -> int:
        """Return the number of rows that it affected."""
        sql, converters = self._compiled.get(db.dialect.name) or self._compile(db.dialect)
        sent = [convert(values[name]) if convert else values[name] for name, convert in converters]
        if db.dialect.positional:
            return execute(db, sql, tuple(sent)).rowcount
        named = {name: value for (name, _), value in zip(converters, sent, strict=True)}
        return execute(db, sql, named).rowcount

    def _compile(self, dialect: sa.Dialect) -> _Compiled:
        compiled = self._statement.compile(dialect=dialect)
        converters = [
            (name, compiled.binds[name].type.dialect_impl(dialect).bind_processor(dialect))
            for name in compiled.positiontup or compiled.bind_names.values()
        ]
        return self._compiled.setdefault(dialect.name, _Compiled(str(compiled), converters))
