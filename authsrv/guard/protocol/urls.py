"""Reading a URL that an app or the operator gives."""

import re
from urllib.parse import SplitResult, urlsplit

from authsrv.guard.protocol.addresses import LOOPBACK_HOSTS

_URL_CHARACTERS = re.compile(r"[A-Za-z0-9\-._~:/?\[\]@!$&'()+,;=%]{1,1000}")
_AUTHORITY = re.compile(r"([a-z0-9_]([a-z0-9._-]*[a-z0-9])?|\[[0-9a-f:]+\])(:[0-9]{1,5})?", re.I)
_DEFAULT_PORTS = {"http": 80, "https": 443}


def split_url(url: str) -> SplitResult:
    """Parse a URL so strictly that a browser cannot read it another way.

    The text of the ValueError completes "The URL …".
    """
    if not _URL_CHARACTERS.fullmatch(url):
        raise ValueError(
            "must be 1 to 1000 ASCII characters, without spaces, wildcards or a fragment"
        )
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 (reading it checks its range)
    except ValueError:
        raise ValueError("has a malformed host or port") from None
    if not parts.scheme:
        raise ValueError("must start with a scheme, such as https://")
    if "@" in parts.netloc:
        raise ValueError("must not hold a user name or password")
    if parts.scheme in _DEFAULT_PORTS and not _AUTHORITY.fullmatch(parts.netloc):
        raise ValueError("has a malformed host or port")
    return parts


def is_loopback(parts: SplitResult) -> bool:
    return parts.scheme in _DEFAULT_PORTS and parts.hostname in LOOPBACK_HOSTS


def split_secure_url(url: str) -> SplitResult:
    parts = split_url(url)
    if parts.scheme != "https" and not is_loopback(parts):
        raise ValueError("must use https, or http on localhost, 127.0.0.1 or [::1]")
    return parts


def origin(parts: SplitResult) -> str:
    """Return the URL's scheme, host and port in lower case, leaving out a default port."""
    authority = parts.netloc.lower().removesuffix(f":{_DEFAULT_PORTS[parts.scheme]}")
    return f"{parts.scheme}://{authority}"


def without_query(parts: SplitResult) -> str:
    """Return the one spelling by which authsrv and the guard compare a server's URL."""
    return origin(parts) + parts.path.rstrip("/")
