"""What the holder of a bootstrap token can do: make, list and revoke its agent's keys.

The JSON API routes these directly, so their names and docstrings go into the OpenAPI document.
"""

from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.db.engine import lock
from authsrv.core.errors import Forbidden, InvalidToken, NotFound
from authsrv.core.events import Actor
from authsrv.core.node import Node
from authsrv.core.rate_limits import RateLimit
from authsrv.domain.accounts.step_up import Assurance
from authsrv.domain.accounts.users import lock_user
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.connections.issue import Grant, lock_resource
from authsrv.domain.connections.limits import limits_of
from authsrv.domain.connections.models import Connection, EndReason, live
from authsrv.domain.connections.operator_edits import ExpiresIn
from authsrv.domain.connections.revoke import end_connections
from authsrv.domain.connections.validation import TokenContext
from authsrv.domain.keys.minting import BOOTSTRAP_LIFETIME, live_keys, mint_for_owner, parse_label
from authsrv.domain.resources.models import Scopes

# Each new key mails the owner. The cap on keys is not enough, since revoking one frees a place.
MINTS = RateLimit("keys from this bootstrap token", 20, BOOTSTRAP_LIFETIME)


class InvalidBootstrapToken(InvalidToken):
    message = "Send a live bootstrap token as the bearer. No other token works here."


class NewKey(Body):
    label: str = "Key"
    scope: str | None = None
    """The lowest by default, and never above the resource's onboarding scope."""
    expires_in: ExpiresIn | None = None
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


def create_key(node: Node, db: Session, caller: TokenContext, body: NewKey) -> Key:
    """Make a key for the bootstrap token's agent."""
    lock_user(db, caller.user_id)
    lock_resource(db, caller.resource_id)
    lock_ownership(db, caller.user_id, caller.agent_id)
    now = node.clock()
    bootstrap = lock(db, Connection, Connection.id == caller.connection_id, live(now))
    if bootstrap is None:
        raise InvalidBootstrapToken(cause="The bootstrap token has just ended.")
    MINTS.spend(db, bootstrap.id, now)
    resource = bootstrap.resource
    scopes, ceiling = resource.scopes, resource.bootstrap_ceiling
    allowed = Scopes(tuple(one for one in scopes.root if scopes.covers(ceiling, one.name)))
    if body.scope in scopes.names and body.scope not in allowed.names:
        raise Forbidden(
            f"A bootstrap token can make keys up to {ceiling}.", code="insufficient_scope"
        )
    scope = allowed.named_or_lowest(body.scope)
    expires_at = now + timedelta(seconds=body.expires_in) if body.expires_in else None
    ends = filter(None, [expires_at, bootstrap.keys_expire_at])
    limits = replace(limits_of(bootstrap), expires_at=min(ends, default=None))
    assurance = Assurance(node.settings.require_passkey, delegated_at=bootstrap.created_at, now=now)
    who = caller.user_id, bootstrap.identity, caller.agent_id
    grant = Grant(*who, resource, scope, parse_label(body.label), limits, Actor.APP, assurance)
    return _describe(*mint_for_owner(node, db, grant))


def list_keys(db: Session, caller: TokenContext, now: datetime) -> Keys:
    """List the agent's live keys."""
    keys = db.scalars(
        select(Connection).where(*_keys_of(caller, now)).order_by(Connection.created_at)
    )
    return Keys(keys=[_describe(key) for key in keys])


def revoke_key(db: Session, caller: TokenContext, key_id: str, now: datetime) -> None:
    """Revoke one of the agent's keys."""
    if not end_connections(
        db, EndReason.REVOKED_BY_APP, now, Connection.id == key_id, *_keys_of(caller, now)
    ):
        raise NotFound("This agent has no such key.")


def _keys_of(bootstrap: TokenContext, now: datetime) -> list[ColumnElement[bool]]:
    return [
        Connection.agent_id == bootstrap.agent_id,
        Connection.user_id == bootstrap.user_id,
        Connection.resource_id == bootstrap.resource_id,
        live_keys(now),
    ]


def _describe(connection: Connection, key: str | None = None) -> Key:
    return Key.from_row(connection, ends_with=connection.hint, agent_api_key=key)
