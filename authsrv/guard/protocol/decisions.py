"""What authsrv answers and the guard reads: above all, the four decisions on a write."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

Outcome = Literal["running", "unknown", "succeeded", "failed", "not_run"]
ReportedOutcome = Literal["succeeded", "failed", "not_run", "unknown", "declined"]

WAIT_SECONDS = 45  # the longest wait for the owner; the TypeScript SDK gives up after 60
TIMEOUT_SECONDS = 10  # the longest that the guard waits for one of authsrv's answers
# How long a request waits for an answer, an approval for its call, and a write for its outcome.
MINUTES = 10

OUTCOME_IN_WORDS: dict[str, str] = {
    "running": "has started and not reported back; check its effect before trying anew",
    "unknown": "started, and its outcome is unknown; check its effect before trying anew",
    "succeeded": "ran, and no error was reported",
    "failed": "failed, perhaps after part of it ran",
    "not_run": "changed nothing",
}


class _Message(BaseModel, use_attribute_docstrings=True):
    pass


class Run(_Message):
    """The amount is reserved. Run the tool once, then report its outcome."""

    status: Literal["run"] = "run"
    write_id: str
    arguments: str | None = None
    """Given if a call with a `meaning` was first spelled another way. Run these, as JSON text."""


class EarlierWrite(_Message):
    write_id: str
    outcome: Outcome
    detail: str | None = None
    started_at: datetime

    @property
    def in_words(self) -> str:
        return f"An identical call in the last {MINUTES} minutes {OUTCOME_IN_WORDS[self.outcome]}."


class ConfirmationRequired(_Message):
    status: Literal["confirm"] = "confirm"
    code: Literal["CONFIRMATION_REQUIRED"] = "CONFIRMATION_REQUIRED"
    message: str
    write_id: str
    summary: str
    amount_usd: str | None = None
    confirmation_token: str
    confirm: Literal["site", "chat"]
    approval_url: str | None = None
    expires_at: datetime
    earlier: EarlierWrite | None = None
    """An identical call that started in the last 10 minutes. Its reply may have been lost."""
    wait: bool | None = None
    """Given if the call said `can_wait`: whether it should now wait for the owner's answer."""


class Refused(_Message):
    status: Literal["refused"] = "refused"
    code: str
    message: str
    remaining_usd: str | None = None
    retry_at: datetime | None = None


class AlreadyRan(_Message):
    status: Literal["repeat"] = "repeat"
    code: Literal["ALREADY_RAN"] = "ALREADY_RAN"
    message: str
    write_id: str
    outcome: Outcome
    detail: str | None = None


Decision = Run | ConfirmationRequired | Refused | AlreadyRan


class RunningWrites(_Message):
    tools: list[str]
    """The name of each one's tool, or of its action."""


class Error(_Message):
    error: str
    error_description: str = ""  # a proxy in between may give none


def how_to_confirm(
    earlier: EarlierWrite | None,
    *,
    renewed: bool,
    on_site: bool,
    waits: bool = False,
    argument: str = "confirmationToken",
) -> str:
    """Tell the model what to do next. With `waits`, its next call would wait for the answer."""
    lead = "Nothing has run."
    step = "Show the person the summary and the amount, and wait until they agree."
    if earlier:
        lead = f"{earlier.in_words} Nothing more has run. Go on only if it is wanted again."
    if renewed:
        lead += " The earlier request has expired or no longer covers this call. This one is new."
    then = f"Then repeat this call with the same arguments and the {argument}."
    if on_site and waits:
        step = "Show the person the approvalUrl."
        then += " Do that at once, without waiting for their reply: the call waits for their"
        then += " decision, and returns the result."
    elif on_site:
        step = "Give the person the approvalUrl, and wait until they say they have approved there."
    return f"{lead} {step} {then}"
