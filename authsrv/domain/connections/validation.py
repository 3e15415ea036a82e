"""Deciding whether a token is valid. Introspection, codes, refresh, keys and writes use this."""

from collections.abc import Collection, Container
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import cache
from itertools import cycle
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session

from authsrv.core.secrets import digest
from authsrv.domain.accounts.models import User
from authsrv.domain.agents.freshness import is_confirmed
from authsrv.domain.agents.models import Agent, Ownership, OwnershipStatus, SourceKind
from authsrv.domain.clients.models import Client
from authsrv.domain.connections.models import Connection, Credential, Token, TokenKind
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.scopes import Scopes

BEARERS = frozenset({TokenKind.ACCESS, TokenKind.KEY, TokenKind.BOOTSTRAP})


class TokenContext(NamedTuple):
    """A token and all that its validity depends on, read at one instant."""

    digest: bytes
    kind: TokenKind
    generation: int
    issued_at: datetime
    token_expires_at: datetime | None
    spent_at: datetime | None
    salt: bytes | None
    connection_id: str
    credential: Credential
    user_id: str
    client_id: str | None
    scope: str
    identity: str
    ends_at: datetime | None
    ended_at: datetime | None
    last_used_at: datetime | None
    used_generation: int
    user_disabled_at: datetime | None
    client_is_public: bool | None
    client_blocked_at: datetime | None
    agent_id: str
    agent_name: str
    source: SourceKind
    standing: OwnershipStatus | None  # None when the user is not an owner
    answered_at: datetime | None
    resource_id: str
    resource_url: str
    resource_scopes: Scopes
    resource_secret_digest: bytes
    resource_removed_at: datetime | None

    @property
    def expires_at(self) -> datetime | None:
        token, connection = self.token_expires_at, self.ends_at
        return min(token, connection) if token and connection else token or connection

    @property
    def scopes(self) -> str:
        return " ".join(self.resource_scopes.implied_by(self.scope))


_TOKENS = (
    sa.select(
        Token.digest,
        Token.kind,
        Token.generation,
        Token.issued_at,
        Token.expires_at,
        Token.spent_at,
        Token.salt,
        Connection.id,
        Connection.credential,
        Connection.user_id,
        Connection.client_id,
        Connection.scope,
        sa.func.coalesce(Ownership.identity, Connection.identity),
        Connection.expires_at,
        Connection.closed_at,
        Connection.last_used_at,
        Connection.used_generation,
        User.disabled_at,
        Client.public,
        Client.blocked_at,
        Agent.id,
        Agent.name,
        Agent.source,
        Ownership.standing,
        Ownership.answered_at,
        Resource.id,
        Resource.url,
        Resource.scopes,
        Resource.secret_digest,
        Resource.removed_at,
    )
    .join_from(Token, Connection, Connection.id == Token.connection_id)
    .join(User, User.id == Connection.user_id)
    .join(Agent, Agent.id == Connection.agent_id)
    .join(Resource, Resource.id == Connection.resource_id)
    .outerjoin(Client, Client.id == Connection.client_id)
    .outerjoin(
        Ownership,
        (Ownership.agent_id == Connection.agent_id) & (Ownership.user_id == Connection.user_id),
    )
    # These indexes cover the query. Without the hints, SQLite would also read each table's row.
    .with_hint(User, "INDEXED BY ix_users_grant", "sqlite")
    .with_hint(Agent, "INDEXED BY ix_agents_grant", "sqlite")
    .with_hint(Ownership, "INDEXED BY ix_ownerships_grant", "sqlite")
)


@cache
def _tokens_query(slots: int) -> tuple[sa.Executable, list[str]]:
    names = [f"digest_{slot}" for slot in range(slots)]
    return _TOKENS.where(Token.digest.in_([sa.bindparam(name) for name in names])), names


def find_tokens(db: sa.Connection, digests: Collection[bytes]) -> dict[bytes, TokenContext]:
    """Look up tokens by digest. The list is padded to a power of two to reuse prepared queries."""
    statement, names = _tokens_query(1 << (len(digests) - 1).bit_length())
    rows = db.execute(statement, dict(zip(names, cycle(digests)))).all()
    return {row[0]: TokenContext._make(row) for row in rows}


def find_token(db: Session, token: str) -> TokenContext | None:
    wanted = digest(token)
    return find_tokens(db.connection(), [wanted]).get(wanted)


class Validity(Enum):
    VALID = auto()
    INVALID = auto()
    UNCONFIRMED = auto()  # the owner must be rechecked; if that fails, reply with a 503


def validate_token(
    context: TokenContext,
    kinds: Collection[TokenKind],
    resource_id: str,
    now: datetime,
    *,
    confirmed_within: timedelta | None = None,
    sources: Container[SourceKind] = (),
) -> Validity:
    """Return whether a token is valid for this resource. This is the only such rule.

    With `confirmed_within`, one of the node's `sources` must have confirmed the owner that
    recently.
    """
    expires_at = context.expires_at
    if (
        context.kind not in kinds
        or (expires_at is not None and expires_at <= now)
        or context.ended_at
        or context.user_disabled_at
        or context.client_blocked_at
        or context.resource_id != resource_id
        or context.resource_removed_at
        or context.standing is None
    ):
        return Validity.INVALID
    if confirmed_within is None:
        return Validity.VALID
    confirmed = is_confirmed(
        context.source, context.standing, context.answered_at, now, confirmed_within, sources
    )
    return Validity.VALID if confirmed else Validity.UNCONFIRMED
