"""A user's approval requests: listing, reviewing, answering and cancelling them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from sqlalchemy import ColumnElement, Select, bindparam, func, select, tuple_, update
from sqlalchemy.orm import Session, contains_eager

from authsrv.core.db.batches import lock_rows
from authsrv.core.db.engine import locking, take_locks
from authsrv.core.errors import NotFound
from authsrv.core.events import Actor, Event, EventKind
from authsrv.domain.accounts import step_up
from authsrv.domain.accounts.step_up import Assurance, Change, Need
from authsrv.domain.agents.agents import find_ownership
from authsrv.domain.connections.limits import agent_limits
from authsrv.domain.connections.models import Connection, live
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes.ledger import Spending, Tally, tally
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.payees import Named, payees_of
from authsrv.domain.writes.permissions import beyond_access, forecast_refusal
from authsrv.domain.writes.queries import (
    find_started,
    last_rejection,
    open_requests,
    recent_twin,
    twins_of,
)
from authsrv.domain.writes.replies import for_owner
from authsrv.domain.writes.states import OPEN, Move, is_open, move, state_of
from authsrv.domain.writes.waiting import is_awaited
from authsrv.guard.protocol.decisions import Refused
from authsrv.guard.protocol.write_fields import dollars

_CONNECTION = locking(Connection, Connection.id == bindparam("id"))
_WRITE = select(WriteRow).where(WriteRow.id == bindparam("id")).with_for_update(key_share=True)


def open_for(db: Session, user_id: str, now: datetime, offset: int, limit: int) -> list[WriteRow]:
    """Return the user's pending and approved requests, newest first."""
    requests = _open(user_id, now).options(contains_eager(WriteRow.connection))
    newest_first = requests.order_by(WriteRow.created_at.desc(), WriteRow.id.desc())
    return list(db.scalars(newest_first.offset(offset).limit(limit)))


def find_requests(db: Session, user_id: str, write_ids: Collection[str]) -> list[WriteRow]:
    """Return those of these requests that are the user's, whatever has become of them."""
    theirs = select(WriteRow).where(WriteRow.user_id == user_id, WriteRow.confirm == Confirm.SITE)
    return list(db.scalars(theirs.where(WriteRow.id.in_(write_ids)))) if write_ids else []


def unanswered(user_id: str, now: datetime) -> Select[WriteRow]:
    """Select the requests that wait for the user's answer on the site."""
    return _open(user_id, now).where(WriteRow.state == WriteState.PENDING)


def count_waiting(db: Session, user_id: str, now: datetime) -> int:
    return db.execute(unanswered(user_id, now).with_only_columns(func.count())).scalar_one()


def get_request(db: Session, user_id: str, write_id: str) -> WriteRow:
    """Return the user's write.

    If a renewal of it has run, return that, so the page does not say that nothing ran.
    """
    write = db.get(WriteRow, write_id)
    if write is None or write.user_id != user_id or not write.has_page:
        raise NotFound("This account has no such request.")
    return find_started(db, write.connection_id, WriteRow.origin_id == write.origin_id) or write


@dataclass(frozen=True)
class Review:
    """What an owner needs to know to answer a request, or to see what became of it."""

    write: WriteRow
    state: WriteState
    payees: list[Named]
    renewal: WriteRow | None = None  # the open request that took this one's place
    # The rest are given only while the request is open.
    limits: Sequence[Spending] = ()  # each of its agent's limits, before this write
    tightest: Spending | None = None  # the one of them with the least left
    obstacle: str | None = None  # why it would be refused if the app called now
    crowded_by: Decimal | None = None  # the approved writes' total, if this won't fit after them
    awaited: bool = False  # a call is waiting for the answer
    refusal: str | None = None  # why its last call was refused, if that may still hold
    released: bool = False  # its last call was let through, but never reached the tool
    earlier: WriteRow | None = None  # the same call, which has just run
    rejected_at: datetime | None = None  # when the owner rejected the same call, a moment ago


def review(db: Session, write: WriteRow, now: datetime) -> Review:
    state, payees = state_of(write, now), payees_of(db, write)
    if state in (WriteState.SUPERSEDED, WriteState.EXPIRED):
        others = open_requests(db, write.connection_id, now)
        renewals = (other for other in others if other.origin_id == write.origin_id)
        return Review(write, state, payees, next(renewals, None))
    ownership = find_ownership(db, write.user_id, write.agent_id)
    if state not in OPEN or ownership is None:
        return Review(write, state, payees)
    spent = tally(db, ownership, now)
    limits = spent.against(agent_limits(ownership))
    tightest = min(limits, key=lambda spending: spending.remaining, default=None)
    earlier = recent_twin(db, twins_of(write), now)
    steps = select(Event).where(Event.step_of == write.id).order_by(Event.id.desc())
    last_step = db.scalar(steps.limit(1)) if write.approved_at else None
    return Review(
        write,
        state,
        payees,
        limits=limits,
        tightest=tightest,
        obstacle=forecast_refusal(db, write, write.amount, spent, now),
        crowded_by=_crowded_by(db, write, tightest.remaining, now) if tightest else None,
        awaited=is_awaited(write, now),
        refusal=_standing_refusal(db, write, last_step, spent, now),
        released=last_step is not None and last_step.kind == EventKind.WRITE_RELEASED,
        earlier=earlier if earlier and earlier.state is not WriteState.NOT_RUN else None,
        rejected_at=last_rejection(db, twins_of(write), now),
    )


