"""What every request has: the node, a database session, the time, a caller and safe headers."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import TypeVar, cast

from flask import Blueprint, Flask, Response, current_app, g, request
from sqlalchemy.orm import Session

from authsrv.core.db.engine import OUTAGES
from authsrv.core.node import Node
from authsrv.core.rate_limits import RateLimit, Requester, relayed
from authsrv.domain.activity.exports import EXPORTS
from authsrv.domain.delivery import courier
from authsrv.guard.protocol.addresses import client_address, is_within, network_of

# No form-action: Chromium applies it to every redirect after consent, the app's own hops included.
# No Cross-Origin-Opener-Policy: it would cut a sign-in popup off from the app that opened it.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self' data:;"
        " connect-src 'self'; manifest-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

T = TypeVar("T")


class MachineBlueprint(Blueprint):
    """Endpoints for programs: no cookie is read, so there is no CSRF, and errors are JSON."""


def install(app: Flask, node: Node) -> None:
    app.extensions["node"] = node
    app.before_request(courier(node).start)  # not sooner, because a WSGI server may yet fork
    app.after_request(_add_headers)
    app.teardown_appcontext(_close_db)


def node() -> Node:
    return cast("Node", current_app.extensions["node"])


def now() -> datetime:
    return node().clock()


def per_request(compute: Callable[[], T]) -> Callable[[], T]:
    """Call a function once in a request, and keep its result in `g` under the function's name."""

    @functools.wraps(compute)
    def kept() -> T:
        if compute.__name__ not in g:
            setattr(g, compute.__name__, compute())
        return cast("T", g.get(compute.__name__))

    return kept


@per_request
def db() -> Session:
    """Return this request's session. Whatever the view does not commit is rolled back."""
    node().require_trusted_database()
    return node().session()


def for_machine() -> bool:
    return isinstance(current_app.blueprints.get(request.blueprint or ""), MachineBlueprint)


def _close_db(_error: BaseException | None) -> None:
    if session := g.pop("db", None):
        with suppress(*OUTAGES):  # the reply stands, whatever becomes of the rollback
            session.close()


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
    caller = client_address(peer, hops, settings.trusted_proxies)
    if settings.trusted_proxies:
        return network_of(caller)
    if settings.on_https and caller != peer:
        return relayed(caller, network_of(peer))
    return network_of(peer)


def requested_host() -> str:
    """Return the host that the caller asked for. Use it to pick a resource, never in a URL."""
    forwarded = request.headers.get("X-Forwarded-Host", "").split(",")[-1].strip()
    if forwarded and is_within(request.remote_addr or "", node().settings.trusted_proxies):
        return forwarded
    return request.headers.get("Host", "")


def _add_headers(response: Response) -> Response:
    already_set = set(response.headers.keys())
    response.headers.extend(pair for pair in _HEADERS.items() if pair[0] not in already_set)
    if node().settings.on_https:
        response.headers["Strict-Transport-Security"] = "max-age=31536000"
    return response


def download(chunks: Iterator[bytes], name: str, mimetype: str) -> Response:
    """`chunks` runs after the request has ended, so it opens its own sessions."""
    stem, _, extension = name.partition(".")
    disposition = f'attachment; filename="{stem}-{now():%Y-%m-%d}.{extension}"'
    # nginx would otherwise read the whole file to disk before it sent any.
    headers = {"Content-Disposition": disposition, "X-Accel-Buffering": "no"}
    return Response(chunks, mimetype=mimetype, headers=headers)


def spend_download(user_id: str) -> None:
    """Count a download against the user's rate limit, and commit."""
    EXPORTS.spend(db(), user_id, now())
    db().commit()
