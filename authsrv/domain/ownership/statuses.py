"""Storing what an outside source says about owners, and acting on it.

Revoking cannot be undone, so it takes two steps. `note_answers` pauses the access of a user who is
no longer named as an owner. `settle` then revokes it, unless so many users lost agents that the
source is probably broken. If the source names no owner at all, it gets a day to correct that.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Select
from sqlalchemy.orm import Session

from authsrv.core.clock import LAST_SETTLED
from authsrv.core.db.batches import lock_rows
from authsrv.core.db.engine import UtcDateTime, any_row, changed
from authsrv.core.events import Actor, EventKind, record
from authsrv.domain.accounts.models import Identity
from authsrv.domain.agents.agents import Owners, was_made_here
from authsrv.domain.agents.models import (
    Agent,
    Ownership,
    OwnershipStatus,
    SourceKind,
    answered_before,
    is_unset,
)
from authsrv.domain.connections.models import ITS_OWNERSHIP, Connection, EndReason, live
from authsrv.domain.connections.revoke import EndedConnection, end_connections
from authsrv.domain.ownership.transfers import move_to_api
from authsrv.domain.writes.approvals import cancel_open_requests

MANY = 10
LARGE_SHARE = 0.2
GRACE = timedelta(hours=24)

_END_REASONS = {
    OwnershipStatus.DISOWNED: EndReason.OWNER_CHANGED,
    OwnershipStatus.GONE: EndReason.AGENT_GONE,
}


class OwnershipRow(NamedTuple):
    """The columns of an ownership that a recheck needs."""

    id: int
    agent_id: str
    user_id: str
    identity: str | None  # None until an outside source has named one
    asked_at: datetime | None
    block: int


def find_ownerships(
    db: Session,
    source: SourceKind,
    *where: ColumnElement[bool],
    order: Sequence[ColumnElement[Any]] = (),
    limit: int | None = None,
) -> list[OwnershipRow]:
    rows = _select(source, *(getattr(Ownership, name) for name in OwnershipRow._fields))
    return [*map(OwnershipRow._make, db.execute(rows.where(*where).order_by(*order).limit(limit)))]


def sample(
    db: Session, source: SourceKind, now: datetime, size: int, *where: ColumnElement[bool]
) -> list[OwnershipRow]:
    """Return a random sample of the ownerships in use, as a fault may hit only old or new ones."""
    return find_ownerships(db, source, in_use(now), *where, order=[sa.func.random()], limit=size)


def count_ownerships(db: Session, source: SourceKind, *where: ColumnElement[bool]) -> int:
    return int(db.scalar(_select(source, sa.func.count()).where(*where)) or 0)


def count_by_status(
    db: Session, source: SourceKind, since: datetime, now: datetime
) -> Counter[OwnershipStatus | None]:
    """Count the ownerships in use by status. Those with no answer since `since` count as None."""
    stale = ((Ownership.answered_at < since) | is_unset(Ownership.answered_at, now)).label("stale")
    groups = _select(source, Ownership.status, stale, sa.func.count()).where(in_use(now))
    counts: Counter[OwnershipStatus | None] = Counter()
    for status, unknown, count in db.execute(groups.group_by(Ownership.status, "stale")):
        counts[None if unknown else status] += count
    return counts


def ownership_health(db: Session, now: datetime) -> tuple[datetime | None, int]:
    """Return when the least recently checked agent was checked, and how many are paused."""
    counts = sa.select(
        sa.func.min(Ownership.answered_at).filter(Ownership.identity.is_not(None)),
        sa.func.count().filter(Ownership.status != OwnershipStatus.OWNER),
    )
    oldest, paused = db.execute(counts.where(in_use(now))).one()
    return oldest, paused


def disowned_ids(db: Session, source: SourceKind, *where: ColumnElement[bool]) -> Sequence[int]:
    return db.scalars(_select(source, Ownership.id).where(is_disowned(), *where)).all()


def is_paused(db: Session, agent_id: str) -> bool:
    return any_row(db, Ownership.agent_id == agent_id, Ownership.status != OwnershipStatus.OWNER)


def in_use(now: datetime) -> ColumnElement[bool]:
    return sa.exists().where(ITS_OWNERSHIP, live(now))


def is_due(started_at: datetime, now: datetime) -> ColumnElement[bool]:
    return (Ownership.asked_at < started_at) | is_unset(Ownership.asked_at, now)


def is_disowned() -> ColumnElement[bool]:
    return Ownership.status.in_(_END_REASONS)


def is_final(since: datetime) -> ColumnElement[bool]:
    """Match ownerships that, as of `since`, have another owner or are past the grace period."""
    until = Ownership.gone_until
    overdue = (until <= since) & (until <= LAST_SETTLED.scalar_subquery())
    return (Ownership.answered_at >= since) & (
        (Ownership.status == OwnershipStatus.DISOWNED)
        | (Ownership.status == OwnershipStatus.GONE) & overdue
    )


def read_answer(
    db: Session, ownership: OwnershipRow, owners: Owners
) -> tuple[OwnershipStatus, str | None]:
    """Return the user's status given these owners, and the identity that it is based on."""
    if ownership.identity in owners.current:
        return OwnershipStatus.OWNER, ownership.identity
    theirs = set(db.scalars(sa.select(Identity.name).where(Identity.user_id == ownership.user_id)))
    if also_theirs := theirs & owners.current:  # moved from one of their wallets to another
        return OwnershipStatus.OWNER, min(also_theirs)
    # If the RPC is behind the block at which we saw the purchase, it may only be lagging.
    if theirs & owners.outgoing or owners.final_block < ownership.block:
        return OwnershipStatus.OUTGOING, ownership.identity
    return OwnershipStatus.DISOWNED if owners.current else OwnershipStatus.GONE, ownership.identity


