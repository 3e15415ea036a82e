"""Who is calling, for rate limits, and which host they asked for."""

from flask import request

from authsrv.core.rate_limits import RateLimit, Requester, relayed
from authsrv.guard.addresses import client_address, is_private, is_within, network_of
from authsrv.web.context import db, node, now


def limit(rate_limit: RateLimit) -> None:
    """Count this request against its caller. The count stands only if the view commits."""
    rate_limit.spend(db(), requester(), now())


def requester() -> Requester:
    """Return the caller's network.

    authsrv speaks no TLS, so an https issuer always has a proxy. If the operator has named none,
    we assume that a peer with a private address is the proxy. Its X-Forwarded-For may be forged,
    so all requests through that peer also share one overall limit.
    """
    settings, peer = node().settings, request.remote_addr or ""
    hops = request.headers.get("X-Forwarded-For", "")
    if settings.trusted_proxies:
        return network_of(client_address(peer, hops, settings.trusted_proxies))
    if settings.on_https and is_private(peer):
        return relayed(hops.rpartition(",")[2], network_of(peer))
    return network_of(peer)


def requested_host() -> str:
    """Return the host that the caller asked for. Use it to pick a resource, never in a URL."""
    forwarded = request.headers.get("X-Forwarded-Host", "").split(",")[-1].strip()
    if forwarded and is_within(request.remote_addr or "", node().settings.trusted_proxies):
        return forwarded
    return request.headers.get("Host", "")
