"""Opening a connection for an app, a key or a bootstrap token, and what its owner must prove."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.batches import insert_rows
from authsrv.core.db.engine import lock
from authsrv.core.errors import Conflict, RequestError
from authsrv.core.events import Actor, Event, EventKind, event_row, operator_is_acting
from authsrv.core.node import Node
from authsrv.core.secrets import new_id
from authsrv.domain.accounts.step_up import Assurance, Change, Need, Title, require
from authsrv.domain.accounts.users import lock_user
from authsrv.domain.agents.agents import check_unarchived, lock_ownership
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.limit_fields import LimitFields, Limits, limit_changes
from authsrv.domain.connections.limits import (
    MergedLimits,
    access_detail,
    agent_limits,
    apply_agent_limits,
    carried_limits,
    check_limits,
    limit_columns,
    merge_limits,
    record_agent_limits,
    stored_limits,
)
from authsrv.domain.connections.models import Connection, Credential, Token, TokenKind
from authsrv.domain.outbox.notify import Reach, notify
from authsrv.domain.resources.models import SETUP, Resource, Scopes
from authsrv.domain.resources.resources import NotListed


@dataclass(frozen=True)
class Grant:
    """A connection that is about to be opened: who gives what access, and to which agent."""

    user_id: str
    identity: str
    agent_id: str  # empty while the agent has yet to be checked or created
    resource: Resource
    scope: str
    label: str
    limits: Limits
    actor: Actor = Actor.USER
    assurance: Assurance = Assurance()  # noqa: RUF009 (frozen)
    seen: LimitFields = field(default_factory=dict)  # the limits that the owner was shown
    replaces_id: str | None = None  # the connection whose limits carry over
    hint: str | None = None
    client_id: str | None = None
    site: str | None = None

    @property
    def credential(self) -> Credential:
        if self.client_id:
            return Credential.APP
        return Credential.BOOTSTRAP if self.scope == SETUP else Credential.KEY


def lock_resource(db: Session, resource_id: str) -> Scopes:
    """Keep a resource from being edited or removed until the commit, and return its scopes.

    The lock is shared, so users do not wait for each other. SQLite has no such lock and needs
    none: the caller has locked the user, which shuts out every other writer.
    """
    present = select(Resource.scopes).filter_by(id=resource_id, removed_at=None)
    if (scopes := db.scalar(present.with_for_update(read=True))) is None:
        raise RequestError("This server has been removed.", cause=f"{resource_id} was removed")
    return scopes


def lock_current_limits(db: Session, grant: Grant) -> tuple[Ownership, Limits]:
    """Lock what a new connection depends on, and return the limits that it starts from.

    A concurrent disable, removal, transfer or archive then either finishes first, or sees the new
    connection and ends it.
    """
    lock_user(db, grant.user_id)
    if lock_resource(db, grant.resource.id) != grant.resource.scopes:
        raise Conflict("This server's levels of access have just changed. Choose again.")
    ownership = lock_ownership(db, grant.user_id, grant.agent_id)
    if grant.replaces_id and (replaced := lock(db, Connection, Connection.id == grant.replaces_id)):
        return ownership, carried_limits(replaced, agent_limits(ownership))
    return ownership, agent_limits(ownership)


def limits_for_scope(limits: Limits, resource: Resource, scope: str) -> Limits:
    """If the scope cannot write, drop the agent's limits and reset how writes are confirmed."""
    if scope == SETUP:  # the keys that it makes get the amounts
        return limits.always_asking()
    if resource.scopes.get(scope).writes:
        return limits
    return replace(limits.always_asking(), daily=None, monthly=None)


def open_connection(db: Session, grant: Grant, now: datetime) -> Connection:
    ownership, current = lock_current_limits(db, grant)
    check_unarchived(ownership.agent.archived_at)
    if not grant.resource.admits(grant.agent_id, grant.user_id):
        raise NotListed
    before, wanted = current, grant.limits
    if grant.actor is not Actor.APP:  # onboarding passes its limits on, whatever the scope
        wanted = limits_for_scope(wanted, grant.resource, grant.scope)
    wanted = wanted.or_else(current)  # connecting again never lifts the agent's limits
    # When to ask is chosen with each grant, so there is no old value that it could loosen.
    current = replace(current, confirm=wanted.confirm, ask_above=wanted.ask_above)
    merged = merge_limits(current, wanted, grant.seen, grant.resource)
    check_limits(merged.limits, now, grant.credential)
    apply_agent_limits(db, ownership, merged.limits, now)
    grant = replace(grant, limits=merged.limits)
    require_for_grant(db, grant, ownership.agent.name, before, loosens=merged.loosened)
    replaced = [period for period in merged.changed_periods if period in before.by_period]
    record_agent_limits(db, ownership, replaced, grant.actor, now)
    connection_id = new_id("con")
    store_connections(db, {connection_id: grant}, now)
    return db.get_one(Connection, connection_id)


