"""Finding the writes that a call refers to. Each is one index lookup, however many there are."""

from datetime import datetime

from sqlalchemy import ColumnElement, and_, exists, func, select
from sqlalchemy.orm import Session

from authsrv.core.clock import CLOCK_SKEW
from authsrv.domain.writes.models import Write, WriteState
from authsrv.domain.writes.states import LIFETIME, is_open


def find_started(db: Session, connection_id: str, which: ColumnElement[bool]) -> Write | None:
    started = select(Write).where(Write.started_at.is_not(None), which)
    return db.scalar(started.where(Write.connection_id == connection_id))


def open_requests(db: Session, connection_id: str, now: datetime) -> list[Write]:
    """Return the connection's pending and approved requests. There are at most a few hundred."""
    mine = select(Write).where(Write.connection_id == connection_id, is_open(now))
    return list(db.scalars(mine.order_by(Write.expires_at.desc())))


def recent_twin(db: Session, write: Write, now: datetime) -> Write | None:
    """Return the connection's last identical write, if it started in the last 10 minutes."""
    twins = select(Write).where(
        Write.connection_id == write.connection_id,
        Write.fingerprint == write.fingerprint,
        Write.started_at > now - LIFETIME,
        Write.started_at <= now + CLOCK_SKEW,
    )
    return db.scalar(twins.order_by(Write.started_at.desc()).limit(1))


def was_rejected(db: Session, write: Write, which: ColumnElement[bool]) -> bool:
    """Return whether the owner rejected a request for the same call from the same connection."""
    return bool(db.scalar(select(exists().where(_rejected_twins(write), which))))


def last_rejection(db: Session, write: Write, now: datetime) -> datetime | None:
    """Return when the owner last rejected the same call, if that was in the last 10 minutes."""
    recent = (Write.rejected_at > now - LIFETIME) & (Write.rejected_at <= now + CLOCK_SKEW)
    return db.scalar(select(func.max(Write.rejected_at)).where(_rejected_twins(write), recent))


def _rejected_twins(write: Write) -> ColumnElement[bool]:
    return and_(
        Write.connection_id == write.connection_id,
        Write.fingerprint == write.fingerprint,
        Write.started_at.is_(None),
        Write.state == WriteState.REJECTED,
    )
