"""Acting on what an outside source says about owners.

An ending cannot be undone, so it takes two steps. `note_answers` pauses whoever is disowned.
`settle` then ends their connections, unless so many were disowned that the source is more likely
broken than right. A source that only says "gone" gets a day to take that back.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Select,
    case,
    delete,
    exists,
    func,
    literal,
    select,
    tuple_,
    update,
)
from sqlalchemy.orm import Session

from authsrv.core.clock import CLOCK_SKEW
from authsrv.core.database import UtcDateTime, changed
from authsrv.domain.accounts.models import Identity
from authsrv.domain.agents.agents import was_made_here
from authsrv.domain.agents.freshness import answered_before, is_unset
from authsrv.domain.agents.models import Agent, Ownership, OwnershipStatus, SourceKind
from authsrv.domain.connections.models import Connection, EndReason, live
from authsrv.domain.connections.revoke import EndedConnection, end_connections
from authsrv.domain.ownership.answers import Owners
from authsrv.domain.ownership.transfers import move_to_api
from authsrv.domain.writes.approvals import cancel_open_requests

MANY = 10
LARGE_SHARE = 0.2
GRACE = timedelta(hours=24)
SECOND_READING = timedelta(minutes=10)

_ENDINGS = {
    OwnershipStatus.DISOWNED: EndReason.OWNER_CHANGED,
    OwnershipStatus.GONE: EndReason.AGENT_GONE,
}


class OwnershipRow(NamedTuple):
    """An ownership, as much of it as a check needs."""

    id: int
    agent_id: str
    user_id: str
    identity: str | None  # None until an outside source has named one
    asked_at: datetime | None
    block: int


def holdings(db: Session, source: SourceKind, *where: ColumnElement[bool]) -> list[OwnershipRow]:
    return [OwnershipRow._make(row) for row in db.execute(_holdings(source).where(*where))]


def page(
    db: Session,
    source: SourceKind,
    order: Sequence[str],
    after: OwnershipRow | None,
    size: int,
    *where: ColumnElement[bool],
) -> list[OwnershipRow]:
    """Return the holdings that follow `after`, in the order of the named fields."""
    columns = [getattr(Ownership, name) for name in order]
    rows = _holdings(source).where(*where).order_by(*columns).limit(size)
    if after:
        rows = rows.where(tuple_(*columns) > tuple(getattr(after, name) for name in order))
    return [OwnershipRow._make(row) for row in db.execute(rows)]


def sample(
    db: Session, source: SourceKind, now: datetime, size: int, *where: ColumnElement[bool]
) -> list[OwnershipRow]:
    """Of the agents in use. Drawn at random, since a fault may hit only the old or the new."""
    drawn = _holdings(source).where(in_use(now), *where).order_by(func.random()).limit(size)
    return [OwnershipRow._make(row) for row in db.execute(drawn)]


def count_holdings(db: Session, source: SourceKind, *where: ColumnElement[bool]) -> int:
    return db.execute(_of(source).with_only_columns(func.count()).where(*where)).scalar_one()


def count_standings(
    db: Session, source: SourceKind, since: datetime, now: datetime
) -> Counter[OwnershipStatus | None]:
    """Count the agents in use. None is "unknown": not answered for since then."""
    stale = ((Ownership.answered_at < since) | is_unset(Ownership.answered_at, now)).label("stale")
    groups = _of(source).with_only_columns(Ownership.standing, stale, func.count())
    counts: Counter[OwnershipStatus | None] = Counter()
    for standing, unknown, count in db.execute(
        groups.where(in_use(now)).group_by(Ownership.standing, "stale")
    ):
        counts[None if unknown else standing] += count
    return counts


def disowned_ids(db: Session, source: SourceKind, *where: ColumnElement[bool]) -> Sequence[int]:
    ids = _of(source).with_only_columns(Ownership.id).where(is_disowned(), *where)
    return db.scalars(ids).all()


def is_paused(db: Session, agent_id: str) -> bool:
    paused = exists().where(
        Ownership.agent_id == agent_id, Ownership.standing != OwnershipStatus.OWNER
    )
    return bool(db.scalar(select(paused)))


def in_use(now: datetime) -> ColumnElement[bool]:
    return exists().where(
        Connection.agent_id == Ownership.agent_id,
        Connection.user_id == Ownership.user_id,
        live(now),
    )


def is_disowned() -> ColumnElement[bool]:
    return Ownership.standing.in_(_ENDINGS)


def is_final(since: datetime) -> ColumnElement[bool]:
    """Select those that an answer since then gave to another owner, or left gone after the day."""
    overdue = Ownership.gone_until <= since - SECOND_READING
    return (Ownership.answered_at >= since) & (
        (Ownership.standing == OwnershipStatus.DISOWNED)
        | (Ownership.standing == OwnershipStatus.GONE) & overdue
    )


def read_answer(
    db: Session, holding: OwnershipRow, owners: Owners
) -> tuple[OwnershipStatus, str | None]:
    """The user's standing, and which of their identities it rests on."""
    if holding.identity in owners.current:
        return OwnershipStatus.OWNER, holding.identity
    theirs = set(db.scalars(select(Identity.name).where(Identity.user_id == holding.user_id)))
    if also_theirs := theirs & owners.current:  # moved from one of their wallets to another
        return OwnershipStatus.OWNER, min(also_theirs)
    # An RPC that lags has not yet seen the purchase that another one showed us.
    if theirs & owners.outgoing or owners.final_block < holding.block:
        return OwnershipStatus.OUTGOING, holding.identity
    return OwnershipStatus.DISOWNED if owners.current else OwnershipStatus.GONE, holding.identity


