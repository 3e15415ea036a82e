"""/authorize and its consent page.

An app's request is checked and stored, and the browser goes on with only its id. A signed-in user
then picks an agent, and allows or denies the app.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from urllib.parse import quote, urlencode, urlsplit

from flask import Blueprint, Response, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from sqlalchemy import ColumnElement
from werkzeug.datastructures import Headers

from authsrv.core.errors import Conflict, RequestError
from authsrv.core.rate_limits import RateLimit
from authsrv.core.secrets import derived_secret
from authsrv.domain.accounts.step_up import Title
from authsrv.domain.clients.documents import fetch_client
from authsrv.domain.clients.registration import destination, is_on_device
from authsrv.domain.connections import authorizations
from authsrv.domain.connections.authorizations import EarlierConnections, find_authorization
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.limits import carried_limits
from authsrv.domain.connections.models import Authorization, Connection, live
from authsrv.domain.ownership import picker
from authsrv.web import access_log
from authsrv.web.confirming import resumable
from authsrv.web.connection_form import choose_agent, lock_grant, read_grant
from authsrv.web.context import db, limit, node, now
from authsrv.web.errors import error_body
from authsrv.web.forms import check_single, create_once, posted_from, submitted, typed
from authsrv.web.session import (
    LAST_AUTHORIZATION,
    browser,
    came_from_operators_login,
    cancels,
    me,
    public,
    signed_in,
    to_sign_in,
)

blueprint = Blueprint("consent", __name__)

REQUESTS = RateLimit("sign-in requests", 600, timedelta(minutes=1))
Form = Mapping[str, str]


@blueprint.get("/authorize")
@public
def authorize() -> ResponseReturnValue:
    limit(REQUESTS)  # a refused request counts only if it made us fetch the app's document
    query = request.args
    check_single(query, but={"resource"})
    # Until these checks pass, an error has nowhere safe to go (RFC 6749 §4.1.2.1).
    client = fetch_client(node(), db(), query.get("client_id", ""))
    access_log.line().ids.update(client_id=client.id)
    asked = authorizations.read_return_address(client, query)
    try:
        authorizations.store_authorization(db(), asked, query, browser, now())
    except RequestError as refusal:
        return _send_back(asked, refusal)
    db().commit()
    consent = url_for("consent.page", authorization_id=asked.id)
    # Someone else may have signed in at the operator's login since this session began.
    if came_from_operators_login():
        return redirect(url_for("external.again", next=consent))
    return redirect(consent)


@blueprint.post("/authorize/<authorization_id>/cancel")
@cancels
def cancel(authorization_id: str) -> ResponseReturnValue:
    """Deny the request. It takes only the browser that began it, so the sign-in page can too."""
    asked = find_authorization(db(), authorization_id, browser(), now(), or_decided=True)
    authorizations.deny(db(), asked, now())
    db().commit()
    answer = {"error": "access_denied", "error_description": "The user denied the request."}
    return hand_back(asked, answer)


def hand_back(asked: Authorization, answer: Mapping[str, str]) -> ResponseReturnValue:
    """Send the person's decision to the app.

    A browser that is redirected to an app's own scheme goes on showing the page before, which
    would still ask for the decision. So it gets a page that says what happened and opens the app.
    """
    url = answer_url(asked, answer)
    has_own_scheme = urlsplit(url).scheme not in ("http", "https")
    if not (has_own_scheme and request.headers.get("Sec-Fetch-Mode") == "navigate"):
        return ToApp(url, 303)
    about = {"client": asked.client, "url": url, "allowed": "code" in answer}
    return render_template("oauth/answered.html", **about), {"Refresh": f"0; url={url}"}


class ToApp(Response):
    """A redirect to exactly this URL. Werkzeug would normalise it, and fail on some hosts."""

    def __init__(self, url: str, status: int) -> None:
        super().__init__(b"", status, {"Location": url})

    def get_wsgi_headers(self, environ: object) -> Headers:
        return self.headers


def answer_url(asked: Authorization, answer: Mapping[str, str]) -> str:
    """Return the URL of an authorization response, with the state and issuer (RFC 9207)."""
    uri, state = asked.redirect_uri, {"state": asked.state} if asked.state else {}
    fields = {**answer, **state, "iss": node().settings.issuer}
    return uri + ("&" if "?" in uri else "?") + urlencode(fields, quote_via=quote)


def _send_back(asked: Authorization, refusal: RequestError) -> ResponseReturnValue:
    access_log.line().refusal = refusal
    url = answer_url(asked, error_body(refusal))
    site = destination(asked.redirect_uri)
    if asked.client.vouched_for or is_on_device(site):
        return ToApp(url, 302)
    # Anyone can register a site, so redirecting unasked would make us an open redirector.
    return render_template("oauth/refused.html", refusal=refusal, url=url, site=site), 400


@dataclass(frozen=True)
class ReplaceOffer:
    """The app's connections to one agent. The owner may tick one for the new one to replace."""

    connections: list[Connection]
    ticked: Connection | None
    same_agent_only: bool  # the page made the tick, so it lapses if another agent is chosen


