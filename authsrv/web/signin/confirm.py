"""/confirm: the page that says what is about to change, and finishes it. See web/step_up.py."""

from typing import Any
from urllib.parse import parse_qsl, urlencode

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.domain.accounts import webauthn_ceremonies
from authsrv.domain.accounts.step_up import Missing, has_passkey, passkeys_of
from authsrv.domain.accounts.steps import Step
from authsrv.domain.accounts.users import Proof
from authsrv.web.context import db, node, now
from authsrv.web.session import is_fresh, me, to_sign_in
from authsrv.web.signin.intent import link, read_intent
from authsrv.web.step_up import PASSKEY_REQUESTS, StepGone, binding_for, find_step, resumed_step

blueprint = Blueprint("confirm", __name__, url_prefix="/confirm")


@blueprint.get("/<step_id>")
def page(step_id: str) -> ResponseReturnValue:
    step = find_step(step_id)
    if step is None:
        raise StepGone
    if step.missing is Missing.FRESH_SIGN_IN and not is_fresh() and not step.sent_at:
        return to_sign_in(url_for(".page", step_id=step_id, finish=1), fresh="1")
    needs_passkey = step.missing is Missing.PASSKEY
    enrolled = has_passkey(db(), me().user_id)
    return render_template(
        "signin/confirm.html",
        step=step,
        asks_passkey=needs_passkey and enrolled,
        must_enrol=needs_passkey and not enrolled and node().settings.require_passkey,
        # The sign-in page has shown the change already, so signing in there was the person's yes.
        finishes=not needs_passkey and "finish" in request.args,
    )


@blueprint.post("/options/<subject>")
def options(subject: str) -> dict[str, Any]:
    """Return a challenge that confirms only `subject`: a step's id or a write's."""
    PASSKEY_REQUESTS.spend(db(), me().id, now())
    mine = passkeys_of(db(), me().user_id)
    return webauthn_ceremonies.request_options(node(), db(), binding_for(subject), mine)


@blueprint.post("/link")
def link_proved() -> ResponseReturnValue:
    """Link an identity. Only `link` makes a step for this address, so its proof is genuine."""
    if resumed_step() is None:
        raise StepGone
    fields: dict[str, Any] = request.form.to_dict()
    return redirect(link(Proof(**fields), read_intent().next), 303)


@blueprint.app_template_global()
def step_at(path: str) -> Step | None:
    """Return the step that `path` confirms, if it is such a path."""
    prefix, _, step_id = path.partition("?")[0].rpartition("/")
    return find_step(step_id) if prefix == blueprint.url_prefix else None


@blueprint.app_template_global()
def back_from(step: Step) -> str:
    """Return the address of the step's form, filled in as it was sent."""
    path, _, query = step.page.partition("?")
    return f"{path}?{urlencode(dict(parse_qsl(query), resume=step.id))}"
