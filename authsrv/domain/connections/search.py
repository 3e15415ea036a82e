"""Counting, searching and filtering an owner's connections."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, case, false, func, or_, select
from sqlalchemy.orm import Session

from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.clients.models import Client
from authsrv.domain.connections.models import Connection, can_write, live
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import all_resources

UNUSED_AFTER = timedelta(days=30)


class AccessFilter(StrEnum):
    TRADE = "trade"
    READ = "read"


class StatusFilter(StrEnum):
    UNUSED = "unused"
    ENDED = "ended"


@dataclass(frozen=True)
class Filter:
    """The default matches every live connection."""

    words: tuple[str, ...] = ()
    agent_id: str | None = None
    access: AccessFilter | None = None
    status: StatusFilter | None = None


@dataclass(frozen=True)
class Counts:
    """How many connections each agent has, and how many of those can write."""

    by_agent: Counter[str]
    writing: Counter[str]


def is_unused(connection: Connection | type[Connection], now: datetime) -> Any:
    """Return whether a connection is unused or, given the class, the condition for that."""
    return connection.active_at <= now - UNUSED_AFTER


@dataclass(frozen=True)
class Search:
    """Queries over one user's connections."""

    db: Session
    user_id: str
    now: datetime

    @cached_property
    def resources(self) -> list[Resource]:
        return all_resources(self.db)

    def counts(self, which: Filter) -> Counts:
        tally = select(Connection.agent_id, func.count(), func.count().filter(self._writes))
        rows = self.db.execute(tally.where(*self._matching(which)).group_by(Connection.agent_id))
        counts = Counts(Counter(), Counter())
        for agent_id, total, writing in rows:
            counts.by_agent[agent_id], counts.writing[agent_id] = total, writing
        return counts

    def total(self, which: Filter) -> int:
        return self.counts(which).by_agent.total()

    def last_added(self, which: Filter) -> datetime | None:
        return self.db.scalar(select(func.max(Connection.created_at)).where(*self._matching(which)))

    def find(self, which: Filter, offset: int, limit: int) -> list[Connection]:
        """Return the matches, newest first. Among live ones, those that can write come first."""
        found = select(Connection).where(*self._matching(which))
        if which.status is StatusFilter.ENDED:
            ended_at = func.coalesce(Connection.closed_at, Connection.expires_at)
            found = found.order_by(ended_at.desc())
        else:
            found = found.order_by(case((self._writes, 0), else_=1), Connection.created_at.desc())
        return list(self.db.scalars(found.order_by(Connection.id).offset(offset).limit(limit)))

    def _matching(self, which: Filter) -> list[ColumnElement[bool]]:
        where = [Connection.user_id == self.user_id, *map(self._mentions, which.words)]
        where.append(~live(self.now) if which.status is StatusFilter.ENDED else live(self.now))
        if which.status is StatusFilter.UNUSED:
            where.append(is_unused(Connection, self.now))
        if which.agent_id:
            where.append(Connection.agent_id == which.agent_id)
        if which.access:
            where.append(self._writes if which.access is AccessFilter.TRADE else ~self._writes)
        return where

    def _mentions(self, word: str) -> ColumnElement[bool]:
        """Match a word in the names that a connection's row shows."""
        # SQLite ignores case only in ASCII, so other words are tried in their usual spellings.
        spellings = {word} if word.isascii() else {word, word.lower(), word.upper(), word.title()}

        def found_in(text: SQLColumnExpression[Any]) -> ColumnElement[bool]:
            return or_(*(text.icontains(way, autoescape=True) for way in spellings))

        tagged = Connection.id.endswith(word[1:], autoescape=True) if word[0] == "#" else false()
        # An ended connection keeps the name that its agent had, and never matches a later owner's.
        names = Connection.label, Connection.site, Connection.device, Connection.agent_name
        owned = select(Agent.id).join(Ownership).where(Ownership.user_id == self.user_id)
        of_agent = Connection.agent_id.in_(owned.where(found_in(Agent.name)))
        of_app = Connection.client.has(found_in(Client.name))  # its own name, if it was renamed
        return or_(*map(found_in, names), found_in(Connection.hint), of_agent, of_app, tagged)

    @property
    def _writes(self) -> ColumnElement[bool]:
        return can_write(self.resources)
