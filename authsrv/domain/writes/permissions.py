"""What a connection may write: reading its scope and limits, and checking a write against them."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, NamedTuple

from pydantic import Field, InstanceOf
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from authsrv.core.db.engine import locking, take_locks
from authsrv.core.db.keyed_query import select_fields
from authsrv.core.secrets import digest
from authsrv.core.text import amount_text, utc
from authsrv.domain.agents.models import AgentLimits, Ownership
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.models import ITS_OWNERSHIP, Connection, Credential, Token
from authsrv.domain.connections.validation import PAUSED_BY_ITS_OWNER
from authsrv.domain.resources.models import Confirm, Resource, Scopes, is_paused
from authsrv.domain.writes.ledger import Spending, Tally, fits_at
from authsrv.domain.writes.models import WriteRow
from authsrv.domain.writes.replies import PAUSED_BY_OPERATOR, PAUSED_BY_OWNER, Explained, for_owner
from authsrv.domain.writes.write_request import WriteRequest
from authsrv.guard.protocol.decisions import Refused
from authsrv.guard.protocol.write_fields import dollars

_NEVER = datetime.max.replace(tzinfo=UTC)


class WritePermissions(NamedTuple):
    connection_id: Annotated[str, Connection.id]
    credential: Annotated[Credential, Connection.credential]
    user_id: Annotated[str, Connection.user_id]
    agent_id: Annotated[str, Connection.agent_id]
    resource_id: Annotated[str, Connection.resource_id]
    scope: Annotated[str, Connection.scope]
    resource_scopes: Annotated[Scopes, Resource.scopes]
    confirm: Annotated[Confirm, Connection.confirm]
    ask_above: Annotated[Decimal | None, Connection.ask_above]
    write_limit: Annotated[Decimal | None, Connection.write_limit]
    allowed_tools: Annotated[list[str] | None, Connection.allowed_tools]
    daily_limit: Annotated[Decimal | None, AgentLimits.amount]
    monthly_limit: Annotated[Decimal | None, AgentLimits.monthly_amount]
    notices: Annotated[dict[str, str] | None, AgentLimits.notices]
    paused_by_owner: Annotated[bool, PAUSED_BY_ITS_OWNER]
    paused_by_operator: Annotated[bool, is_paused(Connection.resource_id)]

    @property
    def agent_limits(self) -> Limits:
        return Limits(daily=self.daily_limit, monthly=self.monthly_limit)

    def is_small(self, amount: Decimal) -> bool:
        """Return whether the owner is asked only about larger amounts."""
        return self.ask_above is not None and amount <= self.ask_above


_ITS_AGENTS = (AgentLimits.agent_id == Connection.agent_id) & (
    AgentLimits.user_id == Connection.user_id
)
_ALL = (
    select_fields(WritePermissions)
    .join_from(Connection, Resource)
    .outerjoin(AgentLimits, _ITS_AGENTS)
)
_OF_TOKEN = select(Token.connection_id).where(Token.digest == bindparam("token")).scalar_subquery()
_PRESENTED = Connection.id == _OF_TOKEN, Connection.resource_id == bindparam("resource")
_PERMISSIONS = _ALL.where(*_PRESENTED)
# One statement takes both locks, in order: a condition runs before the row that it picks is locked.
_LOCKS = locking(Connection, *_PRESENTED, locking(Ownership, ITS_OWNERSHIP).exists())


def lock_permissions(db: Session, resource_id: str, token: str) -> WritePermissions | None:
    """Lock the ownership and the connection of a token, which may turn out not to be valid."""
    presented = {"resource": resource_id, "token": digest(token)}
    is_locked = take_locks(db, _LOCKS, **presented)
    row = db.connection().execute(_PERMISSIONS, presented).first() if is_locked else None
    return WritePermissions(*row) if row else None


@dataclass(frozen=True)
class Allowed:
    confirm: Confirm
    over_limit: bool = False
    small: bool = False  # the owner is asked only about larger amounts


class OverLimit(Explained):
    spending: InstanceOf[Spending] = Field(exclude=True)  # under the limit that refuses for longest
    amount: Decimal = Field(exclude=True)


def check_connection(permissions: WritePermissions, call: WriteRequest) -> Refused | None:
    """Refuse what a pause, the scope, the list of tools or the limit for one write forbids."""
    if permissions.paused_by_owner or permissions.paused_by_operator:
        return PAUSED_BY_OWNER if permissions.paused_by_owner else PAUSED_BY_OPERATOR
    scopes, granted = permissions.resource_scopes, permissions.scope
    if not (scopes.writes(granted) and scopes.covers(granted, call.scope or granted)):
        return beyond_access(scopes.label(granted))
    tool, amount, most = call.name, call.amount_usd, permissions.write_limit
    if permissions.allowed_tools is not None and tool not in permissions.allowed_tools:
        allowed = ", ".join(permissions.allowed_tools) or "none"
        message = f"The owner has not allowed {tool}. Allowed: {allowed}."
        reason = "It is not among the actions that you allow this connection."
    elif amount is not None and most is not None and amount > most:
        message = f"{dollars(amount)} is over the owner's limit of {dollars(most)} for one write."
        reason = f"It is over this connection's limit of {dollars(most)} at a time."
    else:
        return None
    return Explained(code="POLICY_BLOCKED", message=message, reason=reason)


def beyond_access(access: str) -> Refused:
    message = f"This connection's access is “{access}”."
    return Explained(code="INSUFFICIENT_SCOPE", message=message, reason=message)


def check_write(
    db: Session, permissions: WritePermissions, call: WriteRequest, tally: Tally, now: datetime
) -> Allowed | Refused:
    """Check all the limits. `tally` has what already counts against the agent's."""
    if refused := check_connection(permissions, call):
        return refused
    if (amount := call.amount_usd) is None:
        return Allowed(Confirm.SITE)
    if full := [one for one in tally.against(permissions.agent_limits) if amount > one.remaining]:
        if call.exit:  # an owner can always get out of a position
            return Allowed(Confirm.SITE, over_limit=True)
        waits = {one: fits_at(db, permissions, tally, one, amount, now) for one in full}
        return _over_limit(amount, waits)
    if permissions.daily_limit is None:
        return Allowed(Confirm.SITE)
    return Allowed(permissions.confirm, small=permissions.is_small(amount))


