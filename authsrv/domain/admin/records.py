"""Connections, users, agents and writes, as the admin API shows them."""

from datetime import datetime
from typing import Literal

from authsrv.core.bodies import Body
from authsrv.core.money import amount_text
from authsrv.domain.accounts.models import User
from authsrv.domain.agents.models import Ownership, OwnershipStatus, SourceKind
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.models import Connection, Credential, EndReason
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes.models import Write, WriteState
from authsrv.domain.writes.states import state_of

Status = Literal["live", "ended"]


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
    ask_above: str | None
    write_limit: str | None
    daily_limit: str | None
    """The agent's, shared by all its connections."""
    tools: list[str] | None
    created_at: datetime
    last_used_at: datetime | None
    expires_at: datetime | None
    status: Status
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
    daily_limit: str | None
    paused_at: datetime | None
    archived_at: datetime | None


class WriteRecord(Body):
    id: str
    state: WriteState
    connection_id: str
    user_id: str
    agent_id: str
    tool: str
    summary: str
    arguments: str
    """As JSON text, so that no number loses digits."""
    amount_usd: str | None
    confirm: Confirm
    created_at: datetime
    approved_at: datetime | None
    started_at: datetime | None
    note: str | None
    """What the server said with the outcome."""


def connection_record(one: Connection, limits: Limits, now: datetime) -> ConnectionRecord:
    ended_at, reason = one.closed_at, one.closed_because
    if one.expires_at and one.expires_at <= (ended_at or now):  # pruning records this only later
        ended_at, reason = one.expires_at, EndReason.EXPIRED
    return ConnectionRecord(
        id=one.id,
        credential=one.credential,
        label=one.label,
        site=one.site,
        client_id=one.client_id,
        ends_with=one.hint,
        user_id=one.user_id,
        identity=one.identity,
        agent_id=one.agent_id,
        agent_name=one.agent.name if one.agent_name is None else one.agent_name,
        resource=one.resource.url,
        scope=one.scope,
        confirm=limits.confirm,
        ask_above=amount_text(limits.ask_above),
        write_limit=amount_text(limits.per_write),
        daily_limit=amount_text(limits.daily),
        tools=one.allowed_tools,
        created_at=one.created_at,
        last_used_at=one.last_used_at,
        expires_at=one.expires_at,
        status="ended" if ended_at else "live",
        ended_at=ended_at,
        end_reason=reason,
    )


def user_record(user: User, identities: list[str]) -> UserRecord:
    return UserRecord(
        id=user.id, identities=identities, created_at=user.created_at, disabled_at=user.disabled_at
    )


def agent_record(one: Ownership) -> AgentRecord:
    return AgentRecord(
        id=one.agent_id,
        name=one.agent.name,
        source=one.agent.source,
        user_id=one.user_id,
        standing=one.standing,
        daily_limit=amount_text(one.daily_limit),
        paused_at=one.paused_at,
        archived_at=one.agent.archived_at,
    )


def write_record(write: Write, now: datetime) -> WriteRecord:
    return WriteRecord(
        id=write.id,
        state=state_of(write, now),
        connection_id=write.connection_id,
        user_id=write.user_id,
        agent_id=write.agent_id,
        tool=write.tool,
        summary=write.summary,
        arguments=write.arguments,
        amount_usd=amount_text(write.amount),
        confirm=write.confirm,
        created_at=write.created_at,
        approved_at=write.approved_at,
        started_at=write.started_at,
        note=write.detail,
    )