def note_answers(
    db: Session,
    source: SourceKind,
    asked: Sequence[OwnershipRow],
    answers: Mapping[str, Owners],
    asked_at: datetime,
    now: datetime,
) -> dict[OwnershipRow, OwnershipStatus | None]:
    """Store and return each ownership's new status. None means unknown, and changes nothing.

    With the source `DATABASE`, the answers are the agents API's claims to local agents.
    """
    local = source is SourceKind.DATABASE
    if local and (claimed := [key for key, owners in answers.items() if owners.current]):
        move_to_api(db, claimed, now)
    noted: dict[OwnershipRow, OwnershipStatus | None] = dict.fromkeys(asked)
    unclaimed: list[int] = []
    alike: dict[tuple[OwnershipStatus, str | None, int | None], list[int]] = defaultdict(list)
    for ownership in asked:
        owners = answers.get(ownership.agent_id)
        if local and not (owners and owners.current):
            # An API that is down, or chokes on our ids, must not stop the agents that we made.
            if owners or was_made_here(ownership.agent_id):
                noted[ownership] = OwnershipStatus.OWNER
                unclaimed.append(ownership.id)
        elif owners:
            status, identity = read_answer(db, ownership, owners)
            noted[ownership] = status
            new_identity = identity if identity != ownership.identity else None
            block = owners.block if status is OwnershipStatus.OWNER else None
            alike[status, new_identity, block].append(ownership.id)

    lock_rows(db, Ownership.id, [ownership.id for ownership in asked])
    # A slow reply to an old request must not overwrite the reply to a newer one.
    stamp = sa.update(Ownership).where(answered_before(asked_at, now))
    stamp = stamp.values(asked_at=asked_at, answered_at=asked_at)
    if unclaimed:
        still_local = sa.exists().where(Agent.id == Ownership.agent_id, Agent.source == source)
        changed(db, stamp.where(Ownership.id.in_(unclaimed), still_local))
    for (status, identity, block), ids in alike.items():
        news = {"identity": identity, "block": block}
        rows = stamp.where(Ownership.id.in_(ids)).values(
            status=status,
            gone_until=_gone_until(db, asked_at) if status is OwnershipStatus.GONE else None,
            **{name: value for name, value in news.items() if value is not None},
        )
        if status is OwnershipStatus.OWNER:
            changed(db, rows)
        else:
            paused = rows.returning(Ownership.agent_id, Ownership.user_id)
            for pair in db.execute(paused).all():
                cancel_open_requests(db, now, agent_id=pair.agent_id, user_id=pair.user_id)
    return noted


