"""One write: ask authsrv, then either ask the person or run the tool once and report."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated

import anyio
from pydantic import Field, TypeAdapter, ValidationError

from authsrv.guard import questions
from authsrv.guard.authsrv_client import AuthsrvClient
from authsrv.guard.callers import without_keys
from authsrv.guard.decisions import AlreadyRan, ConfirmationRequired, Refused, ReportedOutcome, Run
from authsrv.guard.messages import Json, McpRequest, as_object
from authsrv.guard.refusals import NOT_RUN_KEY, DeadCredential, InsufficientScope, NotRun, Refusal
from authsrv.guard.rules import IDEMPOTENCY_ARGUMENT, TOKEN_ARGUMENT, Write
from authsrv.guard.sealing import Sealer

log = logging.getLogger(__name__)

Forward = Callable[[Json], Awaitable[Json]]  # sends params on to the server, and gives its result

_LINE_LENGTH = 300
_AMOUNT: TypeAdapter[Decimal] = TypeAdapter(Annotated[Decimal, Field(ge=0, le=10**9)])


@dataclass(frozen=True)
class Attempt:
    """A call that its rule found to be a write."""

    request: McpRequest  # with the arguments that the tool will get
    sent: Json  # the arguments as they came, the guard's own included
    write: Write
    may_ask: bool
    id: str = field(default_factory=secrets.token_urlsafe)


@dataclass(frozen=True)
class Confirmation:
    authsrv: AuthsrvClient
    sealer: Sealer

    async def run(self, attempt: Attempt, forward: Forward) -> Json:
        request, asking, token = attempt.request, _describe(attempt), None
        params, connection_id = dict(request.params), request.caller.connection_id
        if (state := params.get("requestState")) is not None:
            if not (opened := self.sealer.unseal(f"state {connection_id}", state)):
                raise Refusal("CONFIRMATION_INVALID", "That requestState is not this connection's.")
            asking["continues"], params["requestState"] = opened
        else:
            answers = as_object(params.pop("inputResponses", None))  # the tool has asked nothing
            token = await self._token_in(answers, connection_id) or _text(attempt, TOKEN_ARGUMENT)
            asking["confirmation_token"] = token
            asking["idempotency_key"] = _text(attempt, IDEMPOTENCY_ARGUMENT)
        # Once authsrv is asked, the amount may be reserved. So finish even if the client hangs up.
        with anyio.CancelScope(shield=True):
            decision = await self.authsrv.decide(asking)
            if isinstance(decision, Run):
                return await self._run_once(decision.write_id, attempt, forward(params))
        if isinstance(decision, Refused | AlreadyRan):
            raise _refusal(decision, asking["scope"])
        assert isinstance(decision, ConfirmationRequired)
        question = questions.form_or_link(decision, request)
        if question is None or decision.confirmation_token == token:
            raise questions.confirmation_required(decision)
        # The question's key comes back with the answer, so it can carry the token.
        carried = [connection_id, decision.confirm, decision.write_id, decision.confirmation_token]
        asked = {self.sealer.seal("question", carried): question}
        return {"resultType": "input_required", "inputRequests": asked}

    async def _token_in(self, answers: Json, callers_connection: str) -> str | None:
        """Return the confirmation token, if one of these answers is to a question of ours."""
        for key, answer in answers.items():
            if carried := self.sealer.unseal("question", key):
                connection_id, mode, write_id, token = carried
                if connection_id != callers_connection:
                    raise Refusal("CONFIRMATION_INVALID", "That answer is another connection's.")
                # The answer to a link says only whether it was opened. authsrv knows the rest.
                if mode == "chat" and not questions.is_yes(answer):
                    await self.authsrv.report(write_id, "declined")
                    raise Refusal("CONFIRMATION_REJECTED", "The person said no. Nothing has run.")
                return str(token)
        return None

    async def _run_once(self, write_id: str, attempt: Attempt, tool: Awaitable[Json]) -> Json:
        outcome: ReportedOutcome | None = "failed"
        detail = None  # never the tool's result, which may hold what no history should
        try:
            result = await tool
            if result.get("resultType") == "input_required":
                if not attempt.may_ask:
                    raise input_not_allowed(attempt.request.params["name"])
                outcome = None  # the write goes on when the client answers
                purpose = f"state {attempt.request.caller.connection_id}"
                state = self.sealer.seal(purpose, [attempt.id, result.get("requestState")])
                return result | {"requestState": state}
            if as_object(result.get("_meta")).get(NOT_RUN_KEY):
                outcome = "not_run"
            elif not result.get("isError") and result.get("resultType", "complete") == "complete":
                outcome = "succeeded"
            return result
        except Refusal as refusal:
            outcome = "not_run" if isinstance(refusal, NotRun) else "failed"
            detail = _one_line(refusal.message) or None
            raise
        finally:
            if outcome:
                await self.authsrv.report(write_id, outcome, detail)


def input_not_allowed(tool: str) -> NotRun:
    log.error("The write %s asks the client for input. Give its rule may_ask, to allow that.", tool)
    return NotRun("INPUT_NOT_ALLOWED", "This tool asks for input, which its rule does not allow.")


def _describe(attempt: Attempt) -> Json:
    request, write = attempt.request, attempt.write
    try:
        usd = None if write.amount_usd is None else str(_AMOUNT.validate_python(write.amount_usd))
    except ValidationError:
        message = "The amount is negative, not a number, or too large."
        raise Refusal("INVALID_AMOUNT", message) from None
    return {
        "attempt_id": attempt.id,
        "token": request.caller.token,
        "tool": request.params["name"],
        "action": write.action,
        "scope": write.scope,
        "arguments": without_keys(request.params["arguments"]),
        "summary": _one_line(write.summary),
        "amount_usd": usd,
        "exit": write.exit,
    }


def _text(attempt: Attempt, name: str) -> str | None:
    if not isinstance(value := attempt.sent.get(name), str | None):
        raise Refusal("INVALID_ARGUMENTS", f"{name} must be a string.")
    return (value or "").strip() or None


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LINE_LENGTH else line[: _LINE_LENGTH - 1] + "…"


def _refusal(denial: Refused | AlreadyRan, scope: str) -> Refusal:
    if denial.code == "INVALID_TOKEN":
        return DeadCredential()
    if denial.code == "INSUFFICIENT_SCOPE":
        return InsufficientScope(scope)
    return Refusal(**questions.for_the_model(denial))
