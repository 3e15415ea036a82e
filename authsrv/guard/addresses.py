"""The network address of a request. It is used for rate limits, and never to let anyone in."""

import re
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address


def client_address(peer: str, forwarded_for: str) -> str:
    """Return the address that a loopback or private proxy saw, or else the peer's own."""
    if forwarded_for and (proxy := _parse(peer)) and not proxy.is_global:
        # Each proxy appends the address it saw, so only the last entry can be believed.
        return str(_parse(forwarded_for.rpartition(",")[2].strip()[:64]) or peer)
    return peer


def network_of(address: str) -> str:
    """Return what one subscriber holds: an IPv4 address, or an IPv6 /64."""
    parsed = _parse(address)
    if isinstance(parsed, IPv6Address):
        return str(IPv6Network((int(parsed), 64), strict=False))
    return str(parsed or address)


@lru_cache(1024)
def _parse(text: str) -> IPv4Address | IPv6Address | None:
    if with_port := re.fullmatch(r"([\d.]+):\d+|\[(.+)\](?::\d+)?", text):  # as some proxies write
        text = with_port[1] or with_port[2]
    with suppress(ValueError):
        address = ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None
