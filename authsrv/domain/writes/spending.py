"""What an agent has spent, for its owner's pages. Both questions read the ledger's totals."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cache

from sqlalchemy import Executable, bindparam, func, select, type_coerce
from sqlalchemy.orm import Session

from authsrv.core.database import Money, UtcDateTime
from authsrv.core.money import to_cents
from authsrv.domain.agents.models import Ownership
from authsrv.domain.writes.ledger import DAY, spent_today
from authsrv.domain.writes.models import Write


@dataclass(frozen=True)
class Spending:
    """An agent's last 24 hours, in whole cents that add up to its limit."""

    spent: Decimal
    limit: Decimal | None

    @property
    def remaining(self) -> Decimal | None:
        return None if self.limit is None else max(self.limit - self.spent, Decimal(0))


def spending_of(db: Session, ownership: Ownership, now: datetime) -> Spending:
    return Spending(to_cents(spent_today(db, ownership, now)), ownership.daily_limit)


def spent_by_day(
    db: Session, ownership: Ownership, now: datetime, days: int
) -> dict[date, Decimal]:
    """Return what was spent on each of the last UTC days, oldest first, in one statement."""
    today = datetime.combine(now.date(), time(), UTC)
    midnights = [today - ago * DAY for ago in reversed(range(days))]
    values = {f"day_{number}": midnight for number, midnight in enumerate(midnights)}
    whose = {"agent": ownership.agent_id, "user": ownership.user_id}
    row = db.execute(_totals_query(days), {**values, **whose}).one()
    totals = [(row[-1] or Decimal(0)) if total is None else total for total in row]
    return {day.date(): totals[at + 1] - totals[at] for at, day in enumerate(midnights)}


@cache
def _totals_query(days: int) -> Executable:
    """Select the running total as each day began, and then the latest. Each is an index lookup."""
    theirs = (
        Write.agent_id == bindparam("agent"),
        Write.user_id == bindparam("user"),
        Write.running_total.is_not(None),
    )
    before = select(type_coerce(Write.running_total - Write.amount, Money)).where(*theirs)
    first = before.order_by(Write.started_at, Write.running_total).limit(1)
    starts = (bindparam(f"day_{number}", type_=UtcDateTime) for number in range(days))
    return select(
        *(first.where(Write.started_at >= start).scalar_subquery() for start in starts),
        select(func.max(Write.running_total)).where(*theirs).scalar_subquery(),
    )
