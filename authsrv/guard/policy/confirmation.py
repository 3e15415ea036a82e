"""One write: ask authsrv, then either ask the person or run the tool once and report."""

import asyncio
import hashlib
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from authsrv.guard.policy import questions
from authsrv.guard.policy.arguments import (
    IDEMPOTENCY_ARGUMENT,
    as_approved,
    for_approval,
    token_argument,
)
from authsrv.guard.policy.authority import Authority
from authsrv.guard.policy.calls import Caller, Dispatch, Link, McpRequest
from authsrv.guard.policy.refusals import (
    BrokenOff,
    DeadCredential,
    Detached,
    InsufficientScope,
    NotRun,
    Refusal,
    RpcError,
    UpstreamFailed,
)
from authsrv.guard.policy.rules import AssumedSuccess, Outcome, Write
from authsrv.guard.protocol.decisions import AlreadyRan, ConfirmationRequired, Refused, Run
from authsrv.guard.protocol.exact_json import Json, as_object, encode, parse
from authsrv.guard.protocol.meaning import declared_keys, meaning_of
from authsrv.guard.protocol.sealing import Sealer
from authsrv.guard.protocol.write_fields import (
    IDEMPOTENCY_KEY_PATTERN,
    MAX_AMOUNT,
    MAX_LINE,
    parse_payees,
    shorten,
)

log = logging.getLogger(__name__)

ReadOutcome = Callable[[Json], Awaitable[Outcome | None]]  # None if it cannot be told

_AMOUNT: TypeAdapter[Decimal] = TypeAdapter(Annotated[Decimal, Field(ge=0, le=MAX_AMOUNT)])


class AwaitingApproval(Exception):
    """The call is to wait for the owner's answer to this request."""

    def __init__(self, pending: ConfirmationRequired, token_argument: str) -> None:
        self.pending, self.token_argument = pending, token_argument


@dataclass(frozen=True)
class JudgedWrite:
    """A write that the policy has let through."""

    write: Write
    sent: Json  # the arguments as they came, with the guard's own
    schema: Json
    filled: list[str]  # the arguments that the host adds
    keys: frozenset[str]  # those that hold the caller's key
    may_ask: bool
    read_outcome: ReadOutcome


