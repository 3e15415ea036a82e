"""What an agent has spent in the last 24 hours, found without adding up its writes.

Each counted write holds a running total: its amount plus those of the writes that started before
it. The spending between two writes is the difference of their totals, so every question here is
one index lookup, however busy the day was. Change the ledger only with the ownership locked.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, select, tuple_, update
from sqlalchemy.orm import Session

from authsrv.core.clock import CLOCK_SKEW
from authsrv.core.database import changed
from authsrv.domain.agents.models import Ownership
from authsrv.domain.writes.models import Write

DAY = timedelta(hours=24)

_OLDEST_FIRST = (Write.started_at, Write.running_total)
_NEWEST_FIRST = (Write.started_at.desc(), Write.running_total.desc())


class _Entry(NamedTuple):
    id: str
    started_at: datetime
    amount: Decimal
    running_total: Decimal
    seen_ahead_at: datetime | None

    @property
    def total_before(self) -> Decimal:
        return self.running_total - self.amount


def spent_today(db: Session, ownership: Ownership, now: datetime) -> Decimal:
    first = _first_after(db, ownership, now - DAY)
    last = first and _find(db, ownership, _NEWEST_FIRST)
    return last.running_total - first.total_before if first and last else Decimal(0)


def correct_dates(db: Session, ownership: Ownership, now: datetime) -> None:
    """Move entries that are dated in the future back to when we first noticed them.

    Either the clock was wrong then or it is wrong now. Moving them by a wrong reading would free
    the limit, so the clock must go on saying so for an hour.
    """
    last = _find(db, ownership, _NEWEST_FIRST)
    if last is None or last.started_at <= now + CLOCK_SKEW:
        return
    if last.seen_ahead_at is None or now < last.seen_ahead_at:
        changed(db, update(Write).where(Write.id == last.id).values(seen_ahead_at=now))
    elif now - last.seen_ahead_at >= timedelta(hours=1):
        before = _find(db, ownership, _NEWEST_FIRST, Write.started_at <= now)
        noticed = max(last.seen_ahead_at, before.started_at) if before else last.seen_ahead_at
        ahead = update(Write).where(*_entries_of(ownership), Write.started_at > now)
        changed(db, ahead.values(started_at=noticed))


def freed_by(db: Session, ownership: Ownership, amount: Decimal, now: datetime) -> datetime | None:
    """Return when `amount` of the last 24 hours' spending will stop counting, or None if never."""
    if (first := _first_after(db, ownership, now - DAY)) is None:
        return None
    enough = Write.running_total >= first.total_before + amount
    entry = _find(db, ownership, [Write.running_total], enough)
    return entry and min(entry.started_at, now) + DAY


def count(db: Session, write: Write, now: datetime) -> None:
    """Add a write that starts now to the running totals."""
    if not write.amount:
        return
    if later := _first_after(db, write, now):  # from a node whose clock is ahead
        _shift(db, write, write.amount, Write.started_at > now)
        write.running_total = later.total_before + write.amount
    else:
        last = _find(db, write, _NEWEST_FIRST)
        write.running_total = (last.running_total if last else 0) + write.amount


def release(db: Session, write: Write) -> None:
    """Remove a write that did not run from the running totals."""
    if write.running_total and write.amount:
        later = tuple_(*_OLDEST_FIRST) > (write.started_at, write.running_total)
        _shift(db, write, -write.amount, later)
        write.running_total = None


def _first_after(db: Session, whose: Ownership | Write, moment: datetime) -> _Entry | None:
    return _find(db, whose, _OLDEST_FIRST, Write.started_at > moment)


def _find(
    db: Session, whose: Ownership | Write, order: Sequence[Any], *where: ColumnElement[bool]
) -> _Entry | None:
    columns = select(*(getattr(Write, name) for name in _Entry._fields))
    row = db.execute(columns.where(*_entries_of(whose), *where).order_by(*order).limit(1)).first()
    return _Entry._make(row) if row else None


def _shift(db: Session, write: Write, amount: Decimal, which: ColumnElement[bool]) -> None:
    entries = update(Write).where(*_entries_of(write), which)
    changed(db, entries.values(running_total=Write.running_total + amount))


def _entries_of(whose: Ownership | Write) -> list[ColumnElement[bool]]:
    return [
        Write.agent_id == whose.agent_id,
        Write.user_id == whose.user_id,
        Write.running_total.is_not(None),
    ]
