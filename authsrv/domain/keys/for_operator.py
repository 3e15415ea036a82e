"""The operator making a key or a bootstrap token for a user's agent, or adopting a secret."""

from dataclasses import replace
from datetime import datetime

from pydantic import Field
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body, LookupText
from authsrv.core.db.engine import insert_new
from authsrv.core.errors import Conflict, NotFound, RequestError, about_field
from authsrv.core.events import Actor
from authsrv.core.node import Node
from authsrv.domain.accounts.step_up import OPERATOR
from authsrv.domain.accounts.users import (
    Proof,
    find_user,
    get_or_create_user,
    identities_of,
    is_user_id,
    lock_user,
)
from authsrv.domain.agents.agents import (
    AgentListing,
    NotYours,
    check_agent_id,
    create_agent,
    default_name,
    is_registry_id,
    lock_ownership,
    parse_agent_name,
)
from authsrv.domain.agents.models import Agent, Ownership, SourceKind
from authsrv.domain.connections.issue import Grant, lock_resource
from authsrv.domain.connections.limits import NO_LIMITS, LimitsConflict
from authsrv.domain.connections.models import Connection, ImportedKey, Token
from authsrv.domain.connections.operator_edits import (
    AccessFields,
    naming_limits,
    read_limits,
    read_scope,
)
from authsrv.domain.keys import minting
from authsrv.domain.keys.key_file import read_digest, read_key, read_owner_or_user
from authsrv.domain.ownership import recheck
from authsrv.domain.ownership.sources import (
    calling_source,
    registry_listing,
    source_of_new,
    sources_of,
)
from authsrv.domain.ownership.transfers import adopt_agent
from authsrv.domain.resources.models import SETUP
from authsrv.domain.resources.resources import KEY_PREFIX_PATTERN, named_or_only_resource


class ForAgent(Body):
    owner: LookupText
    """A user's id or identity. An identity that has no account gets one."""
    agent_id: str
    agent_name: str | None = None
    """Names an agent that authsrv has not seen. It is needed to create a local one."""
    resource: LookupText | None = None
    """The server's URL, if there are several."""
    label: str | None = None


class AdminKeyRequest(ForAgent, AccessFields):
    """The key gets the lowest scope and asks on the site, unless this says otherwise."""

    prefix: str | None = Field(None, pattern=KEY_PREFIX_PATTERN)
    """Begins the key, in place of the server's. A `-` follows, unless it ends in `-` or `_`."""
    key: str | None = None
    """A secret that you have issued already, to adopt in place of making one."""
    key_sha256: str | None = None
    """The same, as its SHA-256 digest in hex or base64."""


def make_key(node: Node, db: Session, request: AdminKeyRequest) -> tuple[Connection, str]:
    """Make or adopt a key, and tell its owner. The secret is returned only if it is new."""
    label = _read_label(request, "Key")
    adopted = _read_adopted(request)
    grant = _lock_grant(node, db, request, request, label)
    if adopted:
        _reserve(db, adopted.digest, "key" if request.key else "key_sha256")
    secret = adopted or minting.new_secret_for(grant.resource, request.prefix)
    with naming_limits():
        try:
            return minting.mint_for_owner(node, db, grant, secret)
        except LimitsConflict as conflict:  # its own words are for a form
            raise Conflict(
                f"{next(iter(conflict.errors))}: A new key cannot raise the agent's. Leave it out,"
                " or change it on a connection."
            ) from None


def make_bootstrap_token(node: Node, db: Session, request: ForAgent) -> tuple[Connection, str]:
    """Make a bootstrap token, and tell the agent's owner."""
    label = _read_label(request, minting.BOOTSTRAP_LABEL)
    grant = _lock_grant(node, db, request, AccessFields(), label)
    return minting.mint_for_owner(node, db, replace(grant, scope=SETUP))


