"""Storing an agent and its ownership when an outside source names a user as its owner."""

from datetime import datetime

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from authsrv.core.database import upsert
from authsrv.core.errors import Refusal
from authsrv.domain.accounts.users import identities_of, lock_user
from authsrv.domain.agents.agents import NotYours, lock_ownership
from authsrv.domain.agents.freshness import answered_before
from authsrv.domain.agents.models import Agent, Ownership, OwnershipStatus, SourceKind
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
    answer = {
        "identity": identity,
        "standing": OwnershipStatus.OWNER,
        "asked_at": asked_at,
        "answered_at": asked_at,
        "block": owners.block,
    }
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
