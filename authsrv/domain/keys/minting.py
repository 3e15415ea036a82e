"""Minting keys and bootstrap tokens. Each is a connection with a single token."""

from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.core.errors import Refusal
from authsrv.core.secrets import digest, new_secret
from authsrv.core.text import parse_name
from authsrv.domain.connections.issue import ConnectionParams, open_connection, store_token
from authsrv.domain.connections.limits import (
    check_limits,
)
from authsrv.domain.connections.models import Connection, Credential, TokenKind, live
from authsrv.domain.resources.models import Confirm
from authsrv.domain.resources.scopes import SETUP

BOOTSTRAP_LIFETIME = timedelta(minutes=15)
BOOTSTRAP_LABEL = "Bootstrap token"
MAX_KEYS = 100


def parse_label(text: str) -> str:
    return parse_name(text, "a label for the key")


def mint_key(
    db: Session, params: ConnectionParams, label: str, now: datetime
) -> tuple[Connection, str]:
    params.resource.scopes.get(params.scope)
    connection = open_connection(db, params, Credential.KEY, parse_label(label), now)
    keys = select(func.count()).where(
        Connection.agent_id == params.agent_id,
        Connection.user_id == params.user_id,
        Connection.credential == Credential.KEY,
        live(now),
    )
    if db.execute(keys).scalar_one() > MAX_KEYS:
        raise Refusal(f"An agent can have {MAX_KEYS} keys. Revoke one first.")
    key = new_secret("agent")
    connection.hint = key[-4:]
    store_token(db, digest(key), TokenKind.KEY, connection.id, now)
    return connection, key


def mint_bootstrap(
    db: Session,
    params: ConnectionParams,
    now: datetime,
    confirm: Confirm = Confirm.SITE,
    label: str = BOOTSTRAP_LABEL,
) -> tuple[Connection, str]:
    """Mint a token that cannot write. The keys that it makes inherit `confirm` and the limits."""
    check_limits(replace(params.limits, confirm=Confirm.SITE), now)
    limits = replace(params.limits, confirm=confirm, expires_at=now + BOOTSTRAP_LIFETIME)
    setup = replace(params, scope=SETUP, limits=limits)
    connection = open_connection(db, setup, Credential.BOOTSTRAP, parse_label(label), now)
    connection.keys_expire_at = params.limits.expires_at
    token = new_secret("btp")
    store_token(db, digest(token), TokenKind.BOOTSTRAP, connection.id, now, BOOTSTRAP_LIFETIME)
    return connection, token
