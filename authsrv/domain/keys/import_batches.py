"""Storing imported keys, with the accounts and agents that they need.

The rules are those of sign-up, `create_agent` and `mint_key`. Calling them row by row would take
several times as long, so a whole batch is read and written here in a few statements.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import InstrumentedAttribute, Session

from authsrv.core.batches import among
from authsrv.core.clock import CLOCK_SKEW
from authsrv.core.database import Base, changed
from authsrv.core.errors import Refusal
from authsrv.core.events import Actor, Event, EventKind, event_row
from authsrv.core.secrets import new_id
from authsrv.domain.accounts.models import Identity, User
from authsrv.domain.accounts.users import Proof, identity_row
from authsrv.domain.agents.agents import check_agent_count
from authsrv.domain.agents.freshness import as_owner
from authsrv.domain.agents.models import Agent, DailyLimit, Ownership, OwnershipStatus, SourceKind
from authsrv.domain.connections.issue import lock_resource
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.limits import access_detail, merge_limits, store_daily_limits
from authsrv.domain.connections.models import (
    Connection,
    Credential,
    ImportedKey,
    Token,
    TokenKind,
    live,
)
from authsrv.domain.keys.key_file import Row, each_row
from authsrv.domain.keys.minting import check_key_count, live_keys
from authsrv.domain.resources.models import Confirm

_INSERT_ORDER = (User, Identity, Agent, Ownership, Connection, Token, ImportedKey, Event)


@dataclass(frozen=True)
class ImportParams:
    """What the operator sets for every key in a file."""

    resource_id: str
    confirm: Confirm
    daily_limit: Decimal | None


@dataclass(frozen=True)
class ConfirmedOwner:
    """The source of an agent's ownership and, if it is external, when it named the owner."""

    source: SourceKind
    asked_at: datetime | None = None
    block: int = 0


Confirmed = Mapping[str, ConfirmedOwner]  # by agent id


@dataclass(frozen=True)
class ImportCounts:
    imported: int = 0
    already_here: int = 0
    new_accounts: int = 0
    new_agents: int = 0

    def __add__(self, other: "ImportCounts") -> "ImportCounts":
        return ImportCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


def check_keys(
    db: Session, rows: Sequence[Row], owners: Confirmed, params: ImportParams, now: datetime
) -> None:
    """Refuse the lines that `store_keys` would refuse. It locks and stores nothing."""
    plan = _BatchPlan(db, rows, owners, params, now)

    def check(row: Row) -> None:
        plan.add(row)
        plan.new.clear()

    with db.no_autoflush:
        each_row(rows, check)
    db.rollback()


def store_keys(
    db: Session, rows: Sequence[Row], owners: Confirmed, params: ImportParams, now: datetime
) -> ImportCounts:
    """Store one batch. Its lines are checked again, now under lock."""
    _lock_all(db, rows, params.resource_id)
    plan = _BatchPlan(db, rows, owners, params, now)
    each_row(rows, plan.add)
    for model in _INSERT_ORDER:
        if plan.new[model]:
            db.execute(Base.metadata.tables[model.__tablename__].insert(), plan.new[model])
    if plan.new_limits:
        store_daily_limits(db, plan.new_limits)
    keys = len(plan.new[Token])
    return ImportCounts(keys, len(rows) - keys, len(plan.new[User]), len(plan.new[Agent]))


def _lock(db: Session, column: InstrumentedAttribute[Any], values: Collection[Any]) -> None:
    """Lock these rows. On SQLite this takes the one write lock, even if there are none."""
    changed(db, sa.update(column.class_).where(column.in_(sorted(values))).values({column: column}))


def _user_ids(db: Session, rows: Sequence[Row]) -> dict[str, str]:
    """Return the user id of each owner who has an account."""
    owners = {row.owner for row in rows}
    return dict(among(db, sa.select(Identity.name, Identity.user_id), Identity.name, owners))