@blueprint.get("/authorize/<authorization_id>")
@public
def page(authorization_id: str) -> ResponseReturnValue:
    authorization = find_authorization(db(), authorization_id, browser(), now())
    if not signed_in():
        return to_sign_in(request.path)
    session[LAST_AUTHORIZATION] = authorization.id
    history = EarlierConnections(db(), authorization, me().user_id, now())
    earlier = _predecessor(history, typed()) or history.last()
    return render_template(
        "oauth/consent.html",
        client=authorization.client,
        resource=authorization.resource,
        destination=destination(authorization.redirect_uri),
        requested=authorization.resource.scopes.get(authorization.requested_scope),
        earlier=earlier,
        replacing=_offer_to_replace(history, earlier) if earlier else None,
        carried=carried_limits(earlier) if earlier and earlier.is_live(now()) else None,
        options=picker.options_at(node(), db(), me().user_id, authorization.resource),
    )


@blueprint.app_template_global()
def unanswered_authorization() -> Authorization | None:
    """Return the request that the person has left consent without answering, if it still can be."""
    if authorization_id := session.get(LAST_AUTHORIZATION):
        try:
            return find_authorization(db(), authorization_id, browser(), now())
        except RequestError:
            del session[LAST_AUTHORIZATION]
    return None


def _title() -> str:
    authorization_id = (request.view_args or {})["authorization_id"]
    authorization = find_authorization(db(), authorization_id, browser(), now())
    title = Title.CONNECT if request.form.get("decision") == "allow" else "Deny “{}”"
    return title.format(authorization.client.name)


@blueprint.post("/authorize/<authorization_id>")
@resumable(_title)
@posted_from(page)
def decide(authorization_id: str) -> ResponseReturnValue:
    authorization = find_authorization(db(), authorization_id, browser(), now(), or_decided=True)
    match request.form.get("decision"):
        case "allow":
            return _allow(authorization)
        case "deny":
            return cancel(authorization_id)
        case _:
            raise RequestError("Choose Allow or Deny.")


def _allow(authorization: Authorization) -> ResponseReturnValue:
    """Approve the request, and give the same reply if a double click sends the form twice.

    Codes are not stored, so the code is derived from the post. The same choices from the same
    browser give the same code, and other choices give one that does not exist.
    """
    code = derived_secret("ac", node().secret_key.encode(), f"{browser()} {submitted()}")
    reply = hand_back(authorization, {"code": code})

    def repeat(connection_id: str) -> ResponseReturnValue:
        authorizations.renew_code(db(), connection_id, code, now())
        db().commit()
        return reply

    if authorization.decided_at:
        return repeat(authorization.connection_id or "")
    return create_once(lambda: (_approve(authorization, code).id, reply), repeat, authorization.id)


def _approve(authorization: Authorization, code: str) -> Connection:
    client, resource = authorization.client, authorization.resource
    scope = resource.scopes.get(request.form.get("scope", ""))
    replaced = _to_replace(EarlierConnections(db(), authorization, me().user_id, now()))
    grant = read_grant(resource, scope.name, client.name, client.id)
    grant = replace(grant, replaces_id=replaced.id if replaced else None)
    choice = choose_agent(grant)

    authorizations.lock_client(db(), authorization, now())
    return authorizations.approve(node(), db(), authorization, lock_grant(grant, choice), code)


def _to_replace(history: EarlierConnections) -> Connection | None:
    """Return the connection that the owner ticked. Refuse if the page showed another's limits."""
    form = request.form
    predecessor = _predecessor(history, form)
    if predecessor and form.get("earlier", predecessor.id) != predecessor.id:
        shown = history.find(Connection.id == form["earlier"])
        if carried_limits(predecessor) != (carried_limits(shown[0]) if shown else Limits()):
            raise Conflict(
                "This app already has a connection with other limits. Check which limits carry"
                " over and what it would replace, then press Allow again."
            )
    return _ticked(history, form)


def _predecessor(history: EarlierConnections, form: Form) -> Connection | None:
    """Return the connection whose limits carry over, whether or not it is to be replaced."""
    ticked = _ticked(history, form, live(now()))
    if ticked or "agent_id" not in form:
        return ticked
    return history.last(live(now()), Connection.agent_id == form["agent_id"])


def _ticked(
    history: EarlierConnections, form: Form, *which: ColumnElement[bool]
) -> Connection | None:
    if not form.get("replace"):
        return None
    ticked = Connection.id == form["replace"]
    if "same_agent_only" in form:  # the box came ticked, and said so
        ticked &= Connection.agent_id == form.get("agent_id", "")
    return next(iter(history.find(ticked, *which)), None)


def _offer_to_replace(history: EarlierConnections, earlier: Connection) -> ReplaceOffer:
    to_agent = Connection.agent_id == earlier.agent_id
    others = history.find(live(now()), to_agent, Connection.id != earlier.id)
    own, ticked = history.own(to_agent), _ticked(history, typed(), live(now()))
    was_unticked = typed() and not typed().get("replace")
    return ReplaceOffer([earlier, *others], ticked or (None if was_unticked else own), bool(own))
