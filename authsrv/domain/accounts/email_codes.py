"""Eight-digit codes sent by email."""

import hmac
import secrets
from datetime import timedelta

from authsrv.core.errors import Refusal
from authsrv.core.rate_limits import RateLimit

# These bound the guessing of an address's codes, from however many networks.
RATE_LIMITS = (
    RateLimit("codes for this address", 10, timedelta(hours=1)),
    RateLimit("codes for this address", 30, timedelta(days=1)),
)
# One network's part of those. Two of its windows can overlap one above, so it is at most half.
SHARES = (
    RateLimit("unused codes for this address", 5, timedelta(hours=1)),
    RateLimit("unused codes for this address", 10, timedelta(days=1)),
)


def new_code() -> str:
    return f"{secrets.randbelow(10**8):08}"


def parse_code(text: str) -> str:
    """A code as typed or pasted: in any script's digits, with anything else around them."""
    digits = "".join(filter(str.isdecimal, text))
    if len(digits) != 8:
        raise Refusal("Enter the 8 digits from the email.", code="invalid_code")
    return f"{int(digits):08}"


def seal(secret_key: str, address: str, code: str) -> str:
    """A code is too short for a plain digest: a copy of the database would give it away."""
    return hmac.new(secret_key.encode(), f"code/{address}/{code}".encode(), "sha256").hexdigest()
