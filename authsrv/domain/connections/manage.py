"""What an owner sees of their connections, and the changes they can make to one."""

from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.core.database import lock
from authsrv.core.errors import NotFound, Refusal
from authsrv.core.events import Actor, EventKind
from authsrv.domain.accounts.sessions import NeedsFreshSignIn
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.limit_fields import LimitFields
from authsrv.domain.connections.limits import (
    MergedLimits,
    apply_limits,
    limits_of,
    merge_limits,
    record_access,
)
from authsrv.domain.connections.models import Connection, Credential, live


def get_connection(db: Session, user_id: str, connection_id: str) -> Connection:
    connection = db.get(Connection, connection_id)
    if connection is None or connection.user_id != user_id:
        raise NotFound("There is no such connection in your account.")
    return connection


def live_connections(
    db: Session, user_id: str, now: datetime, offset: int = 0, limit: int | None = None
) -> list[Connection]:
    """Apps by site, then keys; the newest first within each."""
    mine = select(Connection).where(Connection.user_id == user_id, live(now))
    order = (Connection.credential, Connection.site, Connection.created_at.desc(), Connection.id)
    return list(db.scalars(mine.order_by(*order).offset(offset).limit(limit)))


def ended_connections(db: Session, user_id: str, now: datetime, limit: int) -> list[Connection]:
    ended_at = func.coalesce(Connection.closed_at, Connection.expires_at)
    mine = select(Connection).where(Connection.user_id == user_id, ~live(now))
    return list(db.scalars(mine.order_by(ended_at.desc()).limit(limit)))


def count_by_agent(db: Session, user_id: str, now: datetime) -> dict[str, int]:
    counts = select(Connection.agent_id, func.count()).where(
        Connection.user_id == user_id, live(now)
    )
    return dict(db.execute(counts.group_by(Connection.agent_id)).all())


def change_scope(
    db: Session, connection: Connection, scope: str, seen: str | None, now: datetime, *, fresh: bool
) -> bool:
    """True if access was raised. Either way it holds from the next call."""
    ownership = _lock(db, connection, now)
    if scope == seen:  # the form was left as it was, so a newer choice stands
        return False
    scopes = connection.resource.scopes
    raised = not scopes.covers(connection.scope, scopes.get(scope).name)
    if raised and not fresh:
        raise NeedsFreshSignIn
    if scope != connection.scope:
        connection.scope = scope
        kind = EventKind.CONNECTION_RAISED if raised else EventKind.CONNECTION_LOWERED
        record_access(db, kind, Actor.USER, connection, ownership, now)
    return raised


def change_limits(
    db: Session,
    connection: Connection,
    typed: LimitFields,
    seen: LimitFields,
    now: datetime,
    *,
    fresh: bool,
) -> MergedLimits:
    ownership = _lock(db, connection, now)
    current = limits_of(connection, ownership.daily_limit)
    merged = merge_limits(current, typed.over(current), seen)
    apply_limits(db, connection, ownership, merged, now, fresh=fresh)
    if merged.limits != current:
        record_access(db, EventKind.CONNECTION_LIMITED, Actor.USER, connection, ownership, now)
    return merged


def _lock(db: Session, connection: Connection, now: datetime) -> Ownership:
    if connection.credential is Credential.BOOTSTRAP:
        raise Refusal("A bootstrap token cannot be changed, only revoked.")
    if connection.is_live(now):
        ownership = lock_ownership(db, connection.user_id, connection.agent_id)
        if lock(db, Connection, Connection.id == connection.id, live(now)):
            return ownership
    raise Refusal("This connection has ended. Connect the app again.")
