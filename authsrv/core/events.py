"""The append-only record of who did what. It never holds a secret."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import Index, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.database import Base, Serial


class Actor(StrEnum):
    USER = "user"
    APP = "app"  # whatever holds a connection's token
    OPERATOR = "operator"
    SYSTEM = "system"


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (
        Index(None, "connection_id", "id"),
        Index(None, "user_id", "id"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[datetime] = mapped_column(index=True)
    kind: Mapped[str]
    actor: Mapped[Actor]
    user_id: Mapped[str | None]
    agent_id: Mapped[str | None]
    connection_id: Mapped[str | None]
    detail: Mapped[dict[str, Any]]


def record(
    db: Session,
    kind: str,
    actor: Actor,
    now: datetime,
    *,
    user_id: str | None = None,
    agent_id: str | None = None,
    connection_id: str | None = None,
    **detail: object,
) -> None:
    subject = {"user_id": user_id, "agent_id": agent_id, "connection_id": connection_id}
    db.add(Event(at=now, kind=kind, actor=actor, detail=detail, **subject))


def history_of(db: Session, connection_id: str, offset: int, limit: int) -> list[Event]:
    newest_first = (
        select(Event).where(Event.connection_id == connection_id).order_by(Event.id.desc())
    )
    return list(db.scalars(newest_first.offset(offset).limit(limit)))
