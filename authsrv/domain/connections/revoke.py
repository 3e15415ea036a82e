"""Ending connections: one statement, after which none of their tokens passes anywhere."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, case, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.batches import insert_rows
from authsrv.core.db.engine import locking
from authsrv.core.events import Actor, Event, EventKind, event_row, ids_of
from authsrv.core.revocations import Revocation
from authsrv.domain.agents.models import Agent
from authsrv.domain.connections.models import Connection, EndReason, unended

_ACTORS = {
    EndReason.REVOKED: Actor.USER,
    EndReason.REPLACED: Actor.USER,
    EndReason.AGENT_ARCHIVED: Actor.USER,
    EndReason.IDENTITY_UNLINKED: Actor.USER,
    EndReason.ACCOUNT_SECURED: Actor.USER,
    EndReason.ACCOUNT_DELETED: Actor.USER,
    EndReason.REVOKED_BY_APP: Actor.APP,
    EndReason.REVOKED_BY_OPERATOR: Actor.OPERATOR,
    EndReason.ACCOUNT_DISABLED: Actor.OPERATOR,
    EndReason.CLIENT_BLOCKED: Actor.OPERATOR,
    EndReason.RESOURCE_REMOVED: Actor.OPERATOR,
}


class EndedConnection(NamedTuple):
    connection_id: str
    user_id: str
    agent_id: str
    agent_name: str
    end_reason: EndReason


def revoke_in_bulk(db: Session, reason: EndReason, now: datetime, **whose: str) -> Revocation:
    """End all connections of a `user_id`, `client_id` or `resource_id`, or else of everyone.

    The caller has locked that user, client or resource.
    """
    revocation = Revocation(at=now, end_reason=reason, **whose)
    db.add(revocation)
    db.flush()
    return revocation


def end_connections(
    db: Session, reason: EndReason, now: datetime, *which: ColumnElement[bool]
) -> Sequence[EndedConnection]:
    """End connections, and return them. One that has expired is recorded as such, and left out."""
    end_reason = case((unended(now), reason), else_=EndReason.EXPIRED)
    agent_name = select(Agent.name).where(Agent.id == Connection.agent_id).scalar_subquery()
    locked = locking(Connection, Connection.ended_at.is_(None), *which).correlate(None)
    rows = db.execute(
        update(Connection)
        .where(Connection.id.in_(locked), Connection.ended_at.is_(None))
        .values(ended_at=now, end_reason=end_reason, agent_name=agent_name)
        .returning(
            Connection.id,
            Connection.user_id,
            Connection.agent_id,
            Connection.agent_name,
            Connection.end_reason,
        )
    )
    ended = [EndedConnection._make(row) for row in rows]
    kind, events = EventKind.CONNECTION_ENDED, []
    for one in ended:
        actor = _ACTORS.get(one.end_reason, Actor.SYSTEM)
        events.append(event_row(kind, actor, now, reason=one.end_reason, **ids_of(one)))
    insert_rows(db, Event, events)
    return [one for one in ended if one.end_reason is reason]
