"""The one rule for changing limits: none is loosened unless its old value was seen.

Every change is compared with what the person was shown. A field that they left as it was changes
nothing, and a field whose value has changed since is refused. Whoever was shown nothing, such as a
script or an import, can only set a limit or tighten it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.batches import among
from authsrv.core.db.engine import upsert
from authsrv.core.events import Actor, EventKind, ids_of, record
from authsrv.core.text import amount_text
from authsrv.domain.agents.models import PERIODS, AgentLimits, Ownership, Period
from authsrv.domain.connections.limit_fields import (
    PUBLIC_NAMES,
    InvalidLimits,
    LimitFields,
    Limits,
    differences,
    sentences,
)
from authsrv.domain.connections.models import WRITES_WITHOUT_APPROVAL, Connection, Credential, live
from authsrv.domain.resources.models import Confirm, Resource

NO_LIMITS = Limits()


class LimitsConflict(InvalidLimits):
    status = 409


@dataclass(frozen=True)
class MergedLimits:
    """The limits that result from a change."""

    before: Limits
    limits: Limits
    kept: list[str]  # left blank by someone who was not shown them, and so not lifted

    @property
    def loosened(self) -> bool:
        return any(_is_looser(name, self.limits, self.before) for name in PUBLIC_NAMES)

    @property
    def changed_periods(self) -> list[Period]:
        changed = differences(self.before, self.limits)
        return [period for period in PERIODS if period.name in changed]


def agent_limits(ownership: Ownership) -> Limits:
    return Limits(daily=ownership.daily_limit, monthly=ownership.monthly_limit)


def limits_of(connection: Connection, of_agent: Limits = NO_LIMITS) -> Limits:
    tools = connection.allowed_tools
    return replace(
        of_agent,
        confirm=connection.confirm,
        per_write=connection.write_limit,
        tools=None if tools is None else frozenset(tools),
        expires_at=connection.expires_at,
        ask_above=connection.ask_above,
    )


def stored_limits(db: Session, connection: Connection) -> Limits:
    """Return a connection's limits with its agent's. A bootstrap token has those of its keys."""
    stored = find_agent_limits(db, [connection.agent_id])
    limits = limits_of(connection, stored[connection.agent_id, connection.user_id])
    if connection.credential is Credential.BOOTSTRAP:
        return replace(limits, expires_at=connection.keys_expire_at)
    return limits


def find_agent_limits(db: Session, agent_ids: Collection[str]) -> dict[tuple[str, str], Limits]:
    """Return these agents' limits, by agent id and user id. Any other key gives no limits."""
    stored = select(
        AgentLimits.agent_id, AgentLimits.user_id, AgentLimits.amount, AgentLimits.monthly_amount
    )
    found = defaultdict(Limits)
    for agent_id, user_id, daily, monthly in among(db, stored, AgentLimits.agent_id, agent_ids):
        found[agent_id, user_id] = Limits(daily=daily, monthly=monthly)
    return found


def carried_limits(replaced: Connection, of_agent: Limits = NO_LIMITS) -> Limits:
    """Return the limits that a replacement inherits. Each grant chooses when it asks."""
    return limits_of(replaced, of_agent).always_asking()


def merge_limits(
    current: Limits, wanted: Limits, seen: LimitFields, resource: Resource | None
) -> MergedLimits:
    """Apply a change, or refuse it whole. `resource` only words the errors."""
    shown, accepted = current.updated(seen), {}
    kept: list[str] = []
    conflicts: list[str] = []
    for name in differences(wanted, current):
        value, was_shown = getattr(wanted, name), getattr(shown, name)
        if name not in seen and _is_looser(name, wanted, current):
            if value is None:
                kept.append(name)
            else:
                conflicts.append(name)
        elif was_shown == getattr(current, name):
            accepted[name] = value
        elif was_shown != value:  # someone else has changed it since
            conflicts.append(name)
    if conflicts:
        text = "{label} is now “{value}”. Nothing was saved: check it and send the form again."
        messages = zip(conflicts, sentences(text, conflicts, current, resource), strict=True)
        errors = {PUBLIC_NAMES[name]: message for name, message in messages}
        raise LimitsConflict(
            errors, cause=f"changed since shown, or looser and not shown: {conflicts}"
        )
    return MergedLimits(current, replace(current, **accepted), kept)


def no_looser_than(wanted: Limits, current: Limits) -> Limits:
    """Return `wanted`, with each of the agent's limits kept where it would be loosened."""
    kept = (period.name for period in PERIODS if _is_looser(period.name, wanted, current))
    return wanted.updated({name: getattr(current, name) for name in kept})


