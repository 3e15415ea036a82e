"""Eight-digit codes, which are sent by email or shown in a wallet's browser."""

import hmac
import secrets
from datetime import timedelta

from authsrv.core.errors import RequestError
from authsrv.core.rate_limits import RateLimit

# These limit the codes sent to one address, and so the guesses, from all networks together.
RATE_LIMITS = (
    RateLimit("codes for this address", 10, timedelta(hours=1)),
    RateLimit("codes for this address", 30, timedelta(days=1)),
)
# These limit a single network. Two of its windows can overlap one above, so each is at most half.
SHARES = (
    RateLimit("unused codes for this address", 5, timedelta(hours=1)),
    RateLimit("unused codes for this address", 10, timedelta(days=1)),
)


def new_code() -> str:
    return f"{secrets.randbelow(10**8):08}"


def parse_code(text: str, source: str = "the email") -> str:
    """Return the eight digits in typed or pasted text, ignoring everything else in it."""
    digits = "".join(filter(str.isdecimal, text))
    if len(digits) != 8:
        raise RequestError(f"Enter the 8 digits from {source}.", code="invalid_code")
    return f"{int(digits):08}"


def seal(secret_key: str, address: str, code: str) -> str:
    """Return a code's keyed HMAC. A plain hash of eight digits could be reversed by guessing."""
    return hmac.new(secret_key.encode(), f"code/{address}/{code}".encode(), "sha256").hexdigest()
