"""What an owner sees of their connections, and the changes they can make to one."""

from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from authsrv.core.db.engine import lock
from authsrv.core.errors import Conflict, NotFound, RequestError
from authsrv.core.events import Actor, EventKind, ids_of, operator_is_acting, record
from authsrv.core.node import Node
from authsrv.core.text import parse_name
from authsrv.domain.accounts.step_up import Assurance, Change, Need, require
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.issue import notify_about, require_for_change
from authsrv.domain.connections.limit_fields import InvalidLimits, LimitFields, limit_changes
from authsrv.domain.connections.limits import (
    MergedLimits,
    access_detail,
    agent_limits,
    apply_agent_limits,
    check_limits,
    limit_columns,
    limits_of,
    merge_limits,
    record_agent_limits,
)
from authsrv.domain.connections.models import Connection, Credential, EndReason, live
from authsrv.domain.connections.revoke import end_connections
from authsrv.domain.outbox.notify import notify


@dataclass(frozen=True)
class Edit:
    """Some of a connection's settings. Those that are None or not set are left alone."""

    scope: str | None = None
    label: str | None = None
    limits: LimitFields = field(default_factory=dict)


def get_connection(db: Session, user_id: str, connection_id: str) -> Connection:
    connection = db.get(Connection, connection_id)
    if connection is None or connection.user_id != user_id:
        raise NotFound("There is no such connection in your account.")
    return connection


def change_connection(
    node: Node,
    db: Session,
    connection: Connection,
    ownership: Ownership,
    wanted: Edit,
    assurance: Assurance,
    seen: Edit | None = None,
) -> MergedLimits:
    """Make all of an edit or none of it, from the next call on, and notify the owner.

    `seen` is what the form showed. A field that was left as it was shown changes nothing, so it
    never undoes a change made meanwhile. The operator gives none, and may replace any value.
    Call `lock_for_edit` first.
    """
    now, current = node.clock(), limits_of(connection, agent_limits(ownership))
    seen = seen or Edit(limits=vars(current))
    scope, label = _new_scope(connection, wanted, seen), _new_label(connection, wanted, seen)
    raised = not connection.resource.scopes.covers(connection.scope, scope)
    merged = merge_limits(current, current.updated(wanted.limits), seen.limits, connection.resource)
    check_limits(merged.limits, now, connection.credential)
    apply_agent_limits(db, ownership, merged.limits, now, but=connection.id)
    for name, value in limit_columns(merged.limits).items():
        setattr(connection, name, value)
    if raised or merged.loosened:
        require_for_change(db, assurance, connection, scope, merged)

    ids = ids_of(connection) | {"connection_id": connection.id}
    about = ids | access_detail(scope, merged.limits)
    if scope != connection.scope:
        connection.scope = scope
        kind = EventKind.CONNECTION_RAISED if raised else EventKind.CONNECTION_LOWERED
        record(db, kind, Actor.USER, now, **about)
    if merged.limits != current:
        record(db, EventKind.CONNECTION_LIMITED, Actor.USER, now, **about)
    if label != connection.label:
        connection.label = label
        record(db, EventKind.CONNECTION_RENAMED, Actor.USER, now, **ids, label=label)
    if merged.loosened or merged.changed_periods:  # its agent's other apps share the latter
        template = "more_access" if merged.loosened else "limit_changed"
        notify_about(node, db, connection, template, current, periods=merged.changed_periods)
    if raised and not merged.loosened:  # otherwise that notice has given the new access
        notify_about(node, db, connection, "more_access")
    return merged


def change_agent_limits(
    node: Node,
    db: Session,
    user_id: str,
    agent_id: str,
    typed: LimitFields,
    seen: LimitFields,
    assurance: Assurance,
) -> MergedLimits:
    """Change an agent's limits and notify the owner. `seen` is what the form showed."""
    ownership, now = lock_ownership(db, user_id, agent_id), node.clock()
    current = agent_limits(ownership)
    merged = merge_limits(current, current.updated(typed).of_agent, seen, None)
    if not (changed := merged.changed_periods):
        return merged
    apply_agent_limits(db, ownership, merged.limits, now)
    name, changes = ownership.agent.name, limit_changes(current, merged.limits, None)
    if merged.loosened:
        title = f"Raise the {changed[0].label}" if len(changed) == 1 else "Change the limits"
        require(db, user_id, assurance, Need.TRADING, title, Change("Agent", name), *changes)
    record_agent_limits(db, ownership, changed, Actor.USER, now)
    facts = {"agent": name, "changes": changes, "periods": changed}
    notify(node, db, user_id, "limit_changed", **facts)
    return merged


def _new_scope(connection: Connection, wanted: Edit, seen: Edit) -> str:
    if wanted.scope is None or wanted.scope in (seen.scope, connection.scope):
        return connection.scope
    scopes = connection.resource.scopes
    scope = scopes.get(wanted.scope).name
    if seen.scope not in (None, connection.scope) and not scopes.covers(connection.scope, scope):
        raise Conflict(f"Access is now “{connection.access}”. Nothing was saved: choose again.")
    return scope


def _new_label(connection: Connection, wanted: Edit, seen: Edit) -> str:
    if wanted.label is None or wanted.label == seen.label:
        return connection.label
    try:
        return parse_name(wanted.label, "a name")
    except RequestError as refusal:
        raise InvalidLimits({"label": refusal.message}) from None


def revoke(db: Session, user_id: str, now: datetime, which: ColumnElement[bool]) -> int:
    """End the user's live connections that match, and return how many there were."""
    reason = EndReason.REVOKED_BY_OPERATOR if operator_is_acting() else EndReason.REVOKED
    return len(end_connections(db, reason, now, Connection.user_id == user_id, which, live(now)))


def lock_for_edit(db: Session, connection: Connection, now: datetime) -> Ownership:
    """Lock a connection that can be changed, after its agent and ownership. Return the last."""
    if connection.credential is Credential.BOOTSTRAP:
        raise Conflict("A bootstrap token cannot be changed, only revoked.")
    if connection.is_live(now):
        ownership = lock_ownership(db, connection.user_id, connection.agent_id)
        if lock(db, Connection, Connection.id == connection.id, live(now)):
            return ownership
    raise Conflict("This connection has ended, for good. Connect again.")
