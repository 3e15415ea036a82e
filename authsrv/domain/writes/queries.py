"""Finding writes: those that a call refers to, those still running, and totals for metrics."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, func, select, text
from sqlalchemy.orm import Mapped, Session

from authsrv.core.clock import latest_stamp
from authsrv.core.db.engine import any_row
from authsrv.core.errors import NotFound
from authsrv.core.events import Event
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.validation import find_bearer
from authsrv.domain.writes.models import WITHOUT_OUTCOME, WriteRow, WriteState
from authsrv.domain.writes.states import LIFETIME, is_in_state, is_open
from authsrv.domain.writes.write_request import Holder
from authsrv.guard.protocol.decisions import RunningWrites

RECENT = timedelta(minutes=5)
_REJECTED = WriteRow.started_at.is_(None) & (WriteRow.state == WriteState.REJECTED)
_OUTCOMES = ("started", "succeeded", "failed", "not_run", "unknown", "released", "refused")


def find_started(db: Session, connection_id: str, which: ColumnElement[bool]) -> WriteRow | None:
    started = select(WriteRow).where(WriteRow.started_at.is_not(None), which)
    return db.scalar(started.where(WriteRow.connection_id == connection_id))


def open_requests(db: Session, connection_id: str, now: datetime) -> list[WriteRow]:
    """Return the connection's pending and approved requests. There are at most a few hundred."""
    mine = select(WriteRow).where(WriteRow.connection_id == connection_id, is_open(now))
    return list(db.scalars(mine.order_by(WriteRow.expires_at.desc())))


def twins_of(write: WriteRow, *other_fingerprints: bytes) -> ColumnElement[bool]:
    """Match the writes of the same connection for the same call, however it was spelled."""
    same_call = WriteRow.fingerprint.in_({write.fingerprint, *other_fingerprints})
    return (WriteRow.connection_id == write.connection_id) & same_call


def recent_twin(db: Session, twins: ColumnElement[bool], now: datetime) -> WriteRow | None:
    """Return the last of these writes, if it started in the last 10 minutes."""
    recent = select(WriteRow).where(twins, _is_recent(WriteRow.started_at, now))
    return db.scalar(recent.order_by(WriteRow.started_at.desc()).limit(1))


def was_rejected(db: Session, requests: ColumnElement[bool]) -> bool:
    return any_row(db, requests, _REJECTED)


def last_rejection(db: Session, twins: ColumnElement[bool], now: datetime) -> datetime | None:
    """Return when the owner last rejected one of these, if that was in the last 10 minutes."""
    recent = _is_recent(WriteRow.rejected_at, now)
    return db.scalar(select(func.max(WriteRow.rejected_at)).where(twins, _REJECTED, recent))


def _is_recent(moment: Mapped[datetime | None], now: datetime) -> ColumnElement[bool]:
    return (moment > now - LIFETIME) & (moment <= latest_stamp(now))


def list_running(db: Session, resource_id: str, body: Holder, now: datetime) -> RunningWrites:
    """Name the writes that a token's holder has running, on any of your nodes."""
    if (context := find_bearer(db, body.token, resource_id, now)) is None:
        raise NotFound("token: It is not active at this resource.")
    theirs = Connection.id == context.connection_id
    if context.client_id:  # an app keeps its MCP session when it steps up to a new connection
        theirs = Connection.client_id == context.client_id
    running = select(WriteRow.tool).where(
        WriteRow.user_id == context.user_id,
        WriteRow.agent_id == context.agent_id,
        is_in_state(WriteState.RUNNING, now),
        WriteRow.connection.has(theirs & (Connection.resource_id == resource_id)),
    )
    return RunningWrites(tools=sorted(db.scalars(running.distinct())))


def recent_outcomes(db: Session, now: datetime) -> dict[str, int]:
    counts = select(Event.kind, func.count()).where(Event.at > now - RECENT).group_by(Event.kind)
    found = dict(db.execute(counts).all())
    return {outcome: found.get(f"write.{outcome}", 0) for outcome in _OUTCOMES}


def unknown_writes(db: Session, now: datetime) -> list[str]:
    """Return the ids of the last day's writes whose outcome is unknown, newest first."""
    unknown = is_in_state(WriteState.UNKNOWN, now)
    recent = WriteRow.started_at > now - timedelta(days=1)
    query = select(WriteRow.id).where(text(WITHOUT_OUTCOME), unknown, recent)
    return list(db.scalars(query.order_by(WriteRow.started_at.desc())))
