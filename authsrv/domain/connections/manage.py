"""What an owner sees of their connections, and the changes they can make to one."""

from datetime import datetime

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from authsrv.core.database import lock
from authsrv.core.errors import NotFound, Refusal
from authsrv.core.events import Actor, EventKind
from authsrv.core.node import Node
from authsrv.domain.accounts.step_up import Assurance
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections import notices
from authsrv.domain.connections.authorizations import approve
from authsrv.domain.connections.grants import require_for_change
from authsrv.domain.connections.issue import ConnectionParams, lock_current_limits
from authsrv.domain.connections.limit_fields import LimitFields
from authsrv.domain.connections.limits import (
    MergedLimits,
    apply_limits,
    limits_of,
    merge_limits,
    record_access,
)
from authsrv.domain.connections.models import Authorization, Connection, Credential, EndReason, live
from authsrv.domain.connections.revoke import end_connections


def get_connection(db: Session, user_id: str, connection_id: str) -> Connection:
    connection = db.get(Connection, connection_id)
    if connection is None or connection.user_id != user_id:
        raise NotFound("There is no such connection in your account.")
    return connection


def live_connections(
    db: Session, user_id: str, now: datetime, offset: int = 0, limit: int | None = None
) -> list[Connection]:
    """Return apps by site and then keys, newest first within each."""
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


def connect_app(
    node: Node, db: Session, authorization: Authorization, params: ConnectionParams, code: str
) -> Connection:
    """Approve an app's authorization request, and notify the owner."""
    _, before = lock_current_limits(db, params)
    connection = approve(db, authorization, params, code, node.clock())
    notices.connected(node, db, connection, before)
    return connection


def change_scope(
    node: Node,
    db: Session,
    connection: Connection,
    scope: str,
    seen: str | None,
    assurance: Assurance,
) -> None:
    """Change the scope from the next call on, and notify the owner if it is raised.

    `seen` is the scope that the form showed, and `assurance` is what its sender has proved.
    """
    now = node.clock()
    ownership = _lock(db, connection, now)
    if scope == seen:  # the form was left as it was, so a newer choice stands
        return
    scopes = connection.resource.scopes
    raised = not scopes.covers(connection.scope, scopes.get(scope).name)
    if raised:
        require_for_change(db, assurance, connection, scope=scope)
    if scope != connection.scope:
        connection.scope = scope
        kind = EventKind.CONNECTION_RAISED if raised else EventKind.CONNECTION_LOWERED
        record_access(db, kind, Actor.USER, connection, ownership, now)
    if raised:
        notices.raised(node, db, connection)


def change_limits(
    node: Node,
    db: Session,
    connection: Connection,
    typed: LimitFields,
    seen: LimitFields,
    assurance: Assurance,
) -> MergedLimits:
    now = node.clock()
    ownership = _lock(db, connection, now)
    current = limits_of(connection, ownership.daily_limit)
    merged = merge_limits(current, typed.over(current), seen)
    apply_limits(db, connection, ownership, merged, now)
    if merged.loosened:
        require_for_change(db, assurance, connection, limits=(current, merged.limits))
    if merged.limits != current:
        record_access(db, EventKind.CONNECTION_LIMITED, Actor.USER, connection, ownership, now)
    notices.limits_changed(node, db, connection, merged)
    return merged


def revoke(db: Session, user_id: str, now: datetime, which: ColumnElement[bool]) -> int:
    """End the user's live connections that match, and return how many there were."""
    mine = Connection.user_id == user_id
    return len(end_connections(db, EndReason.REVOKED, now, mine, which, live(now)))


def _lock(db: Session, connection: Connection, now: datetime) -> Ownership:
    if connection.credential is Credential.BOOTSTRAP:
        raise Refusal("A bootstrap token cannot be changed, only revoked.")
    if connection.is_live(now):
        ownership = lock_ownership(db, connection.user_id, connection.agent_id)
        if lock(db, Connection, Connection.id == connection.id, live(now)):
            return ownership
    raise Refusal("This connection has ended. Connect the app again.")
