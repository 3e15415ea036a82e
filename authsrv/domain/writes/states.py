"""A write's state machine. Pages, events and replies all use its one table of transitions."""

from datetime import datetime, timedelta
from enum import StrEnum, auto

from sqlalchemy import ColumnElement, and_
from sqlalchemy.orm import Session

from authsrv.core.clock import latest_stamp
from authsrv.core.errors import Conflict
from authsrv.core.events import Actor, EventKind, ids_of, record
from authsrv.core.text import amount_text
from authsrv.domain.connections.models import live
from authsrv.domain.writes import ledger
from authsrv.domain.writes.models import WriteRow
from authsrv.domain.writes.models import WriteState as S
from authsrv.guard.protocol.decisions import MINUTES

LIFETIME = timedelta(minutes=MINUTES)
OPEN = (S.PENDING, S.APPROVED)
UNREPORTED = (S.RUNNING, S.UNKNOWN)
IN_DOUBT = (S.UNKNOWN, S.FAILED)  # money may or may not have moved


class Move(StrEnum):
    """A transition between two states of a write. Each is recorded as the event `write.<move>`."""

    APPROVED = auto()
    REJECTED = auto()
    SUPERSEDED = auto()
    CANCELLED = auto()
    STARTED = auto()
    RELEASED = auto()  # the MCP server never dispatched the tool
    SUCCEEDED = auto()
    FAILED = auto()
    NOT_RUN = auto()
    UNKNOWN = auto()  # the tool was dispatched and gave no result
    SETTLED = auto()  # the owner or the operator found out what happened


# The states in which each move is allowed, and the state that it leads to.
MOVES: dict[Move, tuple[tuple[S, ...], S]] = {
    Move.APPROVED: ((S.PENDING,), S.APPROVED),
    Move.REJECTED: ((*OPEN, S.EXPIRED, S.ENDED, S.SUPERSEDED, S.CANCELLED), S.REJECTED),
    Move.SUPERSEDED: ((*OPEN, S.EXPIRED, S.ENDED), S.SUPERSEDED),
    Move.CANCELLED: ((*OPEN, S.EXPIRED, S.ENDED), S.CANCELLED),
    Move.STARTED: (OPEN, S.RUNNING),
    Move.RELEASED: (UNREPORTED, S.PENDING),  # or APPROVED, if the owner had approved it
    Move.SUCCEEDED: (UNREPORTED, S.SUCCEEDED),
    Move.FAILED: (UNREPORTED, S.FAILED),
    Move.NOT_RUN: (UNREPORTED, S.NOT_RUN),
    Move.UNKNOWN: (UNREPORTED, S.UNKNOWN),
    Move.SETTLED: (IN_DOUBT, S.SUCCEEDED),  # or whichever outcome they give
}

_TOO_LATE = {
    Move.APPROVED: "This request can no longer be approved.",
    Move.REJECTED: "This has already started, so it cannot be rejected.",
}


def state_of(write: WriteRow, now: datetime) -> S:
    if write.state in OPEN:
        # A write that is not stored yet has no connection loaded. Its token was just validated.
        if write.connection and not write.connection.is_live(now):
            return S.ENDED
        if not now < write.expires_at <= latest_stamp(now) + LIFETIME:
            return S.EXPIRED
    if write.state is S.RUNNING and write.started_at and abs(now - write.started_at) >= LIFETIME:
        return S.UNKNOWN
    return write.state


def can_be_settled(write: WriteRow, now: datetime) -> bool:
    return state_of(write, now) in IN_DOUBT and not write.settled_by


def is_in_state(state: S, now: datetime) -> ColumnElement[bool]:
    """Match the writes for which `state_of` gives this state."""
    connected = WriteRow.connection.has(live(now))
    recent = and_(WriteRow.started_at > now - LIFETIME, WriteRow.started_at < now + LIFETIME)
    match state:
        case S.PENDING | S.APPROVED:
            return and_(WriteRow.state == state, connected, is_open(now))
        case S.EXPIRED:
            return and_(WriteRow.state.in_(OPEN), connected, ~is_open(now))
        case S.ENDED:
            return and_(WriteRow.state.in_(OPEN), ~connected)
        case S.RUNNING:
            return and_(WriteRow.state == state, recent)
        case S.UNKNOWN:
            return (WriteRow.state == state) | and_(WriteRow.state == S.RUNNING, ~recent)
    return WriteRow.state == state


def is_open(now: datetime) -> ColumnElement[bool]:
    """Match pending and approved requests, without checking that their connection is live."""
    return and_(
        WriteRow.started_at.is_(None),
        WriteRow.state.in_(OPEN),
        WriteRow.expires_at > now,
        WriteRow.expires_at <= latest_stamp(now) + LIFETIME,
    )


def move(
    db: Session, write: WriteRow, how: Move, actor: Actor, now: datetime, **detail: object
) -> None:
    """Change the write's state and record the event. The caller has locked its connection."""
    allowed, target = MOVES[how]
    if (state := state_of(write, now)) not in allowed:
        message = _TOO_LATE.get(how, "This write has not started, or its outcome is already known.")
        raise Conflict(message, cause=f"write {write.id} is {state}, and cannot be {how}")
    write.state = target
    match how:
        case Move.APPROVED:
            write.approved_at, write.expires_at = now, now + LIFETIME
        case Move.REJECTED | Move.SUPERSEDED | Move.CANCELLED:
            write.rejected_at = now if how is Move.REJECTED else None
            write.expires_at = min(write.expires_at, now)
        case Move.STARTED:
            write.started_at, write.refusal = now, None
            detail = {"confirm": write.confirm}
        case Move.RELEASED:
            write.state = S.APPROVED if write.approved_at else target
            write.started_at = write.attempt_id = None
        case Move.SETTLED:
            write.state = S(str(detail["outcome"]))
        case Move.SUCCEEDED:
            detail = {"note": write.detail, "assumed": bool(write.assumed)}
        case _:
            detail = {"note": write.detail}
    record_write(db, EventKind(f"write.{how}"), actor, write, now, **detail)


def undo_settlement(db: Session, write: WriteRow) -> None:
    """Put a settled write back as it was, so that its server's late report can move it."""
    assert write.settled_from
    if write.settled_from is S.FAILED:
        raise Conflict("This write's outcome is already known.")
    ledger.restore(db, write)
    write.state = write.settled_from
    write.settled_by = write.settled_from = write.detail = None


def record_write(
    db: Session, kind: EventKind, actor: Actor, write: WriteRow, now: datetime, **detail: object
) -> None:
    detail.setdefault("step_of", write.id)  # a refused call is never stored, and gives its own
    detail |= {"payees": write.payees} if write.payees else {}
    about = {"write_id": write.id, "tool": write.tool, "summary": write.summary, **ids_of(write)}
    record(db, kind, actor, now, **about, amount_usd=amount_text(write.amount), **detail)
