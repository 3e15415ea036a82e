"""The agents that a user owns, and what an outside source says of them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.batches import among, insert_rows
from authsrv.core.db.engine import locking, take_locks
from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor, Event, EventKind, event_row, record
from authsrv.core.secrets import id_pattern, new_id
from authsrv.core.text import MAX_NAME, parse_name
from authsrv.domain.accounts.users import lock_user
from authsrv.domain.agents.models import Agent, Ownership, SourceKind

MAX_AGENTS = 200
MAX_ID = 200
ID_PREFIX = "agt"
RESERVED_IDS = ("new", "registry")  # what a form's `agent_id` says when it names no agent


class NotYours(NotFound):
    message = "That agent is not one of yours. Choose another."


class OwnedAgent(NamedTuple):
    """An agent and its owner. An outside source named them by `identity` when it was asked."""

    id: str
    name: str
    user_id: str
    identity: str | None = None
    source: SourceKind = SourceKind.DATABASE
    asked_at: datetime | None = None
    block: int = 0


@dataclass(frozen=True)
class Owners:
    """The identities that own an agent."""

    current: frozenset[str]
    # These owned it until a transfer that may yet be undone, as in a chain's newest blocks.
    # Their access is paused, not ended.
    outgoing: frozenset[str] = frozenset()
    # On a chain: the head that was read, and the newest block that will not be undone.
    block: int = field(default=0, compare=False)
    final_block: int = field(default=0, compare=False)


GONE = Owners(frozenset())
# A source returns this when the whole request failed. It is empty, so every id is unknown.
NO_REPLY: Mapping[str, Owners] = MappingProxyType({})


@dataclass(frozen=True)
class AgentListing:
    """An agent as its source knows it."""

    id: str
    name: str


def is_agent_id(text: str) -> bool:
    return bool(text.strip()) and text.isprintable() and len(text) <= MAX_ID


def check_agent_id(text: str) -> str:
    """Refuse a bad id from the operator, for whom a space at its end is probably a slip."""
    if not is_agent_id(text) or text != text.strip():
        raise RequestError(
            f"Give an agent_id, of up to {MAX_ID} printable characters, with no space at its ends."
        )
    return text


def check_unreserved(agent_id: str) -> None:
    if agent_id in RESERVED_IDS:
        raise RequestError(f"An agent's id cannot be “{agent_id}”. Choose another.")


def id_in_path(agent_id: str) -> str:
    """Spell an id for a URL. One that a browser or proxy could rewrite, such as `..`, is in hex."""
    is_plain = re.fullmatch(r"\w[\w:.@-]*", agent_id, re.ASCII)
    return agent_id if is_plain else f"~{agent_id.encode().hex()}"


def default_name(agent_id: str) -> str:
    return f"Agent {agent_id}"[:MAX_NAME]


def parse_agent_name(text: str) -> str:
    return parse_name(text, "a name for the agent")


def was_made_here(agent_id: str) -> bool:
    """Return whether authsrv generated this id. An imported id may also exist at a source."""
    return bool(re.fullmatch(id_pattern(ID_PREFIX), agent_id))


def is_registry_id(agent_id: str) -> bool:
    """Return whether an id starts with `eip155:`, which only a registry's agents may use."""
    return agent_id.strip().lower().startswith("eip155:")


def ownerships_of(db: Session, user_id: str) -> list[Ownership]:
    mine = db.scalars(select(Ownership).where(Ownership.user_id == user_id).order_by(Ownership.id))
    return list(mine)


def find_ownership(db: Session, user_id: str, agent_id: str) -> Ownership | None:
    return db.scalar(select(Ownership).filter_by(agent_id=agent_id, user_id=user_id))


def take_ownership_locks(db: Session, user_id: str, agent_id: str) -> bool:
    """Lock an agent, even if the user no longer owns it, and then the ownership."""
    take_locks(db, locking(Agent, Agent.id == agent_id))
    return take_locks(db, locking(Ownership).filter_by(agent_id=agent_id, user_id=user_id))


