"""Pausing and resuming writes: one agent's, or for the operator, a whole server's."""

from datetime import datetime

from sqlalchemy import delete, select, text
from sqlalchemy.orm import Session

from authsrv.core.db.batches import batch
from authsrv.core.db.engine import changed, insert_new
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.domain.accounts.step_up import Assurance, Change, Need, Title, require
from authsrv.domain.agents.agents import lock_ownership, take_ownership_locks
from authsrv.domain.agents.models import Pause
from authsrv.domain.connections.models import Connection
from authsrv.domain.outbox.notify import notify
from authsrv.domain.resources.models import EVERY_RESOURCE, Resource, ResourcePause, is_paused
from authsrv.domain.resources.resources import all_resources
from authsrv.domain.writes.approvals import cancel_open_requests
from authsrv.domain.writes.models import WITHOUT_OUTCOME, WriteRow
from authsrv.domain.writes.states import is_open


def pause_agent(db: Session, user_id: str, agent_id: str, actor: Actor, now: datetime) -> None:
    """Refuse the agent's writes from now on. Pausing it again changes nothing.

    Its open requests are cancelled, so that none which was approved earlier runs on resuming.
    """
    ownership = lock_ownership(db, user_id, agent_id)
    if ownership.paused_at is None:
        db.add(Pause(agent_id=agent_id, user_id=user_id, at=now))
        record(db, EventKind.AGENT_PAUSED, actor, now, user_id=user_id, agent_id=agent_id)
        cancel_open_requests(db, now, agent_id=agent_id, user_id=user_id)
        db.expire(ownership, ["paused_at"])


def resume_agent(
    node: Node, db: Session, user_id: str, agent_id: str, assurance: Assurance
) -> None:
    """Let the agent's writes run again, and notify the owner. This counts as loosening."""
    ownership = lock_ownership(db, user_id, agent_id)
    if ownership.paused_at is None:
        return
    name = ownership.agent.name
    changes = Change("Agent", name), Change("Trading", "on", before="paused")
    require(db, user_id, assurance, Need.TRADING, Title.RESUME, *changes)
    changed(db, delete(Pause).filter_by(agent_id=agent_id, user_id=user_id))
    db.expire(ownership, ["paused_at"])
    about = {"user_id": user_id, "agent_id": agent_id, **assurance.event_detail}
    record(db, EventKind.AGENT_RESUMED, assurance.actor, node.clock(), **about)
    notify(node, db, user_id, "resumed", agent=name)


def pause_writes(db: Session, resource: Resource | None, now: datetime) -> None:
    """Refuse writes from now on, and commit. With no resource, it covers those added later too.

    Open requests are then cancelled. That ends the calls which wait for them, and none that was
    approved earlier runs on resuming.
    """
    if insert_new(db, ResourcePause, resource_id=resource.id if resource else EVERY_RESOURCE):
        record(db, EventKind.WRITES_PAUSED, Actor.OPERATOR, now, resource=resource and resource.url)
    db.commit()
    whose = select(WriteRow.user_id, WriteRow.agent_id, Connection.id).join(Connection)
    paused = whose.where(WriteRow.expires_at > now, is_paused(Connection.resource_id))
    # Each half has its own index. One statement reads both, as a write can move between them.
    may_run = paused.where(is_open(now)).union_all(paused.where(text(WITHOUT_OUTCOME)))
    for user_id, agent_id, connection_id in set(db.execute(may_run)):
        with batch(db):
            take_ownership_locks(db, user_id, agent_id)
            cancel_open_requests(db, now, user_id=user_id, connection_id=connection_id)


def resume_writes(db: Session, resource: Resource | None, now: datetime) -> None:
    """Lift every pause of the operator's, or let one resource out. Owners' own pauses stay."""
    lift = delete(ResourcePause)
    if resource:
        if changed(db, lift.filter_by(resource_id=EVERY_RESOURCE)):
            for each in all_resources(db):
                insert_new(db, ResourcePause, resource_id=each.id)
        lift = lift.filter_by(resource_id=resource.id)
    if changed(db, lift):
        url = resource and resource.url
        record(db, EventKind.WRITES_RESUMED, Actor.OPERATOR, now, resource=url)
