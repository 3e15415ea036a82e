"""Importing an operator's keys, with the accounts and agents that they need.

Every line is checked first. The keys are then stored in batches, each checked again under lock.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from authsrv.core.db import batches
from authsrv.core.db.batches import among, insert_rows, lock_rows
from authsrv.core.db.engine import OUTAGES, reason_for
from authsrv.core.errors import RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.core.revocations import lock_revoke_all
from authsrv.core.secrets import new_id
from authsrv.domain.accounts.models import Identity, User
from authsrv.domain.accounts.users import Proof, create_users
from authsrv.domain.agents import agents
from authsrv.domain.agents.models import Agent, Ownership, SourceKind
from authsrv.domain.connections import issue
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.limits import (
    agent_detail,
    check_limits,
    find_agent_limits,
    no_looser_than,
    store_agent_limits,
)
from authsrv.domain.connections.models import Connection, ImportedKey, Token, TokenKind, live
from authsrv.domain.keys.key_file import BadLines, Row, each_row
from authsrv.domain.keys.minting import check_key_count, count_keys
from authsrv.domain.ownership import recheck
from authsrv.domain.ownership.sources import (
    ask_in_batches,
    registry_listing,
    source_of_new,
    sources_of,
)
from authsrv.domain.ownership.transfers import adopt_agents
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import NotListed

# For each agent of an outside source: that source, when it was asked, and what it said.
Confirmed = Mapping[str, tuple[SourceKind, datetime, agents.Owners]]


def import_keys(node: Node, rows: Sequence[Row], resource_id: str, limits: Limits) -> Counter[str]:
    """Check and store the keys. Nobody is mailed, since their owners have them already."""
    check_limits(limits, node.clock())
    rows = each_row(rows, lambda row: _with_canonical_id(node, row))
    confirmed = _confirm_owners(node, rows)
    total: Counter[str] = Counter()
    with node.session() as db:
        url = Plan(db, rows, confirmed, resource_id, node.clock()).resource.url
        db.rollback()
        terms = {"resource": url, "confirm": limits.confirm, **agent_detail(limits)}
        for batch in batches.chunks(rows):
            try:
                now = node.clock()
                with batches.batch(db):
                    _lock_all(db, batch, resource_id)
                    plan = Plan(db, batch, confirmed, resource_id, now)
                    total.update(store_keys(db, plan, limits, now))
                    if total["imported"] and batch[-1] is rows[-1]:
                        record(db, EventKind.KEYS_IMPORTED, Actor.OPERATOR, now, **terms, **total)
            except (RequestError, IntegrityError, KeyboardInterrupt, *OUTAGES) as error:
                refused = isinstance(error, RequestError | IntegrityError)
                how_far = _how_far(batch, is_first=batch[0] is rows[0], refused=refused)
                lines = [how_far, *_causes(error), "It is safe to run the import again."]
                raise RequestError("\n".join(lines)) from None
    return total


def _how_far(batch: Sequence[Row], *, is_first: bool, refused: bool) -> str:
    """Say what an import stored before it stopped. Unless refused, `batch` may be committed."""
    lines = f"lines {batch[0].line} to {batch[-1].line}"
    if is_first:
        return "Nothing was imported." if refused else f"Only {lines} may have been imported."
    doubt = "" if refused else f" those on {lines} may have been;"
    return f"The keys before line {batch[0].line} were imported;{doubt} the rest were not."


def _causes(error: BaseException) -> Sequence[str]:
    match error:
        case BadLines():
            return error.faults
        case RequestError():
            return [error.message]
        case IntegrityError():
            return ["One of these keys, agents or owners was added meanwhile."]
        case Exception():
            return [f"The database failed: {reason_for(error)}"]
    return ["The import was interrupted."]


def _with_canonical_id(node: Node, row: Row) -> Row:
    if not agents.is_registry_id(row.agent_id):
        return row
    listing = registry_listing(node, row.agent_id)
    return replace(row, agent_id=listing.id, agent_name=listing.name)


def _confirm_owners(node: Node, rows: Sequence[Row]) -> Confirmed:
    by_agent = {row.agent_id: row for row in rows}
    recheck.move_claimed(node, list(by_agent))
    with node.session() as db:
        kinds = dict(among(db, select(Agent.id, Agent.source), Agent.id, by_agent))
    new = [row for row in by_agent.values() if row.agent_id not in kinds]
    kinds.update(each_row(new, lambda row: (row.agent_id, source_of_new(node, row.agent_id))))
    confirmed: dict[str, tuple[SourceKind, datetime, agents.Owners]] = {}
    for kind in sources_of(node):
        its_own = [row for row in by_agent.values() if kinds[row.agent_id] is kind]
        for _, answers, asked_at in ask_in_batches(node, kind, its_own, lambda row: row.owner):
            confirmed |= {key: (kind, asked_at, owners) for key, owners in answers.items()}

    def check(row: Row) -> None:
        if (kind := kinds[row.agent_id]) is SourceKind.DATABASE:
            return
        if row.agent_id not in confirmed:
            raise RequestError(
                f"The {kind.label} did not say who owns this agent. Check it and try again."
            )
        *_, owners = confirmed[row.agent_id]
        if not owners.current:
            raise RequestError(f"The {kind.label} has no such agent.")
        if row.owner not in owners.current:
            raise RequestError(f"The {kind.label} names another owner for this agent.")

    each_row(rows, check)
    return confirmed


def store_keys(db: Session, plan: "Plan", wanted: Limits, now: datetime) -> Counter[str]:
    """Store one batch, and count what it added. An agent keeps a limit that is below `wanted`."""
    if plan.new_users and not create_users(db, plan.new_users, now):
        raise RequestError("One of these owners signed up meanwhile.")
    agents.create_agents(db, plan.local_agents, now)
    if plan.adopted:
        adopt_agents(db, plan.adopted, now)
    stored = find_agent_limits(db, {row.agent_id for row, _ in plan.keys})
    keys, grants, lowered = {}, {}, {}
    for row, user_id in plan.keys:
        before = stored[row.agent_id, user_id]
        its = replace(no_looser_than(wanted, before), expires_at=row.expires_at)
        if its.of_agent != before:
            lowered[row.agent_id, user_id] = its
        who = user_id, row.owner, row.agent_id
        keys[row.digest] = key_id = new_id("con")
        grants[key_id] = issue.Grant(*who, plan.resource, row.scope, row.label, its, hint=row.hint)
    if lowered:
        store_agent_limits(db, lowered)
    issue.store_connections(db, grants, now)
    issue.store_tokens(db, keys, TokenKind.KEY, now)
    insert_rows(db, ImportedKey, [{"digest": digest} for digest in keys])
    new = {"new_accounts": len(plan.new_users), "new_agents": plan.new_agents}
    return Counter(imported=len(keys), already_here=plan.already_here, **new)


def _user_ids(db: Session, rows: Sequence[Row]) -> dict[str, str]:
    """Return the user id of each owner who has an account."""
    owners = {row.owner for row in rows}
    return dict(among(db, select(Identity.name, Identity.user_id), Identity.name, owners))


def _lock_all(db: Session, rows: Sequence[Row], resource_id: str) -> None:
    user_ids, agent_ids = _user_ids(db, rows), {row.agent_id for row in rows}
    lock_revoke_all(db, shared=True)
    lock_rows(db, User.id, set(user_ids.values()))
    issue.lock_resource(db, resource_id)
    lock_rows(db, Agent.id, agent_ids)
    lock_rows(db, Ownership.agent_id, agent_ids)
    if _user_ids(db, rows) != user_ids:
        raise RequestError("An owner's sign-in changed meanwhile.")


class Plan:
    """What some lines add to what is stored. Making one refuses bad lines, and stores nothing."""

    def __init__(
        self, db: Session, rows: Sequence[Row], owners: Confirmed, resource_id: str, now: datetime
    ) -> None:
        self.confirmed, self.now = owners, now
        self.new_users: dict[str, Proof] = {}
        self.new_agents = 0
        self.local_agents: list[agents.OwnedAgent] = []
        self.adopted: list[agents.OwnedAgent] = []
        self.keys: list[tuple[Row, str]] = []  # each with its owner's user id

        self.resource = db.get_one(Resource, resource_id, populate_existing=True)
        self.users = _user_ids(db, rows)
        user_ids, agent_ids = set(self.users.values()), {row.agent_id for row in rows}
        digests = [row.digest for row in rows]
        disabled = select(User.id).where(User.disabled_at.is_not(None))
        self.disabled = {user_id for (user_id,) in among(db, disabled, User.id, user_ids)}
        known = select(Agent.id, Agent.name, Agent.archived_at)
        self.agents = {found[0]: found[1:] for found in among(db, known, Agent.id, agent_ids)}
        owned = select(Ownership.agent_id, Ownership.user_id)
        self.owned = set(map(tuple, among(db, owned, Ownership.agent_id, self.agents)))
        self.agent_counts = agents.count_agents(db, user_ids)
        # Until PostgreSQL has analysed the new rows, asking about new agents would read them all.
        self.key_counts = count_keys(db, self.agents, now)
        tokens = select(
            Token.digest,
            Token.kind,
            Connection.resource_id,
            Connection.agent_id,
            Connection.user_id,
            live(now).label("is_live"),
        ).join(Connection)
        self.tokens = {found.digest: found for found in among(db, tokens, Token.digest, digests)}
        ever = among(db, select(ImportedKey.digest), ImportedKey.digest, digests)
        self.ever_imported = {key_digest for (key_digest,) in ever}
        each_row(rows, self._add)
        self.already_here = len(rows) - len(self.keys)

    def _add(self, row: Row) -> None:
        if self._is_stored(row):
            return
        if row.expires_at and row.expires_at <= self.now:
            raise RequestError("This key has expired. Remove the line.")
        if (user_id := self.users.get(row.owner)) is None:
            user_id = self.users[row.owner] = new_id("usr")
            self.new_users[user_id] = Proof(row.owner)
        if user_id in self.disabled:
            raise RequestError("The owner's account is disabled.")
        if not self.resource.admits(row.agent_id, user_id):
            raise NotListed
        self._add_ownership(row, user_id)
        self.key_counts[row.agent_id, user_id] += 1
        check_key_count(self.key_counts[row.agent_id, user_id])
        self.keys.append((row, user_id))

    def _is_stored(self, row: Row) -> bool:
        """Return whether to skip a key that is stored already. Its owner may have narrowed it."""
        token = self.tokens.get(row.digest)
        if token is None and row.digest not in self.ever_imported:
            return False
        if token is None or (token.kind is TokenKind.KEY and not token.is_live):
            raise RequestError("This key was revoked or has ended here, for good. Remove the line.")
        holder = token.resource_id, token.agent_id, token.user_id
        wanted = self.resource.id, row.agent_id, self.users.get(row.owner)
        if token.kind is TokenKind.KEY and holder == wanted:
            return True
        raise RequestError(
            "This key is in use here already, for another agent, owner, server or purpose."
        )

    def _add_ownership(self, row: Row, user_id: str) -> None:
        if is_new := row.agent_id not in self.agents:
            self.agents[row.agent_id] = (row.agent_name or agents.default_name(row.agent_id), None)
            self.new_agents += 1
        name, archived_at = self.agents[row.agent_id]
        agents.check_unarchived(archived_at)
        agent = (row.agent_id, name, user_id)
        if answer := self.confirmed.get(row.agent_id):
            source, asked_at, said = answer
            self.adopted.append(agents.OwnedAgent(*agent, row.owner, source, asked_at, said.block))
        elif is_new:
            self.owned.add((row.agent_id, user_id))
            self.agent_counts[user_id] += 1
            agents.check_agent_count(self.agent_counts[user_id])
            self.local_agents.append(agents.OwnedAgent(*agent))
        elif (row.agent_id, user_id) not in self.owned:
            raise RequestError("The agent has another owner, here or on an earlier line.")
