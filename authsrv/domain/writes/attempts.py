"""Attempt ids, which make it safe for an MCP server to retry a request, or to give up on it.

The server sends a random id with each call that it receives. If our reply is lost, it retries with
that id and gets `run` again. If it gives up, it voids the id, and the write is released. Both
requests insert the id as a primary key, so voiding works even if it arrives first.
"""

from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from authsrv.core.database import changed, upsert
from authsrv.core.driver import inserter
from authsrv.core.secrets import digest
from authsrv.domain.connections.validation import find_bearer
from authsrv.domain.writes.models import WriteAttempt, WriteRow
from authsrv.domain.writes.queries import open_requests
from authsrv.domain.writes.write_request import CancelledCall, Waited

_INSERT = inserter(WriteAttempt, if_new=True)
_VOID = {"write_id": None, "continues_id": None, "shown_amount": None}


def key(resource_id: str, attempt_id: str) -> bytes:
    return digest(f"{resource_id} {attempt_id}")


def claim(
    db: Session, write: WriteRow, resource_id: str, attempt_id: str | None, now: datetime
) -> bool:
    """Make this the only attempt that may run the write. Return False if its id is used or void."""
    claimed = key(resource_id, attempt_id) if attempt_id else None
    before = {"continues_id": write.attempt_id, "shown_amount": write.amount}
    if claimed and not insert(db, claimed, now, write_id=write.id, **before):
        return False
    write.attempt_id = claimed
    return True


def insert(db: Session, attempt_key: bytes, now: datetime, **values: object) -> bool:
    row = {**_VOID, **values, "id": attempt_key, "created_at": now}
    return bool(_INSERT.run(db.connection(), row))


def record_cancellation(db: Session, resource_id: str, call: CancelledCall, now: datetime) -> None:
    """Store, as a void attempt, that a client cancelled a call which was waiting for the owner.

    The client does so by a second request, which can reach any node, and leaves the first open.
    """
    context = find_bearer(db, call.token, resource_id, now)
    if context and open_requests(db, context.connection_id, now):  # or no call can be waiting
        cancelled = _cancellation_key(context.connection_id, call.call_id)
        row = upsert(db, WriteAttempt).values(id=cancelled, created_at=now)
        again = row.on_conflict_do_update(index_elements=["id"], set_={"created_at": now})
        changed(db, again)


def was_cancelled(db: Session, connection_id: str, waited: Waited, now: datetime) -> bool:
    """Return whether the call was cancelled since it began. Clients reuse the ids of old calls."""
    found = db.get(WriteAttempt, _cancellation_key(connection_id, waited.call_id))
    return found is not None and abs(now - found.created_at) <= timedelta(seconds=waited.seconds)


def _cancellation_key(connection_id: str, call_id: str) -> bytes:
    return digest(f"cancelled {connection_id} {call_id}")