def lock_ownership(db: Session, user_id: str, agent_id: str) -> Ownership:
    """Lock an agent and its ownership against a transfer, a sweep or another request."""
    theirs = select(Ownership).filter_by(agent_id=agent_id, user_id=user_id)
    is_locked = take_ownership_locks(db, user_id, agent_id)
    ownership = db.scalar(theirs.execution_options(populate_existing=True))
    if not (is_locked and ownership):
        raise NotYours(cause="the user has no ownership of the agent")
    return ownership


def lock_local_agent(db: Session, user_id: str, agent_id: str) -> Agent:
    agent = lock_ownership(db, user_id, agent_id).agent
    if not agent.is_local:
        raise RequestError("This agent is kept elsewhere, so it cannot be changed here.")
    return agent


def create_agent(
    db: Session, user_id: str, name: str, now: datetime, agent_id: str | None = None
) -> Ownership:
    lock_user(db, user_id)
    _check_room(db, user_id)
    agent = OwnedAgent(agent_id or new_id(ID_PREFIX), parse_agent_name(name), user_id)
    create_agents(db, [agent], now)
    return db.scalars(select(Ownership).filter_by(agent_id=agent.id)).one()


def create_agents(db: Session, agents: Sequence[OwnedAgent], now: datetime) -> None:
    """Store local agents. The caller has locked their owners, and checked that they have room."""
    insert_rows(db, Agent, [agent_row(one, now) for one in agents])
    give_to_first_owners(db, agents, now)


def give_to_first_owners(db: Session, agents: Sequence[OwnedAgent], now: datetime) -> None:
    insert_rows(db, Ownership, [{"agent_id": one.id, "user_id": one.user_id} for one in agents])
    record_creation(db, agents, now)


def record_creation(db: Session, agents: Sequence[OwnedAgent], now: datetime) -> None:
    created = partial(event_row, EventKind.AGENT_CREATED, Actor.USER, now)
    insert_rows(db, Event, [created(agent_id=one.id, user_id=one.user_id) for one in agents])


def agent_row(agent: OwnedAgent, now: datetime) -> dict[str, object]:
    return {"id": agent.id, "name": agent.name, "source": agent.source, "created_at": now}


def rename_agent(db: Session, user_id: str, agent_id: str, name: str, now: datetime) -> Agent:
    agent = lock_local_agent(db, user_id, agent_id)
    before, agent.name = agent.name, parse_agent_name(name)
    if agent.name != before:
        about = {"user_id": user_id, "agent_id": agent_id, "before": before, "name": agent.name}
        record(db, EventKind.AGENT_RENAMED, Actor.USER, now, **about)
    return agent


def restore_agent(db: Session, user_id: str, agent_id: str, now: datetime) -> Agent:
    lock_user(db, user_id)
    agent = lock_local_agent(db, user_id, agent_id)
    if agent.archived_at:
        _check_room(db, user_id)
        agent.archived_at = None
        record(db, EventKind.AGENT_RESTORED, Actor.USER, now, user_id=user_id, agent_id=agent_id)
    return agent


def check_agent_count(count: int, advice: str = "") -> None:
    """Refuse a change that would leave an account with too many unarchived agents."""
    if count > MAX_AGENTS:
        raise RequestError(f"An account can have {MAX_AGENTS} agents. {advice}".strip())


def count_agents(db: Session, user_ids: Collection[str]) -> Counter[str]:
    """Count each user's unarchived agents."""
    active = select(Ownership.user_id).join(Agent).where(Agent.archived_at.is_(None))
    return Counter(user_id for (user_id,) in among(db, active, Ownership.user_id, user_ids))


def check_unarchived(archived_at: datetime | None) -> None:
    if archived_at:
        raise RequestError("That agent is archived. Restore it or choose another.")


def _check_room(db: Session, user_id: str) -> None:
    check_agent_count(count_agents(db, [user_id])[user_id] + 1, "Archive one first.")
