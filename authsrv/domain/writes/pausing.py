"""Pausing and resuming an agent's trading, for its owner, the operator or a recovery."""

from datetime import datetime

from sqlalchemy import delete
from sqlalchemy.orm import Session

from authsrv.core.database import changed
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.domain.accounts.step_up import Action, Assurance, Change, Need, require
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.agents.models import Ownership, Pause
from authsrv.domain.outbox.notify import mail
from authsrv.domain.writes.approvals import cancel_open_requests


def pause_agent(db: Session, user_id: str, agent_id: str, actor: Actor, now: datetime) -> Ownership:
    """Refuse the agent's writes from now on. Pausing it again changes nothing.

    Its open requests are cancelled, so that none which was approved earlier runs on resuming.
    """
    ownership = lock_ownership(db, user_id, agent_id)
    if ownership.paused_at is None:
        db.add(Pause(agent_id=agent_id, user_id=user_id, at=now))
        record(db, EventKind.AGENT_PAUSED, actor, now, user_id=user_id, agent_id=agent_id)
        cancel_open_requests(db, agent_id, user_id, now)
        db.expire(ownership, ["paused_at"])
    return ownership


def resume_agent(
    node: Node, db: Session, user_id: str, agent_id: str, assurance: Assurance
) -> Ownership:
    """Let the agent's writes run again, and notify the owner. This counts as loosening."""
    ownership = lock_ownership(db, user_id, agent_id)
    if ownership.paused_at is None:
        return ownership
    name = ownership.agent.name
    changes = Change("Agent", name), Change("Trading", "on", before="paused")
    require(db, user_id, assurance, Need.TRADING, Action("Resume trading", changes))
    changed(db, delete(Pause).filter_by(agent_id=agent_id, user_id=user_id))
    db.expire(ownership, ["paused_at"])
    actor = Actor.OPERATOR if assurance.operator else Actor.USER
    about = {"user_id": user_id, "agent_id": agent_id, **assurance.event_detail}
    record(db, EventKind.AGENT_RESUMED, actor, node.clock(), **about)
    body = (
        f'{"Our support has" if assurance.operator else "You have"} resumed trading for "{name}".'
        f"\n\nYou can pause it again at any time:\n{node.url('/agents')}\n"
    )
    mail(node, db, user_id, "Trading was resumed", body)
    return ownership