@dataclass(frozen=True)
class Confirmation:
    authority: Authority
    sealer: Sealer

    async def run(
        self,
        request: McpRequest,
        judged: JudgedWrite,
        link: Link,
        awaited: ConfirmationRequired | None = None,
    ) -> Json:
        """`request` has the arguments that the tool will get.

        `awaited` is the request that this call has waited for, if it has.
        """
        who, params, token = request.caller, dict(request.params), None
        write, sent, argument = judged.write, judged.sent, token_argument(judged.schema)
        shown = for_approval(params["arguments"], judged.keys)
        dismissed = False  # then the person may not have seen the link, so the model must get it
        asking = {
            **summarize(who, params["name"], write),
            "attempt_id": secrets.token_urlsafe(),
            "scope": write.scope,
            "arguments": shown,
            "meaning": meaning_of(shown, judged.schema),
            "declared": declared_keys(shown, judged.schema),
            "filled": [name for name in judged.filled if name in shown],
            "exit": write.exit,
            **({"payee": write.payee} if write.payee else {}),
        }
        if (state := params.pop("requestState", None)) is not None:
            if not (opened := self.sealer.unseal(f"state {who.holder}", state)):
                raise Refusal("CONFIRMATION_INVALID", "That requestState is not this connection's.")
            asking["continues"], servers_state = opened
            params |= {} if servers_state is None else {"requestState": servers_state}
        else:
            answers = as_object(params.pop("inputResponses", None))  # the tool has asked nothing
            dismissed = any(as_object(each).get("action") == "cancel" for each in answers.values())
            presented = await self._token_in(answers, who) or _text(sent, argument)
            token = awaited.confirmation_token if awaited else presented
            asking["confirmation_token"] = token
            asking["idempotency_key"] = _idempotency_key(sent, params["arguments"])
        waiter = request.waiter if awaited else None
        if request.waiter and request.wait_seconds and not (awaited or dismissed):
            asking["can_wait"] = "always" if request.waiter.preference else "if_owner_knows"

        decision = await self.authority.decide(asking, waiter)
        if isinstance(decision, Run):
            if waiter and await waiter.has_left():  # while the write was being priced again
                await self.authority.withdraw(asking["attempt_id"], who.token)
                raise Detached
            if decision.arguments:  # the owner saw another spelling, and that is what runs
                approved = parse(decision.arguments.encode())
                params["arguments"] = as_approved(approved, params["arguments"], judged.keys)
            ids = decision.write_id, asking["attempt_id"]
            dispatch = Dispatch(request.method, params["name"], *ids, judged.may_ask)
            reply = link.forward(params, dispatch)
            return await self.settle(who, dispatch, link, reply, judged.read_outcome)
        if isinstance(decision, Refused | AlreadyRan):
            raise _refusal(decision, asking["scope"])
        question = questions.form_or_link(decision, request)
        if question is None or decision.confirmation_token == token:
            if decision.wait:
                raise AwaitingApproval(decision, argument)
            waits = request.wait_seconds > 0
            raise questions.confirmation_required(decision, token, argument, waits=waits)
        # The question's key comes back with the answer, so it can carry the token.
        carried = [who.holder, decision.confirm, decision.write_id, decision.confirmation_token]
        asked = {self.sealer.seal("question", carried): question}
        return {"resultType": "input_required", "inputRequests": asked}

    async def wait(self, request: McpRequest, awaiting: AwaitingApproval) -> None:
        """Return when the request has been answered or closed. If time runs out, tell the model."""
        assert request.waiter
        pending = awaiting.pending
        answer = self.authority.wait_for_answer(pending.write_id)
        message = f"Waiting for approval at {pending.approval_url}"
        if not await request.waiter.wait(answer, request.wait_seconds, message):
            raise questions.still_unanswered(pending, awaiting.token_argument)

    async def settle(
        self,
        who: Caller,
        write: Dispatch,
        link: Link,
        reply: Awaitable[Json],
        read_outcome: ReadOutcome,
    ) -> Json:
        """Wait for a write's result, and tell authsrv how the write ended, if that is known."""
        outcome = None
        try:
            result = await reply
            if result.get("resultType") != "input_required":
                if (outcome := await read_outcome(result)) is None:
                    await self.authority.report(write.write_id, "unknown")
                return result
            if not write.may_ask:
                raise input_not_allowed(write.tool)
            # The write goes on when the client answers, so there is no outcome yet.
            state = [write.attempt_id, result.get("requestState")]
            return result | {"requestState": self.sealer.seal(f"state {who.holder}", state)}
        except RpcError as error:
            outcome = Outcome("failed", error.error.get("message"))
            raise
        except BrokenOff:  # if the client can resume the stream, its result replaces this
            await self.authority.report(write.write_id, "unknown")
            raise
        except (UpstreamFailed, asyncio.CancelledError):  # the latter, if a stop cuts the call off
            if not link.reached:
                raise
            await self.authority.report(write.write_id, "unknown")
            raise outcome_unknown() from None  # a 503 would invite the client to send it again
        except Refusal as refusal:
            outcome = Outcome(
                "not_run" if isinstance(refusal, NotRun) else "failed", refusal.message
            )
            raise
        finally:
            if not link.reached:
                await self.authority.withdraw(write.attempt_id, who.token)
            elif outcome:
                told = _told_with(outcome, who)
                await self.authority.report(write.write_id, outcome.state, **told)

    async def _token_in(self, answers: Json, who: Caller) -> str | None:
        """Return the confirmation token, if one of these answers is to a question of ours."""
        for key, answer in answers.items():
            if not (carried := self.sealer.unseal("question", key)):
                continue
            holder, mode, write_id, token = carried
            if holder != who.holder:
                raise Refusal("CONFIRMATION_INVALID", "That answer is another connection's.")
            action, form = as_object(answer).get("action"), as_object(answer).get("content")
            # A link's token is no yes by itself: authsrv knows what the owner did on the site.
            if mode == "site" and action != "decline":
                return str(token)
            if action == "accept" and as_object(form).get("confirm") is True:
                return str(token)
            if action in ("accept", "decline"):
                await self.authority.report(write_id, "declined")
                message = "The person said no. Nothing has run. Do not try it again."
                raise Refusal("CONFIRMATION_REJECTED", message)
            raise Refusal(
                "CONFIRMATION_REQUIRED",
                "The person closed the form without answering. Nothing has run, and the request "
                "is still open. Repeat this call if they want to see the form again.",
            )
        return None


