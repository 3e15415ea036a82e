"""/account/passkeys: adding, naming and removing passkeys, and recovering without one."""

from typing import Any

from flask import Blueprint, flash, g, redirect, render_template, request, session
from flask.typing import ResponseReturnValue

from authsrv.domain.accounts import webauthn_ceremonies
from authsrv.domain.accounts.challenges import Binding, Purpose
from authsrv.domain.accounts.models import Recovery
from authsrv.domain.accounts.step_up import has_passkey, passkeys_of
from authsrv.domain.passkeys import enrolment, recovery
from authsrv.domain.passkeys.enrolment import is_provisional
from authsrv.web.context import db, for_machine, node, now
from authsrv.web.forms import done, posted_from
from authsrv.web.session import browser, local_path, me, signed_in
from authsrv.web.step_up import PASSKEY_REQUESTS, assurance, spend_passkey_answer

blueprint = Blueprint("passkeys", __name__, url_prefix="/account/passkeys")


@blueprint.post("/options")
def options() -> dict[str, Any]:
    PASSKEY_REQUESTS.spend(db(), me().id, now())
    user_id = me().user_id
    return webauthn_ceremonies.creation_options(
        node(), db(), _binding(), user_id, me().method.label, passkeys_of(db(), user_id)
    )


@blueprint.post("")
def add() -> ResponseReturnValue:
    answer, name = request.form.get("new_passkey", ""), request.form.get("name", "")
    passkey = enrolment.add_passkey(node(), db(), assurance(), _binding(), answer, name)
    db().commit()
    flash(f"The passkey “{passkey.name}” is added. From now on, it approves whatever could spend.")
    return _to_next()


@blueprint.post("/<passkey_id>/rename")
def rename(passkey_id: str) -> ResponseReturnValue:
    passkey = enrolment.rename_passkey(db(), assurance(), passkey_id, request.form.get("name", ""))
    return done(f"It is now called “{passkey.name}”.", "account.index")


@blueprint.post("/<passkey_id>/remove")
def remove(passkey_id: str) -> ResponseReturnValue:
    passkey = enrolment.remove_passkey(node(), db(), assurance(), passkey_id)
    return done(f"“{passkey.name}” is removed. Delete it from your device too.", "account.index")


@blueprint.post("/not-now")
def decline() -> ResponseReturnValue:
    session["declined_passkey"] = True
    return _to_next()


@blueprint.get("/recover")
def recover_page() -> ResponseReturnValue:
    mine = passkeys_of(db(), me().user_id)
    can_remove = not mine or is_provisional(mine[0], now())
    return render_template("portal/recover.html", can_remove=can_remove)


@blueprint.post("/recover")
@posted_from(recover_page)
def recover() -> ResponseReturnValue:
    recovery.start_recovery(node(), db(), assurance())
    return done("Recovery has started.", "account.index")


@blueprint.post("/recover/cancel")
def cancel_recovery() -> ResponseReturnValue:
    spend_passkey_answer("recovery")
    recovery.cancel_recovery(node(), db(), assurance())
    message = "The recovery is cancelled. If you did not start it, secure your account."
    return done(message, "account.index")


@blueprint.before_app_request
def _show_or_finish_recovery() -> None:
    """Find a recovery for every page's banner, and finish one that pruning has yet to reach."""
    if request.blueprint in (None, "brand") or for_machine() or not signed_in():
        return
    if (under_way := db().get(Recovery, me().user_id)) is None:
        return
    if under_way.due_at > now():
        db().expunge(under_way)  # an error page shows it too, without the database
        g.recovery = under_way
    else:
        recovery.finish_recovery(node(), db(), under_way.user_id, now())
        db().commit()


@blueprint.app_template_global("has_passkey")
def _has_passkey() -> bool:
    if "has_passkey" not in g:
        g.has_passkey = has_passkey(db(), me().user_id)
    return bool(g.has_passkey)


@blueprint.app_template_global()
def should_offer_passkey() -> bool:
    if not node().settings.offers_passkeys or "declined_passkey" in session or _has_passkey():
        return False
    return enrolment.has_granted_trading(db(), me().user_id)


def _binding() -> Binding:
    return Binding(Purpose.ENROL, f"{browser()} {me().user_id}")


def _to_next() -> ResponseReturnValue:
    return redirect(local_path(request.form.get("next", "/account")), 303)
