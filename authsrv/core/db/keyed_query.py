"""Queries that fetch rows by key. They come before each tool call, so each is built only once.

The event loop has no session, and runs `compile`'s SQL on the driver for many keys at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple, TypeVar, get_args, get_type_hints

import sqlalchemy as sa
from sqlalchemy.orm import Session

RowT = TypeVar("RowT", bound=tuple[Any, ...])


def select_fields(row_type: type) -> sa.Select[*tuple[Any, ...]]:
    """Select a named tuple's fields, each of which is `Annotated` with its column."""
    fields = get_type_hints(row_type, include_extras=True).values()
    return sa.select(*(get_args(field)[1] for field in fields))


class Compiled(NamedTuple):
    sql: str
    slots: int  # how many keys it takes
    converters: Sequence[tuple[int, Callable[[Any], Any]]]  # by column, where the type needs one


class KeyedQuery(Generic[RowT]):
    """A SELECT with no parameters, whose first column is a unique key of text or bytes."""

    def __init__(self, row_type: type[RowT], select: sa.Select[*tuple[Any, ...]]) -> None:
        self._row_type, self._columns = row_type, select.selected_columns
        # On PostgreSQL the query raises on a standby or a restored database, even if no row
        # matches. The check is part of it because a pooler may send each query to another server.
        checked = select.where(sa.func.require_present_primary())
        self._all = {"sqlite": select, "postgresql": checked}
        is_wanted = self._columns[0] == sa.bindparam("key")
        self._one = {name: query.where(is_wanted) for name, query in self._all.items()}
        self._compiled: dict[tuple[str, int], Compiled] = {}

    def find(self, session: Session, key: object) -> RowT | None:
        db = session.connection()
        driver: Any = db.connection.driver_connection
        with nullcontext() if db.dialect.name == "sqlite" else driver.lone_read():
            row = db.execute(self._one[db.dialect.name], {"key": key}).first()
        return tuple.__new__(self._row_type, row) if row else None

    def compile(self, dialect: sa.Dialect, count: int) -> Compiled:
        """Return the SQL for `count` keys, rounded up to a power of two so few are prepared."""
        slots = 1 << (count - 1).bit_length()
        if compiled := self._compiled.get((dialect.name, slots)):
            return compiled
        marker = sa.literal_column("?" if dialect.name == "sqlite" else "%s", sa.Text)
        select = self._all[dialect.name].where(self._columns[0].in_([marker] * slots))
        sql = str(select.compile(dialect=dialect))
        sql = sql.replace("%%s", "%s")  # SQLAlchemy escapes the markers
        converters = [
            (place, convert)
            for place, column in enumerate(self._columns)
            if (convert := column.type.dialect_impl(dialect).result_processor(dialect, None))
        ]
        compiled = self._compiled[dialect.name, slots] = Compiled(sql, slots, converters)
        return compiled

    def by_key(self, compiled: Compiled, rows: Sequence[Sequence[Any]]) -> dict[Any, RowT]:
        """Convert the driver's rows a column at a time, skipping those that are all null."""
        if not rows:
            return {}
        columns: list[Any] = list(zip(*rows, strict=True))
        for place, convert in compiled.converters:
            if columns[place].count(None) < len(rows):
                columns[place] = map(convert, columns[place])
        return {row[0]: tuple.__new__(self._row_type, row) for row in zip(*columns, strict=True)}
