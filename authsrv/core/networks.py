"""Read a caller's address, and find the network that rate limits count it under."""

import re
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from authsrv.core.rate_limits import Payer, Relayed


def relayed(caller_address: str, relay: str) -> Payer:
    """Return the caller that a relay names. If it names none, the relay itself is the caller."""
    address = parse_address(caller_address)
    return Relayed(network_of(address), relay) if address else relay


def network_of(address: IPv4Address | IPv6Address | None) -> str:
    if isinstance(address, IPv6Address):  # one subscriber has a whole /64
        return str(IPv6Network((int(address), 64), strict=False))
    return str(address)


def parse_address(text: str) -> IPv4Address | IPv6Address | None:
    text = text.strip()
    if with_port := re.fullmatch(r"([\d.]+):\d+|\[(.+)\](?::\d+)?", text):  # as some proxies write
        text = with_port[1] or with_port[2]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
