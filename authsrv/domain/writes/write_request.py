"""What an MCP server sends before a write. `authsrv.guard.protocol.decisions` has the replies."""

import json
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from authsrv.core.bodies import Body
from authsrv.core.secrets import digest
from authsrv.core.text import countable, one_line
from authsrv.guard.protocol.decisions import ReportedOutcome
from authsrv.guard.protocol.exact_json import encode
from authsrv.guard.protocol.meaning import meaning_of
from authsrv.guard.protocol.write_fields import (
    IDEMPOTENCY_KEY_PATTERN,
    MAX_AMOUNT,
    MAX_LINE,
    key_of,
    parse_payees,
)


def _finite(arguments: dict[str, Any]) -> dict[str, Any]:
    json.dumps(arguments, allow_nan=False, default=str)
    return arguments


def check_name(text: str) -> str:
    """MCP only advises how to name a tool, so take any name that a page can show as it is."""
    if not (0 < len(text) <= 128 and text.isprintable() and text == text.strip()):
        raise ValueError("a name is up to 128 printable characters, with no space at either end")
    return text


def _not_blank(text: str) -> str:
    if not text:
        raise ValueError("the owner needs something to read")
    return text


Name = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(check_name)]
Line = Annotated[str, Field(min_length=1, max_length=MAX_LINE), AfterValidator(one_line)]
Amount = Annotated[Decimal, Field(ge=0, le=MAX_AMOUNT), AfterValidator(countable)]
Payees = Annotated[list[str], BeforeValidator(parse_payees, json_schema_input_type=str | list[str])]
AttemptId = Annotated[str, Field(pattern=r"^[!-~]{16,128}$")]


class Holder(Body):
    token: str = Field(repr=False)
    """The credential that the MCP server got this request with."""


class CancelledCall(Holder):
    call_id: Name
    """The server's name for the call, such as a digest of its session and JSON-RPC id."""


class Waited(Body):
    call_id: Name
    seconds: float = Field(ge=0, le=3600)
    """How long ago the server received the call."""


class NamedWrite(Holder):
    tool: Name
    action: Name | None = None
    """For a tool that dispatches on a name. Limits then go by this."""

    @property
    def name(self) -> str:
        return self.action or self.tool


class WriteRequest(NamedWrite):
    scope: Name | None = None
    """The scope that the call needs. By default, any that writes."""
    arguments: Annotated[dict[str, Any], AfterValidator(_finite)]
    meaning: Name | None = None
    """The same for all spellings of one call, such as a digest. Send it only if you will run the
    `arguments` that come with a `run`. Without it, only the exact arguments use an approval."""
    declared: list[list[str | None]] = Field([])
    """The paths of the keys that the tool's schema names, which the page may show as labels. A
    path passes through lists, and has null for a key that is data."""
    filled: list[str] = Field([])
    """The arguments that you added, and the app did not send."""
    summary: Annotated[Line, AfterValidator(_not_blank)]
    amount_usd: Amount | None
    """From the server's own pricing. Null is "unknown", and always needs approval on the site."""
    payee: Payees = Field([])
    """Who gets the money, with whatever else decides that, such as a network. A list names several.
    One that the owner has not trusted needs approval on the site. Null is refused, as missing."""
    exit: bool = False
    """It closes a position: over an agent's limit it goes to approval, and is not refused."""
    confirmation_token: str | None = None
    idempotency_key: Annotated[str, Field(pattern=IDEMPOTENCY_KEY_PATTERN)] | None = None
    attempt_id: AttemptId | None = None
    """Random, and new for each call that the server receives. It makes asking safe to repeat."""
    continues: AttemptId | None = None
    """The attempt whose tool asked the client the question that this call answers."""
    can_wait: Literal["always", "if_owner_knows"] | None = None
    """With `if_owner_knows`, a call that opens a request waits only if the owner is notified."""
    waited: Waited | None = None
    """For a call that has waited for the owner. It is refused if it was cancelled meanwhile."""

    @cached_property
    def fingerprints(self) -> tuple[bytes, bytes]:
        """What all spellings of this call share, and what release 0.2 stored in its place."""
        meaning = self.meaning or meaning_of(self.arguments, None)
        read_number = _as_guard_0_2_sent if self.meaning else float
        rounded = json.loads(encode(self.arguments), parse_float=read_number)
        payees = sorted(map(key_of, self.payee))  # so that an approval pays nobody else
        return (
            digest(json.dumps([self.tool, self.action, meaning, *payees])),
            digest(json.dumps([self.tool, self.action, rounded, *payees], sort_keys=True)),
        )


def _as_guard_0_2_sent(number: str) -> float | str:
    """Return a JSON number as a float, or as its text if a float might lose some of its digits."""
    short = len(number) <= 16 and "e" not in number.lower()
    return float(number) if short or repr(float(number)) == number else number


class Ending(Body):
    """How a write ended, whether its server reports that or a person settles it."""

    outcome: str
    amount_usd: Amount | None = None

    @property
    def ran(self) -> bool:
        return self.outcome in ("succeeded", "failed")

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.amount_usd and not self.ran:
            raise ValueError("amount_usd is only for a write that succeeded or failed")
        return self


class Report(Ending):
    outcome: ReportedOutcome
    """`not_run` releases the amount, and a later report replaces `unknown`. `declined`: the person
    said no to a form in the chat."""
    detail: Line | None = None
    amount_usd: Amount | None = None
    """What the write really moved, once nothing more can. It counts in place of the estimate."""
    assumed: bool = False
    """With `succeeded`: the tool answered without an error, and you cannot tell if it worked."""
