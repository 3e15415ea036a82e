"""What a host asks of authsrv, and how it makes sure that authsrv hears how each write ended."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, Field, RootModel, ValidationError

from authsrv.guard.policy.calls import Caller, Waiter
from authsrv.guard.policy.functions import call_operator
from authsrv.guard.policy.refusals import CannotCheck, RateLimited, Refusal
from authsrv.guard.policy.rules import Callback
from authsrv.guard.protocol.decisions import (
    TIMEOUT_SECONDS,
    Decision,
    ReportedOutcome,
    Run,
    RunningWrites,
)
from authsrv.guard.protocol.exact_json import Json

log = logging.getLogger(__name__)
T = TypeVar("T", bound=BaseModel)

_ASK_PAUSES = (0.1, 0.4)  # seconds before each repeat of a request for a decision
_REPORT_SECONDS = 1  # how long a report may hold up the tool's reply
_Decision = RootModel[Annotated[Decision, Field(discriminator="status")]]


class Authority(ABC):
    """The Python guard reaches authsrv over HTTP, and the gateway calls it directly."""

    def __init__(self, verify: Callback[Caller | None] | None = None) -> None:
        self._verify = verify
        self._reports: set[asyncio.Task[None]] = set()
        self._withdrawn: dict[str, str] = {}  # attempt id to token, until authsrv has been told

    @abstractmethod
    async def authenticate(self, token: str) -> Caller | None:
        """Return the token's caller, or None if the token is no good."""

    @abstractmethod
    async def call(self, operation: str, body: Json) -> Any:
        """Do an operation of /api/v1, by its path. Raise `CannotCheck` if no answer is clear."""

    @abstractmethod
    async def wait_for_answer(self, write_id: str) -> None:
        """Return once the request is no longer pending. The caller sets the time limit."""

    async def aclose(self) -> None:
        """Wait a little for the reports that authsrv has not stored yet."""
        if self._reports:
            await asyncio.wait(self._reports, timeout=TIMEOUT_SECONDS)
        for report in self._reports:
            log.error("Stopping before authsrv has stored %s.", report.get_name())
            report.cancel()

    async def ask_verifier(self, token: str) -> Caller | None:
        """Ask the operator's function about a token that authsrv does not accept."""
        try:
            who = await call_operator(self._verify, token) if self._verify else None
            return replace(who, credential="custom", token=token) if who else None
        except Exception:  # a failure of the operator's code does not mean that the token is bad
            log.exception("The verifier of custom credentials failed.")
            raise CannotCheck from None

    async def decide(self, write: Json, waiter: Waiter | None = None) -> Decision:
        """Ask whether a write may run. If no clear answer comes, withdraw the attempt.

        Give `waiter` if the call has waited for the owner.
        """
        # Until authsrv knows that an attempt was withdrawn, it would tell a retry ALREADY_RAN.
        for attempt_id, token in list(self._withdrawn.items()):
            if token == write["token"]:
                await self.call("writes/undispatched", {"attempt_id": attempt_id})
                self._withdrawn.pop(attempt_id, None)
        pauses, deadline = list(_ASK_PAUSES), time.monotonic() + TIMEOUT_SECONDS
        decision, maybe_reserved = None, False
        try:
            while True:
                asking = write | {"waited": waiter.describe()} if waiter else write
                try:
                    decision = understand(_Decision, await self.call("writes", asking)).root
                    return decision
                except (CannotCheck, asyncio.CancelledError) as error:
                    maybe_reserved = True
                    if not (isinstance(error, Refusal) and pauses and time.monotonic() < deadline):
                        raise
                await asyncio.sleep(pauses.pop(0))
        finally:
            if maybe_reserved and not isinstance(decision, Run):
                self._withdraw(write["attempt_id"], write["token"])

    async def running_writes(self, token: str) -> list[str]:
        """Return the tools and actions of the writes that this caller has running, on any node."""
        return understand(RunningWrites, await self.call("writes/running", {"token": token})).tools

    async def withdraw(self, attempt_id: str, token: str) -> None:
        """Say that the tool was never dispatched, which releases the amount and the approval."""
        await asyncio.wait([self._withdraw(attempt_id, token)], timeout=_REPORT_SECONDS)

    async def tell(self, operation: str, body: Json, label: str) -> None:
        """Report until authsrv has stored it, but wait only a moment. `label` is for the log."""
        await asyncio.wait([self._in_background(operation, body, label)], timeout=_REPORT_SECONDS)

    async def report(self, write_id: str, outcome: ReportedOutcome, **more: object) -> None:
        operation = f"writes/{quote(write_id, safe='')}/outcome"
        await self.tell(operation, {"outcome": outcome, **more}, outcome)

    def _withdraw(self, attempt_id: str, token: str) -> asyncio.Task[None]:
        self._withdrawn[attempt_id] = token
        report = self._in_background("writes/undispatched", {"attempt_id": attempt_id}, attempt_id)
        report.add_done_callback(lambda _: self._withdrawn.pop(attempt_id, None))
        return report

    def _in_background(self, operation: str, body: Json, label: str) -> asyncio.Task[None]:
        sending = self.until_stored(operation, body)
        self._reports.add(report := asyncio.create_task(sending, name=f"{operation}: {label}"))
        report.add_done_callback(self._reports.discard)
        return report

    async def until_stored(self, operation: str, body: Json) -> None:
        pause = 0.1
        while True:
            try:
                await self.call(operation, body)
                return
            except (CannotCheck, RateLimited):
                await asyncio.sleep(pause)
                pause = min(pause * 2, TIMEOUT_SECONDS)
            except Refusal as refusal:
                log.error("authsrv refused %s: %s", operation, refusal.message)
                return


def caller_from(claims: Json, token: str) -> Caller:
    """Return the caller that an active token's introspection describes."""
    return Caller(
        credential=claims["credential"],
        agent_id=claims["agent_id"],
        agent_name=claims["agent_name"],
        scopes=tuple(claims["scope"].split()),
        user_id=claims["sub"],
        identity=claims.get("identity") or "",
        connection_id=claims["connection_id"],
        client_id=claims.get("client_id") or "",
        token=token,
    )


def understand(shape: type[T], reply: object) -> T:
    try:
        return shape.model_validate(reply)
    except ValidationError as error:
        # Log only where the reply is wrong, because it may hold a secret.
        log.error("authsrv's reply was not understood, at %s.", error.errors()[0]["loc"])
        raise CannotCheck from None


def refusal_for(status: int, code: str, message: str, retry_after: int) -> Refusal:
    """Turn an error of authsrv's API into what the client or the model is told."""
    if status == 429:
        return RateLimited(message, retry_after)
    return Refusal(code.upper(), message) if 400 <= status < 500 else CannotCheck()
