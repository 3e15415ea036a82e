"""/authorize: check an app's request, store it, and send the browser on with only its id."""

import re
from collections.abc import Mapping
from datetime import timedelta
from urllib.parse import quote, urlencode

from flask import Blueprint, Response, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.datastructures import Headers

from authsrv.core.errors import Refusal
from authsrv.core.rate_limits import RateLimit
from authsrv.core.secrets import digest, new_id
from authsrv.domain.clients.fetching import current_client
from authsrv.domain.clients.models import Client
from authsrv.domain.clients.redirects import destination, is_on_device, is_registered
from authsrv.domain.connections import authorizations
from authsrv.domain.connections.models import Authorization
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import InvalidTarget, all_resources, resolve_resource
from authsrv.web import access_log
from authsrv.web.client_ip import limit
from authsrv.web.context import db, node, now
from authsrv.web.errors import error_body
from authsrv.web.forms import check_single
from authsrv.web.session import browser, public

blueprint = Blueprint("authorize", __name__)

REQUESTS = RateLimit("sign-in requests", 600, timedelta(minutes=1))
MAX_STATE = 4096


@blueprint.get("/authorize")
@public
def authorize() -> ResponseReturnValue:
    limit(REQUESTS)  # a refusal undoes this, unless the app's document had to be fetched
    query = request.args
    check_single(query, but={"resource"})
    # Until these three pass, an error has nowhere safe to go (RFC 6749 §4.1.2.1).
    client = _client(query.get("client_id", ""))
    redirect_uri = _redirect_uri(client, query.get("redirect_uri"))
    state = _state(query.get("state"))
    try:
        _check_response_type(query)
        code_challenge = _code_challenge(query)
        resource = _resource(query.getlist("resource"))
    except Refusal as refusal:
        return _send_back(refusal, client, redirect_uri, state)

    authorization = Authorization(
        id=new_id("auz"),
        browser_digest=digest(browser()),
        client_id=client.id,
        resource_id=resource.id,
        redirect_uri=redirect_uri,
        state=state,
        code_challenge=code_challenge,
        requested_scope=resource.scopes.highest_in(query.get("scope", "")).name,
        expires_at=now() + authorizations.LIFETIME,
    )
    db().add(authorization)
    db().commit()
    return redirect(url_for("consent.page", authorization_id=authorization.id))


class ToApp(Response):
    """A redirect to exactly this URL. Werkzeug would normalise it, and fail on some hosts."""

    def __init__(self, url: str, status: int) -> None:
        super().__init__(b"", status, {"Location": url})

    def get_wsgi_headers(self, environ: object) -> Headers:
        return self.headers


def answer_url(redirect_uri: str, state: str | None, answer: Mapping[str, str]) -> str:
    """Every answer names its issuer (RFC 9207) and returns the state."""
    fields = {**answer, **({"state": state} if state else {}), "iss": node().settings.issuer}
    return redirect_uri + ("&" if "?" in redirect_uri else "?") + urlencode(fields, quote_via=quote)


def _client(client_id: str) -> Client:
    client = current_client(node(), db(), client_id)
    if client is None:
        raise Refusal(
            "We do not know this app; its registration may have lapsed. Remove the connector from"
            " your app, then add it again."
        )
    access_log.identify(client_id=client.id)
    authorizations.check_not_blocked(client)
    return client


def _redirect_uri(client: Client, sent: str | None) -> str:
    if not sent and len(client.redirect_uris) == 1:
        return client.redirect_uris[0]
    if not sent or not is_registered(sent, client.redirect_uris):
        raise Refusal(
            "This app wants its answer sent to an address that it has not registered. Remove the"
            " connector from your app, then add it again."
        )
    return sent


def _state(state: str | None) -> str | None:
    if state and (len(state) > MAX_STATE or not state.isprintable()):
        raise Refusal(f"The app's state must be printable and at most {MAX_STATE} characters.")
    return state or None


def _check_response_type(query: Mapping[str, str]) -> None:
    if not query.get("response_type"):
        raise Refusal("The app sent no response_type.")
    if query["response_type"] != "code":
        raise Refusal("response_type must be code.", code="unsupported_response_type")


def _code_challenge(query: Mapping[str, str]) -> str:
    challenge = query.get("code_challenge", "")
    if query.get("code_challenge_method") != "S256" or not re.fullmatch(
        r"[\w-]{43}", challenge, re.ASCII
    ):
        raise Refusal("The app must send a PKCE code_challenge with the method S256.")
    return challenge


def _resource(sent: list[str]) -> Resource:
    """RFC 8707 §2 lets the parameter be repeated, but a token works at one server only."""
    registered = all_resources(db())
    named = {resolve_resource(registered, url) for url in set(sent) - {""} or {""}}
    if len(named) > 1:
        raise InvalidTarget("The app must ask for one server at a time.")
    return named.pop()


def _send_back(
    refusal: Refusal, client: Client, redirect_uri: str, state: str | None
) -> ResponseReturnValue:
    access_log.refused(refusal)
    url = answer_url(redirect_uri, state, error_body(refusal))
    site = destination(redirect_uri)
    if client.vouched_for or is_on_device(site):
        return ToApp(url, 302)
    # Anyone can register a site, so redirecting unasked would make us an open redirector.
    return render_template("oauth/refused.html", refusal=refusal, url=url, site=site), 400
