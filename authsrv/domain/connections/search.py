"""Counting, searching and filtering an owner's connections."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

from sqlalchemy import ColumnElement, false, func, or_, select
from sqlalchemy.orm import Session

from authsrv.domain.agents.models import Agent
from authsrv.domain.clients.models import Client
from authsrv.domain.connections.models import Connection, live
from authsrv.domain.resources.models import Resource

UNUSED_AFTER = timedelta(days=30)

_LAST_ACTIVE = func.coalesce(Connection.last_used_at, Connection.created_at)


class Access(StrEnum):
    TRADE = "trade"
    READ = "read"


class Status(StrEnum):
    UNUSED = "unused"
    ENDED = "ended"


@dataclass(frozen=True)
class Filter:
    """The default matches every live connection."""

    words: tuple[str, ...] = ()
    agent_id: str | None = None
    access: Access | None = None
    status: Status | None = None


@dataclass(frozen=True)
class Counts:
    """How many live connections each agent has."""

    live: Counter[str]
    writing: Counter[str]
    unused: Counter[str]


def is_unused(connection: Connection, now: datetime) -> bool:
    return (connection.last_used_at or connection.created_at) <= now - UNUSED_AFTER


@dataclass(frozen=True)
class Search:
    """Queries over one user's connections. `resources` are those that have not been removed."""

    db: Session
    user_id: str
    resources: list[Resource]
    now: datetime

    def counts(self, which: Filter) -> Counts:
        tally = func.count(), func.count().filter(self._writes), func.count().filter(self._unused)
        query = select(Connection.agent_id, *tally).where(*self._matching(which))
        rows = self.db.execute(query.group_by(Connection.agent_id)).all()
        return Counts(*(Counter({row[0]: row[column] for row in rows}) for column in (1, 2, 3)))

    def find(self, which: Filter, offset: int, limit: int) -> list[Connection]:
        """Return the matches, newest first. Among live ones, those that can write come first."""
        order: list[ColumnElement[Any]]
        if which.status is Status.ENDED:
            order = [func.coalesce(Connection.closed_at, Connection.expires_at).desc()]
        else:
            order = [self._writes.desc(), Connection.created_at.desc()]
        # Only the ids are sorted, so that the joins are made for one page and not for every match.
        ids = select(Connection.id).where(*self._matching(which)).order_by(*order, Connection.id)
        page = Connection.id.in_(ids.offset(offset).limit(limit).correlate(None))
        return list(self.db.scalars(select(Connection).where(page).order_by(*order, Connection.id)))

    def _matching(self, which: Filter) -> list[ColumnElement[bool]]:
        where = [Connection.user_id == self.user_id, *map(_mentions, which.words)]
        where.append(~live(self.now) if which.status is Status.ENDED else live(self.now))
        if which.status is Status.UNUSED:
            where.append(self._unused)
        if which.agent_id:
            where.append(Connection.agent_id == which.agent_id)
        if which.access:
            where.append(self._writes if which.access is Access.TRADE else ~self._writes)
        return where

    @property
    def _unused(self) -> ColumnElement[bool]:
        return self.now - UNUSED_AFTER >= _LAST_ACTIVE

    @property
    def _writes(self) -> ColumnElement[bool]:
        cases = [
            (Connection.scope == scope.name) & (Connection.resource_id == resource.id)
            for resource in self.resources
            for scope in resource.scopes.root
            if scope.writes
        ]
        # A bare FALSE is not allowed in PostgreSQL's ORDER BY.
        return func.coalesce(or_(false(), *cases), false())


def _mentions(word: str) -> ColumnElement[bool]:
    """Match a word in anything that a connection's row shows."""
    # SQLite ignores case only in ASCII, so other words are tried in their usual spellings.
    spellings = {word} if word.isascii() else {word, word.lower(), word.upper(), word.title()}

    def found_in(*columns: object) -> ColumnElement[bool]:
        text = (func.coalesce(column, "") for column in columns)
        return or_(*(one.icontains(way, autoescape=True) for one in text for way in spellings))

    own = Connection.label, Connection.site, Connection.device, Connection.hint
    # An ended connection keeps the name that its agent had, and must not match a later one.
    agent = select(Agent.name).where(Agent.id == Connection.agent_id).scalar_subquery()
    app = select(Client.name).where(Client.id == Connection.client_id).scalar_subquery()
    return found_in(*own, func.coalesce(Connection.agent_name, agent), app)
