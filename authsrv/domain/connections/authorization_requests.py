"""Check an app's request to /authorize, and store it for the consent page."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy.orm import Session
from werkzeug.datastructures import MultiDict

from authsrv.core.errors import Refusal
from authsrv.core.secrets import digest, new_id
from authsrv.domain.clients.models import Client
from authsrv.domain.clients.redirects import is_registered
from authsrv.domain.connections.authorizations import LIFETIME, check_not_blocked
from authsrv.domain.connections.models import Authorization
from authsrv.domain.resources.resources import InvalidTarget, all_resources, resolve_resource

MAX_STATE = 4096


@dataclass(frozen=True)
class Callback:
    """Where the authorization response goes, whether it holds a code or an error."""

    client: Client
    redirect_uri: str
    state: str | None


def check_callback(client: Client, query: MultiDict[str, str]) -> Callback:
    check_not_blocked(client)
    uri, state = query.get("redirect_uri"), query.get("state")
    if not uri and len(client.redirect_uris) == 1:
        uri = client.redirect_uris[0]
    elif not uri or not is_registered(uri, client.redirect_uris):
        raise Refusal(
            "This app wants its answer sent to an address that it has not registered. Remove the"
            " connector from your app, then add it again."
        )
    if state and (len(state) > MAX_STATE or not state.isprintable()):
        raise Refusal(f"The app's state must be printable and at most {MAX_STATE} characters.")
    return Callback(client, uri, state or None)


def start_authorization(
    db: Session,
    callback: Callback,
    query: MultiDict[str, str],
    browser: Callable[[], str],
    now: datetime,
) -> Authorization:
    """Store a valid request. `browser` sets a cookie, so it is called only if all checks pass."""
    if not query.get("response_type"):
        raise Refusal("The app sent no response_type.")
    if query["response_type"] != "code":
        raise Refusal("response_type must be code.", code="unsupported_response_type")
    challenge, method = query.get("code_challenge", ""), query.get("code_challenge_method")
    if method != "S256" or not re.fullmatch(r"[\w-]{43}", challenge, re.ASCII):
        raise Refusal("The app must send a PKCE code_challenge with the method S256.")
    # RFC 8707 §2 lets `resource` be repeated, but a token works at one server only.
    registered, urls = all_resources(db), set(query.getlist("resource")) - {""} or {""}
    resource, *others = {resolve_resource(registered, url) for url in urls}
    if others:
        raise InvalidTarget("The app must ask for one server at a time.")
    authorization = Authorization(
        id=new_id("auz"),
        browser_digest=digest(browser()),
        client_id=callback.client.id,
        resource_id=resource.id,
        redirect_uri=callback.redirect_uri,
        state=callback.state,
        code_challenge=challenge,
        requested_scope=resource.scopes.highest_in(query.get("scope", "")).name,
        expires_at=now + LIFETIME,
    )
    db.add(authorization)
    return authorization
