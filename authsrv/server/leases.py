"""Job leases: a job runs on one node at a time, and another node resumes it after a crash."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import false, update
from sqlalchemy.orm import Mapped, mapped_column

from authsrv.core.clock import CLOCK_SKEW
from authsrv.core.database import Base, changed, upsert
from authsrv.core.node import Node
from authsrv.core.secrets import new_id

LEASE = timedelta(minutes=2)


class Job(Base):
    __tablename__ = "jobs"

    name: Mapped[str] = mapped_column(primary_key=True)
    holder: Mapped[str | None]  # set while a run is unfinished
    started_at: Mapped[datetime | None]
    due_at: Mapped[datetime]  # when the next run is due or, during a run, when its lease ends


class LeaseLost(Exception):
    """Another node has taken the run over."""


@dataclass(frozen=True)
class Lease:
    node: Node
    holder: str
    started_at: datetime

    def renew(self) -> None:
        self._set(due_at=self.node.clock() + LEASE)

    def release(self) -> None:
        """Let another node resume at once."""
        self._set(due_at=self.node.clock())

    def finish(self, every: timedelta) -> None:
        self._set(holder=None, due_at=self.started_at + every)

    def _set(self, **values: object) -> None:
        with self.node.session.begin() as db:
            if not changed(db, update(Job).where(Job.holder == self.holder).values(values)):
                raise LeaseLost


def take_lease(node: Node, name: str, every: timedelta) -> Lease | None:
    now, holder = node.clock(), new_id("run")
    with node.session.begin() as db:
        job = db.get(Job, name)
        # No run is due further ahead than this, unless a wrong clock scheduled it.
        latest = now + (LEASE if job and job.holder else every) + CLOCK_SKEW
        if job and now < job.due_at <= latest:
            return None
        # Resume an unfinished run, unless it is so old that its work is due again.
        unfinished = job.started_at if job and job.holder else None
        started_at = unfinished if unfinished and -CLOCK_SKEW <= now - unfinished < every else now
        mine = {"holder": holder, "started_at": started_at, "due_at": now + LEASE}
        claim = upsert(db, Job).values(name=name, **mine)
        # Of several nodes that read the same row, the first to change it wins.
        unchanged = (Job.due_at == job.due_at) & (Job.holder == job.holder) if job else false()
        claim = claim.on_conflict_do_update(index_elements=[Job.name], set_=mine, where=unchanged)
        return Lease(node, holder, started_at) if changed(db, claim) else None
