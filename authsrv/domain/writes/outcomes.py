"""How a write ended: as its MCP server reports it or, if that leaves doubt, as a person settles it.

Every report of how a write ended is safe to repeat. The server knows best, so a report that comes
late replaces a settlement.
"""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from sqlalchemy import ColumnElement, bindparam, select
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.db.engine import lock
from authsrv.core.errors import Conflict, NotFound, Unavailable
from authsrv.core.events import Actor, EventKind, ids_of, record
from authsrv.core.node import Node
from authsrv.core.text import amount_text
from authsrv.domain.accounts.step_up import Assurance, Change, Need, Title, require
from authsrv.domain.agents.agents import take_ownership_locks
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.validation import find_bearer
from authsrv.domain.outbox.notify import notify
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes import attempts, ledger, states
from authsrv.domain.writes.approvals import lock_write, note_refusal, reject
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.permissions import beyond_access
from authsrv.domain.writes.queries import recent_twin, twins_of, was_rejected
from authsrv.domain.writes.replies import for_owner
from authsrv.domain.writes.states import Move, can_be_settled, move, state_of, undo_settlement
from authsrv.domain.writes.write_request import (
    Amount,
    AttemptId,
    Ending,
    Line,
    Name,
    NamedWrite,
    Report,
)
from authsrv.guard.protocol.decisions import Refused
from authsrv.guard.protocol.write_fields import dollars

_WRITE = (
    select(WriteRow)
    .join(Connection)
    .where(WriteRow.id == bindparam("write"), Connection.resource_id == bindparam("resource"))
)


class RefusedWrite(NamedWrite):
    summary: Line | None = None
    amount_usd: Amount | None = None
    code: Line
    message: Line
    """Why it was refused. The owner reads this."""
    write_id: Name | None = None
    """The request that the call had waited for, whose page then shows the refusal."""


class Undispatched(Body):
    attempt_id: AttemptId


class Settlement(Ending):
    outcome: Literal["succeeded", "failed", "not_run"]
    """`not_run` releases the amount."""
    amount_usd: Amount | None = None
    """What the write really moved. By default, what is counted stays."""
    note: Line | None = None
    """The owner reads this, and so may their app."""


def get_write(db: Session, resource_id: str, write_id: str) -> WriteRow:
    if (write := db.scalar(_WRITE, {"write": write_id, "resource": resource_id})) is None:
        raise NotFound("There is no such write.")
    return write


def report_outcome(
    db: Session, resource_id: str, write_id: str, body: Report, now: datetime
) -> None:
    """Say how a write went. Until then, and after a crash, its amount stays counted."""
    amount = body.amount_usd if body.ran else None
    write = get_write(db, resource_id, write_id)
    if body.outcome == "declined":
        reject(db, write, Actor.APP, now)
        return
    changes_ledger = body.outcome == "not_run" or amount is not None or write.settled_by is not None
    if changes_ledger:
        take_ownership_locks(db, write.user_id, write.agent_id)
    lock_write(db, write)
    if write.settled_by:
        if not changes_ledger:  # it is too late to lock the ledger, which comes first in the order
            raise Unavailable("This write has just been settled. Report it again.")
        if body.outcome in ("unknown", write.settled_from):  # nothing new
            return
        undo_settlement(db, write)
    if write.state == body.outcome:
        if amount not in (None, write.amount):
            raise Conflict("This write's outcome is already known, with another amount.")
        return
    write.detail, write.assumed = body.detail, body.assumed and body.outcome == "succeeded"
    if write.state in states.UNREPORTED:  # or else the move is refused
        _count_outcome(db, write, body.outcome, amount)
    move(db, write, Move(body.outcome), Actor.APP, now)


