"""Checking one write against its connection's scope and the owner's limits."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import ROUND_DOWN, Decimal

from sqlalchemy.orm import Session

from authsrv.core.money import amount_text, dollars
from authsrv.domain.agents.models import Ownership
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes.ledger import freed_by, spent_today
from authsrv.domain.writes.models import WriteRow
from authsrv.domain.writes.permissions import WritePermissions, read_permissions
from authsrv.domain.writes.replies import PAUSED_BY_OPERATOR, PAUSED_BY_OWNER, Explained, for_owner
from authsrv.domain.writes.write_request import WriteRequest
from authsrv.guard.decisions import Refused


@dataclass(frozen=True)
class Allowed:
    confirm: Confirm
    over_limit: bool = False
    small: bool = False  # the owner is asked only about larger amounts


def check_connection(permissions: WritePermissions, call: WriteRequest) -> Refused | None:
    """Refuse what a pause, the scope, the list of tools or the limit for one write forbids."""
    if permissions.paused_by_owner or permissions.paused_by_operator:
        return PAUSED_BY_OWNER if permissions.paused_by_owner else PAUSED_BY_OPERATOR
    scopes, granted = permissions.resource_scopes, permissions.scope
    if not (scopes.writes(granted) and scopes.covers(granted, call.scope or granted)):
        return beyond_access(scopes.label(granted))
    tool, amount, most = call.action or call.tool, call.amount_usd, permissions.write_limit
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


def check_limits(
    db: Session, permissions: WritePermissions, call: WriteRequest, spent: Decimal, now: datetime
) -> Allowed | Refused:
    """`spent` is what counts against the agent's daily limit."""
    if refused := check_connection(permissions, call):
        return refused
    amount, limit = call.amount_usd, permissions.daily_limit
    if amount is None or limit is None:
        return Allowed(Confirm.SITE)
    remaining = max(limit - spent, Decimal(0))
    if amount <= remaining:
        small = permissions.ask_above is not None and amount <= permissions.ask_above
        return Allowed(permissions.confirm, small=small)
    if call.exit:  # an owner can always get out of a position
        return Allowed(Confirm.SITE, over_limit=True)
    retry_at = freed_by(db, permissions, spent + amount - limit, now) if amount <= limit else None
    outlook = (
        f"It will fit by {retry_at + timedelta(minutes=1):%Y-%m-%d %H:%M} UTC."
        if retry_at
        else "It will fit only if the owner raises the limit."
    )
    return Explained(
        code="POLICY_DAILY_LIMIT",
        reason=_over_daily_limit(remaining),
        message=f"{dollars(amount)} is more than the {dollars(remaining)} left of this agent's"
        f" {dollars(limit)} for 24 hours. {outlook}",
        remaining_usd=amount_text(remaining),
        retry_at=retry_at,
    )


def left_today(db: Session, ownership: Ownership, now: datetime) -> Decimal | None:
    limit = ownership.daily_limit
    return None if limit is None else max(limit - spent_today(db, ownership, now), Decimal(0))


def forecast_refusal(db: Session, request: WriteRow, left: Decimal | None) -> str | None:
    """Return, for the owner, why an open request would be refused now. This takes no lock."""
    amount = request.amount
    call = WriteRequest.model_construct(tool=request.tool, amount_usd=amount)  # type: ignore[call-arg]
    permissions = read_permissions(db, request.connection_id)
    if permissions and (refused := check_connection(permissions, call)):
        return for_owner(refused)
    if amount is None or left is None or amount <= left or request.exit or request.over_limit:
        return None
    return _over_daily_limit(left)


def _over_daily_limit(left: Decimal) -> str:
    cents = left.quantize(Decimal("0.01"), ROUND_DOWN)  # never more than is really left
    return f"It is more than the {dollars(cents)} that is left of the agent's daily limit."