def note_answers(
    db: Session,
    source: SourceKind,
    asked: Sequence[OwnershipRow],
    answers: Mapping[str, Owners],
    asked_at: datetime,
    now: datetime,
) -> dict[OwnershipRow, OwnershipStatus | None]:
    """Store each standing, and return it; None is "unknown" and changes no standing.

    With the source `DATABASE`, the answers are the agents API's claims to local agents.
    """
    local = source is SourceKind.DATABASE
    if local and (claimed := [key for key, owners in answers.items() if owners.current]):
        move_to_api(db, claimed, now)
    standings: dict[OwnershipRow, OwnershipStatus | None] = dict.fromkeys(asked)
    unclaimed: list[int] = []
    alike: dict[tuple[OwnershipStatus, str | None, int | None], list[int]] = defaultdict(list)
    for holding in asked:
        owners = answers.get(holding.agent_id)
        if local and not (owners and owners.current):
            # An API that is down, or chokes on our ids, must not stop the agents that we made.
            if owners or was_made_here(holding.agent_id):
                standings[holding] = OwnershipStatus.OWNER
                unclaimed.append(holding.id)
        elif owners:
            standing, identity = read_answer(db, holding, owners)
            standings[holding] = standing
            new_identity = identity if identity != holding.identity else None
            block = owners.block if standing is OwnershipStatus.OWNER else None
            alike[standing, new_identity, block].append(holding.id)

    _lock(db, [holding.id for holding in asked])
    # A slow reply to an old question must not overwrite the answer to a newer one.
    stamp = update(Ownership).where(answered_before(asked_at, now))
    stamp = stamp.values(asked_at=asked_at, answered_at=asked_at)
    if unclaimed:
        still_local = exists().where(Agent.id == Ownership.agent_id, Agent.source == source)
        changed(db, stamp.where(Ownership.id.in_(unclaimed), still_local))
    for (standing, identity, block), ids in alike.items():
        news = {"identity": identity, "block": block}
        rows = stamp.where(Ownership.id.in_(ids)).values(
            standing=standing,
            gone_until=_gone_until(asked_at, now) if standing is OwnershipStatus.GONE else None,
            **{name: value for name, value in news.items() if value is not None},
        )
        if standing is OwnershipStatus.OWNER:
            changed(db, rows)
        else:
            paused = rows.returning(Ownership.agent_id, Ownership.user_id)
            for pair in db.execute(paused, execution_options={"synchronize_session": False}).all():
                cancel_open_requests(db, pair.agent_id, pair.user_id, now)
    return standings


