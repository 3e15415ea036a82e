"""Counting, searching and filtering an owner's connections."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Select,
    SQLColumnExpression,
    func,
    literal,
    or_,
    select,
    union_all,
)
from sqlalchemy.orm import Session

from authsrv.core.revocations import Revocation
from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.connections.models import Connection, can_write, live, unended
from authsrv.domain.resources.models import Resource

UNUSED_AFTER = timedelta(days=30)

_LAST_ACTIVE = func.coalesce(Connection.last_used_at, Connection.created_at)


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
    ids: Sequence[str] | None = None  # all the matches, if `some_ids` has found them already


@dataclass(frozen=True)
class Counts:
    """How many connections each agent has, and how many of those can write."""

    by_agent: Counter[str]
    writing: Counter[str]

    def total(self, agent_id: str | None, access: AccessFilter | None) -> int:
        of = {
            None: self.by_agent,
            AccessFilter.TRADE: self.writing,
            AccessFilter.READ: self.by_agent - self.writing,
        }
        return of[access][agent_id] if agent_id else of[access].total()


def is_unused(connection: Connection, now: datetime) -> bool:
    return (connection.last_used_at or connection.created_at) <= now - UNUSED_AFTER


def live_and_ended(db: Session, now: datetime) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
    """Return the conditions for listing live and ended connections. They must not grant access.

    A revocation is rarely pending, and looking for one for each row would triple a count's time.
    """
    if db.scalar(select(Revocation.id).limit(1)) is not None:
        return live(now), ~live(now)
    has_end = Connection.ended_at.is_not(None) | Connection.expires_at.is_not(None)  # as indexed
    return unended(now), has_end & ~unended(now)


@dataclass(frozen=True)
class Search:
    """Queries over one user's connections. `resources` are those that have not been removed."""

    db: Session
    user_id: str
    resources: list[Resource]
    now: datetime

    def counts(self, which: Filter) -> Counts:
        tally = select(Connection.agent_id, func.count(), func.count().filter(self._writes))
        rows = self.db.execute(tally.where(*self._matching(which)).group_by(Connection.agent_id))
        counts = Counts(Counter(), Counter())
        for agent_id, total, writing in rows:
            counts.by_agent[agent_id], counts.writing[agent_id] = total, writing
        return counts

    def some_ids(self, which: Filter, most: int) -> Sequence[str]:
        """Return the ids of up to `most` matches. It stops reading once it has that many."""
        return self.db.scalars(self._ids(which).limit(most)).all()

    def last_added(self, which: Filter) -> datetime | None:
        times = select(Connection.created_at).where(*self._matching(which))
        return self.db.scalar(times.order_by(Connection.created_at.desc()).limit(1))

    def find(self, which: Filter, offset: int, limit: int) -> list[Connection]:
        """Return the matches, newest first. Among live ones, those that can write come first."""
        matches = self._ids(which)
        at: ColumnElement[Any] = Connection.created_at.expression
        groups = [matches.where(self._writes), matches.where(~self._writes)]
        if which.status is StatusFilter.ENDED:
            at, groups = func.coalesce(Connection.closed_at, Connection.expires_at), [matches]
        # Each group is read in the order of an index, only as far as this page could reach.
        heads = (
            group.add_columns(literal(rank).label("rank"), at.label("at"))
            .order_by(at.desc(), Connection.id)
            .limit(offset + limit)
            for rank, group in enumerate(groups)
        )
        both = union_all(*(select(head.subquery()) for head in heads)).subquery()
        found = select(Connection).join(both, both.c.id == Connection.id)
        in_order = found.order_by(both.c.rank, both.c.at.desc(), both.c.id)
        return list(self.db.scalars(in_order.offset(offset).limit(limit)))

    def _ids(self, which: Filter) -> Select[str]:
        if which.ids is not None:
            return select(Connection.id).where(Connection.id.in_(which.ids))
        # Left to itself, SQLite would sort every live match, or read whole rows to find ended ones.
        index = "counts" if which.status is StatusFilter.ENDED else "user_id_created_at"
        ids = select(Connection.id).where(*self._matching(which))
        return ids.with_hint(Connection, f"INDEXED BY ix_connections_{index}", "sqlite")

    @cached_property
    def _live_and_ended(self) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
        return live_and_ended(self.db, self.now)

    def _matching(self, which: Filter) -> list[ColumnElement[bool]]:
        where = [Connection.user_id == self.user_id, *map(self._mentions, which.words)]
        is_live, has_ended = self._live_and_ended
        where.append(has_ended if which.status is StatusFilter.ENDED else is_live)
        if which.status is StatusFilter.UNUSED:
            where.append(self.now - UNUSED_AFTER >= _LAST_ACTIVE)
        if which.agent_id:
            where.append(Connection.agent_id == which.agent_id)
        if which.access:
            where.append(self._writes if which.access is AccessFilter.TRADE else ~self._writes)
        return where

    def _mentions(self, word: str) -> ColumnElement[bool]:
        """Match a word in the names that a connection's row shows."""
        # SQLite ignores case only in ASCII, so other words are tried in their usual spellings.
        spellings = {word} if word.isascii() else {word, word.lower(), word.upper(), word.title()}

        is_sqlite = self.db.get_bind().dialect.name == "sqlite"

        def found_in(text: SQLColumnExpression[Any]) -> ColumnElement[bool]:
            contains = text.contains if is_sqlite else text.icontains  # the same, but quicker
            return or_(*(contains(way, autoescape=True) for way in spellings))

        # An ended connection keeps the name that its agent had, and never matches a later owner's.
        names = Connection.label, Connection.site, Connection.device, Connection.agent_name
        owned = select(Agent.id).join(Ownership).where(Ownership.user_id == self.user_id)
        of_agent = Connection.agent_id.in_(owned.where(found_in(Agent.name)))
        return or_(*map(found_in, names), found_in(Connection.hint), of_agent)

    @property
    def _writes(self) -> ColumnElement[bool]:
        return can_write(self.resources)
