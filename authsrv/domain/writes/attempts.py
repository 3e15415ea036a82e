"""Attempt ids, which make it safe for an MCP server to retry a request, or to give up on it.

The server sends a random id with each call that it receives. If our reply is lost, it retries with
that id and gets `run` again. If it gives up, it voids the id, and the write is released. Both
requests insert the id as a primary key, so voiding works even if it arrives first.
"""

from datetime import datetime
from functools import cache

from sqlalchemy import Executable
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from authsrv.core.secrets import digest
from authsrv.domain.writes.models import Write, WriteAttempt


def key(resource_id: str, attempt_id: str) -> bytes:
    return digest(f"{resource_id} {attempt_id}")


def claim(db: Session, write: Write, attempt_id: str | None, now: datetime) -> bool:
    """Make this the only attempt that may run the write. Return False if its id is used or void."""
    claimed = key(write.connection.resource_id, attempt_id) if attempt_id else None
    before = {"continues_id": write.attempt_id, "shown_amount": write.amount}
    if claimed and not insert(db, claimed, now, write_id=write.id, **before):
        return False
    write.attempt_id = claimed
    return True


def insert(db: Session, attempt_key: bytes, now: datetime, **values: object) -> bool:
    connection = db.connection()
    row = {"id": attempt_key, "created_at": now, **values}
    return bool(connection.execute(_insert_if_new(connection.dialect.name), row).rowcount)


@cache
def _insert_if_new(dialect: str) -> Executable:
    statement = (sqlite.insert if dialect == "sqlite" else postgresql.insert)(WriteAttempt)
    return statement.on_conflict_do_nothing().execution_options(preserve_rowcount=True)
