"""The decisions that are sent to the MCP server, with messages written for the model to read."""

from datetime import datetime

from pydantic import Field

from authsrv.core.text import amount_text
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes.models import WriteRow
from authsrv.domain.writes.states import state_of
from authsrv.guard.protocol.decisions import (
    OUTCOME_IN_WORDS,
    AlreadyRan,
    ConfirmationRequired,
    EarlierWrite,
    Refused,
    how_to_confirm,
)

INVALID_TOKEN = Refused(code="INVALID_TOKEN", message="This connection has ended. Sign in again.")
WRONG_CONFIRMATION = Refused(
    code="CONFIRMATION_INVALID",
    message="That confirmation token is not for this call. Repeat the exact arguments that it was"
    " given for, or call without it to get a new one.",
)
WRONG_CONTINUATION = Refused(
    code="CONFIRMATION_INVALID",
    message="These answers are for another call, or its price has risen since. Nothing more ran.",
)
WRONG_ATTEMPT = Refused(
    code="ATTEMPT_INVALID", message="That attempt is void, or was for another call. Call again."
)
REJECTED = Refused(
    code="CONFIRMATION_REJECTED", message="The owner rejected this. Do not try it again."
)
PAUSED_BY_OWNER = Refused(
    code="WRITES_PAUSED",
    message="Trading is paused for this agent. Nothing ran. Reading still works. Do not try again"
    " until the owner says that they have resumed it.",
)
PAUSED_BY_OPERATOR = Refused(
    code="WRITES_PAUSED",
    message="The service has paused all writes, for everyone. Nothing ran. Reading still works,"
    " and there is no need to connect again. Tell the owner, and try again later.",
)
PAYEE_REMOVED = Refused(
    code="PAYEE_NOT_TRUSTED",
    message="The owner has stopped trusting this payee. Nothing more ran. A new call asks them.",
)
CANCELLED = Refused(
    code="CALL_CANCELLED", message="The client cancelled this call while it waited. Nothing ran."
)
REUSED_KEY = Refused(
    code="IDEMPOTENCY_KEY_REUSED", message="That idempotency key was used for another call."
)

_FOR_OWNER = {
    "AGENT_IDENTITY_MISMATCH": "It named another agent than the one that it is connected to.",
    "CHECK_FAILED": "The server could not check it.",
    "CREDENTIAL_NOT_ACCEPTED": "The server does not take this action from this kind of connection.",
    "INPUT_NOT_ALLOWED": "It needed more answers from you, which the server may not ask for.",
    "INPUT_UNAVAILABLE": "It needed more answers from you, which this app cannot ask for.",
    "INVALID_AMOUNT": "It had no usable amount.",
    "INVALID_ARGUMENTS": "The app left something out, or sent something that makes no sense.",
    "INVALID_PAYEE": "It named no usable payee.",
    "PAYEE_NOT_TRUSTED": "You had removed its payee.",
    "QUOTE_FAILED": "The server could not price it.",
    "TEMPORARILY_UNAVAILABLE": "The server could not be reached.",
    "UNKNOWN_ACTION": "The server has no such action.",
    "ATTEMPT_INVALID": "The server had already given up on this call.",
    "CONFIRMATION_INVALID": "The app sent a confirmation that was for something else.",
    "CONFIRMATION_REJECTED": "You had rejected it.",
    "IDEMPOTENCY_KEY_REUSED": "The app sent it under the name of an earlier, different call.",
    "WRITES_PAUSED": "Trading is paused.",
}


class Explained(Refused):
    """A refusal that has its own words for the owner."""

    reason: str = Field(exclude=True)


def for_owner(refused: Refused) -> str:
    """Return why a write was refused, in words for a person. Its message is meant for a model."""
    if isinstance(refused, Explained):
        return refused.reason
    return _FOR_OWNER.get(refused.code, refused.message)


def already_ran(write: WriteRow, now: datetime) -> AlreadyRan:
    state = state_of(write, now)
    message = f"Nothing more ran: the first call {OUTCOME_IN_WORDS[state]}."
    return AlreadyRan(message=message, write_id=write.id, outcome=state, detail=write.detail)


def confirmation_required(
    write: WriteRow, token: str, earlier: WriteRow | None, issuer: str, now: datetime
) -> ConfirmationRequired:
    url = f"{issuer}/approvals/{write.id}" if write.confirm is Confirm.SITE else None
    told = None
    if earlier:
        state = state_of(earlier, now)
        told = EarlierWrite(
            write_id=earlier.id, outcome=state, detail=earlier.detail, started_at=earlier.started_at
        )
    message = how_to_confirm(told, renewed=write.origin_id != write.id, on_site=bool(url))
    return ConfirmationRequired(
        message=f"{message} The approvalUrl is {url}" if url else message,
        write_id=write.id,
        summary=write.summary,
        amount_usd=amount_text(write.amount),
        confirmation_token=token,
        confirm=write.confirm,
        approval_url=url,
        expires_at=write.expires_at,
        earlier=told,
    )
