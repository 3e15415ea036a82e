"""The sign-in page, signing in by email code or passkey, and signing out."""

from dataclasses import replace
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs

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
from authsrv.domain.accounts import verification, webauthn_ceremonies
from authsrv.domain.accounts.challenges import Binding, InvalidChallenge, find_challenge
from authsrv.domain.accounts.models import Method
from authsrv.domain.accounts.sessions import end_session
from authsrv.domain.accounts.step_up import has_passkey, passkeys_of
from authsrv.domain.accounts.users import identities_of
from authsrv.domain.clients.registration import destination
from authsrv.domain.connections.authorizations import find_authorization
from authsrv.domain.lifecycle.sign_in import namesake_of
from authsrv.domain.passkeys import redeem_passkey
from authsrv.web import access_log
from authsrv.web.context import db, limit, node, now, requester
from authsrv.web.forms import posted_from
from authsrv.web.session import (
    browser,
    forget_sign_in,
    is_fresh,
    local_path,
    me,
    public,
    signed_in,
    to_sign_in,
)
from authsrv.web.signin.intent import Intent, finish, read_intent
from authsrv.web.signin.visits import back_to_sign_in, begin_visit

blueprint = Blueprint("signin", __name__)

CODES = RateLimit("codes from your network", 200, timedelta(hours=1))
PASSKEY_SIGN_INS = RateLimit("passkey sign-ins", 600, timedelta(minutes=1))


@blueprint.get("/login")
@public
def page() -> ResponseReturnValue:
    intent = replace(read_intent(), in_place=False)
    if intent.linking and not (signed_in() and is_fresh()):
        return to_sign_in(url_for(".page", **intent.query), fresh="1")
    if signed_in() and not intent.linking:
        if request.method == "GET" and ("fresh" not in request.args or is_fresh()):
            return redirect(intent.next)
        intent = replace(intent, confirming=True)
        if intent.step and not intent.step.is_open:
            return redirect(intent.next, 303)
        if me().authenticated_at is None and (other_ways := _stand_in_page(intent)):
            return other_ways
    authorization = None
    if not signed_in() and (authorization_id := intent.next_id("authorize")):
        # If the app's request cannot go on, say so before the person signs in for it.
        authorization = find_authorization(db(), authorization_id, browser(), now())
    if _has_nothing_to_show(intent):
        return begin_visit(current_app.extensions[Method.EXTERNAL], intent)
    return render_template(
        "signin/methods.html",
        intent=intent,
        offers_email=node().offers_email,
        authorization=authorization,
        destination=authorization and destination(authorization.redirect_uri),
    )


def _stand_in_page(intent: Intent) -> str | None:
    """Offer the account's passkey or a code, if it has either, in place of the operator's login."""
    linked = identities_of(db(), me().user_id) if node().sends_codes else []
    addresses = [one.address for one in linked if one.kind == "email"]
    passkey = node().settings.offers_passkeys and has_passkey(db(), me().user_id)
    if not (addresses or passkey):
        return None
    return render_template(
        "signin/stand_in.html",
        intent=intent,
        in_place=replace(intent, in_place=True),
        addresses=addresses,
        passkey=passkey,
    )


def _has_nothing_to_show(intent: Intent) -> bool:
    """Whether to go straight to the operator's login.

    Not if there is a message to show: a failure would loop, and signing out would sign in again.
    Nor if a change is pending, because the person must see it before their sign-in makes it.
    """
    if node().settings.sign_in_methods != {"external"} or request.method != "GET":
        return False
    return not (intent.linking or session.get("_flashes") or intent.step)


@blueprint.app_template_global()
def cancel_action(intent: Intent) -> str | None:
    """Return where Cancel posts to, if a step or an app is waiting for this sign-in."""
    if step_id := intent.next_id("confirm"):
        return url_for("confirm.cancel", step_id=step_id)
    if not signed_in() and (authorization_id := intent.next_id("authorize")):
        return url_for("consent.cancel", authorization_id=authorization_id)
    return None


@blueprint.app_template_global()
def cancel_link(intent: Intent) -> str:
    """Return the page that the person came from. The page for linking would send them back here."""
    path, _, query = intent.next.partition("?")
    if path == url_for("signin.page"):
        return local_path(parse_qs(query).get("next", [""])[0])
    return intent.next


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
        access_log.line().refusal = refusal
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
    access_log.line().refusal = refusal
    return render_template("signin/lapsed.html", intent=intent, lapsed=refusal.lapsed), 400


@blueprint.get("/login/namesake")
def namesake_page() -> ResponseReturnValue:
    """Tell someone who has landed in an empty account how to reach the one that they meant."""
    intent, namesake = read_intent(), namesake_of(node(), db(), me().method)
    if namesake is None:
        return redirect(intent.next)
    return render_template("signin/namesake.html", intent=intent, namesake=namesake)


@blueprint.post("/logout")
@public
def sign_out() -> ResponseReturnValue:
    if mine := signed_in():
        end_session(db(), mine)
        db().commit()
    forget_sign_in()
    if node().settings.offers("external"):
        name = node().settings.service_name
        flash(f"You are signed out here. To use another {name} account, switch to it there first.")
    return to_sign_in(local_path(request.args.get("next")))


@blueprint.post("/login/passkey/options")
@public
def passkey_options() -> dict[str, Any]:
    limit(PASSKEY_SIGN_INS)
    mine = passkeys_of(db(), earlier.user_id) if (earlier := signed_in()) else []
    return webauthn_ceremonies.request_options(node(), db(), _passkey_binding(), mine)


@blueprint.post("/login/passkey")
@public
def check_passkey() -> ResponseReturnValue:
    intent, answer = replace(read_intent(), linking=False), request.form.get("passkey", "")
    try:
        proof = redeem_passkey(node(), db(), _passkey_binding(), answer)
        return redirect(finish(intent, proof), 303)
    except RequestError as refusal:
        return back_to_sign_in(intent, refusal)


def _passkey_binding() -> Binding:
    intent = replace(read_intent(), linking=False)
    if not intent.in_place:
        verification.require_method(node(), "passkey")
    return intent.binding
