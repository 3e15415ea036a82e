"""The sign-in page, the email code, and signing out."""

import re
from dataclasses import replace
from datetime import timedelta

from flask import (
    Blueprint,
    current_app,
    flash,
    redirect,
    render_template,
    request,
    session,
    url_for,
)
from flask.typing import ResponseReturnValue

from authsrv.core.errors import RequestError
from authsrv.core.rate_limits import RateLimit
from authsrv.domain.accounts import verification
from authsrv.domain.accounts.challenges import InvalidChallenge, Method, find_challenge
from authsrv.domain.accounts.models import BrowserSession
from authsrv.domain.accounts.sessions import end_sessions
from authsrv.domain.clients.redirects import destination
from authsrv.domain.connections.authorizations import find_authorization
from authsrv.domain.connections.models import Authorization
from authsrv.web import access_log
from authsrv.web.client_ip import requester
from authsrv.web.context import db, node, now
from authsrv.web.forms import posted_from
from authsrv.web.session import browser, is_fresh, local_path, public, signed_in, to_sign_in
from authsrv.web.signin.confirm import step_at
from authsrv.web.signin.intent import Intent, finish, read_intent
from authsrv.web.signin.visits import Site

blueprint = Blueprint("signin", __name__)

CODES = RateLimit("codes from your network", 200, timedelta(hours=1))


@blueprint.get("/login")
@public
def page() -> ResponseReturnValue:
    intent = read_intent()
    if intent.linking and not (signed_in() and is_fresh()):
        return to_sign_in(url_for(".page", **intent.query), fresh="1")
    if signed_in() and not intent.linking:
        if request.method == "GET" and ("fresh" not in request.args or is_fresh()):
            return redirect(intent.next)
        intent = replace(intent, confirming=True)
    authorization = None if signed_in() else _authorization_for(intent)
    if _has_nothing_to_show(intent):
        site: Site = current_app.extensions[Method.EXTERNAL]
        return site.begin(intent)
    return render_template(
        "signin/methods.html",
        intent=intent,
        offers_email=node().offers_email,
        authorization=authorization,
        destination=authorization and destination(authorization.redirect_uri),
    )


def _has_nothing_to_show(intent: Intent) -> bool:
    """Whether to go straight to the operator's login.

    Not if there is a message to show: a failure would loop, and signing out would sign in again.
    Nor if a change is pending, because the person must see it before their sign-in makes it.
    """
    if node().settings.sign_in_methods != {"external"} or request.method != "GET":
        return False
    return not (intent.linking or session.get("_flashes") or step_at(intent.next))


def _authorization_for(intent: Intent) -> Authorization | None:
    """Return the app's request that this sign-in is for. Refuse now if it cannot go on."""
    found = re.fullmatch(r"/authorize/(\w+)", intent.next)
    return found and find_authorization(db(), found[1], browser(), now())


@blueprint.post("/login")
@public
@posted_from(page)
def send_code() -> ResponseReturnValue:
    """Send a code. If "Send another" fails, the error is shown on the earlier code's page."""
    intent = read_intent()
    asked, typed = intent.begin(), request.form.get("email", "")
    shown = earlier = request.form.get("earlier", "")[:64]
    try:
        shown = verification.send_code(node(), db(), asked, typed, CODES, requester(), browser()).id
    except RequestError as refusal:
        if not earlier:
            raise
        access_log.refused(refusal)
        flash(refusal.message, "error")
    else:
        if earlier:
            flash("Another code is on its way.")
    return redirect(url_for(".code_page", challenge_id=shown, **intent.query), 303)


@blueprint.get("/login/code/<challenge_id>")
@public
def code_page(challenge_id: str) -> ResponseReturnValue:
    intent = read_intent()
    try:
        challenge = find_challenge(db(), challenge_id, Method.EMAIL, intent.binding, now())
    except InvalidChallenge as refusal:
        return lapsed_page(intent, refusal)
    return render_template(
        "signin/code.html", intent=intent, challenge=challenge, printed=node().prints_codes
    )


@blueprint.post("/login/code/<challenge_id>")
@public
@posted_from(code_page)
def check_code(challenge_id: str) -> ResponseReturnValue:
    intent = read_intent()
    code = request.form.get("code", "")
    proof, _ = verification.redeem_code(node(), db(), challenge_id, intent.binding, code)
    return redirect(finish(intent, proof), 303)


def lapsed_page(intent: Intent, refusal: InvalidChallenge) -> ResponseReturnValue:
    """Say why a code no longer works. Someone who signed in and went Back is told just that."""
    if refusal.lapsed and refusal.lapsed.spent_at and signed_in():
        return render_template("signin/done.html", intent=intent)
    access_log.refused(refusal)
    return render_template("signin/lapsed.html", intent=intent, lapsed=refusal.lapsed), 400


@blueprint.post("/logout")
@public
def sign_out() -> ResponseReturnValue:
    if mine := signed_in():
        end_sessions(db(), mine.user_id, BrowserSession.id == mine.id)
        db().commit()
    session.clear()
    if node().settings.offers("external"):
        name = node().settings.service_name
        flash(f"You are signed out here. To use another {name} account, switch to it there first.")
    return to_sign_in(local_path(request.args.get("next")))