def _gone_until(asked_at: datetime, now: datetime) -> ColumnElement[datetime | None]:
    """Return the end of the day of grace, for an ownership that the source has just called gone.

    No single reading of the clock can use the day up. The first answer after its end moves the end
    to that answer, and `is_final` waits for a later one. If the clock has gone back, the day starts
    again, at the next answer that comes from another reading.
    """
    until, last = Ownership.gone_until, Ownership.answered_at
    starts = (Ownership.standing != OwnershipStatus.GONE) | until.is_(None) & (
        last < asked_at - CLOCK_SKEW
    )
    return case(
        (is_unset(last, now), None),
        (starts, literal(asked_at + GRACE, UtcDateTime)),
        ((last < until) & (until < asked_at), literal(asked_at, UtcDateTime)),
        else_=until,
    )


def note_unanswered(db: Session, ids: Sequence[int], started_at: datetime, now: datetime) -> None:
    """Mark these as done for one sweep, and put them ahead of those that it got answers for."""
    _lock(db, ids)
    due = (Ownership.asked_at < started_at) | is_unset(Ownership.asked_at, now)
    # An answer that is dated in the future must not count once that time comes.
    last = case((is_unset(Ownership.answered_at, now), None), else_=Ownership.answered_at)
    rows = update(Ownership).where(Ownership.id.in_(ids), due)
    changed(db, rows.values(asked_at=started_at, answered_at=last))


def is_suspect(standings: Counter[OwnershipStatus | None]) -> bool:
    disowned = sum(standings[standing] for standing in _ENDINGS)
    return disowned >= MANY and disowned > LARGE_SHARE * (
        disowned + standings[OwnershipStatus.OWNER]
    )


def disowns_many(db: Session, source: SourceKind, since: datetime, now: datetime) -> bool:
    """Weigh everyone who is disowned against those who were confirmed since then."""
    disowned = count_holdings(db, source, is_disowned(), in_use(now))
    if disowned < MANY:
        return False
    recent = (Ownership.standing == OwnershipStatus.OWNER) & (Ownership.answered_at >= since)
    confirmed = count_holdings(db, source, recent, in_use(now))
    return is_suspect(
        Counter({OwnershipStatus.DISOWNED: disowned, OwnershipStatus.OWNER: confirmed})
    )


def settle(
    db: Session, ids: Sequence[int], still_lost: ColumnElement[bool], now: datetime
) -> list[EndedConnection]:
    """End these ownerships and their connections, except any that was confirmed meanwhile."""
    _lock(db, ids)
    still = delete(Ownership).where(Ownership.id.in_(ids), still_lost)
    lost = db.execute(
        still.returning(Ownership.agent_id, Ownership.user_id, Ownership.standing),
        execution_options={"synchronize_session": False},
    ).all()
    ended: list[EndedConnection] = []
    for standing, ending in _ENDINGS.items():
        if pairs := [(row.agent_id, row.user_id) for row in lost if row.standing is standing]:
            theirs = tuple_(Connection.agent_id, Connection.user_id).in_(pairs)
            # SQLite uses no index for a list of pairs.
            narrowed = Connection.agent_id.in_([agent_id for agent_id, _ in pairs])
            ended += end_connections(db, ending, now, narrowed, theirs)
    return ended


def _lock(db: Session, ids: Sequence[int]) -> None:
    """Lock in one order, so that two sweeps cannot deadlock on PostgreSQL."""
    rows = select(Ownership.id).where(Ownership.id.in_(ids)).order_by(Ownership.id)
    db.execute(rows.with_for_update(key_share=True)).all()


def _holdings(source: SourceKind) -> Select[*tuple[Any, ...]]:
    return _of(source).with_only_columns(
        *(getattr(Ownership, name) for name in OwnershipRow._fields)
    )


def _of(source: SourceKind) -> Select[Ownership]:
    return select(Ownership).join_from(Ownership, Agent).where(Agent.source == source)
