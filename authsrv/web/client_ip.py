"""Who is calling, for rate limits, and which host they asked for."""

from ipaddress import IPv4Address, IPv6Address, ip_network

from flask import request

from authsrv.core.networks import network_of, parse_address, relayed
from authsrv.core.rate_limits import Payer, RateLimit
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
    settings, address = node().settings, parse_address(request.remote_addr or "")
    hops = request.headers.get("X-Forwarded-For", "").split(",")
    if settings.on_https and not settings.trusted_proxies and _is_private(address):
        return relayed(hops[-1], network_of(address))
    # Each proxy appends the address it saw, so only the right-hand end can be believed.
    while _is_trusted(address) and hops and (earlier := parse_address(hops.pop())):
        address = earlier
    return network_of(address)


def requested_host() -> str:
    """Return the host that the caller asked for. Use it to pick a resource, never in a URL."""
    forwarded = request.headers.get("X-Forwarded-Host", "").split(",")[-1].strip()
    if forwarded and _is_trusted(parse_address(request.remote_addr or "")):
        return forwarded
    return request.headers.get("Host", "")


def _is_private(address: IPv4Address | IPv6Address | None) -> bool:
    """A peer on a Unix socket has no address, and counts as private."""
    return address is None or any(address in network for network in _PRIVATE)


def _is_trusted(address: IPv4Address | IPv6Address | None) -> bool:
    return address is not None and any(
        address in proxy for proxy in node().settings.trusted_proxies
    )
