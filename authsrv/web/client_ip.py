"""Who is calling, for rate limits, and which host they asked for."""

import re
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network

from flask import request

from authsrv.core.rate_limits import Payer, RateLimit, Relayed
from authsrv.web.context import db, node, now

# Where a proxy can be. Python's `is_private` has other ranges too, and lacks 100.64.0.0/10.
_PRIVATE = [
    *map(ip_network, ["127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]),
    *map(ip_network, ["100.64.0.0/10", "169.254.0.0/16", "::1", "fc00::/7", "fe80::/10"]),
]


def limit(rate_limit: RateLimit) -> None:
    """Count this request against its caller. The count stands only if the view commits."""
    rate_limit.spend(db(), payer(), now())


def payer() -> Payer:
    """Return the caller's network.

    authsrv speaks no TLS, so an https issuer always has a proxy. If the operator has named none,
    we assume that a peer with a private address is the proxy. Its X-Forwarded-For may be forged,
    so all requests through that peer also share one overall limit.
    """
    settings, address = node().settings, _parse(request.remote_addr or "")
    hops = request.headers.get("X-Forwarded-For", "").split(",")
    if settings.on_https and not settings.trusted_proxies and _is_private(address):
        return relayed(hops[-1], _network(address))
    # Each proxy appends the address it saw, so only the right-hand end can be believed.
    while _is_trusted(address) and hops and (earlier := _parse(hops.pop())):
        address = earlier
    return _network(address)


def relayed(caller_address: str, relay: str) -> Payer:
    """Return the caller that a relay names. If it names none, the relay itself is the caller."""
    address = _parse(caller_address)
    return Relayed(_network(address), relay) if address else relay


def requested_host() -> str:
    """Return the host that the caller asked for. Use it to pick a resource, never in a URL."""
    forwarded = request.headers.get("X-Forwarded-Host", "").split(",")[-1].strip()
    if forwarded and _is_trusted(_parse(request.remote_addr or "")):
        return forwarded
    return request.headers.get("Host", "")


def _network(address: IPv4Address | IPv6Address | None) -> str:
    if isinstance(address, IPv6Address):  # one subscriber has a whole /64
        return str(IPv6Network((int(address), 64), strict=False))
    return str(address)


def _is_private(address: IPv4Address | IPv6Address | None) -> bool:
    """A peer on a Unix socket has no address, and counts as private."""
    return address is None or any(address in network for network in _PRIVATE)


def _is_trusted(address: IPv4Address | IPv6Address | None) -> bool:
    return address is not None and any(
        address in proxy for proxy in node().settings.trusted_proxies
    )


def _parse(text: str) -> IPv4Address | IPv6Address | None:
    text = text.strip()
    if with_port := re.fullmatch(r"([\d.]+):\d+|\[(.+)\](?::\d+)?", text):  # as some proxies write
        text = with_port[1] or with_port[2]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
