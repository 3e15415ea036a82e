"""What the operator does to clients and agents."""

import json
from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.engine import lock
from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.core.revocations import Revocation
from authsrv.core.text import parse_name
from authsrv.domain.accounts.step_up import OPERATOR
from authsrv.domain.agents.models import Ownership
from authsrv.domain.clients.documents import store_document
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.clients.registration import parse_metadata, register
from authsrv.domain.connections.models import EndReason
from authsrv.domain.connections.revoke import revoke_in_bulk
from authsrv.domain.ownership import recheck
from authsrv.domain.ownership.sources import calling_source
from authsrv.domain.ownership.transfers import transfer_agent
from authsrv.domain.writes.pausing import pause_agent, resume_agent


def add_client(
    db: Session, name: str, redirect_uris: Sequence[str], now: datetime, *, public: bool
) -> tuple[Client, str | None]:
    """Register an app by hand. Return it and its secret, if it has one."""
    fields = {
        "client_name": parse_name(name, "a name"),
        "redirect_uris": [uri.strip() for uri in redirect_uris],
        "token_endpoint_auth_method": "none" if public else None,
    }
    metadata = parse_metadata(json.dumps(fields).encode())
    client, secret = register(db, metadata, ClientKind.OPERATOR, now)
    record(db, EventKind.CLIENT_ADDED, Actor.OPERATOR, now, client_id=client.id)
    return client, secret


def pin_client(db: Session, document: str, now: datetime) -> Client:
    """Store a client ID metadata document, to be used instead of fetching it."""
    metadata = parse_metadata(document.encode())
    client = store_document(db, metadata.client_id or "", metadata, now, None)
    record(db, EventKind.CLIENT_ADDED, Actor.OPERATOR, now, client_id=client.id)
    return client


def block_client(db: Session, client_id: str, now: datetime) -> Revocation:
    _lock_client(db, client_id).blocked_at = now
    record(db, EventKind.CLIENT_BLOCKED, Actor.OPERATOR, now, client_id=client_id)
    return revoke_in_bulk(db, EndReason.CLIENT_BLOCKED, now, client_id=client_id)


def unblock_client(db: Session, client_id: str, now: datetime) -> None:
    _lock_client(db, client_id).blocked_at = None
    record(db, EventKind.CLIENT_UNBLOCKED, Actor.OPERATOR, now, client_id=client_id)


def unpin_client(db: Session, client_id: str, now: datetime) -> None:
    client = _lock_client(db, client_id)
    if client.kind is not ClientKind.PINNED:
        raise RequestError(f"{client_id} is not pinned.")
    client.kind = ClientKind.DOCUMENT
    record(db, EventKind.CLIENT_UNPINNED, Actor.OPERATOR, now, client_id=client_id)


def _lock_client(db: Session, client_id: str) -> Client:
    client = lock(db, Client, Client.id == client_id)
    if client is None:
        raise NotFound(f"No client has the id {client_id}. See `authsrv client list`.")
    return client


def transfer(node: Node, db: Session, agent_id: str, user_id: str) -> int:
    """Commit, and give an agent to a user. Return the number of connections that this ends."""
    with calling_source(node, db):
        recheck.move_claimed(node, [agent_id])
    return transfer_agent(node, db, agent_id, user_id)


def set_agent_paused(node: Node, db: Session, agent_id: str, *, paused: bool) -> None:
    """Pause or resume an agent's trading, for each user who owns it."""
    owners = db.scalars(select(Ownership.user_id).filter_by(agent_id=agent_id)).all()
    if not owners:
        raise NotFound("agent_id: No user has an agent with this id.")
    for user_id in owners:
        if paused:
            pause_agent(db, user_id, agent_id, Actor.OPERATOR, node.clock())
        else:
            resume_agent(node, db, user_id, agent_id, OPERATOR)
