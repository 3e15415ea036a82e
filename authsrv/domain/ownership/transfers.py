"""How an agent gets, changes or loses its owner: adoption, transfer, moving and archiving."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import delete, exists, inspect, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.batches import among
from authsrv.core.db.engine import changed, lock, locking, upsert
from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.domain.accounts.users import identities_of, lock_user
from authsrv.domain.agents.agents import (
    AgentListing,
    NotYours,
    OwnedAgent,
    Owners,
    agent_row,
    find_ownership,
    lock_local_agent,
    lock_ownership,
)
from authsrv.domain.agents.models import (
    Agent,
    Ownership,
    OwnershipStatus,
    SourceKind,
    answered_before,
)
from authsrv.domain.connections.models import ITS_OWNERSHIP, Connection, EndReason
from authsrv.domain.connections.revoke import EndedConnection, end_connections
from authsrv.domain.outbox.notify import Reach, notify


def adopt_agent(
    db: Session,
    user_id: str,
    source: SourceKind,
    listing: AgentListing,
    owners: Owners,
    asked_at: datetime,
    now: datetime,
) -> Ownership:
    """Record that an outside source named one of the user's identities as an agent's owner.

    A sale that was reported while we were asking found no ownership to end. So a new ownership is
    unconfirmed until the source has been asked once more.
    """
    lock_user(db, user_id)
    identity = next((i.name for i in identities_of(db, user_id) if i.name in owners.current), None)
    if identity is None:
        raise NotYours(cause=f"the {source.label} names none of the user's identities as the owner")
    agent = OwnedAgent(listing.id, listing.name, user_id, identity, source, asked_at, owners.block)
    known = find_ownership(db, user_id, listing.id)
    adopt_agents(db, [agent], now)
    ownership = lock_ownership(db, user_id, listing.id)
    if ownership is not known:
        ownership.answered_at = None
    return ownership


def adopt_agents(db: Session, agents: Sequence[OwnedAgent], now: datetime) -> None:
    """Store what sources have said, unless a newer answer is stored. The owners are locked."""
    sources, new = {one.id: one.source for one in agents}, upsert(db, Agent)
    is_same = Agent.source == new.excluded.source
    rename = new.on_conflict_do_update(
        index_elements=[Agent.id], set_={"name": new.excluded.name}, where=is_same
    )
    db.execute(rename, [agent_row(one, one.asked_at or now) for one in agents])
    for agent_id, known in among(db, select(Agent.id, Agent.source), Agent.id, sources):
        if known is not (source := sources[agent_id]):
            cause = f"the id came from the {source.label}, and is known from the {known.label}"
            raise RequestError("Another agent here has the same id. Contact support.", cause=cause)
    unowned = update(Agent).where(~exists().where(Ownership.agent_id == Agent.id))
    # An earlier owner's onboarding does not pass to the next one.
    changed(db, unowned.where(Agent.id.in_(sources)).values(onboarded_at=None))

    answers = {(one.id, one.user_id): _answer_row(one) for one in agents}
    new = upsert(db, Ownership)
    answered = [inspect(Ownership).columns[name] for name in _answer_row(agents[0])]
    replace = new.on_conflict_do_update(
        index_elements=[Ownership.agent_id, Ownership.user_id],
        set_={column: new.excluded[column.name] for column in answered},
        where=answered_before(new.excluded.asked_at, now),
    )
    db.execute(replace, [*answers.values()])
    statuses = select(Ownership.agent_id, Ownership.user_id, Ownership.status)
    for agent_id, user_id, status in among(db, statuses, Ownership.agent_id, sources):
        if status is not OwnershipStatus.OWNER and (agent_id, user_id) in answers:
            raise NotYours(cause=f"a newer answer of the {sources[agent_id].label} was: {status}")


def _answer_row(agent: OwnedAgent) -> dict[str, object]:
    whose = {"agent_id": agent.id, "user_id": agent.user_id, "identity": agent.identity}
    when = {"asked_at": agent.asked_at, "answered_at": agent.asked_at, "block": agent.block}
    return {**whose, **when, "status": OwnershipStatus.OWNER}


def transfer_agent(node: Node, db: Session, agent_id: str, user_id: str) -> int:
    """Give a local agent to a user, and return how many connections this ends."""
    lock_user(db, user_id)
    agent, now = lock(db, Agent, Agent.id == agent_id), node.clock()
    if agent is None:
        raise NotFound(f"No agent has the id {agent_id}. See `authsrv agent list`.")
    if not agent.is_local:
        raise RequestError(f"Its owner is recorded in the {agent.source.label}. Transfer it there.")
    owner_id = db.scalar(select(Ownership.user_id).where(Ownership.agent_id == agent_id))
    if owner_id == user_id:
        return 0
    changed(db, delete(Ownership).where(Ownership.agent_id == agent_id))
    db.add(Ownership(agent_id=agent_id, user_id=user_id))
    agent.archived_at = agent.onboarded_at = None  # the old owner's history
    about = {"user_id": owner_id, "agent_id": agent_id, "to": user_id, "name": agent.name}
    record(db, EventKind.AGENT_TRANSFERRED, Actor.OPERATOR, now, **about)
    if owner_id:  # even one with no connection is told, since the agent may hold funds
        notify(node, db, owner_id, "transferred", Reach.PUSH, "/connections", agent=agent.name)
    return len(end_connections(db, EndReason.OWNER_CHANGED, now, Connection.agent_id == agent_id))


def move_to_api(db: Session, agent_ids: Sequence[str], now: datetime) -> None:
    """Make the agents API the source of these local agents for good, and unarchive them."""
    local = Agent.id.in_(agent_ids), Agent.source == SourceKind.DATABASE
    db.execute(locking(Agent, *local))
    moved = update(Agent).where(*local).values(source=SourceKind.API, archived_at=None)
    for agent_id in db.scalars(moved.returning(Agent.id)).all():
        record(
            db, EventKind.AGENT_MOVED, Actor.SYSTEM, now, agent_id=agent_id, source=SourceKind.API
        )


def archive_agent(db: Session, user_id: str, agent_id: str, now: datetime) -> Agent:
    agent = lock_local_agent(db, user_id, agent_id)
    if agent.archived_at is None:
        agent.archived_at = now
        record(db, EventKind.AGENT_ARCHIVED, Actor.USER, now, user_id=user_id, agent_id=agent_id)
    end_connections(db, EndReason.AGENT_ARCHIVED, now, Connection.agent_id == agent_id)
    return agent


def end_unowned(db: Session, now: datetime) -> Sequence[EndedConnection]:
    """End connections whose ownership was changed behind our back, by SQL or by a restore."""
    owned = exists().where(ITS_OWNERSHIP)
    unowned = select(Connection.id).where(Connection.ended_at.is_(None), ~owned)
    # Look first: an UPDATE that scans every connection would hold SQLite's one write lock.
    if not db.scalar(unowned.limit(1)):
        return []
    return end_connections(db, EndReason.OWNER_CHANGED, now, ~owned)
