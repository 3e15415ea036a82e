"""Each worker's heartbeat, and noticing nodes that have another secret key or issuer."""

import hmac
import logging
import socket
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.database import Base, upsert
from authsrv.core.node import Node
from authsrv.core.secrets import new_id
from authsrv.core.settings import Settings
from authsrv.core.uptime import record_heartbeat

log = logging.getLogger(__name__)

SILENCE = timedelta(minutes=1)  # a worker that is silent for this long counts as stopped


class Worker(Base):
    """A running worker. Only these are compared, so a setting changed everywhere logs no error."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    issuer: Mapped[str]
    key_mark: Mapped[bytes]
    seen_at: Mapped[datetime]


def disagreements(db: Session, settings: Settings, now: datetime) -> list[str]:
    found = set()
    for other in db.scalars(select(Worker).where(Worker.seen_at > now - SILENCE)):
        if other.issuer != settings.issuer:
            found.add(f"AUTHSRV_ISSUER differs from that of a node on {other.host}: {other.issuer}")
        if other.key_mark != _key_mark(settings):
            found.add(f"AUTHSRV_SECRET_KEY differs from that of a node on {other.host}")
    return sorted(found)


class Heartbeat:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._id = new_id("wrk")
        self._logged: list[str] = []

    def announce(self) -> None:
        settings, now = self._node.settings, self._node.clock()
        mine = {
            "host": socket.gethostname(),
            "issuer": settings.issuer,
            "key_mark": _key_mark(settings),
            "seen_at": now,
        }
        with self._node.session.begin() as db:
            row = upsert(db, Worker).values(id=self._id, **mine)
            db.execute(row.on_conflict_do_update(index_elements=[Worker.id], set_=mine))
            record_heartbeat(db, now)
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
