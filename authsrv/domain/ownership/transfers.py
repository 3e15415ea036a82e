"""How an agent gets, changes or loses its owner: adoption, transfer, moving and archiving."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from authsrv.core.database import changed, lock, upsert
from authsrv.core.errors import NotFound, Refusal
from authsrv.core.events import Actor, EventKind, record
from authsrv.domain.accounts.users import identities_of, lock_user
from authsrv.domain.agents.agents import NotYours, lock_local_agent, lock_ownership
from authsrv.domain.agents.freshness import answered_before, as_owner
from authsrv.domain.agents.models import Agent, Ownership, OwnershipStatus, SourceKind
from authsrv.domain.connections.models import Connection, EndReason
from authsrv.domain.connections.revoke import EndedConnection, end_connections
from authsrv.domain.ownership.answers import AgentListing, Owners


def adopt_agent(
    db: Session,
    user_id: str,
    source: SourceKind,
    listing: AgentListing,
    owners: Owners,
    asked_at: datetime,
    now: datetime,
) -> Ownership:
    """Record that an outside source named one of the user's identities as an agent's owner."""
    lock_user(db, user_id)
    identity = next((i.name for i in identities_of(db, user_id) if i.name in owners.current), None)
    if identity is None:
        raise NotYours(f"the {source.label} names none of the user's identities as the owner")
    db.execute(
        upsert(db, Agent)
        .values(id=listing.id, source=source, name=listing.name, created_at=asked_at)
        .on_conflict_do_update(
            index_elements=[Agent.id], set_={"name": listing.name}, where=Agent.source == source
        )
    )
    agent = db.get_one(Agent, listing.id, populate_existing=True)
    if agent.source is not source:
        cause = f"the id came from the {source.label}, and is known from the {agent.source.label}"
        raise Refusal("Another agent here has the same id. Contact support.", cause=cause)
    if not db.scalar(select(exists().where(Ownership.agent_id == agent.id))):
        agent.onboarded_at = None  # an earlier owner's history
    answer = as_owner(identity, asked_at, owners.block)
    db.execute(
        upsert(db, Ownership)
        .values(agent_id=listing.id, user_id=user_id, **answer)
        .on_conflict_do_update(
            index_elements=[Ownership.agent_id, Ownership.user_id],
            set_=answer,
            where=answered_before(asked_at, now),
        )
    )
    ownership = lock_ownership(db, user_id, listing.id)
    if ownership.standing is not OwnershipStatus.OWNER:
        raise NotYours(f"a newer answer of the {source.label} was: {ownership.standing}")
    return ownership


def transfer_agent(
    db: Session, agent_id: str, user_id: str, now: datetime
) -> Sequence[EndedConnection]:
    lock_user(db, user_id)
    agent = lock(db, Agent, Agent.id == agent_id)
    if agent is None:
        raise NotFound(f"No agent has the id {agent_id}. See `authsrv agent list`.")
    if not agent.is_local:
        raise Refusal(f"Its owner is recorded in the {agent.source.label}. Transfer it there.")
    owner_id = db.scalar(select(Ownership.user_id).where(Ownership.agent_id == agent_id))
    if owner_id == user_id:
        return []
    changed(db, delete(Ownership).where(Ownership.agent_id == agent_id))
    db.add(Ownership(agent_id=agent_id, user_id=user_id))
    agent.archived_at = agent.onboarded_at = None  # the old owner's history
    about = {"user_id": owner_id, "agent_id": agent_id, "to": user_id}
    record(db, EventKind.AGENT_TRANSFERRED, Actor.OPERATOR, now, **about)
    return end_connections(db, EndReason.OWNER_CHANGED, now, Connection.agent_id == agent_id)


def move_to_api(db: Session, agent_ids: Sequence[str], now: datetime) -> None:
    """Make the agents API the source of these local agents for good, and unarchive them."""
    local = Agent.id.in_(agent_ids), Agent.source == SourceKind.DATABASE
    db.execute(select(Agent.id).where(*local).order_by(Agent.id).with_for_update(key_share=True))
    moved = update(Agent).where(*local).values(source=SourceKind.API, archived_at=None)
    for agent_id in db.scalars(moved.returning(Agent.id)).all():
        record(
            db, EventKind.AGENT_MOVED, Actor.SYSTEM, now, agent_id=agent_id, source=SourceKind.API
        )


def archive_agent(db: Session, user_id: str, agent_id: str, now: datetime) -> Agent:
    agent = lock_local_agent(db, user_id, agent_id)
    agent.archived_at = agent.archived_at or now
    record(db, EventKind.AGENT_ARCHIVED, Actor.USER, now, user_id=user_id, agent_id=agent_id)
    end_connections(db, EndReason.AGENT_ARCHIVED, now, Connection.agent_id == agent_id)
    return agent


def end_unowned(db: Session, now: datetime) -> Sequence[EndedConnection]:
    """End connections whose ownership was changed behind our back, by SQL or by a restore."""
    owned = exists().where(
        Ownership.agent_id == Connection.agent_id, Ownership.user_id == Connection.user_id
    )
    unowned = select(Connection.id).where(Connection.ended_at.is_(None), ~owned)
    # Look first: an UPDATE that scans every connection would hold SQLite's one write lock.
    if not db.scalar(unowned.limit(1)):
        return []
    return end_connections(db, EndReason.OWNER_CHANGED, now, ~owned)
