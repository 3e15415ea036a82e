"""The operator pausing and resuming every write, at all servers or at one."""

from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.core.batches import batch
from authsrv.core.database import changed, upsert
from authsrv.core.errors import NotFound
from authsrv.core.events import Actor, EventKind, record
from authsrv.domain.connections.models import Connection
from authsrv.domain.resources.models import EVERY_RESOURCE, Resource, ResourcePause, is_paused
from authsrv.domain.resources.resources import all_resources
from authsrv.domain.writes.approvals import lock_write
from authsrv.domain.writes.models import Write
from authsrv.domain.writes.states import OPEN, Move, is_open, move


def pause_writes(db: Session, resource: Resource | None, now: datetime) -> None:
    """Refuse writes from now on, and commit. With no resource, it covers those added later too.

    Open requests are then cancelled. That ends the calls which wait for them, and none that was
    approved earlier runs on resuming.
    """
    if _store_pause(db, resource.id if resource else EVERY_RESOURCE):
        record(db, EventKind.WRITES_PAUSED, Actor.OPERATOR, now, resource=resource and resource.url)
    db.commit()
    paused = select(Write).join(Write.connection).where(is_paused(Connection.resource_id))
    for write in db.scalars(paused.where(is_open(now))).all():
        try:
            with batch(db):
                lock_write(db, write)
                if write.state in OPEN:
                    move(db, write, Move.CANCELLED, Actor.SYSTEM, now)
        except NotFound:  # its account was deleted meanwhile
            continue


def resume_writes(db: Session, resource: Resource | None, now: datetime) -> None:
    """Lift every pause of the operator's, or let one resource out. Owners' own pauses stay."""
    lift = delete(ResourcePause)
    if resource:
        if changed(db, lift.filter_by(resource_id=EVERY_RESOURCE)):
            for each in all_resources(db):
                _store_pause(db, each.id)
        lift = lift.filter_by(resource_id=resource.id)
    if changed(db, lift):
        url = resource and resource.url
        record(db, EventKind.WRITES_RESUMED, Actor.OPERATOR, now, resource=url)


def _store_pause(db: Session, resource_id: str) -> bool:
    insert = upsert(db, ResourcePause).values(resource_id=resource_id)
    return bool(changed(db, insert.on_conflict_do_nothing()))
