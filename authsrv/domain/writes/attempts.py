"""Attempt ids, which make it safe for an MCP server to retry a request, or to give up on it.

The server sends a random id with each call that it receives. If our reply is lost, it retries with
that id and gets `run` again. If it gives up, it voids the id, and the write is released. Both
requests insert the id as a primary key, so voiding works even if it arrives first.
"""

from datetime import datetime

from sqlalchemy.orm import Session

from authsrv.core.driver import inserter
from authsrv.core.secrets import digest
from authsrv.domain.writes.models import Write, WriteAttempt

_INSERT = inserter(WriteAttempt, if_new=True)
_VOID = {"write_id": None, "continues_id": None, "shown_amount": None}


def key(resource_id: str, attempt_id: str) -> bytes:
    return digest(f"{resource_id} {attempt_id}")


def claim(
    db: Session, write: Write, resource_id: str, attempt_id: str | None, now: datetime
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
