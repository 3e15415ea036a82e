"""Authorization requests, which are stored at /authorize and decided once on the consent page."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session
from werkzeug.datastructures import MultiDict

from authsrv.core.db.engine import changed, lock
from authsrv.core.errors import Forbidden, NotFound, RequestError
from authsrv.core.node import Node
from authsrv.core.secrets import digest, matches, new_id
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.clients.registration import destination, is_on_device, is_registered
from authsrv.domain.connections.issue import (
    Grant,
    lock_current_limits,
    notify_about,
    open_connection,
    store_tokens,
)
from authsrv.domain.connections.models import (
    Authorization,
    Connection,
    Token,
    TokenKind,
    approved_in_browser,
    live,
)
from authsrv.domain.resources.resources import InvalidTarget, all_resources, resolve_resource

LIFETIME = timedelta(minutes=30)
CODE_LIFETIME = timedelta(seconds=60)
MAX_STATE = 4096
MAX_EARLIER = 5  # how many of an app's connections consent offers to replace


class AuthorizationOver(RequestError):
    """The request has expired or was already decided. The app must start a new one."""

    status = 410


def read_return_address(client: Client, query: MultiDict[str, str]) -> Authorization:
    """Begin an authorization with where its response goes, whether that is a code or an error."""
    check_not_blocked(client)
    uri, state = query.get("redirect_uri"), query.get("state")
    if not uri and len(client.redirect_uris) == 1:
        uri = client.redirect_uris[0]
    elif not uri or not is_registered(uri, client.redirect_uris):
        raise RequestError(
            "This app wants its answer sent to an address that it has not registered. Remove the"
            " connector from your app, then add it again."
        )
    if state and (len(state) > MAX_STATE or not state.isprintable()):
        raise RequestError(f"The app's state must be printable and at most {MAX_STATE} characters.")
    return Authorization(id=new_id("auz"), client=client, redirect_uri=uri, state=state or None)


def store_authorization(
    db: Session,
    authorization: Authorization,
    query: MultiDict[str, str],
    browser: Callable[[], str],
    now: datetime,
) -> None:
    """Check the rest of the request. `browser` sets a cookie, so it is called only if all pass."""
    if not query.get("response_type"):
        raise RequestError("The app sent no response_type.")
    if query["response_type"] != "code":
        raise RequestError("response_type must be code.", code="unsupported_response_type")
    challenge, method = query.get("code_challenge", ""), query.get("code_challenge_method")
    if method != "S256" or not re.fullmatch(r"[\w-]{43}", challenge, re.ASCII):
        raise RequestError("The app must send a PKCE code_challenge with the method S256.")
    # RFC 8707 §2 lets `resource` be repeated, but a token works at one server only.
    registered = all_resources(db)
    urls = {url for url in query.getlist("resource") if url} or {""}
    resource, *others = {resolve_resource(registered, url) for url in urls}
    if others:
        raise InvalidTarget("The app must ask for one server at a time.")
    authorization.resource_id, authorization.code_challenge = resource.id, challenge
    authorization.requested_scope = resource.scopes.highest_in(query.get("scope", "")).name
    authorization.browser_digest, authorization.expires_at = digest(browser()), now + LIFETIME
    db.add(authorization)


def find_authorization(
    db: Session, authorization_id: str, browser: str, now: datetime, *, or_decided: bool = False
) -> Authorization:
    authorization = db.get(Authorization, authorization_id)
    if authorization is None or not matches(browser, authorization.browser_digest):
        raise NotFound(
            "This request has expired, or was begun in another browser. Go back to your app and"
            " connect again, with cookies allowed.",
            cause="the browser's cookie differs" if authorization else "no such authorization",
        )
    if authorization.decided_at and not or_decided:
        raise _answered("it was decided earlier")
    if authorization.expires_at <= now or authorization.resource.removed_at:
        raise AuthorizationOver(
            "This request has expired. Go back to your app and connect again.",
            cause="its resource was removed" if authorization.resource.removed_at else None,
        )
    check_not_blocked(authorization.client)
    return authorization


def check_not_blocked(client: Client) -> None:
    if client.blocked_at:
        raise Forbidden("This app is blocked here. Contact support if you think that is a mistake.")


def site_of(authorization: Authorization) -> str:
    """Return the site that pages show for this app: its verified domain, or its redirect's host."""
    client, site = authorization.client, destination(authorization.redirect_uri)
    if client.kind is ClientKind.REGISTERED and not is_on_device(site):
        return f"{site} (not verified)"  # anyone can register a redirect to a verified app's host
    return client.domain or site


