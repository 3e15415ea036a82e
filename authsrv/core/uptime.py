"""When authsrv was running, from its workers' heartbeats, so that outages can be measured."""

from datetime import datetime, timedelta

from sqlalchemy import case, delete, literal, select, update
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.database import Base, Serial, UtcDateTime, changed

MIN_OUTAGE = timedelta(seconds=40)  # workers beat every 15 seconds, and one beat may be missed
KEPT = 100  # more spans than an hour can hold; a count, so that a wrong clock deletes nothing


class Uptime(Base):
    """A span in which some worker reached the database. Spans that begin together may overlap."""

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
    """Return how long no worker ran between `since`, when authsrv was answering, and now.

    Heartbeats that ended well before `since` show nothing: a WSGI server sends none.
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
