"""Connections, users, agents and writes, as commands, the admin API and exports show them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.db.batches import among
from authsrv.core.events import Actor, Event, EventKind
from authsrv.core.text import amount_text
from authsrv.domain.accounts.models import Identity, User
from authsrv.domain.agents.models import Ownership, OwnershipStatus, SourceKind
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.limits import find_agent_limits
from authsrv.domain.connections.models import Connection, Credential, EndReason
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.states import state_of

ConnectionStatus = Literal["live", "ended"]


def _as_text(amount: object) -> object:
    return amount_text(amount) if isinstance(amount, Decimal) else amount


Dollars = Annotated[str, BeforeValidator(_as_text)]


class ConnectionRecord(Body):
    id: str
    credential: Credential
    label: str
    """The key's label, or the name that the app gave itself. Escape it in a page."""
    site: str | None
    """An app's verified domain, or else the host of its redirect."""
    client_id: str | None
    ends_with: str | None
    user_id: str
    identity: str
    agent_id: str
    agent_name: str
    resource: str
    scope: str
    confirm: Confirm
    ask_above: Dollars | None
    write_limit: Dollars | None
    daily_limit: Dollars | None
    """The agent's, shared by all its connections."""
    monthly_limit: Dollars | None
    """The agent's too, for any 30 days."""
    tools: list[str] | None
    created_at: datetime
    last_used_at: datetime | None
    expires_at: datetime | None
    status: ConnectionStatus
    ended_at: datetime | None
    end_reason: EndReason | None


class UserRecord(Body):
    id: str
    identities: list[str]
    created_at: datetime
    disabled_at: datetime | None


class AgentRecord(Body):
    id: str
    name: str
    source: SourceKind
    user_id: str
    standing: OwnershipStatus
    """What its source last said of this owner. Anything but `owner` pauses access."""
    daily_limit: Dollars | None
    monthly_limit: Dollars | None
    paused_at: datetime | None
    archived_at: datetime | None


class PayeeRecord(Body):
    id: str
    payee: str
    name: str | None
    """The owner's name for it."""
    user_id: str
    agent_id: str
    resource: str
    created_at: datetime


class WriteRecord(Body):
    id: str
    state: WriteState
    connection_id: str
    user_id: str
    agent_id: str
    tool: str
    summary: str
    payees: list[str] | None
    arguments: str
    """As JSON text, so that no number loses digits."""
    amount_usd: Dollars | None
    """The real amount if that is known, or else the one that was asked for."""
    counted_usd: Dollars
    """What it adds to the agent's spending, as of `started_at`."""
    confirm: Confirm
    created_at: datetime
    approved_at: datetime | None
    approved_by: str | None
    """The identity that approved it on the site."""
    started_at: datetime | None
    note: str | None
    """What the server said with the outcome, or the note of its settlement."""
    assumed: bool
    """It `succeeded` only in that the server answered without an error."""
    settled_by: Actor | None


class Ended(Body):
    ended: int
    """How many connections this ended."""


def describe_connections(
    db: Session, connections: Sequence[Connection], now: datetime
) -> list[ConnectionRecord]:
    of_agents = find_agent_limits(db, {one.agent_id for one in connections})
    return [_connection_record(c, of_agents[c.agent_id, c.user_id], now) for c in connections]


def _connection_record(one: Connection, of_agent: Limits, now: datetime) -> ConnectionRecord:
    ended_at, reason = one.ending(now) or (None, None)
    return ConnectionRecord.from_row(
        one,
        ends_with=one.hint,
        agent_name=one.agent.name if one.agent_name is None else one.agent_name,
        resource=one.resource.url,
        daily_limit=of_agent.daily,
        monthly_limit=of_agent.monthly,
        tools=one.allowed_tools,
        status="ended" if ended_at else "live",
        ended_at=ended_at,
        end_reason=reason,
    )


def describe_users(db: Session, users: Sequence[User]) -> list[UserRecord]:
    names = defaultdict(list)
    linked = select(Identity.user_id, Identity.name).order_by(Identity.created_at, Identity.name)
    for user_id, name in among(db, linked, Identity.user_id, [user.id for user in users]):
        names[user_id].append(name)
    return [UserRecord.from_row(user, identities=names[user.id]) for user in users]


def agent_record(one: Ownership) -> AgentRecord:
    return AgentRecord.from_row(
        one,
        id=one.agent_id,
        standing=one.status,
        name=one.agent.name,
        source=one.agent.source,
        archived_at=one.agent.archived_at,
    )


def describe_writes(db: Session, writes: Sequence[WriteRow], now: datetime) -> list[WriteRecord]:
    approvals = select(Event.step_of, Event.detail).where(Event.kind == EventKind.WRITE_APPROVED)
    found = among(db, approvals, Event.step_of, [one.id for one in writes if one.approved_at])
    approvers = {write_id: detail.get("identity") for write_id, detail in found}
    return [
        WriteRecord.from_row(
            write,
            state=state_of(write, now),
            amount_usd=write.amount,
            counted_usd=write.counted,
            approved_by=approvers.get(write.id),
            note=write.detail,
            assumed=bool(write.assumed),
        )
        for write in writes
    ]
