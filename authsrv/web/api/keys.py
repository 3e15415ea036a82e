"""An agent's keys, for the holder of its bootstrap token."""

from dataclasses import replace
from datetime import datetime, timedelta

from pydantic import Field
from sqlalchemy import ColumnElement, select

from authsrv.core.database import lock
from authsrv.core.errors import Forbidden, NotFound, Refusal
from authsrv.core.events import Actor
from authsrv.core.rate_limits import RateLimit
from authsrv.domain.accounts.users import lock_user
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.connections import notices
from authsrv.domain.connections.issue import (
    BOOTSTRAP_LIFETIME,
    ConnectionParams,
    lock_resource,
    mint_key,
)
from authsrv.domain.connections.limits import limits_of
from authsrv.domain.connections.models import Connection, Credential, EndReason, live
from authsrv.domain.connections.revoke import end_connections
from authsrv.domain.connections.validation import TokenContext
from authsrv.web.api.endpoint import Body, Caller, InvalidToken, endpoint
from authsrv.web.context import db, node, now

# Each key mails its owner, and revoking makes room for another.
MINTS = RateLimit("keys from this bootstrap token", 20, BOOTSTRAP_LIFETIME)


class NewKey(Body):
    label: str = "Key"
    scope: str | None = None
    """The lowest by default, and never above the resource's onboarding scope."""
    expires_in: int | None = Field(None, gt=0, le=10**9)
    """Seconds. The key never outlasts a last day that was set with the bootstrap token."""


class Key(Body):
    id: str
    label: str
    scope: str
    ends_with: str | None = None
    created_at: datetime
    expires_at: datetime | None = None
    agent_api_key: str | None = None
    """Given once, when the key is made."""


class Keys(Body):
    keys: list[Key]


@endpoint("POST", "/keys", Caller.BOOTSTRAP, 201)
def create_key(caller: TokenContext, body: NewKey) -> Key:
    """Make a key for the bootstrap token's agent."""
    lock_user(db(), caller.user_id)
    lock_resource(db(), caller.resource_id)
    lock_ownership(db(), caller.user_id, caller.agent_id)
    bootstrap = lock(db(), Connection, Connection.id == caller.connection_id, live(now()))
    if bootstrap is None:
        raise InvalidToken
    MINTS.spend(db(), bootstrap.id, now())
    resource = bootstrap.resource
    scope, ceiling = body.scope or resource.scopes.lowest.name, resource.bootstrap_ceiling
    if scope not in resource.scopes.names:
        names = ", ".join(resource.scopes.implied_by(ceiling))
        raise Refusal(f"The scope must be one of {names}.", code="invalid_scope")
    if not resource.scopes.covers(ceiling, scope):
        raise Forbidden(
            f"A bootstrap token can make keys up to {ceiling}.", code="insufficient_scope"
        )
    expires_at = now() + timedelta(seconds=body.expires_in) if body.expires_in else None
    ends = filter(None, [expires_at, bootstrap.keys_expire_at])
    limits = replace(limits_of(bootstrap), expires_at=min(ends, default=None))
    params = ConnectionParams(
        caller.user_id, bootstrap.identity, caller.agent_id, resource, scope, limits, Actor.APP
    )
    connection, key = mint_key(db(), params, body.label, now())
    notices.connected(node(), db(), connection)
    return _describe(connection, key)


@endpoint("GET", "/keys", Caller.BOOTSTRAP)
def list_keys(caller: TokenContext) -> Keys:
    """List the agent's live keys."""
    keys = db().scalars(select(Connection).where(*_keys_of(caller)).order_by(Connection.created_at))
    return Keys(keys=[_describe(key) for key in keys])


@endpoint("DELETE", "/keys/<key_id>", Caller.BOOTSTRAP)
def revoke_key(caller: TokenContext, key_id: str) -> None:
    """Revoke one of the agent's keys."""
    if not end_connections(
        db(), EndReason.REVOKED_BY_APP, now(), Connection.id == key_id, *_keys_of(caller)
    ):
        raise NotFound("This agent has no such key.")


def _keys_of(bootstrap: TokenContext) -> list[ColumnElement[bool]]:
    return [
        Connection.credential == Credential.KEY,
        Connection.agent_id == bootstrap.agent_id,
        Connection.user_id == bootstrap.user_id,
        Connection.resource_id == bootstrap.resource_id,
        live(now()),
    ]


def _describe(connection: Connection, key: str | None = None) -> Key:
    return Key(
        id=connection.id,
        label=connection.label,
        scope=connection.scope,
        ends_with=connection.hint,
        created_at=connection.created_at,
        expires_at=connection.expires_at,
        agent_api_key=key,
    )
