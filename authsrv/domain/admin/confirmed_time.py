"""The time that pruning goes by: a reading of the clock that a later reading has confirmed.

Pruning cannot be undone, and a clock that jumps ahead looks just like a long downtime. So each run
notes the time, and acts on a time that an earlier run noted. The further the clock had moved, the
longer it must stay there: a minute after the usual ten, and a day after a jump of ten days or more.
A clock that goes back withdraws the reading.
"""

from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.database import Base, lock, upsert
from authsrv.core.events import Event

LONGEST_WAIT = timedelta(days=1)


class ClockReading(Base):
    """The table has one row."""

    __tablename__ = "clock_readings"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    confirmed: Mapped[datetime]
    unconfirmed: Mapped[datetime]


def confirm_time(db: Session, now: datetime) -> datetime:
    """Note this reading, and return the latest time that has surely passed."""
    oldest_event = db.scalar(select(func.min(Event.at))) or now
    first = upsert(db, ClockReading).values(id=1, confirmed=oldest_event, unconfirmed=now)
    db.execute(first.on_conflict_do_nothing())
    clock = lock(db, ClockReading)
    assert clock
    wait = min((clock.unconfirmed - clock.confirmed) / 10, LONGEST_WAIT)
    if now < clock.unconfirmed:
        clock.unconfirmed = now
    elif now - clock.unconfirmed >= wait:
        clock.confirmed, clock.unconfirmed = clock.unconfirmed, now
    clock.confirmed = min(clock.confirmed, now)
    return clock.confirmed
