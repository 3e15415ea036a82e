"""What the owner and the MCP server say about a write: approve, reject, and how it went."""

from datetime import datetime

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session, contains_eager

from authsrv.connections.models import Connection, live
from authsrv.core.database import lock
from authsrv.core.errors import NotFound, Refusal
from authsrv.core.events import Actor
from authsrv.resources.models import Confirm
from authsrv.writes.decide import LIFETIME
from authsrv.writes.ledger import record_write
from authsrv.writes.models import Outcome, Write


class Conflict(Refusal):
    status = 409
    code = "conflict"


def waiting_for(db: Session, user_id: str, now: datetime, offset: int, limit: int) -> list[Write]:
    waiting = _waiting(user_id, now).options(contains_eager(Write.connection))
    return list(db.scalars(waiting.order_by(Write.created_at.desc()).offset(offset).limit(limit)))


def count_waiting(db: Session, user_id: str, now: datetime) -> int:
    return db.execute(_waiting(user_id, now).with_only_columns(func.count())).scalar_one()


def owners_write(db: Session, user_id: str, write_id: str) -> Write:
    """Or the renewal that ran in its place: told that nothing ran, an owner would trade again."""
    write = db.get(Write, write_id)
    if write is None or write.user_id != user_id or write.confirm is not Confirm.SITE:
        raise NotFound("This account has no such request. Is it the account that owns the agent?")
    family = select(Write).filter_by(connection_id=write.connection_id, origin_id=write.origin_id)
    return db.scalar(family.where(Write.started_at.is_not(None))) or write


def resources_write(db: Session, resource_id: str, write_id: str) -> Write:
    write = db.get(Write, write_id)
    if write is None or write.connection.resource_id != resource_id:
        raise NotFound("There is no such write.")
    return write


def approve(db: Session, write: Write, now: datetime) -> None:
    _hold(db, write)
    if write.started_at or (write.approved_at and not write.rejected_at):
        return
    if write.rejected_at or write.expires_at <= now or not write.connection.is_live(now):
        raise Conflict("This request can no longer be approved.")
    write.approved_at, write.expires_at = now, now + LIFETIME
    record_write(db, "approved", Actor.USER, write, now)


def reject(db: Session, write: Write, actor: Actor, now: datetime) -> None:
    """An approval can be taken back until the write starts."""
    _hold(db, write)
    if write.started_at:
        raise Conflict("This has already started, so it cannot be rejected.")
    if not write.rejected_at:
        write.rejected_at = now
        record_write(db, "rejected", actor, write, now)


def cancel_open_requests(db: Session, agent_id: str, user_id: str, now: datetime) -> None:
    """Cancel an agent's unanswered and approved requests. The caller has locked its ownership."""
    open_requests = select(Write).where(
        Write.agent_id == agent_id,
        Write.user_id == user_id,
        Write.started_at.is_(None),
        Write.rejected_at.is_(None),
        Write.expires_at > now,
    )
    for write in db.scalars(open_requests).all():
        write.expires_at = now


def report(db: Session, write: Write, outcome: Outcome, detail: str | None, now: datetime) -> None:
    _hold(db, write)
    if write.outcome is outcome:
        return
    if write.outcome is not Outcome.RUNNING:
        raise Conflict("This write has not started, or its outcome is already known.")
    write.outcome, write.detail = outcome, detail
    record_write(db, outcome, Actor.APP, write, now, note=detail)


def _hold(db: Session, write: Write) -> None:
    """A write changes only under its connection's lock, as in `decide`."""
    lock(db, Connection, Connection.id == write.connection_id)
    if not lock(db, Write, Write.id == write.id):  # its account was deleted meanwhile
        raise NotFound("There is no such write.")


def _waiting(user_id: str, now: datetime) -> Select[Write]:
    return (
        select(Write)
        .join(Write.connection)
        .where(Write.user_id == user_id, Write.expires_at > now, Write.confirm == Confirm.SITE)
        .where(Write.approved_at.is_(None), Write.rejected_at.is_(None), live(now))
    )