def _crowded_by(db: Session, write: WriteRow, left: Decimal, now: datetime) -> Decimal | None:
    """Total what was approved before this write and has not run, if both cannot fit in `left`."""
    if not write.amount or write.exit:
        return None
    approved = WriteRow.agent_id == write.agent_id, WriteRow.state == WriteState.APPROVED
    amounts = _open(write.user_id, now).with_only_columns(WriteRow.amount).where(*approved)
    if write.approved_at:
        order = tuple_(WriteRow.approved_at, WriteRow.id)
        amounts = amounts.where(order < (write.approved_at, write.id))
    # One that is over the limit by itself will be refused, and so takes nothing from the others.
    can_run = (WriteRow.amount <= left) | WriteRow.over_limit
    total = sum(filter(None, db.scalars(amounts.where(can_run))), Decimal(0))
    return total if total and total + write.amount > left else None


def _standing_refusal(
    db: Session, write: WriteRow, last_step: Event | None, spent: Tally, now: datetime
) -> str | None:
    """Return why the last call was refused. A reason in its access or limits is checked again."""
    if not (write.refusal and last_step and last_step.kind == EventKind.WRITE_REFUSED):
        return write.refusal
    detail = last_step.detail
    if detail["code"] == "INSUFFICIENT_SCOPE":
        may_have_changed = write.refusal != beyond_access(write.connection.access).message
    else:
        may_have_changed = "write_id" in detail  # without one, the MCP server refused by itself
    if not may_have_changed:
        return write.refusal
    usd = detail.get("amount_usd")  # the price may have risen since the request was made
    return forecast_refusal(db, write, Decimal(usd) if usd else write.amount, spent, now)


def approve(db: Session, write: WriteRow, now: datetime, assurance: Assurance) -> None:
    """Approve a request. Approving it again changes nothing."""
    lock_write(db, write)
    if state_of(write, now) is WriteState.PENDING:
        new = (Change("New payee", one.in_words) for one in payees_of(db, write) if not one.trusted)
        changes = *as_changes(write), *new
        step_up.require(db, write.user_id, assurance, Need.APPROVAL, "Approve this", *changes)
    if not (write.started_at or write.state is WriteState.APPROVED):
        move(db, write, Move.APPROVED, Actor.USER, now, **assurance.event_detail)


def as_changes(write: WriteRow) -> tuple[Change, ...]:
    amount = "Unknown" if write.amount is None else dollars(write.amount)
    return Change("Request", write.summary), Change("Amount", amount)


def reject(db: Session, write: WriteRow, actor: Actor, now: datetime) -> None:
    """Reject a request and its renewals. An approval can be taken back until the write starts."""
    lock_write(db, write)
    write = find_started(db, write.connection_id, WriteRow.origin_id == write.origin_id) or write
    for request in (write, *open_requests(db, write.connection_id, now)):
        if request.origin_id == write.origin_id and request.state is not WriteState.REJECTED:
            move(db, request, Move.REJECTED, actor, now)


def note_refusal(
    db: Session, connection_id: str, refused: Refused, now: datetime, which: ColumnElement[bool]
) -> str | None:
    """Tell the pages of approved requests that their call was refused. The approvals stay good.

    Return the id of one such request, if there is any. The caller has locked the connection.
    """
    approved = WriteRow.connection_id == connection_id, WriteRow.state == WriteState.APPROVED
    noted = update(WriteRow).where(*approved, is_open(now), which).returning(WriteRow.id)
    return min(db.scalars(noted.values(refusal=for_owner(refused))), default=None)


def cancel_open_requests(
    db: Session, now: datetime, only: Callable[[WriteRow], bool] | None = None, **whose: str
) -> None:
    """Cancel a user's open requests that have these values, such as one `connection_id`.

    They are read once their connections are locked. One that has started goes on, but is
    cancelled if its server hands it back.
    """
    may_run = WriteRow.state.in_((*OPEN, WriteState.RUNNING)), WriteRow.expires_at > now
    requests = select(WriteRow).filter_by(**whose).where(*may_run)
    connections = set(db.scalars(requests.with_only_columns(WriteRow.connection_id)))
    if not connections:
        return
    lock_rows(db, Connection.id, connections)
    locked = requests.where(WriteRow.connection_id.in_(connections)).with_for_update(key_share=True)
    for write in filter(only, db.scalars(locked.execution_options(populate_existing=True)).all()):
        if write.started_at:
            write.expires_at = write.started_at
        else:
            move(db, write, Move.CANCELLED, Actor.SYSTEM, now)


def lock_write(db: Session, write: WriteRow) -> None:
    """Lock the write's connection and reload the write. Every change to a write needs this."""
    take_locks(db, _CONNECTION, id=write.connection_id)
    if not db.scalar(_WRITE, {"id": write.id}, execution_options={"populate_existing": True}):
        raise NotFound("There is no such write.")  # its account was deleted meanwhile
    if write.state in OPEN:  # a request ends with its connection
        db.refresh(write.connection)


def _open(user_id: str, now: datetime) -> Select[WriteRow]:
    return (
        select(WriteRow)
        .join(WriteRow.connection)
        .where(WriteRow.user_id == user_id, WriteRow.confirm == Confirm.SITE, live(now))
        .where(is_open(now))
    )
