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
    """What the source last said of an ownership. All but the first pause access."""

    OWNER = "owner"
    OUTGOING = "outgoing"  # sold, but the sale could still be undone
    DISOWNED = "disowned"  # another owner is named: ended, unless the source seems broken
    GONE = "gone"  # no owner is named: ended likewise, but only after a day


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
    """It outlives the ownership: unlinking, or one wrong answer from a source, must not lift it."""

    __tablename__ = "daily_limits"

    agent_id: Mapped[str] = mapped_column(ForeignKey("agents.id"), primary_key=True)
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"), primary_key=True)
    amount: Mapped[Decimal | None]


class Ownership(Base):
    """A user owns an agent, for as long as this row exists.

    In our database the row is the fact. Elsewhere the owner is an identity and the row is the
    source's last answer; a source may name identities of several users.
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
    standing: Mapped[OwnershipStatus] = mapped_column(default=OwnershipStatus.OWNER)
    # Both hold the time of a question, never of its reply: an answer is as old as its question.
    asked_at: Mapped[datetime | None]
    answered_at: Mapped[datetime | None]
    gone_until: Mapped[datetime | None]  # while it is gone: when the day of grace is over
    block: Mapped[int] = mapped_column(BigInteger, default=0)  # where a chain last confirmed it
    # Read-only: `connections.limits` sets it.
    daily_limit: Mapped[Decimal | None] = column_property(
        select(DailyLimit.amount)
        .where(DailyLimit.agent_id == agent_id, DailyLimit.user_id == user_id)
        .correlate_except(DailyLimit)
        .scalar_subquery()
    )

    agent: Mapped[Agent] = relationship(lazy="joined", innerjoin=True)
