"""Names and amounts of dollars, as people type them and as they are written back."""

import re
import unicodedata
from datetime import datetime
from decimal import ROUND_UP, Decimal

from authsrv.core.errors import RequestError
from authsrv.guard.protocol.write_fields import MAX_AMOUNT, dollars, trimmed

MAX_NAME = 60
CODE_DIGITS = 8  # in a code that signs a person in or confirms a step
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of Persian and of emoji
BLANKS = "\u115f\u1160\u2800\u3164\uffa0"  # letters and symbols to Unicode, but drawn as a gap


def one_line(text: str) -> str:
    """Collapse white space and drop control characters, which can reorder or hide other text."""
    spaced = (" " if c.isspace() or c in BLANKS else c for c in text)
    shown = "".join(
        c for c in spaced if unicodedata.category(c) not in ("Cc", "Cf", "Cs") or c in _JOINERS
    )
    return " ".join(unicodedata.normalize("NFC", shown).split()).strip(" " + _JOINERS)


def compact(text: str) -> str:
    """Return pasted text without white space, invisible marks or full-width forms."""
    plain = unicodedata.normalize("NFKC", text)
    return "".join(c for c in plain if not c.isspace() and unicodedata.category(c) != "Cf")


def parse_name(text: str, what: str) -> str:
    name = one_line(text)
    if not name:
        raise RequestError(f"Enter {what}.")
    if len(name) > MAX_NAME:
        raise RequestError(f"Use at most {MAX_NAME} characters for {what}.")
    return name


def utc(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


_SMALLEST = Decimal("0.000001")
_CURRENCY = re.compile(r"(?i)^(?:us\$|\$|usd) ?| ?(?:\$|usd|dollars?)$")
_TYPED = re.compile(
    r"(?P<whole>[0-9]*|[1-9][0-9]{0,2}(?P<group>[,. '\u2019])[0-9]{3}(?:(?P=group)[0-9]{3})*)"
    r"(?:(?P<point>[.,])(?P<cents>[0-9]{0,2}))?"
)


def parse_amount(text: str) -> Decimal:
    """Parse a typed amount, such as `$1,000.50` or `1 000,50`. Refuse the ambiguous `1.000`."""
    typed = _CURRENCY.sub("", unicodedata.normalize("NFKC", one_line(text)))
    if typed.startswith(("-", "\u2212")):
        raise RequestError("An amount cannot be negative.")
    # NFKC is for full-width forms, but would also turn 10² into 102.
    plain = all(c.isdecimal() or not c.isnumeric() for c in text)
    found = plain and _TYPED.fullmatch(typed)
    if not found or not re.search("[0-9]", typed) or (found["point"] or "") == found["group"]:
        raise RequestError("Write the amount in dollars and cents, such as 250 or 1,000.50.")
    whole = re.sub("[^0-9]", "", found["whole"])
    if typed.count(".") == 1 and found["group"] == "." and not found["point"]:
        raise RequestError(
            f"{typed} could mean {whole} or about {typed[:-4]}. Write it without the dot."
        )
    amount = Decimal(f"0{whole}.{found['cents'] or 0}")
    if amount > MAX_AMOUNT:
        raise RequestError(f"An amount can be at most {dollars(MAX_AMOUNT)}.")
    return amount


def countable(amount: Decimal) -> Decimal:
    """Round an amount up to the millionth that is stored, so spending is never undercounted."""
    return amount.quantize(_SMALLEST, ROUND_UP).copy_abs()


def amount_text(amount: Decimal | None) -> str | None:
    """Format an amount for JSON and form fields, as in `1000.50`."""
    return None if amount is None else f"{trimmed(amount):f}"
