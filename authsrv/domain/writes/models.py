from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Any

from sqlalchemy import ForeignKey, ForeignKeyConstraint, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from authsrv.core.db.engine import Base, partial_index
from authsrv.core.events import Actor, activity_indexes
from authsrv.domain.connections.models import Connection
from authsrv.domain.resources.models import Confirm, Resource


class WriteState(StrEnum):
    PENDING = "pending"
    APPROVED = "approved"
    REJECTED = "rejected"
    SUPERSEDED = "superseded"  # another request for the same call took its place
    CANCELLED = "cancelled"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # money may have moved, so the amount stays counted
    NOT_RUN = "not_run"
    UNKNOWN = "unknown"  # reported so, or still running after `states.LIFETIME`

    # These two are never stored. `states.state_of` derives them from the time and the connection.
    EXPIRED = "expired"
    ENDED = "ended"


WITHOUT_OUTCOME = "state IN ('running', 'unknown')"
UNPRICED = "amount IS NULL AND started_at IS NOT NULL"
PAID = "payees IS NOT NULL AND started_at IS NOT NULL"


def _starts_once(column: str) -> Index:
    started = "started_at IS NOT NULL"
    return partial_index(f"uq_writes_{column}", "connection_id", column, where=started, unique=True)


def _ledger(name: str, *columns: str) -> Index:
    return partial_index(name, "agent_id", "user_id", *columns, where="running_total IS NOT NULL")


class WriteRow(Base):
    """One call of a tool that changes something. Until it starts, it is an approval request."""

    __tablename__ = "writes"
    __table_args__ = (
        _starts_once("origin_id"),
        _starts_once("idempotency_key"),
        _ledger("ix_writes_ledger_by_time", "started_at", "running_total"),
        _ledger("ix_writes_ledger_by_total", "running_total"),
        partial_index("ix_writes_open", "connection_id", "expires_at", where="started_at IS NULL"),
        Index(None, "connection_id", "fingerprint", "started_at"),
        partial_index("ix_writes_without_outcome", "started_at", where=WITHOUT_OUTCOME),
        partial_index("ix_writes_unpriced", "agent_id", "user_id", "started_at", where=UNPRICED),
        partial_index("ix_writes_paid", "agent_id", "user_id", "started_at", where=PAID),
        partial_index("ix_writes_uncounted", "created_at", where="running_total IS NULL"),
        Index(None, "user_id", "expires_at"),
        *(
            Index(name, *within, "state", "created_at", "id")
            for name, within in activity_indexes("writes").items()
        ),
        *(
            partial_index(name, *within, "state", "created_at", "id", where="refusal IS NOT NULL")
            for name, within in activity_indexes("writes_refused").items()
        ),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    # A request and its renewals share this id, and only one of them can start.
    origin_id: Mapped[str] = mapped_column(index=True)
    connection_id: Mapped[str] = mapped_column(ForeignKey("connections.id"))
    user_id: Mapped[str]
    agent_id: Mapped[str]
    tool: Mapped[str]  # or the action, for a tool that dispatches on one
    arguments: Mapped[str]  # JSON
    argument_keys: Mapped[dict[str, Any] | None]  # the request's `declared` and `filled`
    fingerprint: Mapped[bytes]  # of the tool, the action, what the arguments mean and the payees
    summary: Mapped[str]
    payees: Mapped[list[str] | None]  # None if it names none
    amount: Mapped[Decimal | None]  # what counts, once it has started
    # Set if a report or a settlement replaced the amount. The one that it started with is kept.
    amount_reported: Mapped[bool | None]
    reserved_amount: Mapped[Decimal | None]
    confirm: Mapped[Confirm]
    exit: Mapped[bool | None]  # it closes a position
    over_limit: Mapped[bool]  # an exit that one of its agent's limits would have refused
    token_digest: Mapped[bytes | None] = mapped_column(unique=True)
    idempotency_key: Mapped[str | None]

    state: Mapped[WriteState]  # changed only in `states`
    created_at: Mapped[datetime] = mapped_column(index=True)
    expires_at: Mapped[datetime]  # set to `started_at` if it is cancelled while it runs
    approved_at: Mapped[datetime | None]
    rejected_at: Mapped[datetime | None]
    started_at: Mapped[datetime | None]
    detail: Mapped[str | None]  # the note that came with the outcome, or with its settlement
    assumed: Mapped[bool | None]  # it succeeded only in that the server answered without an error
    settled_by: Mapped[Actor | None]
    settled_from: Mapped[WriteState | None]  # the stored state that the settlement replaced
    refusal: Mapped[str | None]  # why the last call for this approval was refused, for the owner
    attempt_id: Mapped[bytes | None]  # the attempt that may run it now

    awaited_until: Mapped[datetime | None]  # `waiting` renews this while a call waits for an answer
    # Set while a call waits without having given the link. A notification that is sent clears it.
    notify_by: Mapped[datetime | None]

    running_total: Mapped[Decimal | None]  # it belongs to `ledger`, which explains it

    connection: Mapped[Connection] = relationship(viewonly=True)  # so flushes can skip it

    @property
    def has_page(self) -> bool:
        """Whether its owner can open it. One that is asked about in the chat must start first."""
        return self.confirm is Confirm.SITE or self.started_at is not None

    @property
    def counted(self) -> Decimal:
        """What this write adds to its agent's spending, on the day when it started."""
        return self.amount if self.amount and self.running_total else Decimal(0)


class WriteAttempt(Base):
    """One tool call that an MCP server received, for which authsrv let it run a write."""

    __tablename__ = "write_attempts"

    id: Mapped[bytes] = mapped_column(primary_key=True)  # a digest of its resource and its id
    write_id: Mapped[str | None]  # None once the server has given up on the attempt
    continues_id: Mapped[bytes | None]  # the earlier attempt, whose tool asked the client for input
    shown_amount: Mapped[Decimal | None]  # the request's amount, which a release puts back
    created_at: Mapped[datetime] = mapped_column(index=True)


class CallCancellation(WriteAttempt):
    """A client cancelled a call that was waiting for the owner. It has only an id and a time.

    It shares the table of attempts, so that it is pruned with them. The ids cannot clash.
    """


class Payee(Base):
    """Someone whom an agent may pay at one server without its owner being asked on the site.

    The row is deleted with the ownership, so an agent that is sold and bought back has none.
    """

    __tablename__ = "payees"
    __table_args__ = (
        ForeignKeyConstraint(
            ["agent_id", "user_id"],
            ["ownerships.agent_id", "ownerships.user_id"],
            ondelete="CASCADE",
        ),
        UniqueConstraint("user_id", "agent_id", "resource_id", "key"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[str]
    agent_id: Mapped[str]
    resource_id: Mapped[str] = mapped_column(ForeignKey("resources.id"))
    payee: Mapped[str]  # as the owner saw it
    key: Mapped[str]  # what is compared: the same, with any hex address in lower case
    name: Mapped[str | None]  # the owner's
    created_at: Mapped[datetime]

    resource: Mapped[Resource] = relationship(lazy="joined", innerjoin=True)