def limit_columns(limits: Limits) -> dict[str, object]:
    """Return limits as a connection stores them. Its agent's are stored apart."""
    return {
        "confirm": limits.confirm,
        "ask_above": limits.ask_above,
        "write_limit": limits.per_write,
        "allowed_tools": None if limits.tools is None else sorted(limits.tools),
        "expires_at": limits.expires_at,
    }


def apply_agent_limits(
    db: Session, ownership: Ownership, limits: Limits, now: datetime, but: str = ""
) -> None:
    """Store them. The daily one must stay while a connection, other than `but`, relies on it."""
    if limits.of_agent == agent_limits(ownership):
        return
    if limits.daily is None and ownership.daily_limit is not None:
        _check_nothing_needs_daily_limit(db, ownership, but, now)
    store_agent_limits(db, {(ownership.agent_id, ownership.user_id): limits})
    db.expire(ownership, [period.field for period in PERIODS])


def record_agent_limits(
    db: Session, ownership: Ownership, changed: Iterable[Period], actor: Actor, now: datetime
) -> None:
    about = ids_of(ownership) | agent_detail(agent_limits(ownership))
    for period in changed:
        record(db, EventKind.AGENT_LIMITED, actor, now, period=period.name, **about)


def check_limits(limits: Limits, now: datetime, credential: Credential = Credential.KEY) -> None:
    if limits.confirm is Confirm.NEVER and credential is Credential.APP:
        message = "Only a key can run writes unconfirmed. Choose another way to confirm."
        raise InvalidLimits({"confirm": message})
    if limits.expires_at and limits.expires_at <= now:
        raise InvalidLimits({"end_date": "The end date is in the past."})
    if limits.daily is None and limits.confirm is not Confirm.SITE:
        raise InvalidLimits({"daily_limit": "Set a daily limit, or confirm on this site."})
    if limits.daily is None and limits.ask_above:
        raise InvalidLimits({"daily_limit": "Set a daily limit, or be asked about every amount."})


def agent_detail(limits: Limits) -> dict[str, Any]:
    """Return an agent's limits as events record them."""
    return {f"{each.field}_usd": amount_text(getattr(limits, each.name)) for each in PERIODS}


def access_detail(scope: str, limits: Limits) -> dict[str, Any]:
    """Return a scope and limits as events record them."""
    return {
        "scope": scope,
        "confirm": limits.confirm,
        "ask_above_usd": amount_text(limits.ask_above),
        "write_limit_usd": amount_text(limits.per_write),
        **agent_detail(limits),
        "allowed_tools": None if limits.tools is None else sorted(limits.tools),
        "expires_at": limits.expires_at and limits.expires_at.isoformat(),
    }


def store_agent_limits(db: Session, limits: Mapping[tuple[str, str], Limits]) -> None:
    """Store limits, keyed by agent id and user id. The caller has locked those ownerships."""
    rows = [
        {"agent_id": agent, "user_id": user, "amount": its.daily, "monthly_amount": its.monthly}
        for (agent, user), its in limits.items()
    ]
    insert = upsert(db, AgentLimits)
    store = insert.on_conflict_do_update(
        index_elements=[AgentLimits.agent_id, AgentLimits.user_id],
        set_={"amount": insert.excluded.amount, "monthly_amount": insert.excluded.monthly_amount},
    )
    db.connection().execute(store, rows)


def _is_looser(name: str, new: Limits, old: Limits) -> bool:
    if name == "confirm":
        return list(Confirm).index(new.confirm) > list(Confirm).index(old.confirm)
    if name == "ask_above":
        return (new.ask_above or 0) > (old.ask_above or 0)
    value, was = getattr(new, name), getattr(old, name)
    return was is not None and (value is None or not value <= was)  # for tools, "is a subset of"


def _check_nothing_needs_daily_limit(
    db: Session, ownership: Ownership, but: str, now: datetime
) -> None:
    other = db.scalar(
        select(Connection.label).where(
            Connection.agent_id == ownership.agent_id,
            Connection.user_id == ownership.user_id,
            Connection.id != but,
            WRITES_WITHOUT_APPROVAL,
            Connection.credential != Credential.BOOTSTRAP,
            live(now),
        )
    )
    if other is not None:
        message = f"“{other}” acts without approval here, so this agent needs a daily limit."
        raise InvalidLimits({"daily_limit": message})
