"""The append-only record of who did what. It never holds a secret."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import Index, insert
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.db.engine import Base, Serial, partial_index


class Actor(StrEnum):
    USER = "user"
    APP = "app"  # whatever holds a connection's token
    OPERATOR = "operator"
    SYSTEM = "system"


class EventKind(StrEnum):
    ADMIN_TOKEN_ADDED = "admin_token.added"
    ADMIN_TOKEN_REVOKED = "admin_token.revoked"
    AGENT_ARCHIVED = "agent.archived"
    AGENT_CREATED = "agent.created"
    AGENT_LIMITED = "agent.limited"
    AGENT_LOST = "agent.lost"
    AGENT_MOVED = "agent.moved"
    AGENT_PAUSED = "agent.paused"
    AGENT_RENAMED = "agent.renamed"
    AGENT_RESTORED = "agent.restored"
    AGENT_RESUMED = "agent.resumed"
    AGENT_SALE_REPORTED = "agent.sale_reported"
    AGENT_TRANSFERRED = "agent.transferred"
    CLIENT_ADDED = "client.added"
    CLIENT_BLOCKED = "client.blocked"
    CLIENT_UNBLOCKED = "client.unblocked"
    CLIENT_UNPINNED = "client.unpinned"
    CONNECTION_ENDED = "connection.ended"
    CONNECTION_LIMITED = "connection.limited"
    CONNECTION_LOWERED = "connection.lowered"
    CONNECTION_OPENED = "connection.opened"
    CONNECTION_RAISED = "connection.raised"
    CONNECTION_RENAMED = "connection.renamed"
    DATABASE_TRUSTED = "database.trusted"
    EVERYONE_REVOKED = "everyone.revoked"
    IDENTITY_LINKED = "identity.linked"
    IDENTITY_UNLINKED = "identity.unlinked"
    KEYS_IMPORTED = "keys.imported"
    PASSKEY_ADDED = "passkey.added"
    PASSKEY_REMOVED = "passkey.removed"
    PASSKEYS_RESET = "passkeys.reset"
    PAYEE_REMOVED = "payee.removed"
    PAYEE_TRUSTED = "payee.trusted"
    PROVIDER_TRUSTED = "provider.trusted"
    RECOVERY_CANCELLED = "recovery.cancelled"
    RECOVERY_STARTED = "recovery.started"
    RESOURCE_ADDED = "resource.added"
    RESOURCE_EDITED = "resource.edited"
    RESOURCE_ONBOARDING_DISABLED = "resource.onboarding_disabled"
    RESOURCE_ONBOARDING_ENABLED = "resource.onboarding_enabled"
    RESOURCE_REMOVED = "resource.removed"
    RESOURCE_ROTATED = "resource.rotated"
    SWEEP_FORCED = "sweep.forced"
    USER_DELETED = "user.deleted"
    USER_DISABLED = "user.disabled"
    USER_ENABLED = "user.enabled"
    USER_REVOKED = "user.revoked"
    USER_SECURED = "user.secured"
    USER_SIGNED_IN = "user.signed_in"
    WEBHOOK_ADDED = "webhook.added"
    WEBHOOK_REMOVED = "webhook.removed"
    WEBHOOK_ROTATED = "webhook.rotated"
    WRITE_APPROVED = "write.approved"
    WRITE_ASKED = "write.asked"
    WRITE_CANCELLED = "write.cancelled"
    WRITE_FAILED = "write.failed"
    WRITE_NOT_RUN = "write.not_run"
    WRITE_REFUSED = "write.refused"
    WRITE_REJECTED = "write.rejected"
    WRITE_RELEASED = "write.released"
    WRITE_SETTLED = "write.settled"
    WRITE_STARTED = "write.started"
    WRITE_SUCCEEDED = "write.succeeded"
    WRITE_SUPERSEDED = "write.superseded"
    WRITE_UNKNOWN = "write.unknown"
    WRITES_PAUSED = "writes.paused"
    WRITES_RESUMED = "writes.resumed"


def activity_indexes(table: str) -> dict[str, tuple[str, ...]]:
    """Return the name and the first columns of each index that a user's activity is read by."""
    return {
        f"ix_{table}_activity_of_user": ("user_id",),
        f"ix_{table}_activity_of_agent": ("user_id", "agent_id"),
        f"ix_{table}_activity_of_connection": ("user_id", "connection_id"),
    }


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (
        Index(None, "connection_id", "id"),
        Index(None, "user_id", "id"),
        partial_index("ix_events_steps", "step_of", where="step_of IS NOT NULL"),
        *(
            partial_index(name, *within, "kind", "at", "id", where="step_of IS NULL")
            for name, within in activity_indexes("events").items()
        ),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[datetime] = mapped_column(index=True)
    kind: Mapped[str]
    actor: Mapped[Actor]
    admin_token: Mapped[str | None]  # the name of the token that made the change
    user_id: Mapped[str | None]
    agent_id: Mapped[str | None]
    connection_id: Mapped[str | None]
    step_of: Mapped[str | None]  # the stored write that this happened to
    detail: Mapped[dict[str, Any]]


# The name of the admin token that is acting: "" for a command, and None if the operator is not.
_operator: ContextVar[str | None] = ContextVar("operator", default=None)


@contextmanager
def as_operator(token_name: str = "") -> Iterator[None]:
    """Attribute the events of this block to the operator, and to the admin token if there is one.

    The operator can then call what a user calls, and no function has to pass the token's name on.
    """
    before = _operator.set(token_name)
    try:
        yield
    finally:
        _operator.reset(before)


def operator_is_acting() -> bool:
    return _operator.get() is not None


# Nothing reads an event back, and an ORM object would cost a tenth of deciding a write.
_INSERT = insert(Event).inline()


def record(db: Session, kind: EventKind, actor: Actor, now: datetime, **fields: Any) -> None:
    db.connection().execute(_INSERT, event_row(kind, actor, now, **fields))


def ids_of(subject: object) -> dict[str, Any]:
    """Return the ids that an event is filed under, from whatever has attributes of their names."""
    names = "user_id", "agent_id", "connection_id"
    return {name: getattr(subject, name) for name in names if hasattr(subject, name)}


def event_row(
    kind: EventKind,
    actor: Actor,
    now: datetime,
    *,
    user_id: str | None = None,
    agent_id: str | None = None,
    connection_id: str | None = None,
    step_of: str | None = None,
    **detail: object,
) -> dict[str, object]:
    subject = {"user_id": user_id, "agent_id": agent_id, "connection_id": connection_id}
    if actor is Actor.USER and operator_is_acting():
        actor = Actor.OPERATOR
    who = {"actor": actor, "admin_token": _operator.get() or None}
    return {"at": now, "kind": kind, "step_of": step_of, "detail": detail, **who, **subject}