def settle(
    node: Node,
    db: Session,
    write: WriteRow,
    settlement: Settlement,
    assurance: Assurance,
    seen_state: str | None = None,
) -> None:
    """Settle a write, once. Counting less than before is loosening, and the owner is notified.

    `seen_state` is the state that the owner's page showed.
    """
    take_ownership_locks(db, write.user_id, write.agent_id)
    lock_write(db, write)
    now, before = node.clock(), write.counted
    if write.settled_by:
        raise Conflict("This has already been settled.")
    if not can_be_settled(write, now):
        raise Conflict("This can be settled only if it failed or its outcome is unknown.")
    if seen_state not in (None, state_of(write, now)):
        raise Conflict("The server has just said how this ended. Read that before you settle it.")

    _count_outcome(db, write, settlement.outcome, settlement.amount_usd)
    if write.counted < before:
        was, counted = dollars(before), dollars(write.counted)
        changes = Change("Request", write.summary), Change("Counted", counted, before=was)
        require(db, write.user_id, assurance, Need.TRADING, Title.SETTLE, *changes)
        notify(node, db, write.user_id, "settled", write_id=write.id, was=was, counted=counted)

    write.settled_by, write.settled_from = assurance.actor, write.state
    write.detail = settlement.note or write.detail
    said = {"outcome": settlement.outcome, "note": settlement.note, **assurance.event_detail}
    move(db, write, Move.SETTLED, assurance.actor, now, **said)


def report_undispatched(db: Session, resource_id: str, body: Undispatched, now: datetime) -> None:
    """Say that the tool was not dispatched under this attempt, and never will be."""
    attempts.void_if_unseen(db, resource_id, body.attempt_id, now)
    attempt = attempts.find(db, resource_id, body.attempt_id)
    if not (attempt and attempt.write_id and (write := db.get(WriteRow, attempt.write_id))):
        return
    take_ownership_locks(db, write.user_id, write.agent_id)
    lock_write(db, write)
    db.refresh(attempt)
    if attempt.write_id is None:
        return
    reported = write.settled_from or write.state
    if write.attempt_id != attempt.id or reported is not WriteState.RUNNING:
        raise Conflict("That attempt was dispatched.", cause=f"write {write.id} is {write.state}")
    attempt.write_id = None
    if attempt.continues_id:  # the tool is waiting for input, which the client can send again
        write.attempt_id = attempt.continues_id
        return

    if write.settled_by:
        undo_settlement(db, write)
    started_at = write.started_at
    assert started_at
    ledger.release(db, write)
    move(db, write, Move.RELEASED, Actor.APP, now)
    write.amount = attempt.shown_amount
    if write.confirm is Confirm.NEVER or write.expires_at <= started_at:
        move(db, write, Move.CANCELLED, Actor.SYSTEM, now)
    # If the app repeated the call meanwhile, the repeat's result applies to this request too.
    elif (twin := recent_twin(db, twins_of(write), now)) and twin.created_at > started_at:
        move(db, write, Move.SUPERSEDED, Actor.SYSTEM, now)
        write.origin_id = twin.origin_id
    elif was_rejected(db, twins_of(write) & (WriteRow.rejected_at > started_at)):
        move(db, write, Move.REJECTED, Actor.SYSTEM, now)


def report_refused(db: Session, resource_id: str, body: RefusedWrite, now: datetime) -> None:
    """Put a write that the server refused by itself in the owner's history."""
    if context := find_bearer(db, body.token, resource_id, now):
        refusal = Refused(code=body.code, message=body.message)
        connection = lock(db, Connection, Connection.id == context.connection_id)
        if connection and body.code == "INSUFFICIENT_SCOPE":
            refusal = beyond_access(connection.access)
        request_id = note_refusal(db, context.connection_id, refusal, now, _requests_of(body))
        record(
            db,
            EventKind.WRITE_REFUSED,
            Actor.APP,
            now,
            **ids_of(context),
            step_of=request_id,
            tool=body.name,
            summary=body.summary or body.name,
            amount_usd=amount_text(body.amount_usd),
            code=body.code,
            reason=for_owner(refusal),
        )


def _requests_of(refused: RefusedWrite) -> ColumnElement[bool]:
    """Match the requests that a report is about. It has no arguments to find them by."""
    if refused.write_id:
        return WriteRow.id == refused.write_id
    same_tool = WriteRow.tool == refused.name
    undescribed = refused.code == "TEMPORARILY_UNAVAILABLE" and refused.summary is None
    if undescribed or refused.code == "INSUFFICIENT_SCOPE":  # refused before it was described
        return same_tool
    return same_tool & (WriteRow.summary == refused.summary)


def _count_outcome(db: Session, write: WriteRow, outcome: str, amount: Decimal | None) -> None:
    if outcome == "not_run":
        ledger.release(db, write)
    elif amount is not None and amount != write.amount:
        ledger.recount(db, write, amount)