def _gone_until(db: Session, asked_at: datetime) -> ColumnElement[datetime | None]:
    """Return the SQL for the end of the grace period: a day after the earliest such answer."""
    # A clock that has jumped back must not shorten the period.
    ends = max(asked_at, db.scalar(LAST_SETTLED) or asked_at) + GRACE
    until = Ownership.gone_until
    return sa.case((until < ends, until), else_=sa.literal(ends, UtcDateTime))


def note_unanswered(db: Session, ids: Sequence[int], started_at: datetime, now: datetime) -> None:
    """Skip these ownerships for the rest of this sweep, and put them first in the next one."""
    lock_rows(db, Ownership.id, ids)
    # An answer that is dated in the future must not count once that time comes.
    last = sa.case((is_unset(Ownership.answered_at, now), None), else_=Ownership.answered_at)
    rows = sa.update(Ownership).where(Ownership.id.in_(ids), is_due(started_at, now))
    changed(db, rows.values(asked_at=started_at, answered_at=last))


def is_suspect(counts: Counter[OwnershipStatus | None]) -> bool:
    disowned = sum(counts[status] for status in _END_REASONS)
    total = disowned + counts[OwnershipStatus.OWNER]
    return disowned >= MANY and disowned > LARGE_SHARE * total


def disowns_many(db: Session, source: SourceKind, since: datetime, now: datetime) -> bool:
    """Return whether suspiciously many users are disowned, next to those confirmed lately."""
    disowned = count_ownerships(db, source, is_disowned(), in_use(now))
    if disowned < MANY:
        return False
    recent = (Ownership.status == OwnershipStatus.OWNER) & (Ownership.answered_at >= since)
    confirmed = count_ownerships(db, source, recent, in_use(now))
    return is_suspect(
        Counter({OwnershipStatus.DISOWNED: disowned, OwnershipStatus.OWNER: confirmed})
    )


def settle(
    db: Session, ids: Sequence[int], still_lost: ColumnElement[bool], now: datetime
) -> list[EndedConnection]:
    """End these ownerships and their connections, except any that was confirmed meanwhile."""
    lock_rows(db, Ownership.id, ids)
    gone = sa.delete(Ownership).where(Ownership.id.in_(ids), still_lost)
    lost = db.execute(gone.returning(Ownership.agent_id, Ownership.user_id, Ownership.status)).all()
    named = sa.select(Agent.id, Agent.name).where(Agent.id.in_([row.agent_id for row in lost]))
    names = dict(db.execute(named).all())
    for agent_id, user_id, status in lost:
        about = {"user_id": user_id, "agent_id": agent_id, "name": names[agent_id]}
        record(db, EventKind.AGENT_LOST, Actor.SYSTEM, now, reason=_END_REASONS[status], **about)
    ended: list[EndedConnection] = []
    for status, reason in _END_REASONS.items():
        if pairs := [(row.agent_id, row.user_id) for row in lost if row.status is status]:
            theirs = sa.tuple_(Connection.agent_id, Connection.user_id).in_(pairs)
            # SQLite uses no index for a list of pairs.
            narrowed = Connection.agent_id.in_([agent_id for agent_id, _ in pairs])
            ended += end_connections(db, reason, now, narrowed, theirs)
    return ended


def _select(source: SourceKind, *columns: Any) -> Select[*tuple[Any, ...]]:
    return sa.select(*columns).join_from(Ownership, Agent).where(Agent.source == source)