def _told_with(outcome: Outcome, who: Caller) -> Json:
    note = str(outcome.note or "")
    if who.token:  # an error may quote the call's arguments, with the caller's key among them
        note = note.replace(who.token, "[hidden]")
    told: Json = {"detail": clipped(note) or None}
    if outcome.amount_usd is not None:
        told["amount_usd"] = str(outcome.amount_usd)
    if isinstance(outcome, AssumedSuccess):
        told["assumed"] = True
    return told


def outcome_unknown() -> Refusal:
    return Refusal(
        "OUTCOME_UNKNOWN",
        "The server was sent this call and has not answered, so it may have run. Check its effect "
        "before trying again.",
    )


def input_not_allowed(tool: str) -> NotRun:
    log.error("The write %s asks the client for input. Give its rule may_ask, to allow that.", tool)
    return NotRun("INPUT_NOT_ALLOWED", "This tool asks for input, which its rule does not allow.")


def summarize(who: Caller, tool: str, write: Write) -> Json:
    """Return what authsrv is told of a write, whether it is asked for or was refused."""
    usd = None if write.amount_usd is None else str(parse_amount(write.amount_usd))
    described = {"action": write.action, "summary": clipped(write.summary), "amount_usd": usd}
    return {"token": who.token, "tool": tool, **described}


def parse_amount(given: object) -> Decimal:
    try:
        return _AMOUNT.validate_python(given)
    except ValidationError:
        message = "The amount is missing, negative, not a number, or too large."
        raise Refusal("INVALID_AMOUNT", message) from None


def payees_of(write: Write) -> Sequence[str]:
    try:
        return () if write.payee == () else parse_payees(write.payee)
    except ValueError as error:
        raise Refusal("INVALID_PAYEE", f"{error}. Nothing ran.") from None


def _idempotency_key(sent: Json, for_tool: Json) -> str | None:
    """Return the call's key. One of the tool's own may have a form that authsrv does not store."""
    if (own := for_tool.get(IDEMPOTENCY_ARGUMENT)) is None:
        return _text(sent, IDEMPOTENCY_ARGUMENT)
    if isinstance(own, str) and (not own or re.fullmatch(IDEMPOTENCY_KEY_PATTERN, own)):
        return own or None
    return hashlib.sha256(encode(own)).hexdigest()


def _text(sent: Json, name: str) -> str | None:
    if not isinstance(value := sent.get(name), str | None):
        raise Refusal("INVALID_ARGUMENTS", f"{name} must be a string.")
    return (value or "").strip() or None


def clipped(text: str) -> str:
    """Fit text into a field of authsrv's API, which removes unsafe characters itself."""
    line = " ".join(text.encode(errors="replace").decode().split())  # UTF-8 has no lone surrogates
    return shorten(line, MAX_LINE)


def _refusal(denial: Refused | AlreadyRan, scope: str) -> Refusal:
    if denial.code == "INVALID_TOKEN":
        return DeadCredential()
    if denial.code == "INSUFFICIENT_SCOPE":
        return InsufficientScope(scope)
    return Refusal(**questions.for_the_model(denial))
