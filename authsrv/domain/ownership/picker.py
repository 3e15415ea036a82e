"""The agents that a user can choose from, and confirming a choice with the agent's source."""

import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy.orm import Session

from authsrv.core.clock import is_recent
from authsrv.core.errors import Forbidden, RequestError, Unavailable
from authsrv.core.node import Node
from authsrv.domain.accounts.users import identity_names
from authsrv.domain.agents.agents import (
    RESERVED_IDS,
    AgentListing,
    NotYours,
    OwnedAgent,
    create_agent,
    is_registry_id,
    ownerships_of,
    parse_agent_name,
    record_creation,
)
from authsrv.domain.agents.models import Agent, SourceKind
from authsrv.domain.connections import submissions
from authsrv.domain.connections.introspection import CONFIRMED_WITHIN
from authsrv.domain.ownership import recheck
from authsrv.domain.ownership.sources import calling_source, sources_of
from authsrv.domain.ownership.transfers import adopt_agent
from authsrv.domain.resources.models import Resource

CATCH_UP = 3.0  # seconds that the operator's API gets to know an agent that it has just made


@dataclass(frozen=True)
class Option:
    id: str
    name: str
    source: SourceKind
    onboarded: bool = False


@dataclass(frozen=True)
class Options:
    agents: list[Option]
    complete: bool  # False when the operator's API did not answer
    listed_only: bool = False  # the resource lists its agents, so none can be added

    @property
    def none_listed(self) -> bool:
        return self.listed_only and self.complete and not self.agents


@dataclass(frozen=True)
class Choice:
    """The agent that a user chose, or the name of a local agent that `take` will create."""

    user_id: str
    agent_id: str | None = None
    new_name: str = ""

    def take(self, db: Session, now: datetime) -> str:
        return self.agent_id or create_agent(db, self.user_id, self.new_name, now).agent_id


def refresh_options(node: Node, db: Session, user_id: str) -> Options:
    """Return the agents to choose from. This asks the outside sources, and commits the result."""
    _recheck_registry_agents(node, db, user_id)
    known = {owned.agent_id: owned.agent for owned in ownerships_of(db, user_id)}
    onboarded = {agent.id for agent in known.values() if agent.onboarded_at}
    agents = [
        Option(agent.id, agent.name, agent.source, agent.id in onboarded)
        for agent in known.values()
        if not agent.archived_at and agent.source is not SourceKind.API
    ]
    try:
        listed = list_at_api(node, db, identity_names(db, user_id))
    except Unavailable:
        return Options(agents, complete=False)
    listed = [one for one in listed if one.id in known or one.id not in RESERVED_IDS]
    for one in listed:  # /list is the only call that reports a rename
        if (agent := known.get(one.id)) and agent.source is SourceKind.API:
            agent.name = one.name
    db.commit()
    from_api = [Option(one.id, one.name, SourceKind.API, one.id in onboarded) for one in listed]
    listed_ids = {one.id for one in listed}  # these may include a local agent that has yet to move
    return Options(from_api + [one for one in agents if one.id not in listed_ids], complete=True)


def options_at(node: Node, db: Session, user_id: str, resource: Resource | None) -> Options:
    """As `refresh_options`, but only the agents that the user may connect to this resource."""
    options = refresh_options(node, db, user_id)
    if resource is None or resource.listed_agents is None:
        return options
    known = {one.id: one for one in options.agents}
    registry, agents = sources_of(node).registry, []
    for agent_id in resource.listed_agents:
        if not resource.admits(agent_id, user_id):
            continue
        if agent_id in known:
            agents.append(known[agent_id])
        elif registry and agent_id.startswith(f"{registry.name}:"):  # choosing it asks the chain
            agents.append(Option(agent_id, registry.listing(agent_id).name, SourceKind.REGISTRY))
    return Options(agents, options.complete, listed_only=True)


def ask_owned_through(node: Node, db: Session, user_id: str, identities: Container[str]) -> Options:
    """Commit, and ask the agents API which agents the user would lose with these identities."""
    lost = {
        owned.agent_id: Option(owned.agent_id, owned.agent.name, owned.agent.source)
        for owned in ownerships_of(db, user_id)
        if owned.identity and owned.identity in identities
    }
    names = identity_names(db, user_id)
    others = [name for name in names if name not in identities]
    try:
        listed = list_at_api(node, db, names)
        kept = {one.id for one in list_at_api(node, db, others)} if others else set()
    except Unavailable:
        return Options([*lost.values()], complete=False)
    for one in listed:
        if one.id not in kept:
            lost[one.id] = Option(one.id, one.name, SourceKind.API)
    return Options([*lost.values()], complete=True)


