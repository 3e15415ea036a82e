"""Calls that their client cancelled while they waited for the owner.

An MCP client may cancel a call by a second request, and leave the first one open. That request can
reach any node, so it is stored. It is kept as a void attempt, and is pruned with those.
"""

from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from authsrv.core.database import changed, upsert
from authsrv.core.secrets import digest
from authsrv.domain.connections.validation import (
    find_bearer,
)
from authsrv.domain.writes.models import WriteAttempt
from authsrv.domain.writes.queries import open_requests
from authsrv.domain.writes.write_request import CancelledCall, Waited


def record_cancellation(db: Session, resource_id: str, call: CancelledCall, now: datetime) -> None:
    context = find_bearer(db, call.token, resource_id, now)
    if context and open_requests(db, context.connection_id, now):  # or no call can be waiting
        key = _key(context.connection_id, call.call_id)
        row = upsert(db, WriteAttempt).values(id=key, created_at=now)
        again = row.on_conflict_do_update(index_elements=["id"], set_={"created_at": now})
        changed(db, again)


def was_cancelled(db: Session, connection_id: str, waited: Waited, now: datetime) -> bool:
    """Clients use an id again, so only a cancellation since the call began counts."""
    found = db.get(WriteAttempt, _key(connection_id, waited.call_id))
    return found is not None and abs(now - found.created_at) <= timedelta(seconds=waited.seconds)


def _key(connection_id: str, call_id: str) -> bytes:
    return digest(f"cancelled {connection_id} {call_id}")
