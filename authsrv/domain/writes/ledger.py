"""What an agent has spent in each period, found without adding up its writes.

Each counted write holds a running total: its amount plus those of the writes that started before
it. The spending between two writes is the difference of their totals, so every question here is
one index lookup, however busy the month was. Change the ledger only with the ownership locked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from functools import cache
from typing import NamedTuple, Protocol

from sqlalchemy import (
    ColumnElement,
    Executable,
    bindparam,
    case,
    func,
    literal,
    literal_column,
    select,
    text,
    tuple_,
    type_coerce,
    update,
)
from sqlalchemy.orm import Session

from authsrv.core.clock import LAST_SETTLED, Clock, latest_stamp
from authsrv.core.db.engine import Money, UtcDateTime
from authsrv.domain.agents.agents import take_ownership_locks
from authsrv.domain.agents.models import PERIODS, Ownership, Period
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.writes.models import UNPRICED, WriteRow, WriteState

DAY = timedelta(hours=24)

_OLDEST_FIRST = (WriteRow.started_at, WriteRow.running_total)
_NEWEST_FIRST = (WriteRow.started_at.desc(), WriteRow.running_total.desc())


class Owner(Protocol):
    """Anything that names an agent and its user, and so a ledger, such as an ownership."""

    @property
    def agent_id(self) -> str: ...

    @property
    def user_id(self) -> str: ...


@dataclass(frozen=True)
class Spending:
    """What an agent has spent in one period, and its limit for that period."""

    period: Period
    spent: Decimal
    limit: Decimal

    @property
    def remaining(self) -> Decimal:
        return max(self.limit - self.spent, Decimal(0))


class Tally(NamedTuple):
    """A ledger as it was read. It stays true while the ownership is locked."""

    spent: dict[Period, Decimal]
    total: Decimal  # the last running total
    later: Decimal  # what started after the time of the tally, as on a node whose clock is ahead

    def against(self, limits: Limits, adding: Decimal = Decimal(0)) -> list[Spending]:
        """Return the spending under each limit that is set, perhaps with one more write."""
        return [
            Spending(period, self.spent[period] + adding, limit)
            for period, limit in limits.by_period.items()
        ]


_THEIRS = (
    WriteRow.agent_id == bindparam("agent"),
    WriteRow.user_id == bindparam("user"),
    WriteRow.running_total.is_not(None),
)
# If its limit were a parameter, PostgreSQL would plan the query anew each time.
_FIRST = select().where(*_THEIRS).limit(literal_column("1"))


def redate_future_entries(db: Session, clock: Clock) -> None:
    """Move to the present the writes that a wrong clock dated ahead, or they would count longer.

    Commits. It waits while the clock is behind its settled time, since that would free the limit.
    """
    now = clock()
    ahead = select(WriteRow.agent_id, WriteRow.user_id).where(
        WriteRow.created_at > now - DAY,  # for its index
        WriteRow.started_at > latest_stamp(now),
        WriteRow.running_total.is_not(None),
        LAST_SETTLED.scalar_subquery() <= now,
    )
    for owner in db.execute(ahead.distinct()).all():
        take_ownership_locks(db, owner.user_id, owner.agent_id)
        now = clock()
        asked_at = case(
            (WriteRow.created_at > now, literal(now, UtcDateTime)), else_=WriteRow.created_at
        )
        _update(db, owner, WriteRow.started_at > now, started_at=now, created_at=asked_at)
        db.commit()


def fits_at(
    db: Session, owner: Owner, tally: Tally, full: Spending, amount: Decimal, now: datetime
) -> datetime | None:
    """Return when enough will have stopped counting for `amount` to fit, or None if never."""
    if amount > full.limit:
        return None
    enough = WriteRow.running_total >= tally.total + amount - full.limit
    first = _FIRST.add_columns(WriteRow.started_at).where(enough).order_by(WriteRow.running_total)
    started_at: datetime | None = db.scalar(first, _named(owner))
    return started_at and min(started_at, now) + full.period.length


def count(db: Session, write: WriteRow, before: Tally, now: datetime) -> None:
    """Add a write that starts now to the running totals. `before` is the tally for that time."""
    if not write.amount:
        return
    if before.later:
        later = WriteRow.started_at > now
        _update(db, write, later, running_total=WriteRow.running_total + write.amount)
    write.running_total = before.total - before.later + write.amount


def release(db: Session, write: WriteRow) -> None:
    """Remove a write that did not run from the running totals."""
    if write.running_total and write.amount:
        later = tuple_(*_OLDEST_FIRST) > (write.started_at, write.running_total)
        _update(db, write, later, running_total=WriteRow.running_total - write.amount)
        write.running_total = None


def recount(db: Session, write: WriteRow, amount: Decimal) -> None:
    """Count a started write at its real amount, from when it started."""
    if not write.amount_reported:
        write.amount_reported, write.reserved_amount = True, write.amount
    _count_as(db, write, amount)


def restore(db: Session, write: WriteRow) -> None:
    """Count a write as it was when it started, whether it was released or recounted since."""
    _count_as(db, write, write.reserved_amount if write.amount_reported else write.amount)
    write.amount_reported = write.reserved_amount = None


def _count_as(db: Session, write: WriteRow, amount: Decimal | None) -> None:
    assert write.started_at
    release(db, write)
    write.amount = amount
    count(db, write, tally(db, write, write.started_at), write.started_at)


def tally(db: Session, owner: Owner, now: datetime) -> Tally:
    # A write stops counting at the very moment when it is one period old.
    starts = [now - period.length + timedelta.resolution for period in PERIODS]
    (*spent, later), total = _spent_since(db, owner, [*starts, now + timedelta.resolution])
    return Tally(dict(zip(PERIODS, spent, strict=True)), total, later)


def _spent_since(
    db: Session, owner: Owner, starts: Sequence[datetime]
) -> tuple[list[Decimal], Decimal]:
    """Return what was spent from each of these times on, and the last running total."""
    values = {f"start_{number}": start for number, start in enumerate(starts)}
    if (row := db.execute(_totals_query(len(starts)), _named(owner, **values)).first()) is None:
        return [Decimal(0)] * len(starts), Decimal(0)
    last, *totals = row
    return [Decimal(0) if total is None else last - total for total in totals], last


@cache
def _totals_query(count: int) -> Executable:
    """Select the last running total, and the one at each start. Each is an index lookup."""
    before = type_coerce(WriteRow.running_total - WriteRow.amount, Money)
    first = _FIRST.add_columns(before).order_by(*_OLDEST_FIRST).correlate(None)
    starts = (bindparam(f"start_{number}", type_=UtcDateTime) for number in range(count))
    totals = (first.where(WriteRow.started_at >= start).scalar_subquery() for start in starts)
    return _FIRST.add_columns(WriteRow.running_total, *totals).order_by(*_NEWEST_FIRST)


def _update(db: Session, owner: Owner, which: ColumnElement[bool], **values: object) -> None:
    db.execute(update(WriteRow).where(*_THEIRS, which).values(**values), _named(owner))


def _named(owner: Owner, **values: object) -> dict[str, object]:
    return {"agent": owner.agent_id, "user": owner.user_id, **values}


def unpriced_since(db: Session, owner: Owner, since: datetime) -> dict[str, int]:
    """Count, for each tool, the writes that may have moved an amount which nobody knows."""
    by_tool = select(WriteRow.tool, func.count()).group_by(WriteRow.tool).order_by(WriteRow.tool)
    theirs = by_tool.filter_by(agent_id=owner.agent_id, user_id=owner.user_id)
    ran = WriteRow.started_at >= since, WriteRow.state != WriteState.NOT_RUN
    return dict(db.execute(theirs.where(text(UNPRICED), *ran)).all())


def start_of(day: date, zone: tzinfo) -> datetime:
    return datetime.combine(day, time(), zone).astimezone(UTC)


def spent_by_day(
    db: Session, ownership: Ownership, now: datetime, days: int, zone: tzinfo
) -> dict[date, Decimal]:
    """Return what was spent on each of the zone's last days, oldest first."""
    tomorrow = now.astimezone(zone).date() + DAY
    dates = [tomorrow - ago * DAY for ago in range(days, -1, -1)]
    since, _ = _spent_since(db, ownership, [start_of(day, zone) for day in dates])
    return {day: since[at] - since[at + 1] for at, day in enumerate(dates[:-1])}