def _over_limit(amount: Decimal, waits: dict[Spending, datetime | None]) -> OverLimit:
    """Refuse a write. `waits` has each limit that it is over, and when it will fit in that one."""
    longest = max(reversed(waits), key=lambda one: waits[one] or _NEVER)
    retry_at = waits[longest]
    left = " and ".join(
        f"the {dollars(one.remaining)} left of this agent's {dollars(one.limit)}"
        f" for {one.period.span}"
        for one in waits
    )
    outlook = (
        f"It will fit by {utc(retry_at + timedelta(minutes=1))}."
        if retry_at
        else "It will fit only if the owner raises the limit."
    )
    return OverLimit(
        code=f"POLICY_{longest.period.field.upper()}",
        reason=f"It is more than the {dollars(longest.remaining)} that is left of the agent's"
        f" {longest.period.label}.",
        message=f"{dollars(amount)} is more than {left}. {outlook}",
        remaining_usd=amount_text(min(one.remaining for one in waits)),
        retry_at=retry_at,
        spending=longest,
        amount=amount,
    )


def forecast_refusal(
    db: Session, request: WriteRow, amount: Decimal | None, tally: Tally, now: datetime
) -> str | None:
    """Return, for the owner, why an open request would be refused now. This takes no lock."""
    is_exit = bool(request.exit or request.over_limit)
    call = WriteRequest.model_construct(tool=request.tool, amount_usd=amount, exit=is_exit)  # type: ignore[call-arg]
    row = db.execute(_ALL.where(Connection.id == request.connection_id)).first()
    checked = row and check_write(db, WritePermissions(*row), call, tally, now)
    return for_owner(checked) if isinstance(checked, Refused) else None
