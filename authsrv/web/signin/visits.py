"""Sending the browser to another site to sign in, and taking it back.

A visit is a challenge that remembers the intent. It is kept in the database rather than the
session's cookie, so the app's request is not lost whatever happens in the browser meanwhile.
"""

from dataclasses import asdict
from datetime import timedelta
from typing import Protocol

from authlib.common.urls import add_params_to_uri
from flask import Blueprint, Flask, flash, redirect, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.core.errors import RequestError
from authsrv.core.rate_limits import RateLimit
from authsrv.core.secrets import digest
from authsrv.domain.accounts import challenges
from authsrv.domain.accounts.external import redeem_login
from authsrv.domain.accounts.models import Challenge, Method
from authsrv.domain.accounts.sessions import end_session
from authsrv.domain.accounts.users import Proof
from authsrv.web import access_log
from authsrv.web.context import db, limit, node, now
from authsrv.web.session import HOME, came_from_operators_login, me, public, signed_in
from authsrv.web.signin.intent import Intent, finish, read_intent

VISITS = RateLimit("sign-ins from your network", 600, timedelta(minutes=1))


class Site(Protocol):
    """Somewhere to sign in."""

    method: Method
    returns: tuple[str, str]  # its callback's parameters: the visit's id and a single-use answer

    def url_for(self, intent: Intent, visit_id: str) -> str: ...

    def prove(self, visit: Challenge, answer: str) -> Proof: ...


class HandOff:
    """The operator's own login page. See accounts/external.py."""

    method, returns = Method.EXTERNAL, ("login_challenge", "login_verifier")

    def url_for(self, intent: Intent, visit_id: str) -> str:
        url = str(node().settings.login_url)
        prompt = [("prompt", "login")] if intent.confirming else []
        return add_params_to_uri(url, [("login_challenge", visit_id), *prompt])

    def prove(self, visit: Challenge, answer: str) -> Proof:
        return redeem_login(visit, answer, now())


def install(app: Flask, site: Site) -> None:
    """Add the site's button and callback under /login/<method>."""
    blueprint = Blueprint(site.method, __name__, url_prefix=f"/login/{site.method}")
    begin, callback = lambda: begin_visit(site, read_intent()), lambda: _end_visit(site)
    blueprint.add_url_rule("", "begin", public(begin), methods=["POST"])
    blueprint.add_url_rule("/callback", "callback", public(callback))
    if site.method is Method.EXTERNAL:
        blueprint.add_url_rule("/again", "again", public(lambda: _ask_again(site)))
    app.register_blueprint(blueprint)
    app.extensions[site.method] = site


def _ask_again(site: Site) -> ResponseReturnValue:
    """Sign in as whoever is at the operator's login now, who may not be the session's owner.

    The session ends first, so that a visit which fails or is abandoned leaves nobody signed in.
    """
    next_path = read_intent().next
    if came_from_operators_login():
        end_session(db(), me())
        db().commit()
    elif signed_in():
        return redirect(next_path)
    return begin_visit(site, Intent(linking=False, next=next_path))


def begin_visit(site: Site, intent: Intent) -> ResponseReturnValue:
    """Commit a visit, and redirect to the site."""
    binding = intent.begin().binding
    limit(VISITS)
    context = {"intent": asdict(intent)}
    visit = challenges.commit_challenge(db(), site.method, binding, now(), context=context)
    try:
        return redirect(site.url_for(intent, visit.id), 303)
    except RequestError as refusal:
        return back_to_sign_in(intent, refusal)


def _end_visit(site: Site) -> ResponseReturnValue:
    """Sign in as whoever the site has vouched for."""
    visit_id, answer = (request.args.get(name, "") for name in site.returns)
    visit = db().get(Challenge, visit_id) if visit_id.isprintable() else None
    if visit is None or visit.method is not site.method:
        return back_to_sign_in(
            Intent(linking=False, next=HOME), _expired("Its id is unknown here.")
        )
    intent, fingerprint = Intent(**visit.context["intent"]), digest(answer).hex()
    try:
        if visit.binding != intent.binding.digest:
            raise _expired("It was begun in another browser or session.")
        if signed_in() and visit.context.get("answer") == fingerprint:
            return redirect(intent.next, 303)  # a reload, or Forward
        if visit.expires_at <= now() or (visit.spent_at and not signed_in()):
            raise _expired("It is spent or expired.")
        # A provider can answer a spent visit anew, if the person goes Back to another account.
        proof = site.prove(visit, answer)
        if not visit.spent_at:
            challenges.spend(db(), Challenge.id == visit.id, now())
        visit.context = {"intent": visit.context["intent"], "answer": fingerprint}
        return redirect(finish(intent, proof), 303)
    except challenges.InvalidChallenge as invalid:
        return back_to_sign_in(intent, _expired(invalid.cause))
    except RequestError as refusal:
        return back_to_sign_in(intent, refusal)


def _expired(cause: str | None) -> RequestError:
    return RequestError("That sign-in has expired, or was begun elsewhere. Try again.", cause=cause)


def back_to_sign_in(intent: Intent, refusal: RequestError) -> ResponseReturnValue:
    db().rollback()
    access_log.line().refusal = refusal
    flash(refusal.message, "error")
    fresh = "1" if intent.confirming else None
    return redirect(url_for("signin.page", fresh=fresh, **intent.query), 303)
