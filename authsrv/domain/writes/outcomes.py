"""What an MCP server reports about a write. Every report is safe to repeat."""

from datetime import datetime

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from authsrv.core.database import RowLock, lock
from authsrv.core.errors import Conflict, NotFound
from authsrv.core.events import Actor
from authsrv.domain.agents.models import Agent, Ownership, OwnershipStatus
from authsrv.domain.connections.models import Connection
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes import attempts, ledger
from authsrv.domain.writes.approvals import lock_write, reject
from authsrv.domain.writes.models import Write, WriteAttempt, WriteState
from authsrv.domain.writes.queries import recent_twin, was_rejected
from authsrv.domain.writes.states import Move, finish, move

_ITS_CONNECTION = RowLock(
    Connection,
    Connection.id
    == select(Write.connection_id).where(Write.id == bindparam("write")).scalar_subquery(),
    Connection.resource_id == bindparam("resource"),
)


def get_write(db: Session, resource_id: str, write_id: str) -> Write:
    write = db.get(Write, write_id)
    if write is None or write.connection.resource_id != resource_id:
        raise NotFound("There is no such write.")
    return write


def report_outcome(
    db: Session, resource_id: str, write_id: str, outcome: str, detail: str | None, now: datetime
) -> None:
    # Nearly every report is the first of a write that ran, and takes this short way.
    if outcome in (Move.SUCCEEDED, Move.FAILED):
        locked = _ITS_CONNECTION.take(db, write=write_id, resource=resource_id)
        if locked and finish(db, resource_id, write_id, Move(outcome), detail, now):
            return
    write = get_write(db, resource_id, write_id)
    if outcome == "declined":
        reject(db, write, Actor.APP, now)
        return
    if releases := outcome == Move.NOT_RUN:
        _lock_ledger(db, write)
    lock_write(db, write)
    if write.state != outcome:
        write.detail = detail
        move(db, write, Move(outcome), Actor.APP, now)
        if releases:
            ledger.release(db, write)


def report_undispatched(db: Session, resource_id: str, attempt_id: str, now: datetime) -> None:
    """Void the attempt. If it had started a write, release the amount and reopen the request."""
    key = attempts.key(resource_id, attempt_id)
    if attempts.insert(db, key, now):
        return
    attempt = db.get_one(WriteAttempt, key)
    if not attempt.write_id or (write := db.get(Write, attempt.write_id)) is None:
        return
    ownership = _lock_ledger(db, write)
    lock_write(db, write)
    db.refresh(attempt)
    if attempt.write_id is None:
        return
    if write.attempt_id != key or write.state is not WriteState.RUNNING:
        raise Conflict("That attempt was dispatched.", cause=f"write {write.id} is {write.state}")
    attempt.write_id = None
    if attempt.continues_id:  # the tool is waiting for input, which the client can send again
        write.attempt_id = attempt.continues_id
        return

    started_at = write.started_at
    assert started_at
    ledger.release(db, write)
    move(db, write, Move.RELEASED, Actor.APP, now)
    write.amount = attempt.shown_amount
    still_owner = ownership and ownership.standing is OwnershipStatus.OWNER
    if write.confirm is Confirm.NEVER or not still_owner:
        move(db, write, Move.CANCELLED, Actor.SYSTEM, now)
    # If the app repeated the call meanwhile, the repeat's result applies to this request too.
    elif (twin := recent_twin(db, write, now)) and twin.created_at > started_at:
        move(db, write, Move.SUPERSEDED, Actor.SYSTEM, now)
        write.origin_id = twin.origin_id
    elif was_rejected(db, write, Write.rejected_at > started_at):
        move(db, write, Move.REJECTED, Actor.SYSTEM, now)


def _lock_ledger(db: Session, write: Write) -> Ownership | None:
    lock(db, Agent, Agent.id == write.agent_id)  # in case the ownership has ended
    owned = (Ownership.agent_id == write.agent_id) & (Ownership.user_id == write.user_id)
    return lock(db, Ownership, owned)
