"""The one place that reads the wall clock, and the defence against a wrong one.

What cannot be undone, such as pruning, goes by `settled_time`, which lags after a jump. Everything
else is handed the time and acts at once, so revoking and pausing never wait. It takes a stored time
that is in the future as out of date, since only a wrong clock can have written it.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.db.engine import Base, insert_new, lock
from authsrv.core.events import Event

Clock = Callable[[], datetime]

CLOCK_SKEW = timedelta(seconds=10)  # nodes' clocks may differ by this much
READ_EVERY = timedelta(minutes=10)  # by pruning
JUMP = READ_EVERY * 1.5  # a longer gap between two readings is a jump
LONGEST_WAIT = timedelta(days=1)


class ClockReading(Base):
    """The table has one row."""

    __tablename__ = "clock_readings"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    confirmed: Mapped[datetime]
    unconfirmed: Mapped[datetime]  # where the clock has jumped to


LAST_SETTLED = select(ClockReading.confirmed)


def system_clock() -> datetime:
    return datetime.now(UTC)  # noqa: TID251


def latest_stamp(now: datetime) -> datetime:
    """Return the latest time that any node can have read so far, unless its clock was wrong."""
    return now + CLOCK_SKEW


def is_recent(moment: datetime | None, now: datetime, within: timedelta) -> bool:
    return moment is not None and now - within < moment <= latest_stamp(now)


def settled_time(db: Session, now: datetime) -> datetime:
    """Note this reading of the clock, and return the latest time that has surely passed.

    That is `now`, unless the clock has jumped. A jump looks just like a downtime, so it is believed
    once the clock has stayed there for a tenth of the gap, or for a day at most.
    """
    oldest_event = db.scalar(select(func.min(Event.at))) or now
    insert_new(db, ClockReading, id=1, confirmed=oldest_event, unconfirmed=now)
    clock = lock(db, ClockReading)
    assert clock
    stayed_for = now - clock.unconfirmed
    # If the clock has moved back from where it had jumped to, the wait starts again.
    if stayed_for < timedelta() or abs(now - clock.confirmed) < stayed_for:
        clock.unconfirmed = now
    elif stayed_for >= min(abs(clock.unconfirmed - clock.confirmed) / 10, LONGEST_WAIT):
        clock.confirmed, clock.unconfirmed = clock.unconfirmed, now
    if abs(now - clock.confirmed) <= JUMP:
        clock.confirmed = clock.unconfirmed = now
    return min(clock.confirmed, now)
