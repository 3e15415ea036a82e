"""Secrets and ids: making them, reading one from a header, and the digests that are stored."""

import base64
import hashlib
import hmac
import secrets
from functools import lru_cache

from werkzeug.datastructures import Authorization


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def id_pattern(prefix: str) -> str:
    return f"{prefix}_[0-9a-f]{{32}}"


def new_secret(prefix: str) -> str:
    return f"{prefix}-{secrets.token_urlsafe(32)}"


def derived_secret(prefix: str, salt: bytes, source: str) -> str:
    """Return a secret that can be computed again, but only from both the salt and the source."""
    mac = hmac.digest(salt, f"{prefix}:{source}".encode(), "sha256")
    return f"{prefix}-{base64.urlsafe_b64encode(mac).decode().rstrip('=')}"


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def matches(secret: str, stored: bytes | None) -> bool:
    return stored is not None and hmac.compare_digest(digest(secret), stored)


@lru_cache(64)  # a server sends the same header before each tool call
def basic_credentials(header: str | None) -> tuple[str, str] | None:
    """Return the id and the secret in an Authorization header, if its scheme is Basic."""
    # Werkzeug would raise on a header that is not ASCII.
    sent = Authorization.from_header(header) if header and header.isascii() else None
    return (sent.username or "", sent.password or "") if sent and sent.type == "basic" else None
