"""Finding the writes that a call refers to. Each is one index lookup, however many there are."""

from datetime import datetime

from sqlalchemy import ColumnElement, and_, func, select
from sqlalchemy.orm import Session

from authsrv.core.clock import CLOCK_SKEW
from authsrv.core.database import any_row
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.states import LIFETIME, is_open


def find_started(db: Session, connection_id: str, which: ColumnElement[bool]) -> WriteRow | None:
    started = select(WriteRow).where(WriteRow.started_at.is_not(None), which)
    return db.scalar(started.where(WriteRow.connection_id == connection_id))


def open_requests(db: Session, connection_id: str, now: datetime) -> list[WriteRow]:
    """Return the connection's pending and approved requests. There are at most a few hundred."""
    mine = select(WriteRow).where(WriteRow.connection_id == connection_id, is_open(now))
    return list(db.scalars(mine.order_by(WriteRow.expires_at.desc())))


def recent_twin(db: Session, write: WriteRow, now: datetime) -> WriteRow | None:
    """Return the connection's last identical write, if it started in the last 10 minutes."""
    twins = select(WriteRow).where(
        WriteRow.connection_id == write.connection_id,
        WriteRow.fingerprint == write.fingerprint,
        WriteRow.started_at > now - LIFETIME,
        WriteRow.started_at <= now + CLOCK_SKEW,
    )
    return db.scalar(twins.order_by(WriteRow.started_at.desc()).limit(1))


def was_rejected(db: Session, write: WriteRow, which: ColumnElement[bool]) -> bool:
    """Return whether the owner rejected a request for the same call from the same connection."""
    return any_row(db, _rejected_twins(write), which)


def last_rejection(db: Session, write: WriteRow, now: datetime) -> datetime | None:
    """Return when the owner last rejected the same call, if that was in the last 10 minutes."""
    recent = (WriteRow.rejected_at > now - LIFETIME) & (WriteRow.rejected_at <= now + CLOCK_SKEW)
    return db.scalar(select(func.max(WriteRow.rejected_at)).where(_rejected_twins(write), recent))


def _rejected_twins(write: WriteRow) -> ColumnElement[bool]:
    return and_(
        WriteRow.connection_id == write.connection_id,
        WriteRow.fingerprint == write.fingerprint,
        WriteRow.started_at.is_(None),
        WriteRow.state == WriteState.REJECTED,
    )
