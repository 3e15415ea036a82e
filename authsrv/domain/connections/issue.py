"""Opening a connection, whether for an app, a key or a bootstrap token."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.database import lock
from authsrv.core.errors import Conflict, Refusal
from authsrv.core.events import Actor, EventKind
from authsrv.core.secrets import new_id
from authsrv.domain.accounts.step_up import Assurance
from authsrv.domain.accounts.users import lock_user
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.grants import Grant, require_for_grant
from authsrv.domain.connections.limit_fields import LimitFields, Limits
from authsrv.domain.connections.limits import (
    NOTHING_SEEN,
    apply_limits,
    carried_limits,
    merge_limits,
    record_access,
)
from authsrv.domain.connections.models import Connection, Credential, Token, TokenKind
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.scopes import SETUP, Scopes


@dataclass(frozen=True)
class ConnectionParams:
    """Who grants a new connection, to which agent and resource, and with what access."""

    user_id: str
    identity: str
    agent_id: str
    resource: Resource
    scope: str
    limits: Limits = Limits()  # noqa: RUF009 (frozen)
    actor: Actor = Actor.USER
    seen: LimitFields = NOTHING_SEEN  # the limits that the owner was shown
    assurance: Assurance = Assurance()  # noqa: RUF009 (frozen)
    replaces_id: str | None = None  # the connection whose limits carry over


def lock_resource(db: Session, resource_id: str) -> Scopes:
    """Keep a resource from being edited or removed until the commit, and return its scopes.

    The lock is shared, so users do not wait for each other. SQLite has no such lock and needs
    none: the caller has locked the user, which shuts out every other writer.
    """
    present = select(Resource.scopes).filter_by(id=resource_id, removed_at=None)
    if (scopes := db.scalar(present.with_for_update(read=True))) is None:
        raise Refusal("This server has been removed.", cause=f"{resource_id} was removed")
    return scopes


def lock_current_limits(db: Session, params: ConnectionParams) -> tuple[Ownership, Limits]:
    """Lock what a new connection depends on, and return the limits that it starts from.

    A concurrent disable, removal, transfer or archive then either finishes first, or sees the new
    connection and ends it.
    """
    lock_user(db, params.user_id)
    if lock_resource(db, params.resource.id) != params.resource.scopes:
        raise Conflict("This server's levels of access have just changed. Choose again.")
    ownership = lock_ownership(db, params.user_id, params.agent_id)
    if params.replaces_id and (
        replaced := lock(db, Connection, Connection.id == params.replaces_id)
    ):
        return ownership, carried_limits(replaced, ownership.daily_limit)
    return ownership, Limits(daily=ownership.daily_limit)


def limits_for_scope(limits: Limits, resource: Resource, scope: str) -> Limits:
    """Drop what an owner typed about trading from a grant that cannot trade."""
    if scope == SETUP or resource.scopes.get(scope).writes:
        return limits
    return replace(limits.always_asking(), daily=None)


def open_connection(
    db: Session,
    params: ConnectionParams,
    credential: Credential,
    label: str,
    now: datetime,
    *,
    client_id: str | None = None,
    site: str | None = None,
) -> Connection:
    ownership, current = lock_current_limits(db, params)
    if ownership.agent.archived_at:
        raise Refusal("That agent is archived. Restore it or choose another.")
    connection = Connection(
        id=new_id("con"),
        credential=credential,
        user_id=params.user_id,
        identity=params.identity,
        agent_id=params.agent_id,
        resource_id=params.resource.id,
        client_id=client_id,
        label=label,
        device=params.assurance.session.device if params.assurance.session else None,
        site=site,
        scope=params.scope,
        created_at=now,
    )
    before, wanted = current, params.limits
    if params.actor is Actor.USER:
        wanted = limits_for_scope(wanted, params.resource, params.scope)
    if wanted.daily is None:  # connecting again never lifts the agent's limit
        wanted = replace(wanted, daily=current.daily)
    # When to ask is chosen with each grant, so there is no old value that it could loosen.
    current = replace(current, confirm=wanted.confirm, ask_above=wanted.ask_above)
    merged = merge_limits(current, wanted, params.seen)
    apply_limits(db, connection, ownership, merged, now)
    grant = Grant(credential, label, params.resource, params.scope, merged.limits)
    require_for_grant(
        db,
        params.user_id,
        params.assurance,
        grant,
        ownership.agent.name,
        before,
        loosens=merged.loosened,
    )
    db.add(connection)
    db.flush()
    record_access(db, EventKind.CONNECTION_OPENED, params.actor, connection, ownership, now)
    return connection


def store_token(
    db: Session,
    secret_digest: bytes,
    kind: TokenKind,
    connection_id: str,
    now: datetime,
    lifetime: timedelta | None = None,
) -> None:
    db.add(
        Token(
            digest=secret_digest,
            kind=kind,
            connection_id=connection_id,
            issued_at=now,
            expires_at=now + lifetime if lifetime else None,
        )
    )
