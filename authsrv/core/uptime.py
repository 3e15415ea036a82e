"""When authsrv was running, from its workers' heartbeats, so that outages can be measured."""

from datetime import datetime, timedelta

from sqlalchemy import case, delete, literal, select, update
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.database import Base, Serial, UtcDateTime, changed

MIN_OUTAGE = timedelta(seconds=40)  # workers beat every 15 seconds, and one beat may be missed
KEPT = 100  # rows kept, over an hour's worth; pruning by age would trust a wrong clock


class Uptime(Base):
    """A period in which some worker was running and reached the database. Periods may overlap."""

    __tablename__ = "uptimes"

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    started_at: Mapped[datetime]
    seen_at: Mapped[datetime]


def record_heartbeat(db: Session, now: datetime) -> None:
    """Extend the current span, or begin a new one after an outage."""
    current = update(Uptime).where(Uptime.started_at <= now, Uptime.seen_at >= now - MIN_OUTAGE)
    later = case((Uptime.seen_at > now, Uptime.seen_at), else_=literal(now, UtcDateTime))
    if not changed(db, current.values(seen_at=later)):
        db.add(span := Uptime(started_at=now, seen_at=now))
        db.flush()
        changed(db, delete(Uptime).where(Uptime.id <= span.id - KEPT))


def downtime(db: Session, since: datetime, now: datetime) -> timedelta:
    """Return how long authsrv was down between `since`, when it was known to be up, and now.

    With no recent heartbeats the result is zero, because a WSGI server sends none.
    """
    recent = select(Uptime.started_at, Uptime.seen_at).where(
        Uptime.seen_at >= since - MIN_OUTAGE, Uptime.started_at <= now
    )
    spans = db.execute(recent.order_by(Uptime.started_at)).all()
    if not spans:
        return timedelta()
    total, up_until = timedelta(), since
    # The last pair stands for this request, which may be ahead of a restarted worker's first beat.
    for started_at, seen_at in [*spans, (now, now)]:
        if started_at - up_until > MIN_OUTAGE:
            total += started_at - up_until
        up_until = max(up_until, seen_at)
    return total
