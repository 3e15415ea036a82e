"""Attempt ids, which make it safe for an MCP server to retry a request, or to give up on it.

The server sends a random id with each call that it receives. If our reply is lost, it retries with
that id and gets `run` again. If it gives up, it voids the id, and the write is released. Both
requests insert the id as a primary key, so voiding works even if it arrives first.
"""

from datetime import datetime, timedelta

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from authsrv.core.db.engine import insert_new, insert_or_update
from authsrv.core.secrets import digest
from authsrv.domain.connections.validation import find_bearer
from authsrv.domain.writes.models import CallCancellation, WriteAttempt, WriteRow
from authsrv.domain.writes.queries import open_requests
from authsrv.domain.writes.write_request import CancelledCall, Waited
from authsrv.guard.protocol.decisions import TIMEOUT_SECONDS

_ATTEMPT = select(WriteAttempt).where(WriteAttempt.id == bindparam("id"))


def find(db: Session, resource_id: str, attempt_id: str) -> WriteAttempt | None:
    return db.scalar(_ATTEMPT, {"id": _key(resource_id, attempt_id)})


def claim(
    db: Session, write: WriteRow, resource_id: str, attempt_id: str | None, now: datetime
) -> bool:
    """Make this the only attempt that may run the write. Return False if its id is used or void."""
    key = _key(resource_id, attempt_id) if attempt_id else None
    row = {"write_id": write.id, "continues_id": write.attempt_id, "shown_amount": write.amount}
    if key and not insert_new(db, WriteAttempt, id=key, created_at=now, **row):
        return False
    write.attempt_id = key
    return True


def void_if_unseen(db: Session, resource_id: str, attempt_id: str, now: datetime) -> None:
    """Take the id of an attempt that has not arrived, so that it can never start a write."""
    insert_new(db, WriteAttempt, id=_key(resource_id, attempt_id), created_at=now)


def report_cancelled(db: Session, resource_id: str, body: CancelledCall, now: datetime) -> None:
    """Say that the client cancelled a call, which may be waiting on another of your nodes."""
    context = find_bearer(db, body.token, resource_id, now)
    if context and open_requests(db, context.connection_id, now):  # or no call can be waiting
        cancelled = _cancellation_key(context.connection_id, body.call_id)
        insert_or_update(db, CallCancellation, id=cancelled, created_at=now)


def was_cancelled(db: Session, connection_id: str, waited: Waited, now: datetime) -> bool:
    """Return whether the call was cancelled since it began. Clients reuse the ids of old calls."""
    found = db.get(CallCancellation, _cancellation_key(connection_id, waited.call_id))
    # `waited.seconds` stopped when the server sent its request, which may have been slow to come.
    since_it_began = timedelta(seconds=waited.seconds + TIMEOUT_SECONDS)
    return found is not None and abs(now - found.created_at) <= since_it_began


def _key(resource_id: str, attempt_id: str) -> bytes:
    return digest(f"{resource_id} {attempt_id}")


def _cancellation_key(connection_id: str, call_id: str) -> bytes:
    return digest(f"cancelled {connection_id} {call_id}")
