"""What the operator does to a resource: editing, rotating, onboarding, removing, listing agents."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, false, func, select
from sqlalchemy.orm import Session

from authsrv.core.db.batches import lock_rows
from authsrv.core.db.engine import changed, insert_new
from authsrv.core.errors import NotFound, RequestError, about_field
from authsrv.core.events import Actor, EventKind, as_operator, record
from authsrv.core.revocations import Revocation
from authsrv.core.secrets import new_id
from authsrv.core.settings import REGISTRY
from authsrv.core.text import MAX_NAME, counted, parse_name, utc
from authsrv.domain.accounts.models import User
from authsrv.domain.accounts.users import (
    Proof,
    create_users,
    find_user,
    identities_of,
    is_user_id,
    user_id_of,
)
from authsrv.domain.agents.agents import (
    OwnedAgent,
    agent_row,
    check_agent_id,
    check_unreserved,
    give_to_first_owners,
    is_registry_id,
    parse_agent_name,
)
from authsrv.domain.agents.models import Agent, Ownership, OwnershipStatus
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.limits import agent_detail, check_limits
from authsrv.domain.connections.models import Authorization, Connection, Credential, EndReason, live
from authsrv.domain.connections.revoke import end_connections, revoke_in_bulk
from authsrv.domain.keys.key_file import read_owner_or_user
from authsrv.domain.resources.models import SETUP, Resource, Scopes
from authsrv.domain.resources.resources import (
    all_resources,
    canonical_url,
    get_resource,
    lock_for_change,
    rotate_secret,
    set_key_prefix,
)
from authsrv.guard.protocol.oauth import implied_by

_REGISTRY_ID = re.compile(f"{REGISTRY}:(0|[1-9][0-9]*)")


def edit_resource(
    db: Session,
    url: str,
    now: datetime,
    *,
    new_url: str | None = None,
    name: str | None = None,
    scopes: Scopes | None = None,
    key_prefix: str | None = None,
) -> Resource:
    """Change how a resource is set up. No connection ends, and none gains access."""
    resource = lock_for_change(db, url)
    was = _settings_of(resource)
    if name is not None:
        resource.name = parse_name(name, "a name")
    if new_url is not None:
        _move(db, resource, canonical_url(new_url))
    if scopes is not None:
        _change_scopes(db, resource, scopes, now)
    if key_prefix is not None:
        set_key_prefix(resource, key_prefix)
    after = _settings_of(resource)
    if before := {field: value for field, value in was.items() if value != after[field]}:
        detail = {"before": before, "after": {field: after[field] for field in before}}
        record(db, EventKind.RESOURCE_EDITED, Actor.OPERATOR, now, resource=resource.url, **detail)
    return resource


def _settings_of(resource: Resource) -> dict[str, object]:
    return {
        "url": resource.url,
        "name": resource.name,
        "scopes": resource.scopes.model_dump(),
        "key_prefix": resource.key_prefix,
    }


def _move(db: Session, resource: Resource, url: str) -> None:
    if any(other.url == url and other is not resource for other in all_resources(db)):
        raise RequestError(
            f"{url} is already registered, as another server. If a gateway has just added it,"
            " remove that one with `authsrv resource remove`, edit again, and restart the gateway."
        )
    resource.former_urls = sorted({*(resource.former_urls or ()), resource.url} - {url}) or None
    resource.url = url


def _change_scopes(db: Session, resource: Resource, scopes: Scopes, now: datetime) -> None:
    old = resource.scopes
    for holder, before, after in _holders(db, resource, scopes, now):
        if fault := _change_in_meaning(old, before, scopes, after):
            raise RequestError(
                f"{before} is held by {holder}, and {fault}. Nothing was changed. You can reword a"
                " scope that is in use, and add scopes above it."
            )
    if any(_change_in_meaning(old, name, scopes, name) for name in old.names):
        # An open consent page describes the old scopes, so its app must ask again.
        changed(db, delete(Authorization).filter_by(resource_id=resource.id, decided_at=None))
    resource.scopes = scopes


def _holders(
    db: Session, resource: Resource, new: Scopes, now: datetime
) -> Iterator[tuple[str, str, str]]:
    """Yield whatever holds a scope, with the scope that it has now and the one it would have."""
    if offered := resource.onboarding_scope:
        yield "onboarding", offered, offered
    held = select(Connection.scope, func.count()).filter_by(resource_id=resource.id)
    for name, count in db.execute(held.where(live(now)).group_by(Connection.scope)).all():
        if name == SETUP:
            ceilings = resource.bootstrap_ceiling, offered or new.lowest.name
            yield counted(count, "bootstrap token"), *ceilings
        else:
            yield counted(count, "connection"), name, name


def _change_in_meaning(old: Scopes, before: str, new: Scopes, after: str) -> str | None:
    """Say why whoever was granted `before` cannot be given `after`, if there is a reason."""
    if after not in new.names:
        return "the new list leaves it out"
    for name in implied_by(after, new.names):
        if not old.covers(before, name):
            return f"would now include {name}"
        if old.writes(name) != new.writes(name):
            return f"the new list changes whether {name} writes"
    return None


def rotate_resource(
    db: Session, url: str, overlap: timedelta, now: datetime
) -> tuple[Resource, str]:
    """Make a new secret. The old one works for `overlap`; with none, every earlier one stops."""
    resource = lock_for_change(db, url)
    if overlap and resource.old_secret_until and now < resource.old_secret_until:
        raise RequestError(
            f"The last rotation's overlap lasts until {utc(resource.old_secret_until)}."
            " Wait for that, or rotate with no overlap to stop both secrets now."
        )
    until = now + overlap if overlap else None
    detail = {"resource": resource.url, "overlap_until": until and until.isoformat()}
    record(db, EventKind.RESOURCE_ROTATED, Actor.OPERATOR, now, **detail)
    return resource, rotate_secret(resource, until)


def enable_onboarding(
    db: Session, url: str, scope: str | None, limits: Limits, now: datetime
) -> int:
    """Turn onboarding on. A higher scope ends the bootstrap tokens so far; return how many."""
    resource = lock_for_change(db, url)
    check_limits(limits, now)
    outdated = bootstrap_tokens_below(resource, scope)
    if not resource.admits_new_agents:
        raise RequestError("Onboarding makes new agents, and this server is only for listed ones.")
    resource.onboarding_scope = scope = resource.scopes.named_or_lowest(scope)
    resource.onboarding_confirm = limits.confirm
    resource.onboarding_daily_limit = limits.daily
    resource.onboarding_monthly_limit = limits.monthly
    ended = end_connections(db, EndReason.REVOKED_BY_OPERATOR, now, outdated, live(now))
    terms = {"resource": resource.url, "scope": scope, "confirm": limits.confirm}
    kind = EventKind.RESOURCE_ONBOARDING_ENABLED
    record(db, kind, Actor.OPERATOR, now, **terms | agent_detail(limits))
    return len(ended)


def bootstrap_tokens_below(resource: Resource, scope: str | None) -> ColumnElement[bool]:
    """Match the bootstrap tokens that would gain access if onboarding gave this scope."""
    if resource.scopes.covers(resource.bootstrap_ceiling, resource.scopes.named_or_lowest(scope)):
        return false()
    return (Connection.resource_id == resource.id) & (Connection.credential == Credential.BOOTSTRAP)


def disable_onboarding(db: Session, url: str, now: datetime) -> None:
    resource = get_resource(db, url)
    resource.onboarding_scope = None
    record(db, EventKind.RESOURCE_ONBOARDING_DISABLED, Actor.OPERATOR, now, resource=resource.url)


def remove_resource(db: Session, url: str, now: datetime) -> Revocation:
    resource = lock_for_change(db, url)
    resource.removed_at = now
    record(db, EventKind.RESOURCE_REMOVED, Actor.OPERATOR, now, resource=resource.url)
    return revoke_in_bulk(db, EndReason.RESOURCE_REMOVED, now, resource_id=resource.id)


@as_operator()
def list_agents(
    db: Session, resource: Resource, owners: Mapping[str, str] | None, now: datetime
) -> dict[str, str]:
    """Let only these agents use the resource, or any if None. Return each one's owner's user id.

    `owners` has an identity, as typed, for each agent id. Accounts and local agents that are new
    are created. An agent that exists is left as it is, whoever owns it.

    A gateway's file lists agents when its server holds their owners' credentials. The list is
    stored so that nothing here opens a connection which the gateway would refuse.
    """
    lock_rows(db, Resource.id, [resource.id])  # several nodes may be starting
    listed = {}
    for agent_id, owner in sorted((owners or {}).items()):
        with about_field(agent_id):
            _check_id(agent_id)
            listed[agent_id] = _account_of(db, owner, now)
            if not is_registry_id(agent_id):
                _create_if_new(db, agent_id, listed[agent_id], now)
    resource.listed_agents = None if owners is None else listed
    return listed


def why_refused(db: Session, agent_id: str, owner: str) -> str | None:
    """Say why a listed agent cannot be used, if it cannot. This changes nothing."""
    _check_id(agent_id)
    try:
        user = find_user(db, read_owner_or_user(owner))
    except NotFound:
        user = None
    if user and user.disabled_at:
        return f"The account of {owner} is disabled. See `authsrv user enable`."
    if (agent := db.get(Agent, agent_id)) is None:
        return None  # starting creates it, or its owner brings it from the registry
    ownerships = db.scalars(select(Ownership).filter_by(agent_id=agent_id)).all()
    theirs = next((one for one in ownerships if user and one.user_id == user.id), None)
    if theirs is None and ownerships:
        holder = db.get_one(User, ownerships[0].user_id)
        name = next((one.name for one in identities_of(db, holder.id)), "a deleted account")
        advice = "If the credentials are now theirs, change `owner`."
        if agent.is_local:
            advice += f" If not, run `authsrv agent transfer {agent_id} --to {owner}`."
        return f"It belongs to {name}, not to {owner}. {advice}"
    if theirs is None or theirs.status is not OwnershipStatus.OWNER:
        return f"The {agent.source.label} has not named {owner} as its owner."
    if agent.archived_at:
        return f"It is archived. {owner} can restore it on the Agents page."
    return None


def _check_id(agent_id: str) -> None:
    check_agent_id(agent_id)
    check_unreserved(agent_id)
    if is_registry_id(agent_id) and not _REGISTRY_ID.fullmatch(agent_id):
        raise RequestError("Write this id as eip155:<chain>:0x…:<number>, in lower case.")


def _account_of(db: Session, typed: str, now: datetime) -> str:
    """Find or create the account. One that is disabled must not stop the others from starting."""
    if is_user_id(owner := read_owner_or_user(typed)):
        return find_user(db, owner).id
    while (user_id := user_id_of(db, owner)) is None:
        create_users(db, {new_id("usr"): Proof(owner)}, now)
    return user_id


def _create_if_new(db: Session, agent_id: str, user_id: str, now: datetime) -> None:
    """If an agents API knows this id too, it takes the agent over before its first use."""
    agent = OwnedAgent(agent_id, parse_agent_name(agent_id[:MAX_NAME]), user_id)
    if insert_new(db, Agent, **agent_row(agent, now)):
        give_to_first_owners(db, [agent], now)
