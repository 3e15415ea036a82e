"""What the operator does to clients and resources once they exist."""

from datetime import datetime

from sqlalchemy.orm import Session

from authsrv.core.database import lock
from authsrv.core.errors import NotFound, Refusal
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.revocations import Revocation
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.connections.models import EndReason
from authsrv.domain.connections.revoke import revoke_in_bulk
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import rotate_secret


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
        raise Refusal(f"{client_id} is not pinned.")
    client.kind = ClientKind.DOCUMENT
    record(db, EventKind.CLIENT_UNPINNED, Actor.OPERATOR, now, client_id=client_id)


def rotate_resource(db: Session, resource: Resource, now: datetime) -> str:
    record(db, EventKind.RESOURCE_ROTATED, Actor.OPERATOR, now, resource=resource.url)
    return rotate_secret(resource)


def disable_onboarding(db: Session, resource: Resource, now: datetime) -> None:
    resource.onboarding_scope = None
    record(db, EventKind.RESOURCE_ONBOARDING_DISABLED, Actor.OPERATOR, now, resource=resource.url)


def remove_resource(db: Session, resource: Resource, now: datetime) -> Revocation:
    resource.removed_at = now
    db.flush()  # waits for any key that is being made, so that the revocation covers it
    record(db, EventKind.RESOURCE_REMOVED, Actor.OPERATOR, now, resource=resource.url)
    return revoke_in_bulk(db, EndReason.RESOURCE_REMOVED, now, resource_id=resource.id)


def _lock_client(db: Session, client_id: str) -> Client:
    client = lock(db, Client, Client.id == client_id)
    if client is None:
        raise NotFound(f"No client has the id {client_id}. See `authsrv client list`.")
    return client
