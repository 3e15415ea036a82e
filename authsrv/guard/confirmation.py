"""One write: ask authsrv, then ask the person, or run the tool once and report."""

import hashlib
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any

import anyio
from mcp.server.context import ServerRequestContext
from mcp.server.mcpserver import AESGCMRequestStateCodec, InvalidRequestState
from mcp_types import (
    ElicitRequest,
    ElicitRequestFormParams,
    ElicitRequestURLParams,
    InputRequiredResult,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import Field, TypeAdapter, ValidationError

from authsrv.guard.backchannel import Backchannel, Confirm, Earlier, Outcome, Run, Stop
from authsrv.guard.callers import Caller
from authsrv.guard.refusals import InsufficientScope, InvalidToken, NotRun, Refusal
from authsrv.guard.rules import IDEMPOTENCY_ARGUMENT, TOKEN_ARGUMENT, Write

log = logging.getLogger(__name__)

Params = dict[str, Any]

_LINE_LENGTH = 300
_AMOUNT: TypeAdapter[Decimal] = TypeAdapter(Annotated[Decimal, Field(ge=0, le=10**9)])
_ENDINGS = {"succeeded": "succeeded", "failed": "failed", "not_run": "changed nothing"}
# Some clients accept a form with no field without showing it.
_FORM = {
    "type": "object",
    "properties": {"confirm": {"type": "boolean", "title": "Yes, do this"}},
    "required": ["confirm"],
}


@dataclass(frozen=True)
class Attempt:
    """A call that its rule found to be a write."""

    caller: Caller
    tool: str
    arguments: Mapping[str, Any]  # as sent, less those that are the guard's
    write: Write
    scope: str
    confirmation_token: object
    idempotency_key: object
    may_ask: bool
    id: str = field(default_factory=secrets.token_urlsafe)


class Confirmation:
    def __init__(self, authsrv: Backchannel, secret: str) -> None:
        self._authsrv = authsrv
        # A question's key carries its token, sealed, and comes back with the answer. The SDK's
        # `requestState` would need a key of its own; every worker already shares this secret.
        self._codec = AESGCMRequestStateCodec([hashlib.sha256(secret.encode()).digest()])

    async def run(
        self,
        ctx: ServerRequestContext[Any, Any],
        attempt: Attempt,
        tool: Callable[[Params], Awaitable[Params]],
    ) -> Params | InputRequiredResult:
        params, token = dict(ctx.params or {}), None
        if (state := params.pop("requestState", None)) is not None:
            continues, tools_state = self._open_state(state, attempt.caller)
            params |= {"requestState": tools_state}
            request = _request(attempt) | {"continues": continues}
        else:
            params.pop("inputResponses", None)  # the tool has asked nothing yet
            token = await self._answered(ctx, attempt.caller)
            token = token or _text(attempt.confirmation_token, TOKEN_ARGUMENT)
            key = _text(attempt.idempotency_key, IDEMPOTENCY_ARGUMENT)
            request = _request(attempt) | {"confirmation_token": token, "idempotency_key": key}
        # Once authsrv is asked the amount may be reserved: see it through if the client hangs up.
        with anyio.CancelScope(shield=True):
            decision = await self._authsrv.decide(request)
            if isinstance(decision, Run):
                return await self._run_once(decision.write_id, attempt, lambda: tool(params))
        if isinstance(decision, Stop):
            raise _refusal(decision, attempt.scope)
        assert isinstance(decision, Confirm)
        question = _question(ctx, decision, attempt.caller)
        if question is None or decision.confirmation_token == token:
            raise _confirmation_required(decision)
        state = [attempt.caller.connection_id, decision.confirm, decision.write_id]
        key = self._codec.seal(json.dumps([*state, decision.confirmation_token]).encode())
        return InputRequiredResult(input_requests={key: ElicitRequest(params=question)})

    async def _answered(self, ctx: ServerRequestContext[Any, Any], who: Caller) -> str | None:
        """The token of a question of ours that this request answers."""
        answers = (ctx.params or {}).get("inputResponses")
        for key, answer in answers.items() if isinstance(answers, dict) else ():
            try:
                connection_id, way, write_id, token = json.loads(self._codec.unseal(key))
            except (InvalidRequestState, ValueError):
                continue
            if connection_id != who.connection_id:
                raise Refusal("CONFIRMATION_INVALID", "That answer is another connection's.")
            # The answer to a link says only whether it was opened: authsrv knows the rest.
            if way == "chat" and not _is_yes(answer):
                await self._authsrv.report(write_id, "declined")
                raise Refusal("CONFIRMATION_REJECTED", "The person said no. Nothing has run.")
            return str(token)
        return None

    def _open_state(self, state: object, who: Caller) -> tuple[str, str | None]:
        """Return the id of the attempt that asked the client for input, and the tool's state."""
        with suppress(InvalidRequestState, ValueError):
            connection_id, attempt_id, tools_state = json.loads(self._codec.unseal(str(state)))
            if connection_id == who.connection_id:
                return attempt_id, tools_state
        raise Refusal("CONFIRMATION_INVALID", "That requestState is not this connection's.")

    async def _run_once(
        self, write_id: str, attempt: Attempt, tool: Callable[[], Awaitable[Params]]
    ) -> Params:
        outcome: Outcome | None = "failed"
        detail = None  # never the tool's result, which may hold what no history should
        try:
            result = await tool()
            if result.get("resultType") == "input_required":
                if not attempt.may_ask:
                    raise input_not_allowed(attempt.tool)
                outcome = None  # the write goes on when the client answers
                state = [attempt.caller.connection_id, attempt.id, result.get("requestState")]
                return result | {"requestState": self._codec.seal(json.dumps(state).encode())}
            if not result.get("isError") and result.get("resultType", "complete") == "complete":
                outcome = "succeeded"
            return result
        except Refusal as refusal:
            outcome = "not_run" if isinstance(refusal, NotRun) else "failed"
            detail = _one_line(refusal.message) or None
            raise
        finally:
            if outcome:
                await self._authsrv.report(write_id, outcome, detail)


def input_not_allowed(tool: str) -> NotRun:
    log.error("The write %s asks the client for input. Give its rule may_ask, to allow that.", tool)
    return NotRun("INPUT_NOT_ALLOWED", "This tool asks for input, which its rule does not allow.")


def _request(attempt: Attempt) -> dict[str, Any]:
    return {
        "attempt_id": attempt.id,
        "token": attempt.caller.token,
        "tool": attempt.tool,
        "action": attempt.write.action,
        "scope": attempt.scope,
        "arguments": attempt.arguments,
        "summary": _one_line(attempt.write.summary),
        "amount_usd": _amount(attempt.write.amount_usd),
        "exit": attempt.write.exit,
    }


def _text(value: object, name: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise Refusal("INVALID_ARGUMENTS", f"{name} must be a string.")
    return (value or "").strip() or None


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LINE_LENGTH else line[: _LINE_LENGTH - 1] + "…"


def _amount(given: Decimal | int | str | None) -> str | None:
    try:
        return None if given is None else str(_AMOUNT.validate_python(given))
    except ValidationError:
        message = "The amount is negative, not a number, or too large."
        raise Refusal("INVALID_AMOUNT", message) from None


def _is_yes(answer: object) -> bool:
    match answer:
        case {"action": "accept", "content": {"confirm": True}}:
            return True
    return False


def _question(
    ctx: ServerRequestContext[Any, Any], pending: Confirm, who: Caller
) -> ElicitRequestFormParams | ElicitRequestURLParams | None:
    """The form or link, if this client can show it. Older protocols need a session for either."""
    capabilities = ctx.session.client_capabilities
    can = capabilities.elicitation if capabilities else None
    if can is None or ctx.protocol_version not in MODERN_PROTOCOL_VERSIONS:
        return None
    amount = f"${Decimal(pending.amount_usd):,.2f}" if pending.amount_usd else "unknown"
    message = f"{pending.summary}\nAgent: {who.agent_name}\nAmount: {amount}"
    if pending.earlier:
        message += f"\n{_about_earlier(pending.earlier)}"
    if pending.approval_url:
        link = ElicitRequestURLParams(message=message, url=pending.approval_url)
        return link if can.url is not None else None
    # A client that names no mode shows forms (MCP, "Elicitation").
    form = ElicitRequestFormParams(message=message, requested_schema=_FORM)
    return form if can.form is not None or can.url is None else None


def _about_earlier(earlier: Earlier) -> str:
    ended = _ENDINGS.get(earlier.outcome, "may have run: its outcome is not known yet")
    return f"An identical call was made in the last 10 minutes, and {ended}."


def _confirmation_required(pending: Confirm) -> Refusal:
    first = (
        "Give the person the approvalUrl, and wait until they say they have approved there."
        if pending.approval_url
        else "Show the person the summary and the amount, and wait until they agree."
    )
    earlier, lead = pending.earlier, "Nothing has run."
    if earlier:
        lead = f"{_about_earlier(earlier)} Nothing more has run. Go on only if it is wanted again."
    return Refusal(
        "CONFIRMATION_REQUIRED",
        f"{lead} {first} Then repeat this call with the same arguments and the {TOKEN_ARGUMENT}.",
        summary=pending.summary,
        amountUsd=pending.amount_usd,
        confirmationToken=pending.confirmation_token,
        approvalUrl=pending.approval_url,
        expiresAt=pending.expires_at,
        earlier=earlier and earlier.model_dump(by_alias=True, exclude_none=True),
    )


def _refusal(stop: Stop, scope: str) -> Refusal:
    if stop.code == "INVALID_TOKEN":
        return InvalidToken()
    if stop.code == "INSUFFICIENT_SCOPE":
        return InsufficientScope(scope)
    return Refusal(
        stop.code,
        stop.message,
        remainingUsd=stop.remaining_usd,
        retryAt=stop.retry_at,
        outcome=stop.outcome,
        detail=stop.detail,
    )