@dataclass(frozen=True)
class EarlierConnections:
    """A user's connections from the app that is asking, even if it has since registered again."""

    db: Session
    authorization: Authorization
    user_id: str
    now: datetime

    def find(self, *which: ColumnElement[bool]) -> Sequence[Connection]:
        """Return the last few that match, live ones first."""
        client = self.authorization.client
        same_app = Connection.client_id == client.id
        if client.kind is ClientKind.REGISTERED:
            namesake = (Client.kind == ClientKind.REGISTERED) & (Client.name == client.name)
            same_site = Connection.site == site_of(self.authorization)
            same_app |= same_site & Connection.client.has(namesake)
        return self.db.scalars(
            select(Connection)
            .filter_by(user_id=self.user_id, resource_id=self.authorization.resource_id)
            .where(same_app, *which)
            .order_by(live(self.now).desc(), Connection.created_at.desc())
            .limit(MAX_EARLIER)
        ).all()

    def last(self, *which: ColumnElement[bool]) -> Connection | None:
        """Return the last that matches, but prefer the asking installation's own."""
        return self.own(*which) or next(iter(self.find(*which)), None)

    def own(self, *which: ColumnElement[bool]) -> Connection | None:
        """Return the connection that the asking installation has surely given up, if any.

        Only a registration tells installations apart. Every copy of an app has the same name and
        metadata document, and one browser can approve several machines. A registration that has two
        connections to one agent has been shared, so it tells nothing either.
        """
        if self.authorization.client.kind is not ClientKind.REGISTERED:
            return None
        its_own = Connection.client_id == self.authorization.client_id
        here = approved_in_browser(self.authorization.browser_digest)
        found = self.find(live(self.now), its_own, here, *which)
        to_last_agent = [one for one in found if one.agent_id == found[0].agent_id]
        return found[0] if len(to_last_agent) == 1 else None


def deny(db: Session, authorization: Authorization, now: datetime) -> None:
    """Record that the user denied the request. Denying it again changes nothing."""
    unapproved = update(Authorization).where(
        Authorization.id == authorization.id, Authorization.connection_id.is_(None)
    )
    if not changed(db, unapproved.values(decided_at=now)):
        raise _answered("it was allowed earlier")


def lock_client(db: Session, authorization: Authorization, now: datetime) -> None:
    """Lock the client so that it cannot be blocked meanwhile, and mark it never to be pruned."""
    client = lock(db, Client, Client.id == authorization.client_id)
    assert client  # an authorization keeps its client
    check_not_blocked(client)
    client.approved_at = client.approved_at or now


def approve(
    node: Node, db: Session, authorization: Authorization, grant: Grant, code: str
) -> Connection:
    """Open the connection, store its code, and notify the owner. Call `lock_client` first."""
    _, before = lock_current_limits(db, grant)
    now = node.clock()
    connection = open_connection(db, replace(grant, site=site_of(authorization)), now)
    undecided = update(Authorization).where(
        Authorization.id == authorization.id, Authorization.decided_at.is_(None)
    )
    decision = {
        "decided_at": now,
        "connection_id": connection.id,
        "replaces_id": grant.replaces_id,
    }
    if not changed(db, undecided.values(decision)):
        raise _answered("it was decided earlier")
    store_tokens(db, {digest(code): connection.id}, TokenKind.CODE, now, CODE_LIFETIME)
    notify_about(node, db, connection, "connected", before)
    return connection


def renew_code(db: Session, connection_id: str, code: str, now: datetime) -> None:
    """Extend the code's life when the user presses Allow again. Raise if it was redeemed."""
    usable = update(Token).where(
        Token.digest == digest(code),
        Token.spent_at.is_(None),
        Token.expires_at > now,
        select(Connection.id).where(Connection.id == connection_id, live(now)).exists(),
    )
    if not changed(db, usable.values(expires_at=now + CODE_LIFETIME)):
        raise _answered("the form differs from the first, or its code is spent, expired or revoked")


def _answered(cause: str) -> AuthorizationOver:
    return AuthorizationOver(
        "You have already answered this request. If your app is not connected, go back to it and"
        " connect again.",
        cause=cause,
    )
