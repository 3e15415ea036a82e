"""/confirm: the page that says what is about to change, and finishes it. See web/confirming.py."""

from typing import Any
from urllib.parse import parse_qsl, urlencode

from flask import Blueprint, g, redirect, render_template, request, session
from flask.typing import ResponseReturnValue

from authsrv.domain.accounts import step_up, webauthn_ceremonies
from authsrv.domain.accounts.challenges import Purpose
from authsrv.domain.accounts.models import Missing, Step
from authsrv.domain.accounts.step_up import has_passkey, passkeys_of
from authsrv.domain.accounts.users import Proof
from authsrv.web.confirming import PASSKEY_REQUESTS, StepGone, assurance, find_step, page_of
from authsrv.web.context import db, node, now
from authsrv.web.forms import done
from authsrv.web.session import HOME, browser, cancels, is_fresh, me, session_binding, to_sign_in
from authsrv.web.signin.intent import SIGNED_IN_FOR, link, read_intent

blueprint = Blueprint("confirm", __name__, url_prefix="/confirm")


@blueprint.get("/<step_id>")
def page(step_id: str) -> ResponseReturnValue:
    step = find_step(step_id)
    if step is None:
        raise StepGone
    if step.is_open and step.missing is Missing.FRESH_SIGN_IN and not is_fresh():
        return to_sign_in(page_of(step), fresh="1")
    needs_passkey = step.missing is Missing.PASSKEY
    enrolled = has_passkey(db(), me().user_id)
    return render_template(
        "signin/confirm.html",
        step=step,
        asks_passkey=needs_passkey and enrolled,
        must_enrol=needs_passkey and not enrolled and node().settings.require_passkey,
        finishes=session.pop(SIGNED_IN_FOR, None) == step.id and not needs_passkey,
    )


@blueprint.post("/<step_id>/cancel")
@cancels
def cancel(step_id: str) -> ResponseReturnValue:
    """Discard the step, and go back to its form. The sign-in may have ended meanwhile."""
    step = step_up.find_step(db(), step_id, browser(), now())
    if step is None:
        return redirect(HOME, 303)
    step_up.close_step(db(), step, cancelled_at=now())
    db().commit()
    if step.sent_at:
        return redirect(page_of(step), 303)
    return done("Cancelled, so it was not done.", back_from(step))


@blueprint.post("/options/<subject>")
def options(subject: str) -> dict[str, Any]:
    """Return a challenge that confirms only `subject`: a step's id or a write's."""
    PASSKEY_REQUESTS.spend(db(), me().id, now())
    binding, mine = session_binding(Purpose.CONFIRM, subject), passkeys_of(db(), me().user_id)
    return webauthn_ceremonies.request_options(node(), db(), binding, mine)


@blueprint.post("/link")
def link_proved() -> ResponseReturnValue:
    """Link a step's identity. It was proved: only `intent.finish` keeps a step for this URL."""
    if "step" not in g:
        raise StepGone
    fields: dict[str, Any] = request.form.to_dict()
    link(Proof(**fields), assurance())
    return redirect(read_intent().next, 303)


@blueprint.app_template_global()
def back_from(step: Step) -> str:
    """Return the address of the step's form, filled in as it was sent."""
    path, _, query = step.page.partition("?")
    return f"{path}?{urlencode(dict(parse_qsl(query), resume=step.id))}"