def choose(node: Node, db: Session, user_id: str, agent_id: str) -> Choice:
    """Choose an existing agent. If an outside source must confirm its owner, this commits."""
    agent = db.get(Agent, agent_id)
    if agent and agent.is_local and sources_of(node).agents_api:
        with calling_source(node, db):
            recheck.move_claimed(node, [agent_id])
        db.refresh(agent)
    if agent and agent.is_local:
        return Choice(user_id, agent_id)  # checked under lock when the connection opens
    if sources_of(node).registry and is_registry_id(agent_id):
        return choose_from_registry(node, db, user_id, agent_id)
    for listing in list_at_api(node, db, identity_names(db, user_id)):
        if listing.id == agent_id:
            return _confirm_and_adopt(node, db, user_id, SourceKind.API, listing)
    raise NotYours(cause="the agent is not local, and no agents API lists it for the user")


def choose_from_registry(node: Node, db: Session, user_id: str, typed: str) -> Choice:
    if (registry := sources_of(node).registry) is None:
        raise NotYours(cause="no registry is configured")
    listing = registry.listing(typed)
    try:
        return _confirm_and_adopt(node, db, user_id, SourceKind.REGISTRY, listing)
    except NotYours as refusal:
        raise RequestError(
            f"{listing.name} is not owned by a wallet that is linked to your account. Check the"
            " number, or link the wallet that owns it. If you have just got it, wait a moment.",
            cause=refusal.cause,
        ) from None


def choose_new(node: Node, db: Session, user_id: str, name: str, form_key: str) -> Choice:
    """Choose a new agent. An agents API creates it once for each form, and this then commits."""
    if not node.settings.allow_agent_creation:
        raise Forbidden(
            "New agents cannot be created here.", cause="AUTHSRV_ALLOW_AGENT_CREATION is off"
        )
    name = parse_agent_name(name)
    if sources_of(node).agents_api is None:
        return Choice(user_id, new_name=name)
    key = f"agent {name} for {form_key}"
    if made := submissions.created_by(db, key):
        return confirm_new(node, db, user_id, AgentListing(made, name))
    identities = identity_names(db, user_id)
    before = {listing.id for listing in list_at_api(node, db, identities)}
    listing = create_at_api(node, db, identities, name, before)
    record_creation(db, [OwnedAgent(listing.id, listing.name, user_id)], node.clock())
    if submissions.claim(db, key, listing.id, node.clock()):
        submissions.finish(db, key, listing.id, listing.id, node.clock())
    db.commit()
    return confirm_new(node, db, user_id, listing)


def list_at_api(node: Node, db: Session, identities: list[str]) -> list[AgentListing]:
    """Return what the agents API lists for these identities. If there is one, this commits."""
    if (api := sources_of(node).agents_api) is None:
        return []
    with calling_source(node, db):
        return api.list(identities)


def create_at_api(
    node: Node, db: Session, identities: list[str], name: str, before: Container[str]
) -> AgentListing:
    """Commit, then have the API create an agent. Refuse one that is stored or is in `before`."""
    api = sources_of(node).agents_api
    assert api
    with calling_source(node, db):
        listing = api.create(identities, name)
    # Some backends answer a repeat with the agent they have. Onboarding must not get a key to it.
    known = db.get(Agent, listing.id)
    if known or listing.id in before:
        raise RequestError(
            "You have an agent like that already. Choose it, or use another name.",
            cause="the agents API answered /create with an id that exists",
        )
    return listing


def confirm_new(node: Node, db: Session, user_id: str, listing: AgentListing) -> Choice:
    """Wait until the operator's API names the user as the owner of an agent it has just made."""
    gives_up_at = time.monotonic() + CATCH_UP
    while time.monotonic() < gives_up_at:  # /owners may read a replica that is behind /create
        with suppress(NotYours, Unavailable):
            return _confirm_and_adopt(node, db, user_id, SourceKind.API, listing)
        db.rollback()
        with node.source_calls:
            time.sleep(CATCH_UP / 10)
    raise Unavailable(
        f"“{listing.name}” was created, but is not ready yet. Reload in a moment and choose it.",
        cause="/owners did not name the user for the agent that /create made",
    )


def _recheck_registry_agents(node: Node, db: Session, user_id: str) -> None:
    """Notice the sale of an agent that has no live connection, which the sweep leaves out."""
    if (registry := sources_of(node).registry) is None:
        return
    stale = [
        owned.agent_id
        for owned in ownerships_of(db, user_id)
        if owned.agent.source is SourceKind.REGISTRY
        and not is_recent(owned.answered_at, node.clock(), CONFIRMED_WITHIN)
    ]
    if stale:
        with suppress(Unavailable), calling_source(node, db):
            recheck.confirm(node, SourceKind.REGISTRY, stale[: registry.batch_size])


def _confirm_and_adopt(
    node: Node, db: Session, user_id: str, source: SourceKind, listing: AgentListing
) -> Choice:
    for _ in range(2):  # a new ownership needs a second answer
        owners, asked_at = recheck.ask_owners(node, db, source, listing.id)
        ownership = adopt_agent(db, user_id, source, listing, owners, asked_at, node.clock())
        db.commit()
        if ownership.answered_at:
            break
    return Choice(user_id, listing.id)