def store_connections(db: Session, grants: Mapping[str, Grant], now: datetime) -> None:
    """Store grants that have passed every check, each under its connection's id."""
    rows, events = [], []
    for connection_id, grant in grants.items():
        whose = {"user_id": grant.user_id, "agent_id": grant.agent_id}
        device = grant.assurance.session and grant.assurance.session.device
        row = {"id": connection_id, "credential": grant.credential, "created_at": now, **whose}
        row |= {"label": grant.label, "hint": grant.hint, "client_id": grant.client_id}
        row |= {"identity": grant.identity, "device": device, "site": grant.site}
        row |= {"resource_id": grant.resource.id, "scope": grant.scope}
        rows.append(row | limit_columns(grant.limits))
        about = {"connection_id": connection_id} | whose | access_detail(grant.scope, grant.limits)
        events.append(event_row(EventKind.CONNECTION_OPENED, grant.actor, now, **about))
    insert_rows(db, Connection, rows)
    insert_rows(db, Event, events)


def store_tokens(
    db: Session,
    connection_ids: Mapping[bytes, str],
    kind: TokenKind,
    now: datetime,
    lifetime: timedelta | None = None,
) -> None:
    """Store tokens of one kind. `connection_ids` gives the connection of each secret's digest."""
    alike = {"kind": kind, "issued_at": now, "expires_at": now + lifetime if lifetime else None}
    rows = [{"digest": key, "connection_id": to, **alike} for key, to in connection_ids.items()]
    insert_rows(db, Token, rows)


def require_for_grant(
    db: Session, grant: Grant, agent_name: str, before: Limits, *, loosens: bool = False
) -> None:
    """Require the proof that a new connection needs.

    `before` holds the limits that it starts from, such as its agent's daily one.
    """
    if loosens or _can_spend(grant):
        need = Need.TRADING
    elif grant.credential is Credential.APP:
        return
    else:
        need = Need.FRESH
    title = {
        Credential.APP: Title.CONNECT.format(grant.label),
        Credential.KEY: f"Create the key “{grant.label}”",
        Credential.BOOTSTRAP: Title.BOOTSTRAP,
    }[grant.credential]
    changes = (
        Change("Agent", agent_name),
        Change("Server", grant.resource.name),
        Change("Access", grant.resource.scopes.label(grant.scope)),
        *limit_changes(before, grant.limits, grant.resource, is_new=True),
    )
    require(db, grant.user_id, grant.assurance, need, title, *changes)


def require_for_change(
    db: Session, assurance: Assurance, connection: Connection, scope: str, merged: MergedLimits
) -> None:
    """Call this before raising the scope or loosening a limit, with all that is about to change."""
    resource = connection.resource
    changes = [Change("Agent", connection.agent.name)]
    if scope != connection.scope:
        changes.append(Change("Access", resource.scopes.label(scope), connection.access))
    changes += limit_changes(merged.before, merged.limits, resource)
    spends = merged.limits != merged.before or resource.scopes.get(scope).writes
    need, title = Need.TRADING if spends else Need.FRESH, f"Give “{connection.label}” more access"
    require(db, connection.user_id, assurance, need, title, *changes)


def notify_about(
    node: Node,
    db: Session,
    connection: Connection,
    template: str,
    before: Limits | None = None,
    **facts: object,
) -> None:
    """Describe a connection to its owner, with the limits that differ from `before`."""
    changes = []
    if before:
        changes = limit_changes(before, stored_limits(db, connection), connection.resource)
    facts |= {"connection": connection, "changes": changes}
    # A change that the operator made is pushed too, because the owner is not expecting it.
    reach = Reach.PUSH if operator_is_acting() else Reach.MAIL
    notify(node, db, connection.user_id, template, reach, f"/connections/{connection.id}", **facts)


def _can_spend(grant: Grant) -> bool:
    scopes = grant.resource.scopes
    if grant.scope != SETUP:
        return scopes.get(grant.scope).writes
    # A token that is made in a browser can set up an agent that already holds funds.
    return bool(grant.assurance.session) or scopes.get(grant.resource.bootstrap_ceiling).writes
