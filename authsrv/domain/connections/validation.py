"""Deciding whether a token is valid. Introspection, codes, refresh, keys and writes use this."""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Annotated, NamedTuple, TypeGuard

import sqlalchemy as sa
from sqlalchemy.orm import Session

from authsrv.core.clock import is_recent
from authsrv.core.db.keyed_query import KeyedQuery, select_fields
from authsrv.core.errors import Unavailable
from authsrv.core.node import Node
from authsrv.core.secrets import digest
from authsrv.domain.accounts.models import User
from authsrv.domain.agents.models import (
    Agent,
    Ownership,
    OwnershipStatus,
    Pause,
    SourceKind,
    who_answers_for,
)
from authsrv.domain.clients.models import Client
from authsrv.domain.connections.models import (
    ITS_OWNERSHIP,
    Connection,
    Credential,
    Token,
    TokenKind,
)
from authsrv.domain.resources.models import Resource, Scopes, is_paused
from authsrv.guard.protocol.oauth import implied_by

BEARERS = frozenset({TokenKind.ACCESS, TokenKind.KEY, TokenKind.BOOTSTRAP})

PAUSED_BY_ITS_OWNER = sa.exists().where(
    Pause.agent_id == Connection.agent_id, Pause.user_id == Connection.user_id
)
# A server that never asks before a write can only learn of a pause from the token's scope.
_PAUSED = is_paused(Connection.resource_id) | PAUSED_BY_ITS_OWNER
_READS_ONLY = sa.case((Resource.write_tools.is_(None), _PAUSED), else_=sa.false())


class TokenContext(NamedTuple):
    """A token and all that its validity depends on, read at one instant from the columns named."""

    digest: Annotated[bytes, Token.digest]
    kind: Annotated[TokenKind, Token.kind]
    generation: Annotated[int, Token.generation]
    issued_at: Annotated[datetime, Token.issued_at]
    token_expires_at: Annotated[datetime | None, Token.expires_at]
    spent_at: Annotated[datetime | None, Token.spent_at]
    salt: Annotated[bytes | None, Token.salt]
    connection_id: Annotated[str, Connection.id]
    credential: Annotated[Credential, Connection.credential]
    user_id: Annotated[str, Connection.user_id]
    client_id: Annotated[str | None, Connection.client_id]
    scope: Annotated[str, Connection.scope]
    identity: Annotated[str, sa.func.coalesce(Ownership.identity, Connection.identity)]
    ends_at: Annotated[datetime | None, Connection.expires_at]
    ended_at: Annotated[datetime | None, Connection.closed_at]
    last_used_at: Annotated[datetime | None, Connection.last_used_at]
    used_generation: Annotated[int, Connection.used_generation]
    user_disabled_at: Annotated[datetime | None, User.disabled_at]
    client_is_public: Annotated[bool | None, Client.public]
    client_blocked_at: Annotated[datetime | None, Client.blocked_at]
    agent_id: Annotated[str, Agent.id]
    agent_name: Annotated[str, Agent.name]
    source: Annotated[SourceKind, Agent.source]
    ownership: Annotated[OwnershipStatus | None, Ownership.status]  # None for a non-owner
    answered_at: Annotated[datetime | None, Ownership.answered_at]
    resource_id: Annotated[str, Resource.id]
    resource_url: Annotated[str, Resource.url]
    resource_former_urls: Annotated[list[str] | None, Resource.former_urls]
    resource_scopes: Annotated[Scopes, Resource.scopes]
    resource_secret_digest: Annotated[bytes, Resource.secret_digest]
    resource_old_secret_digest: Annotated[bytes | None, Resource.old_secret_digest]
    resource_old_secret_until: Annotated[datetime | None, Resource.old_secret_until]
    resource_removed_at: Annotated[datetime | None, Resource.removed_at]
    reads_only: Annotated[bool, _READS_ONLY]

    @property
    def expires_at(self) -> datetime | None:
        token, connection = self.token_expires_at, self.ends_at
        return min(token, connection) if token and connection else token or connection

    @property
    def resource_urls(self) -> tuple[str, ...]:
        return (self.resource_url, *(self.resource_former_urls or ()))

    @property
    def scopes(self) -> str:
        return " ".join(implied_by(self.scope, self.resource_scopes.names))

    @property
    def usable_scopes(self) -> str:
        """Return the granted scopes, less those that a pause withholds."""
        if not self.reads_only:
            return self.scopes
        writing = {scope.name for scope in self.resource_scopes.root if scope.writes}
        return " ".join(name for name in self.scopes.split() if name not in writing)


_TOKENS = (
    select_fields(TokenContext)
    .join_from(Token, Connection, Connection.id == Token.connection_id)
    .join(User, User.id == Connection.user_id)
    .join(Agent, Agent.id == Connection.agent_id)
    .join(Resource, Resource.id == Connection.resource_id)
    .outerjoin(Client, Client.id == Connection.client_id)
    .outerjoin(Ownership, ITS_OWNERSHIP)
    # These indexes cover the query. Without the hints, SQLite would also read each table's row.
    .with_hint(User, "INDEXED BY ix_users_grant", "sqlite")
    .with_hint(Agent, "INDEXED BY ix_agents_grant", "sqlite")
    .with_hint(Ownership, "INDEXED BY ix_ownerships_grant", "sqlite")
)

TOKENS = KeyedQuery(TokenContext, _TOKENS)


def find_token(db: Session, token: str) -> TokenContext | None:
    return TOKENS.find(db, digest(token))


class Unconfirmed(Unavailable):
    message = "The agent's owner cannot be confirmed just now, so nothing ran. Try again soon."


def is_valid(
    context: TokenContext | None, kinds: Collection[TokenKind], resource_id: str, now: datetime
) -> TypeGuard[TokenContext]:
    """Return whether a token is valid for this resource. This is the only such rule."""
    return context is not None and not (
        context.kind not in kinds
        or ((expires_at := context.expires_at) is not None and expires_at <= now)
        or context.ended_at
        or context.user_disabled_at
        or context.client_blocked_at
        or context.resource_id != resource_id
        or context.resource_removed_at
        or context.ownership is None
    )


def require_owner(node: Node, context: TokenContext, within: timedelta, now: datetime) -> None:
    """Before a valid token is used: raise unless its owner was confirmed recently enough."""
    asked, settings = who_answers_for(context.source), node.settings
    if not (settings.agents_url if asked is SourceKind.API else settings.agent_registry):
        if context.source is not SourceKind.DATABASE:
            raise Unconfirmed(cause=f"the agent's {asked.label} is not in this node's settings")
    elif (status := context.ownership) is not OwnershipStatus.OWNER:
        raise Unconfirmed(cause=f"the agent is paused, as the {asked.label} last said: {status}")
    elif not is_recent(context.answered_at, now, within):
        raise Unconfirmed(cause=f"the {asked.label} has not answered for the agent in time")


def find_bearer(db: Session, token: str, resource_id: str, now: datetime) -> TokenContext | None:
    """Return a token that may be presented to this resource. Its owner is not rechecked."""
    context = find_token(db, token)
    return context if is_valid(context, BEARERS, resource_id, now) else None


def why_invalid(context: TokenContext, now: datetime) -> str:
    """Explain, for the log, why `is_valid` refused a token."""
    if context.ended_at:
        return f"The connection ended at {context.ended_at:%FT%TZ}."
    if context.expires_at and context.expires_at <= now:
        return f"The {context.kind} token expired at {context.expires_at:%FT%TZ}."
    return f"This {context.kind} token is of no use here, or its user or resource has lost access."
