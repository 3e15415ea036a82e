"""The sign-in page, the email code, and signing out."""

from dataclasses import replace
from datetime import timedelta

from flask import Blueprint, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

from authsrv.core.rate_limits import RateLimit
from authsrv.domain.accounts import verification
from authsrv.domain.accounts.challenges import InvalidChallenge, Method, find_challenge
from authsrv.domain.accounts.models import BrowserSession
from authsrv.domain.accounts.sessions import end_sessions
from authsrv.web import access_log
from authsrv.web.client_ip import payer
from authsrv.web.context import db, node, now
from authsrv.web.forms import posted_from
from authsrv.web.session import browser, is_fresh, local_path, public, signed_in, to_sign_in
from authsrv.web.signin.intent import Intent, finish, read_intent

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
    return render_template("signin/methods.html", intent=intent, offers_email=node().offers_email)


@blueprint.post("/login")
@public
@posted_from(page)
def send_code() -> ResponseReturnValue:
    intent = read_intent()
    typed = request.form.get("email", "")
    challenge = verification.send_code(
        node(), db(), intent.begin(), typed, CODES, payer(), browser()
    )
    return redirect(url_for(".code_page", challenge_id=challenge.id, **intent.query), 303)


@blueprint.get("/login/code/<challenge_id>")
@public
def code_page(challenge_id: str) -> ResponseReturnValue:
    intent = read_intent()
    try:
        challenge = find_challenge(db(), challenge_id, Method.EMAIL, intent.binding, now())
    except InvalidChallenge as refusal:
        return lapsed_page(intent, refusal)
    return render_template(
        "signin/code.html", intent=intent, address=challenge.address, printed=node().prints_codes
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
    access_log.refused(refusal)
    return render_template("signin/lapsed.html", intent=intent), 400


@blueprint.post("/logout")
@public
def sign_out() -> ResponseReturnValue:
    if mine := signed_in():
        end_sessions(db(), mine.user_id, BrowserSession.id == mine.id)
        db().commit()
    session.clear()
    return to_sign_in(local_path(request.args.get("next")))
