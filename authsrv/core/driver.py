"""Statements that SQLAlchemy compiles once and the driver runs, for code that runs all the time.

SQLAlchemy's own `execute` takes longer than the database does to read or write one row.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args, get_type_hints

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.orm import DeclarativeBase, Session
from sqlalchemy.sql.dml import UpdateBase


class Result(NamedTuple):
    rows: Sequence[Sequence[Any]]
    rowcount: int


def execute(
    db: sa.Connection, sql: str, values: Sequence[Any] | Mapping[str, Any], *, fetch: bool = True
) -> Result:
    """Do as `db.exec_driver_sql` does, in the same transaction and with the same errors."""
    if db.dispatch.before_cursor_execute:  # a listener, such as a tracer, must see every statement
        result = db.exec_driver_sql(sql, values)
        return Result(result.all() if fetch else (), result.rowcount)
    if not db.in_transaction():
        db.begin()
    connection, failure = db.connection, db.dialect.loaded_dbapi.Error
    try:
        cursor = connection.cursor()
        cursor.execute(sql, values)
        # SQLite reads each row only as it is fetched, so that can fail too.
        return Result(cursor.fetchall() if fetch else (), cursor.rowcount)
    except failure as error:
        if dropped := db.dialect.is_disconnect(error, connection, None):
            db.invalidate(error)
        raise sa.exc.DBAPIError.instance(
            sql, None, error, failure, connection_invalidated=dropped, dialect=db.dialect
        ) from error


Converter = Callable[[Any], Any] | None


class _Compiled(NamedTuple):
    sql: str
    constants: Mapping[str, Any]  # the values that the statement was built with
    parameters: Sequence[tuple[str, Converter]]  # in order
    columns: Sequence[Converter]


class _Statement:
    """A statement whose changing values are named `bindparam`s. It may have no `IN` list."""

    def __init__(self, statement: sa.Select[*tuple[Any, ...]] | UpdateBase) -> None:
        self._statement = statement
        self._compiled: dict[str, _Compiled] = {}

    def _execute(self, db: sa.Connection, values: Mapping[str, Any]) -> Result:
        sql, constants, parameters, columns = self._for(db.dialect)
        values = {**constants, **values} if constants else values
        sent = [convert(values[name]) if convert else values[name] for name, convert in parameters]
        if db.dialect.positional:
            return execute(db, sql, tuple(sent), fetch=bool(columns))
        named = {name: value for (name, _), value in zip(parameters, sent, strict=True)}
        return execute(db, sql, named, fetch=bool(columns))

    def _for(self, dialect: sa.Dialect) -> _Compiled:
        if known := self._compiled.get(dialect.name):
            return known
        compiled = self._statement.compile(dialect=dialect)
        constants = {name: one.value for name, one in compiled.binds.items() if not one.required}
        parameters = [
            (name, compiled.binds[name].type.dialect_impl(dialect).bind_processor(dialect))
            for name in compiled.positiontup or compiled.bind_names.values()
        ]
        columns = [
            column.type.dialect_impl(dialect).result_processor(dialect, None)
            for column in self._statement.exported_columns
        ]
        self._compiled[dialect.name] = _Compiled(str(compiled), constants, parameters, columns)
        return self._compiled[dialect.name]


class Modification(_Statement):
    """An INSERT, UPDATE or DELETE."""

    def run(self, db: sa.Connection, values: Mapping[str, Any]) -> int:
        """Return the number of rows that it affected."""
        return self._execute(db, values).rowcount


class OneRow(_Statement):
    """A SELECT, or a change with RETURNING, that gives at most one row."""

    def find(self, db: sa.Connection, values: Mapping[str, Any]) -> list[Any] | None:
        if not (rows := self._execute(db, values).rows):
            return None
        pairs = zip(self._for(db.dialect).columns, rows[0], strict=True)
        return [convert(value) if convert else value for convert, value in pairs]


def inserter(
    model: type[DeclarativeBase], *, generated: str = "", if_new: bool = False
) -> Modification:
    """Return an INSERT that takes every column by name, except a key that the database makes."""
    names = (column.name for column in model.__table__.columns if column.name != generated)
    statement = postgresql.insert(model).inline().values({n: sa.bindparam(n) for n in names})
    # SQLite spells this as PostgreSQL does.
    return Modification(statement.on_conflict_do_nothing() if if_new else statement)


def select_fields(row_type: type) -> sa.Select[*tuple[Any, ...]]:
    """Select a named tuple's fields, each of which is `Annotated` with its column."""
    fields = get_type_hints(row_type, include_extras=True).values()
    return sa.select(*(get_args(field)[1] for field in fields))


def flushed(db: Session) -> sa.Connection:
    """Return the session's connection, for a statement that must come after its changes."""
    if db.autoflush:
        db.flush()
    return db.connection()