def _lock_grant(
    node: Node, db: Session, request: ForAgent, access: AccessFields, label: str
) -> Grant:
    """Check the request and lock what it names.

    The owner and the agent may both be new. The source is asked first and the writing is done
    last, in the caller's transaction, so that a refusal leaves no account or agent behind.
    """
    with about_field("owner"):
        owner = read_owner_or_user(request.owner)
    with about_field("resource"):
        if (resource := named_or_only_resource(db, request.resource)) is None:
            raise RequestError("Give the URL of a server in `authsrv resource list`.")
    scope = read_scope(access, resource) or resource.scopes.lowest.name
    limits = NO_LIMITS.updated(read_limits(access, resource, node.clock()))
    agent, source = _read_agent(node, db, request.agent_id, request.agent_name)
    answer = (
        None if source is SourceKind.DATABASE else recheck.ask_owners(node, db, source, agent.id)
    )

    user_id, identity = _lock_owner(db, owner, node.clock())
    lock_resource(db, resource.id)
    with about_field("agent_id"):
        try:
            if answer:
                ownership = adopt_agent(db, user_id, source, agent, *answer, node.clock())
            else:
                ownership = _take_local_agent(db, user_id, agent, node.clock())
        except NotYours as refusal:
            message = f"The {source.label} does not name this user as its owner."
            raise NotFound(message, cause=refusal.cause) from None
    who = user_id, identity, ownership.agent_id
    return Grant(*who, resource, scope, label, limits, Actor.OPERATOR, OPERATOR)


def _read_label(request: ForAgent, default: str) -> str:
    with about_field("label"):
        return minting.parse_label(default if request.label is None else request.label)


def _read_adopted(request: AdminKeyRequest) -> minting.KeySecret | None:
    """Return the secret to adopt, if there is one."""
    given = list(request.model_dump(include={"prefix", "key", "key_sha256"}, exclude_none=True))
    if len(given) > 1:
        raise RequestError(f"{given[0]}: Give this or {given[1]}, not both.")
    if request.key is not None:
        with about_field("key"):
            stored = [request.agent_id, request.label, request.agent_name]
            return read_key(request.key.strip(), stored)
    with about_field("key_sha256"):
        return None if request.key_sha256 is None else read_digest(request.key_sha256.strip())


def _reserve(db: Session, key_digest: bytes, field: str) -> None:
    """Remember an adopted key for good, so that adopting it again cannot undo a revocation."""
    if not insert_new(db, ImportedKey, digest=key_digest) or db.get(Token, key_digest) is not None:
        raise Conflict(f"{field}: This secret is in use here, or has been.")


def _read_agent(
    node: Node, db: Session, agent_id: str, name: str | None
) -> tuple[AgentListing, SourceKind]:
    """Return the agent and its source, which may take a commit. A new local agent needs a name."""
    with about_field("agent_name"):
        name = None if name is None else parse_agent_name(name)
    with about_field("agent_id"):
        if is_registry_id(check_agent_id(agent_id)):
            listing = registry_listing(node, agent_id)
            agent_id, name = listing.id, listing.name
        if sources_of(node).agents_api:
            with calling_source(node, db):
                recheck.move_claimed(node, [agent_id])
        known = db.get(Agent, agent_id)
        source = known.source if known else source_of_new(node, agent_id)
        if source is SourceKind.DATABASE and not (known or name):
            raise NotFound("No agent has this id. To create it, give agent_name too.")
    return AgentListing(agent_id, known.name if known else name or default_name(agent_id)), source


def _lock_owner(db: Session, owner: str, now: datetime) -> tuple[str, str]:
    """Return a user's id and one of their identities. An unknown identity gets an account."""
    with about_field("owner"):
        if is_user_id(owner):
            user = lock_user(db, find_user(db, owner).id)
            return user.id, identities_of(db, user.id)[0].name
        return get_or_create_user(db, Proof(owner), now, sign_up=True).id, owner


def _take_local_agent(db: Session, user_id: str, agent: AgentListing, now: datetime) -> Ownership:
    """Lock the user's ownership of the agent, first creating the agent if it is new."""
    if db.get(Agent, agent.id) is None:
        return create_agent(db, user_id, agent.name, now, agent.id)
    ownership = lock_ownership(db, user_id, agent.id)
    if ownership.agent.archived_at:
        raise Conflict("This agent is archived.")
    return ownership
