"""The locks under which a write is decided, and what is read once they are held."""

from decimal import Decimal
from typing import NamedTuple

from sqlalchemy import bindparam, exists, select
from sqlalchemy.orm import Session, lazyload

from authsrv.core.database import RowLock
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.validation import TokenContext
from authsrv.domain.writes import attempts, pauses
from authsrv.domain.writes.models import WriteAttempt
from authsrv.guard.decisions import Refused


class Locked(NamedTuple):
    connection: Connection
    daily_limit: Decimal | None
    paused: Refused | None
    attempt_is_known: bool


_OWNED = Ownership.agent_id == bindparam("agent"), Ownership.user_id == bindparam("user")
_THIS = Connection.id == bindparam("connection")
_LOCKS = RowLock(Ownership, *_OWNED), RowLock(Connection, _THIS)
_READ = (
    select(
        Connection,
        select(Ownership.daily_limit).where(*_OWNED).scalar_subquery(),
        pauses.PAUSED_BY,
        exists().where(WriteAttempt.id == bindparam("attempt")),
    )
    .where(_THIS)
    .options(lazyload(Connection.agent), lazyload(Connection.client))
    .execution_options(populate_existing=True)
)


def lock_for_write(db: Session, context: TokenContext, attempt_id: str | None) -> Locked | None:
    """Lock the token's ownership and connection. The caller must then validate the token again."""
    named = {
        "agent": context.agent_id,
        "user": context.user_id,
        "connection": context.connection_id,
        "attempt": attempts.key(context.resource_id, attempt_id) if attempt_id else None,
    }
    if not all(one.take(db, **named) for one in _LOCKS):
        return None
    if (row := db.execute(_READ, named).first()) is None:
        return None
    connection, daily_limit, paused_by, attempt_is_known = row
    return Locked(connection, daily_limit, pauses.REFUSALS[paused_by], attempt_is_known)
