"""The owner and the agent that the operator names, either of which may be new to authsrv.

Call `ask_about_agent` first, since it may use the network. `take_agent` then does all the writing
in the caller's transaction, so that a refusal leaves no account or agent behind.
"""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy.orm import Session

from authsrv.core.errors import Conflict, NotFound, about_field
from authsrv.core.node import Node
from authsrv.domain.accounts.users import (
    Proof,
    find_user,
    get_or_create_user,
    identities_of,
    lock_user,
)
from authsrv.domain.agents.agents import (
    NotYours,
    create_agent,
    default_name,
    lock_ownership,
    parse_agent_name,
)
from authsrv.domain.agents.models import Agent, Ownership, SourceKind
from authsrv.domain.keys import key_file
from authsrv.domain.keys.key_import import source_of_new
from authsrv.domain.ownership import recheck
from authsrv.domain.ownership.answers import AgentListing, Owners
from authsrv.domain.ownership.sources import Unanswered, sources_of
from authsrv.domain.ownership.transfers import adopt_agent


@dataclass(frozen=True)
class NamedAgent:
    listing: AgentListing
    source: SourceKind
    owners: Owners | None = None  # what an outside source said, and when it was asked
    asked_at: datetime | None = None


def read_owner(typed: str) -> str:
    with about_field("owner"):
        return typed.strip() if typed.strip().startswith("usr_") else key_file.read_owner(typed)


def ask_about_agent(node: Node, db: Session, agent_id: str, name: str | None) -> NamedAgent:
    """Commit, and ask the agent's source who owns it. A new local agent needs a name."""
    with about_field("agent_name"):
        name = None if name is None else parse_agent_name(name)
    with about_field("agent_id"):
        if agent_id.lower().startswith("eip155:"):
            if (registry := sources_of(node).registry) is None:
                raise NotFound("It is a registry's, and AUTHSRV_AGENT_REGISTRY is not set.")
            listing = registry.listing(agent_id)
            agent_id, name = listing.id, listing.name
        if sources_of(node).agents_api:
            db.commit()
            with node.source_calls:
                recheck.move_claimed(node, [agent_id])
        known = db.get(Agent, agent_id)
        source = known.source if known else source_of_new(node, agent_id)
        if source is SourceKind.DATABASE and not (known or name):
            raise NotFound("No agent has this id. To create it, give agent_name too.")
    listing = AgentListing(agent_id, known.name if known else name or default_name(agent_id))
    if source is SourceKind.DATABASE:
        return NamedAgent(listing, source)
    db.commit()
    with node.source_calls:
        answers, asked_at = recheck.confirm(node, source, [agent_id])
    if agent_id not in answers:
        raise Unanswered(node, source)
    return NamedAgent(listing, source, answers[agent_id], asked_at)


def lock_owner(db: Session, owner: str, now: datetime) -> tuple[str, str]:
    """Return a user's id and one of their identities. An unknown identity gets an account."""
    with about_field("owner"):
        if owner.startswith("usr_"):
            user = lock_user(db, find_user(db, owner).id)
            return user.id, identities_of(db, user.id)[0].name
        return get_or_create_user(db, Proof(owner), now, sign_up=True).id, owner


def take_agent(db: Session, user_id: str, agent: NamedAgent, now: datetime) -> Ownership:
    """Lock the user's ownership of the agent, first recording the agent if it is new."""
    with about_field("agent_id"):
        try:
            if agent.owners is not None and agent.asked_at:
                return adopt_agent(
                    db, user_id, agent.source, agent.listing, agent.owners, agent.asked_at, now
                )
            if db.get(Agent, agent.listing.id) is None:
                return create_agent(db, user_id, agent.listing.name, now, agent.listing.id)
            ownership = lock_ownership(db, user_id, agent.listing.id)
        except NotYours as refusal:
            message = f"The {agent.source.label} does not name this user as its owner."
            raise NotFound(message, cause=refusal.cause) from None
        if ownership.agent.archived_at:
            raise Conflict("This agent is archived.")
        return ownership
