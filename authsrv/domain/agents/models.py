"""Agents, who owns each, and each owner's limits and pause."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, ForeignKey, Index, UniqueConstraint, select
from sqlalchemy.orm import (
    InstrumentedAttribute,
    Mapped,
    column_property,
    mapped_column,
    relationship,
)

from authsrv.core.clock import latest_stamp
from authsrv.core.db.engine import Base, Serial, partial_index


class SourceKind(StrEnum):
    DATABASE = "database"
    API = "api"
    REGISTRY = "registry"

    @property
    def label(self) -> str:
        return "agents API" if self is SourceKind.API else self.value


class OwnershipStatus(StrEnum):
    """What the source last said about an ownership. Every status but `OWNER` pauses access."""

    OWNER = "owner"
    OUTGOING = "outgoing"  # sold, but the sale could still be undone
    DISOWNED = "disowned"  # the source names another owner, so access will be revoked
    GONE = "gone"  # the source names no owner, so access will be revoked after a day


class Agent(Base):
    """Something a person owns. It may hold funds, so it is never deleted."""

    __tablename__ = "agents"
    __table_args__ = (Index("ix_agents_grant", "id", "name", "source"),)

    id: Mapped[str] = mapped_column(primary_key=True)  # the id that its source knows it by
    source: Mapped[SourceKind]
    name: Mapped[str]
    created_at: Mapped[datetime]
    onboarded_at: Mapped[datetime | None]
    archived_at: Mapped[datetime | None]

    @property
    def is_local(self) -> bool:
        return self.source is SourceKind.DATABASE


@dataclass(frozen=True)
class Period:
    """A rolling window in which an agent's spending can be limited, and the words for it."""

    name: str
    length: timedelta
    span: str
    label: str
    per: str  # follows an amount

    @property
    def field(self) -> str:
        """What its limit is called in forms, commands and JSON, and on an ownership."""
        return f"{self.name}_limit"


DAILY = Period("daily", timedelta(hours=24), "24 hours", "daily limit", "a day")
MONTHLY = Period("monthly", timedelta(days=30), "30 days", "30-day limit", "in 30 days")
PERIODS = (DAILY, MONTHLY)


class AgentLimits(Base):
    """A user's limits for an agent. They are kept if the ownership is lost and regained."""

    __tablename__ = "daily_limits"

    agent_id: Mapped[str] = mapped_column(ForeignKey("agents.id"), primary_key=True)
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"), primary_key=True)
    amount: Mapped[Decimal | None]
    monthly_amount: Mapped[Decimal | None]
    notices: Mapped[dict[str, Any] | None]  # when each notice about a limit was last sent


class Pause(Base):
    """An agent's trading is paused for this user. Like its limits, this outlasts ownership."""

    __tablename__ = "pauses"

    agent_id: Mapped[str] = mapped_column(ForeignKey("agents.id"), primary_key=True)
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"), primary_key=True)
    at: Mapped[datetime]


def _read_from(
    column: InstrumentedAttribute[Any], agent_id: Mapped[str], user_id: Mapped[str]
) -> Mapped[Any]:
    """Map a column of another table, from its row for the same agent and user."""
    table = column.class_
    same = select(column).where(table.agent_id == agent_id, table.user_id == user_id)
    return column_property(same.correlate_except(table).scalar_subquery())


class Ownership(Base):
    """A user owns an agent, for as long as this row exists.

    For a local agent, this row is the authority. For any other, it caches what the source last
    said. A source may name identities of several users, and each of them then has a row.
    """

    __tablename__ = "ownerships"
    __table_args__ = (
        UniqueConstraint("agent_id", "user_id"),
        partial_index("uq_ownerships_ours", "agent_id", where="identity IS NULL", unique=True),
        Index(None, "asked_at", "id"),
        Index("ix_ownerships_grant", "agent_id", "user_id", "standing", "identity", "answered_at"),
        {"sqlite_autoincrement": True},  # a late answer must not reach the next owner's row
    )

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    agent_id: Mapped[str] = mapped_column(ForeignKey("agents.id"))
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"), index=True)
    identity: Mapped[str | None] = mapped_column(ForeignKey("identities.name"), index=True)
    status: Mapped[OwnershipStatus] = mapped_column("standing", default=OwnershipStatus.OWNER)
    # Both hold the time at which a request was sent, since a slow reply may already be out of date.
    asked_at: Mapped[datetime | None]
    answered_at: Mapped[datetime | None]
    gone_until: Mapped[datetime | None]  # the end of the grace period, while the status is GONE
    block: Mapped[int] = mapped_column(BigInteger, default=0)  # where a chain last confirmed it
    # Read-only: `connections.limits` sets the limits, and `writes.pausing` the pause.
    daily_limit: Mapped[Decimal | None] = _read_from(AgentLimits.amount, agent_id, user_id)
    monthly_limit: Mapped[Decimal | None] = _read_from(
        AgentLimits.monthly_amount, agent_id, user_id
    )
    paused_at: Mapped[datetime | None] = _read_from(Pause.at, agent_id, user_id)

    agent: Mapped[Agent] = relationship(lazy="joined", innerjoin=True)


def who_answers_for(source: SourceKind) -> SourceKind:
    """Return the source to ask. For a local agent it is the agents API, which may take it over."""
    return SourceKind.API if source is SourceKind.DATABASE else source


def is_unset(stamp: InstrumentedAttribute[datetime | None], now: datetime) -> ColumnElement[bool]:
    """Match a timestamp that is null or is in the future, where only a wrong clock could put it."""
    return stamp.is_(None) | (stamp > latest_stamp(now))


def answered_before(
    asked_at: datetime | ColumnElement[datetime], now: datetime
) -> ColumnElement[bool]:
    """Match ownerships whose stored answer is no newer than `asked_at`, and so may be replaced."""
    return (Ownership.answered_at <= asked_at) | is_unset(Ownership.answered_at, now)
