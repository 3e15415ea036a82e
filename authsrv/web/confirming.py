"""Confirming who you are in the middle of a form, without losing the form.

A view passes `assurance()` to the domain and does nothing else. If that is not enough, the domain
raises `NeedsStepUp`, and `put_off` keeps the form as a step. /confirm/<id> shows what will change,
and posts the step's id to the form's own address, where the kept fields take its place.

A step is sent when the person presses Confirm there, or by itself straight after a sign-in whose
page showed it. Loading a page never sends it otherwise, and nothing does once it is cancelled.
"""

from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta

from flask import current_app, flash, g, redirect, request, session, url_for
from flask.typing import ResponseReturnValue
from werkzeug.datastructures import ImmutableMultiDict

from authsrv.core.errors import RequestError
from authsrv.core.rate_limits import RateLimit
from authsrv.core.secrets import digest
from authsrv.domain.accounts import step_up, webauthn_ceremonies
from authsrv.domain.accounts.challenges import Purpose
from authsrv.domain.accounts.models import Missing, Step
from authsrv.domain.accounts.step_up import STEP_LIFETIME, Assurance, NeedsStepUp, Proposal
from authsrv.web import access_log
from authsrv.web.context import db, for_machine, node, now
from authsrv.web.session import (
    MarkedView,
    browser,
    is_fresh,
    me,
    sent_csrf_token,
    session_binding,
    signed_in,
    this_page,
    to_sign_in,
)

PASSKEY_REQUESTS = RateLimit("passkey requests", 120, timedelta(minutes=1))
STEPS = RateLimit("changes that are waiting to be confirmed", 100, STEP_LIFETIME)
_NOT_KEPT = {"csrf_token", "passkey", "step"}


class StepGone(RequestError):
    message = (
        "That change waited too long, or was begun in another browser or account, so it was not"
        " made. Go back and start it again."
    )


def assurance() -> Assurance:
    """Return what this request's sender has proved."""
    # A step is confirmed once. Sending it again can only show what the first time created.
    fresh = is_fresh() and not g.get("step_is_repeated")
    return Assurance(node().settings.require_passkey, me(), fresh, g.get("passkey_id"), now=now())


def spend_passkey_answer(subject: str) -> None:
    """Check the form's passkey answer, if any, and commit. Call this before taking any lock.

    `subject`, such as a write's id, is what the form's button gave to `with_passkey`. After a
    wrong answer the request goes on with no passkey, and the domain asks again if it needs one.
    """
    if (answer := request.form.get("passkey")) is None:
        return
    binding = session_binding(Purpose.CONFIRM, subject)
    try:
        passkey = webauthn_ceremonies.verify_assertion(node(), db(), binding, answer)
    except RequestError as refusal:
        db().rollback()
        access_log.line().refusal = refusal
        g.passkey_id = None
    else:
        db().commit()
        g.passkey_id = passkey.id


def resumable(title: str | Callable[[], str]) -> Callable[[MarkedView], MarkedView]:
    """Keep this view's form if the sign-in has expired, and offer to finish it after the next."""

    def mark(view: MarkedView) -> MarkedView:
        view.step_title = title  # type: ignore[attr-defined]
        return view

    return mark


def put_off(needed: NeedsStepUp) -> ResponseReturnValue:
    """Undo this request's work, keep its form, and ask the person to confirm."""
    db().rollback()
    if request.method != "POST":
        return to_sign_in(this_page(), fresh="1")
    if g.get("step_is_repeated"):
        return redirect(page_of(g.step), 303)
    if "passkey_id" in g:
        flash("That passkey could not confirm this, so nothing has changed. Try again.", "error")
    return redirect(keep(me().user_id, needed.action, needed.missing), 303)


def put_off_until_signed_in() -> ResponseReturnValue:
    """Send a signed-out visitor to sign in, keeping the form of a view that is `resumable`."""
    title = getattr(current_app.view_functions[str(request.endpoint)], "step_title", None)
    user_id = session.get("account")
    # A form without the CSRF token may have come from another site.
    is_ours = request.method == "POST" and sent_csrf_token()
    if not (is_ours and title and user_id) or "step" in request.form:
        return to_sign_in(this_page())
    action = Proposal(title() if callable(title) else title)
    return to_sign_in(keep(user_id, action, Missing.FRESH_SIGN_IN))


def keep(
    user_id: str,
    action: Proposal,
    missing: Missing,
    *,
    url: str | None = None,
    form: dict[str, list[str]] | None = None,
    page: str | None = None,
) -> str:
    """Commit a step, by default for this request's form, and return the path that confirms it."""
    # Counted by session, even an ended one, so that nobody else can use up the owner's share.
    STEPS.spend(db(), session["_user_id"], now())
    step = Step(
        user_id=user_id,
        browser=digest(browser()),
        action=asdict(action),
        missing=missing,
        expires_at=now() + STEP_LIFETIME,
        url=url or _this_url(),
        page=page or (g.step.page if "step" in g else g.get("form_page") or this_page()),
        form=form or {name: sent for name, sent in request.form.lists() if name not in _NOT_KEPT},
    )
    db().add(step)
    db().commit()
    return page_of(step)


def page_of(step: Step) -> str:
    return url_for("confirm.page", step_id=step.id)


def find_step(step_id: str | None) -> Step | None:
    """Return the step, if it was begun in this browser by the account that is signed in."""
    if not (step_id and signed_in()):
        return None
    step = step_up.find_step(db(), step_id, browser(), now())
    return step if step and step.user_id == me().user_id else None


def resume_step() -> ResponseReturnValue | None:
    """If this request sends a step, put its kept fields in the form, and the step in `g.step`."""
    if request.method != "POST" or for_machine() or "step" not in request.form:
        return None
    step = find_step(request.form["step"])
    if step is None or step.url != _this_url():
        raise StepGone
    if step.is_open:
        spend_passkey_answer(step.id)
    g.step, g.step_is_repeated = step, not step_up.close_step(db(), step, sent_at=now())
    db().commit()
    if step.cancelled_at:
        return redirect(page_of(step), 303)
    request.form = ImmutableMultiDict(step.form)
    return None


def _this_url() -> str:
    return request.full_path.rstrip("?")
