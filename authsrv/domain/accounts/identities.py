"""Parsing identities into one canonical spelling, so that they can be compared as strings."""

import re
import unicodedata

from email_validator import EmailNotValidError, validate_email

from authsrv.core.errors import RequestError
from authsrv.core.text import one_line

_WALLET = re.compile(r"(?:[1-9][0-9]{0,17}:)?0x[0-9a-f]{40}")
SUBJECT = re.compile(r"[!-~]{1,255}")  # OpenID Connect Core §2


def parse_email(text: str) -> str:
    """Return a typed address in canonical form. `Ada <a@example.com>` and `mailto:` work too."""
    typed = one_line(unicodedata.normalize("NFKC", text[:1000])).rstrip(".,;")
    if wrapped := re.fullmatch(r'[^<>]*<([^<>]*)>|"([^"]*)"', typed):
        typed = (wrapped[1] or wrapped[2] or "").strip()
    typed = re.sub(r"(?i)^mailto:", "", typed)
    if "=?" in typed:  # mail software decodes an RFC 2047 word, and would deliver elsewhere
        raise RequestError("Check the email address. It cannot contain “=?”.")
    try:
        address = validate_email(
            typed,
            check_deliverability=False,
            allow_smtputf8=False,
            test_environment=True,  # admits `.test`, for the demo or a local mail catcher
        )
    except EmailNotValidError as error:
        raise RequestError(f"Check the email address. {error}") from None
    assert address.ascii_email
    return address.ascii_email.lower()


def parse_identity(text: str) -> str:
    """Normalize an identity of any kind. A smart wallet's is `wallet:<chain id>:0x…`."""
    kind, _, value = text.strip().partition(":")
    match kind.lower():
        case "email":
            return f"email:{parse_email(value)}"
        case "google" | "external" if SUBJECT.fullmatch(value):
            return f"{kind.lower()}:{value}"
        case "wallet" if _WALLET.fullmatch(value.lower()):
            return f"wallet:{value.lower()}"
    raise RequestError(
        "Write an identity as email:ada@example.com, google:<sub>, wallet:0x… or"
        " external:<subject>."
    )
