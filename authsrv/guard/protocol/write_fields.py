"""A write's amount, payees and text, as both the guard and authsrv limit, compare and show them."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

MAX_REQUEST_BYTES = 64 * 1024  # authsrv takes no larger request, and so stores no larger write
MAX_AMOUNT = Decimal(10**9)
MAX_LINE = 300  # characters in a summary, a note or a reason
IDEMPOTENCY_KEY_PATTERN = r"^[ -~]{1,200}$"
MAX_PAYEE_LENGTH = 256
MAX_PAYEES = 100

# Of 20 or 32 bytes. Its letter case is only a checksum, whereas in base58 it is part of the value.
HEX_ADDRESS = re.compile(r"\b0[xX](?:[0-9a-fA-F]{40}|[0-9a-fA-F]{64})\b")


def dollars(amount: Decimal | str) -> str:
    """Format an amount, as in `$1,000.50` or `$0.0025`. It is never rounded, so totals add up."""
    return f"${trimmed(Decimal(amount)):,f}"


def trimmed(amount: Decimal) -> Decimal:
    """Return the amount with two decimals, or with as many more as it needs."""
    cents = amount.quantize(Decimal("0.01"))
    return cents if cents == amount else amount.normalize()


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def too_large(limit: int = MAX_REQUEST_BYTES) -> str:
    return f"The request is too large. The limit is {limit // 1024} KiB."


def parse_payees(given: Any) -> list[str]:
    """Return a payee or a list of them as a list with no repeats, or raise `ValueError`."""
    payees = given if isinstance(given, list | tuple) else [given]
    if len(payees) > MAX_PAYEES:
        raise ValueError(f"One write can name {MAX_PAYEES} payees. Split it")
    for payee in payees or [None]:
        if payee is None:
            raise ValueError("The payee is missing")
        if not isinstance(payee, str) or any(map(_is_control, payee[:MAX_PAYEE_LENGTH])):
            raise ValueError("A payee must be text, on one line")
        if not payee.strip():
            raise ValueError("The payee is empty")
        if len(payee) > MAX_PAYEE_LENGTH:
            raise ValueError(f"A payee can have at most {MAX_PAYEE_LENGTH} characters")
    return list({key_of(payee): payee for payee in payees}.values())


def key_of(payee: str) -> str:
    """Return what payees are compared by: the exact text, with any hex address in lower case."""
    return HEX_ADDRESS.sub(lambda address: address[0].lower(), payee)


def _is_control(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cs")
