from datetime import datetime
from decimal import Decimal
from enum import StrEnum

from sqlalchemy import BigInteger, ForeignKey, Index, UniqueConstraint, select
from sqlalchemy.orm import Mapped, column_property, mapped_column, relationship

from authsrv.core.database import Base, Serial, partial_index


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


class DailyLimit(Base):
    """A user's daily limit for an agent. It is kept if the ownership is lost and regained."""

    __tablename__ = "daily_limits"

    agent_id: Mapped[str] = mapped_column(ForeignKey("agents.id"), primary_key=True)
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"), primary_key=True)
    amount: Mapped[Decimal | None]


class Pause(Base):
    """An agent's trading is paused for this user. Like the daily limit, it outlasts ownership."""

    __tablename__ = "pauses"

    agent_id: Mapped[str] = mapped_column(ForeignKey("agents.id"), primary_key=True)
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"), primary_key=True)
    at: Mapped[datetime]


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
    # Read-only: `connections.limits` sets it.
    daily_limit: Mapped[Decimal | None] = column_property(
        select(DailyLimit.amount)
        .where(DailyLimit.agent_id == agent_id, DailyLimit.user_id == user_id)
        .correlate_except(DailyLimit)
        .scalar_subquery()
    )
    # Read-only: `writes.pausing` sets it.
    paused_at: Mapped[datetime | None] = column_property(
        select(Pause.at)
        .where(Pause.agent_id == agent_id, Pause.user_id == user_id)
        .correlate_except(Pause)
        .scalar_subquery()
    )

    agent: Mapped[Agent] = relationship(lazy="joined", innerjoin=True)
