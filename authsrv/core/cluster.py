"""How the workers that share a database keep in step.

Heartbeats measure outages, and reveal nodes with another secret key or issuer. A lease lets a job
run on one node at a time, and lets another node resume it after a crash.
"""

import hmac
import logging
import socket
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Select, case, delete, false, literal, select, update
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.clock import is_recent, latest_stamp
from authsrv.core.db.engine import Base, Serial, UtcDateTime, changed, insert_or_update
from authsrv.core.node import Node
from authsrv.core.secrets import new_id
from authsrv.core.settings import Settings

log = logging.getLogger(__name__)

SILENCE = timedelta(minutes=1)  # a worker that is silent for this long counts as stopped
BEAT_SECONDS = 15
MIN_OUTAGE = timedelta(seconds=2 * BEAT_SECONDS + 10)  # one beat may be missed
KEPT = 100  # periods of uptime; they are pruned by count, because a clock can be wrong
LEASE = timedelta(minutes=2)


class Worker(Base):
    """A worker's last heartbeat and its settings. After `SILENCE`, the row is ignored."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    issuer: Mapped[str]
    key_mark: Mapped[bytes]
    seen_at: Mapped[datetime]


def disagreements(db: Session, settings: Settings, now: datetime) -> list[str]:
    issuers = {
        f"AUTHSRV_ISSUER differs from that of a node on {other.host}: {other.issuer}"
        for other in db.scalars(_running(now).where(Worker.issuer != settings.issuer))
    }
    return sorted(issuers) + key_disagreements(db, settings, now)


def key_disagreements(db: Session, settings: Settings, now: datetime) -> list[str]:
    others = db.scalars(_running(now).where(Worker.key_mark != _key_mark(settings)))
    hosts = sorted({other.host for other in others})
    return [f"AUTHSRV_SECRET_KEY differs from that of a node on {host}" for host in hosts]


def _running(now: datetime) -> Select[Worker]:
    return select(Worker).where(Worker.seen_at > now - SILENCE)


def current_issuer(db: Session, settings: Settings, now: datetime) -> str:
    """Return the issuer. The default one depends on `serve --port`, so ask a running worker."""
    if settings.issuer != Settings.model_fields["issuer"].default:
        return settings.issuer
    return db.scalar(_running(now).with_only_columns(Worker.issuer)) or settings.issuer


class Heartbeat:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._id = new_id("wrk")
        self._logged: list[str] = []

    def announce(self) -> None:
        settings, now = self._node.settings, self._node.clock()
        row: dict[str, Any] = {"id": self._id, "host": socket.gethostname(), "seen_at": now}
        with self._node.session.begin() as db:
            insert_or_update(
                db, Worker, issuer=settings.issuer, key_mark=_key_mark(settings), **row
            )
            _extend_uptime(db, now)
            found = disagreements(db, settings, now)
        if found != self._logged:
            for fault in found:
                log.error("%s. Sign-ins will fail until every node has the same.", fault)
            if not found:
                log.info("Every node has the same secret key and issuer again.")
        self._logged = found

    def withdraw(self) -> None:
        crashed = Worker.seen_at < self._node.clock() - SILENCE
        with self._node.session.begin() as db:
            db.execute(delete(Worker).where((Worker.id == self._id) | crashed))


def _key_mark(settings: Settings) -> bytes:
    return hmac.digest(settings.resolve_secret_key().encode(), b"worker", "sha256")[:8]


class Uptime(Base):
    """A period in which some worker was running and reached the database. Periods may overlap."""

    __tablename__ = "uptimes"

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    started_at: Mapped[datetime]
    seen_at: Mapped[datetime]


def _extend_uptime(db: Session, now: datetime) -> None:
    """Extend the current period, or begin a new one after an outage."""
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


class Job(Base):
    __tablename__ = "jobs"

    name: Mapped[str] = mapped_column(primary_key=True)
    holder: Mapped[str | None]  # set while a run is unfinished
    started_at: Mapped[datetime | None]
    due_at: Mapped[datetime]  # when the next run is due or, during a run, when its lease ends


@dataclass(frozen=True)
class Lease:
    """The right to run a job. Each method returns False if another node has taken it over."""

    node: Node
    holder: str
    started_at: datetime

    def renew(self) -> bool:
        return self._set(due_at=self.node.clock() + LEASE)

    def finish(self, every: timedelta) -> bool:
        return self._set(holder=None, due_at=self.started_at + every)

    def _set(self, **values: object) -> bool:
        with self.node.session.begin() as db:
            return bool(changed(db, update(Job).where(Job.holder == self.holder).values(values)))


def take_lease(node: Node, name: str, every: timedelta) -> Lease | None:
    now, holder = node.clock(), new_id("run")
    with node.session.begin() as db:
        job = db.get(Job, name)
        # No run is due further ahead than this, unless a wrong clock scheduled it.
        latest = latest_stamp(now) + (LEASE if job and job.holder else every)
        if job and now < job.due_at <= latest:
            return None
        # Resume an unfinished run, unless it is so old that its work is due again.
        unfinished = job.started_at if job and job.holder else None
        started_at = unfinished if unfinished and is_recent(unfinished, now, every) else now
        mine = {"holder": holder, "started_at": started_at, "due_at": now + LEASE}
        # Of several nodes that read the same row, the first to change it wins.
        unchanged = (Job.due_at == job.due_at) & (Job.holder == job.holder) if job else false()
        is_won = insert_or_update(db, Job, unchanged, name=name, **mine)
        return Lease(node, holder, started_at) if is_won else None
