"""Token introspection (RFC 7662), in steps that the Flask view and the ASGI front share."""

import re
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import sqlalchemy as sa

from authsrv.core.clock import is_recent
from authsrv.core.db.batches import chunks
from authsrv.core.db.engine import changed
from authsrv.core.db.keyed_query import KeyedQuery
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.core.secrets import basic_credentials, id_pattern
from authsrv.domain.clients.authentication import InvalidClient
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.validation import BEARERS, TokenContext, is_valid, require_owner
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import Secrets

CONFIRMED_WITHIN = timedelta(hours=1)

RESOURCE_ID = re.compile(id_pattern("res"))
_MOST_FIELDS = 50
USAGE_RESOLUTION = timedelta(minutes=10)  # storing a use costs as much as introspecting


class UnknownResource(InvalidClient):
    def __init__(self, resource_id: str = "") -> None:
        known_shape = RESOURCE_ID.fullmatch(resource_id)  # anything else could be a secret
        super().__init__(
            "Authenticate with the client id and secret of a registered resource.",
            cause=f"{resource_id} has another secret, or is not registered"
            if known_shape
            else "no resource's client id was sent",
        )


class Query(NamedTuple):
    resource_id: str
    secret: str | None  # None from a gateway, which is part of this process
    token: str
    url: str | None = None  # the URL that the server is set up with


# By resource id. A token's own row has the same columns, so this is needed only for other tokens.
SECRETS = KeyedQuery(
    Secrets,
    sa.select(
        Resource.id, Resource.secret_digest, Resource.old_secret_digest, Resource.old_secret_until
    ).where(Resource.removed_at.is_(None)),
)


def read_query(authorization: str | None, body: bytes) -> Query:
    if body.count(b"&") > _MOST_FIELDS:  # anyone may send this, and each field takes time to read
        raise RequestError("The form has too many fields.")
    pairs = parse_qsl(body.decode(errors="replace"))
    form = dict(pairs)
    resource_id, secret = form.get("client_id", ""), form.get("client_secret", "")
    if basic := basic_credentials(authorization):
        if secret or resource_id not in ("", basic[0]):
            raise RequestError("Use one way to authenticate.")
        resource_id, secret = basic
    # Checked here because lookups share a query: one that the database refuses would fail them all.
    if not RESOURCE_ID.fullmatch(resource_id):
        raise UnknownResource
    if len(form) != len(pairs) or "token" not in form:
        raise RequestError("Send token once, in a form-encoded body.")
    return Query(resource_id, secret, form["token"], form.get("resource"))


def secrets_in(context: TokenContext | None, query: Query) -> Secrets | None:
    """Return the asking resource's secrets, if they were read along with the token."""
    if context is None or context.resource_id != query.resource_id or context.resource_removed_at:
        return None
    return Secrets(
        context.resource_id,
        context.resource_secret_digest,
        context.resource_old_secret_digest,
        context.resource_old_secret_until,
    )


def authenticate(resource_id: str, secret: str, stored: Secrets | None, now: datetime) -> Secrets:
    if not (stored and stored.accept(secret, now)):
        raise UnknownResource(resource_id)
    return stored


def answer(node: Node, query: Query, context: TokenContext | None) -> dict[str, Any]:
    """Return the response. If this raises `Unconfirmed`, the caller must recheck and retry."""
    now = node.clock()
    if not is_valid(context, BEARERS, query.resource_id, now):
        return {"active": False}
    node.shared(UsageTracker).note(context, now)
    require_owner(node, context, CONFIRMED_WITHIN, now)
    claims = {
        "active": True,
        "scope": context.usable_scopes,
        "sub": context.user_id,
        # A server that still runs at a former URL compares the audience with that.
        "aud": query.url if query.url in context.resource_urls else context.resource_url,
        "iss": node.settings.issuer,
        "iat": int(context.issued_at.timestamp()),
        "token_type": "Bearer",
        "agent_id": context.agent_id,
        "agent_name": context.agent_name,
        "identity": context.identity,
        "connection_id": context.connection_id,
        "credential": str(context.credential),
    }
    if context.client_id:
        claims["client_id"] = context.client_id
    if expires_at := context.expires_at:
        claims["exp"] = int(expires_at.timestamp())
    return claims


class UsageTracker:
    """Notes when connections were last used, so that introspection itself writes nothing.

    Uses stay in memory until `commit`. If one is lost, the next use records it again.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._uses: set[tuple[int, str]] = set()  # each is a token's generation and connection

    def note(self, context: TokenContext, now: datetime) -> None:
        recent = is_recent(context.last_used_at, now, USAGE_RESOLUTION)
        if not recent or context.generation > context.used_generation:
            self._uses.add((context.generation, context.connection_id))

    def commit(self) -> None:
        uses = self._uses.copy()
        self._uses -= uses  # each operation on a set is atomic, so a use noted meanwhile stays
        now, stored = self._node.clock(), Connection.used_generation
        with self._node.session.begin() as db:
            for generation, its_uses in groupby(sorted(uses), lambda use: use[0]):
                newest = sa.case((stored < generation, generation), else_=stored)
                for some in chunks([connection_id for _, connection_id in its_uses]):
                    # Never wait for a row: this must not deadlock with a revocation.
                    free = sa.select(Connection.id).where(Connection.id.in_(some))
                    free = free.with_for_update(skip_locked=True, key_share=True)
                    touched = sa.update(Connection).where(Connection.id.in_(free))
                    changed(db, touched.values(last_used_at=now, used_generation=newest))
