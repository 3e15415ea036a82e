"""Minting keys and bootstrap tokens. Each is a connection with a single token.

The portal, the admin API and bootstrap tokens all call `mint_for_owner`.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Self

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from authsrv.core.db.batches import among
from authsrv.core.db.engine import lock
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.core.secrets import digest, new_secret
from authsrv.core.text import parse_name
from authsrv.domain.connections.issue import (
    Grant,
    limits_for_scope,
    lock_current_limits,
    notify_about,
    open_connection,
    store_tokens,
)
from authsrv.domain.connections.limits import check_limits
from authsrv.domain.connections.models import Connection, Credential, TokenKind, live
from authsrv.domain.resources.models import SETUP, Confirm, Resource

BOOTSTRAP_MINUTES = 15
BOOTSTRAP_LIFETIME = timedelta(minutes=BOOTSTRAP_MINUTES)
BOOTSTRAP_LABEL = "Bootstrap token"
KEY_PREFIX = "agent"
MAX_KEYS = 100


@dataclass(frozen=True, slots=True)
class KeySecret:
    digest: bytes
    hint: str | None = None  # its last characters, by which its owner knows it
    text: str = field(default="", repr=False)  # only if authsrv made it; shown once, never stored

    @classmethod
    def of(cls, key: str) -> Self:
        return cls(digest(key), key[-4:])


def parse_label(text: str) -> str:
    return parse_name(text, "a label for the key")


def live_keys(now: datetime) -> ColumnElement[bool]:
    return (Connection.credential == Credential.KEY) & live(now)


def count_keys(db: Session, agent_ids: Collection[str], now: datetime) -> Counter[tuple[str, str]]:
    """Count the live keys of these agents, by agent id and user id."""
    keys = select(Connection.agent_id, Connection.user_id).where(live_keys(now))
    return Counter(map(tuple, among(db, keys, Connection.agent_id, agent_ids)))


def check_key_count(count: int, advice: str = "") -> None:
    if count > MAX_KEYS:
        raise RequestError(f"An agent can have {MAX_KEYS} keys. {advice}".strip())


def new_secret_for(resource: Resource, prefix: str | None = None) -> KeySecret:
    """Make `<prefix>-<random>`. The `-` is left out if the prefix ends in `-` or `_`."""
    prefix = prefix or resource.key_prefix or KEY_PREFIX
    text = new_secret(prefix)
    if prefix.endswith(("-", "_")):
        text = text.replace(f"{prefix}-", prefix, 1)
    return replace(KeySecret.of(text), text=text)


def mint_key(
    db: Session, grant: Grant, now: datetime, secret: KeySecret | None = None
) -> tuple[Connection, str]:
    """Open a key's connection, with a new secret unless one is given."""
    secret = secret or new_secret_for(grant.resource)
    grant.resource.scopes.get(grant.scope)  # refuses a scope that the server does not have
    key = open_connection(db, replace(grant, hint=secret.hint), now)
    count = count_keys(db, [grant.agent_id], now)[grant.agent_id, grant.user_id]
    check_key_count(count, "Revoke one first.")
    store_tokens(db, {secret.digest: key.id}, TokenKind.KEY, now)
    return key, secret.text


def mint_bootstrap(
    db: Session, grant: Grant, now: datetime, confirm: Confirm = Confirm.SITE
) -> tuple[Connection, str]:
    """Mint a token that cannot write. The keys that it makes inherit `confirm` and the limits."""
    check_limits(limits := limits_for_scope(grant.limits, grant.resource, SETUP), now)
    limits = replace(limits, confirm=confirm, expires_at=now + BOOTSTRAP_LIFETIME)
    connection = open_connection(db, replace(grant, scope=SETUP, limits=limits), now)
    connection.keys_expire_at = grant.limits.expires_at
    token = new_secret("btp")
    store_tokens(db, {digest(token): connection.id}, TokenKind.BOOTSTRAP, now, BOOTSTRAP_LIFETIME)
    return connection, token


def mint_for_owner(
    node: Node, db: Session, grant: Grant, secret: KeySecret | None = None
) -> tuple[Connection, str]:
    """Mint a key or, for the setup scope, a bootstrap token, and notify the agent's owner."""
    _, before = lock_current_limits(db, grant)
    if grant.scope == SETUP:
        connection, text = mint_bootstrap(db, grant, node.clock())
    else:
        connection, text = mint_key(db, grant, node.clock(), secret)
    notify_about(node, db, connection, "connected", before)
    return connection, text


def lock_ceiling(db: Session, resource: Resource, shown: str) -> None:
    """Refuse if a bootstrap token could now make keys above the scope that its owner was shown."""
    # With this lock, a higher ceiling is either seen below or ends the new token.
    lock(db, Resource, Resource.id == resource.id)
    if not resource.scopes.covers(shown, resource.bootstrap_ceiling):
        raise RequestError(
            "A bootstrap token can now do more than this page said. Check and try again."
        )