def _lock_all(db: Session, rows: Sequence[Row], resource_id: str) -> None:
    user_ids, agent_ids = _user_ids(db, rows), {row.agent_id for row in rows}
    _lock(db, User.id, set(user_ids.values()))
    lock_resource(db, resource_id)
    _lock(db, Agent.id, agent_ids)
    _lock(db, Ownership.agent_id, agent_ids)
    if _user_ids(db, rows) != user_ids:
        raise Refusal("An owner's sign-in changed meanwhile.")


class _BatchPlan:
    """What is stored already, and the rows that the file adds to it."""

    def __init__(
        self,
        db: Session,
        rows: Sequence[Row],
        owners: Confirmed,
        params: ImportParams,
        now: datetime,
    ) -> None:
        self.confirmed, self.params, self.now = owners, params, now
        self.new: dict[type[Base], list[dict[str, Any]]] = defaultdict(list)

        self.users = _user_ids(db, rows)
        user_ids, agent_ids = set(self.users.values()), {row.agent_id for row in rows}
        digests = [row.digest for row in rows]
        disabled = sa.select(User.id).where(User.disabled_at.is_not(None))
        self.disabled = {user_id for (user_id,) in among(db, disabled, User.id, user_ids)}
        agents = sa.select(Agent.id, Agent.source, Agent.archived_at)
        self.agents = {found[0]: found[1:] for found in among(db, agents, Agent.id, agent_ids)}
        # An ownership that this file adds is None here.
        self.ownerships: dict[tuple[str, str], Ownership | None] = {
            (ownership.agent_id, ownership.user_id): ownership
            for (ownership,) in among(db, sa.select(Ownership), Ownership.agent_id, agent_ids)
        }
        self.limits: dict[tuple[str, str], Decimal | None] = {
            (limit.agent_id, limit.user_id): limit.amount
            for (limit,) in among(db, sa.select(DailyLimit), DailyLimit.agent_id, agent_ids)
        }
        self.new_limits: dict[tuple[str, str], Decimal | None] = {}

        unarchived = sa.select(Ownership.user_id).join(Agent).where(Agent.archived_at.is_(None))
        self.agent_counts = Counter(
            u for (u,) in among(db, unarchived, Ownership.user_id, user_ids)
        )
        keys = sa.select(Connection.agent_id, Connection.user_id).where(live_keys(now))
        self.key_counts = Counter(map(tuple, among(db, keys, Connection.agent_id, agent_ids)))
        tokens = sa.select(
            Token.digest,
            Token.kind,
            Connection.resource_id,
            Connection.agent_id,
            Connection.user_id,
            live(now),
        ).join(Connection)
        self.tokens = {found[0]: found[1:] for found in among(db, tokens, Token.digest, digests)}
        ever = among(db, sa.select(ImportedKey.digest), ImportedKey.digest, digests)
        self.ever_imported = {key_digest for (key_digest,) in ever}

    def add(self, row: Row) -> None:
        if self._is_stored(row):
            return
        if row.expires_at and row.expires_at <= self.now:
            raise Refusal("This key has expired. Remove the line.")
        user_id = self.users.get(row.owner) or self._add_account(row.owner)
        if user_id in self.disabled:
            raise Refusal("The owner's account is disabled.")
        self._add_ownership(row, user_id)
        self.key_counts[row.agent_id, user_id] += 1
        check_key_count(self.key_counts[row.agent_id, user_id])
        self._add_key(row, user_id, self._daily_limit((row.agent_id, user_id)))

    def _is_stored(self, row: Row) -> bool:
        """Return whether to skip a key that is stored already. Its owner may have narrowed it."""
        match self.tokens.get(row.digest):
            case None if row.digest not in self.ever_imported:
                return False
            case None | (TokenKind.KEY, *_, False):
                raise Refusal("This key was revoked or has ended here, for good. Remove the line.")
            case (TokenKind.KEY, *holder, _) if holder == [
                self.params.resource_id,
                row.agent_id,
                self.users.get(row.owner),
            ]:
                return True
        raise Refusal(
            "This key is in use here already, for another agent, owner, server or purpose."
        )

    def _add_account(self, identity: str) -> str:
        user_id = self.users[identity] = new_id("usr")
        self._insert(User, id=user_id, created_at=self.now)
        self._insert(Identity, **identity_row(user_id, Proof(identity), self.now))
        self._record(EventKind.IDENTITY_LINKED, user_id=user_id, identity=identity)
        return user_id

    def _add_ownership(self, row: Row, user_id: str) -> None:
        confirmed, pair = self.confirmed[row.agent_id], (row.agent_id, user_id)
        is_local = confirmed.source is SourceKind.DATABASE
        if row.agent_id not in self.agents:
            self._add_agent(row, user_id, confirmed.source)
        elif self.agents[row.agent_id][0] is not confirmed.source:
            raise Refusal("Another agent here has the same id.")
        elif self.agents[row.agent_id][1]:
            raise Refusal("The agent is archived.")
        elif is_local and pair not in self.ownerships:
            raise Refusal("The agent has another owner, here or on an earlier line.")

        answer = as_owner(None if is_local else row.owner, confirmed.asked_at, confirmed.block)
        if ownership := self.ownerships.get(pair):
            # Keep a stored answer that is newer, unless a wrong clock dated it in the future.
            asked_at, latest = confirmed.asked_at, self.now + CLOCK_SKEW
            if asked_at and not (
                ownership.answered_at and asked_at < ownership.answered_at <= latest
            ):
                for name, value in answer.items():
                    setattr(ownership, name, value)
            if ownership.standing is not OwnershipStatus.OWNER:
                raise Refusal("The agent's owner has just changed.")
        elif pair not in self.ownerships:
            self.ownerships[pair] = None
            self._insert(Ownership, agent_id=row.agent_id, user_id=user_id, **answer)

    def _daily_limit(self, pair: tuple[str, str]) -> Decimal | None:
        """Return the daily limit to apply: the operator's, unless the owner's is lower."""
        theirs = Limits(daily=self.limits.get(pair))
        daily = merge_limits(theirs, Limits(daily=self.params.daily_limit)).limits.daily
        if daily != theirs.daily:
            self.new_limits[pair] = daily
        return daily

    def _add_agent(self, row: Row, user_id: str, source: SourceKind) -> None:
        if source is SourceKind.DATABASE:
            self.agent_counts[user_id] += 1
            check_agent_count(self.agent_counts[user_id])
            self._record(EventKind.AGENT_CREATED, user_id=user_id, agent_id=row.agent_id)
        self.agents[row.agent_id] = (source, None)
        name = row.agent_name or f"Agent {row.agent_id}"[:60]
        self._insert(Agent, id=row.agent_id, source=source, name=name, created_at=self.now)

    def _add_key(self, row: Row, user_id: str, daily_limit: Decimal | None) -> None:
        connection_id = new_id("con")
        limits = Limits(self.params.confirm, expires_at=row.expires_at, daily=daily_limit)
        self._insert(
            Connection,
            id=connection_id,
            credential=Credential.KEY,
            user_id=user_id,
            identity=row.owner,
            agent_id=row.agent_id,
            resource_id=self.params.resource_id,
            label=row.label,
            hint=row.hint,
            scope=row.scope,
            confirm=self.params.confirm,
            expires_at=row.expires_at,
            created_at=self.now,
        )
        self._insert(
            Token,
            digest=row.digest,
            kind=TokenKind.KEY,
            connection_id=connection_id,
            issued_at=self.now,
        )
        self._insert(ImportedKey, digest=row.digest)
        self._record(
            EventKind.CONNECTION_OPENED,
            user_id=user_id,
            agent_id=row.agent_id,
            connection_id=connection_id,
            **access_detail(row.scope, limits),
        )

    def _record(self, kind: EventKind, **fields: Any) -> None:
        self._insert(Event, **event_row(kind, Actor.OPERATOR, self.now, **fields))

    def _insert(self, model: type[Base], **values: object) -> None:
        self.new[model].append(values)
