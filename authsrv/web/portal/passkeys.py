"""/account/passkeys: adding, naming and removing passkeys, and recovering without one."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from flask import Blueprint, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

from authsrv.domain import passkeys
from authsrv.domain.accounts import webauthn_ceremonies
from authsrv.domain.accounts.challenges import InvalidChallenge, Purpose, find_challenge, spend
from authsrv.domain.accounts.models import Challenge, Method, Passkey
from authsrv.domain.accounts.step_up import has_passkey, passkeys_of
from authsrv.web.confirming import PASSKEY_REQUESTS, assurance, spend_passkey_answer
from authsrv.web.context import db, for_machine, node, now, per_request
from authsrv.web.forms import done, posted_from
from authsrv.web.session import me, next_page, session_binding, signed_in

blueprint = Blueprint("passkeys", __name__, url_prefix="/account/passkeys")


@blueprint.post("/options")
@blueprint.post("/new/<challenge_id>/options")
def options(challenge_id: str | None = None) -> dict[str, Any]:
    """Let the device make a passkey. If the owner must confirm first, the script posts to `add`."""
    PASSKEY_REQUESTS.spend(db(), me().id, now())
    db().commit()
    challenge_id = _challenge(challenge_id).id if challenge_id else _begin_adding()
    user_id = me().user_id
    return webauthn_ceremonies.creation_options(
        node(), challenge_id, user_id, me().method.label, passkeys_of(db(), user_id)
    )


@blueprint.post("")
def add() -> ResponseReturnValue:
    if (answer := request.form.get("new_passkey")) is None:
        PASSKEY_REQUESTS.spend(db(), me().id, now())
        return redirect(url_for(".new_page", challenge_id=_begin_adding(), next=_next()), 303)
    binding, name = session_binding(Purpose.ENROL), request.form.get("name", "")
    passkey = passkeys.add_passkey(node(), db(), assurance(), binding, answer, name)
    message = f"The passkey “{passkey.name}” is added. From now on, approving a trade takes it."
    return done(message, _next())


@blueprint.get("/new/<challenge_id>")
def new_page(challenge_id: str) -> ResponseReturnValue:
    """The owner has confirmed. A browser makes a passkey only on a further click."""
    try:
        _challenge(challenge_id)
    except InvalidChallenge:  # they have made it and gone Back, or have waited too long
        return redirect(_next())
    return render_template("portal/new_passkey.html", challenge_id=challenge_id, next=_next())


@blueprint.post("/new/<challenge_id>/cancel")
def cancel_new(challenge_id: str) -> ResponseReturnValue:
    """Discard the confirmation, so that nobody can go Back and add a passkey of their own."""
    with suppress(InvalidChallenge):
        spend(db(), Challenge.id == _challenge(challenge_id).id, now())
        db().commit()
    return redirect(_next(), 303)


@blueprint.post("/<passkey_id>/rename")
def rename(passkey_id: str) -> ResponseReturnValue:
    passkey = passkeys.rename_passkey(db(), assurance(), passkey_id, request.form.get("name", ""))
    return done(f"It is now called “{passkey.name}”.", "account.index")


@blueprint.post("/<passkey_id>/remove")
def remove(passkey_id: str) -> ResponseReturnValue:
    way = passkeys.remove_passkeys if "with_passkey" in request.form else passkeys.remove_early
    return done(say_removed(way(node(), db(), assurance(), [passkey_id])), "account.index")


def say_removed(removed: list[Passkey]) -> str:
    verb, them = ("is", "it") if len(removed) == 1 else ("are", "them")
    return f"{passkeys.names_of(removed)} {verb} removed. Delete {them} from your devices too."


@blueprint.post("/not-now")
def decline() -> ResponseReturnValue:
    session["declined_passkey"] = True
    return redirect(_next(), 303)


@blueprint.get("/recover")
def recover_page() -> ResponseReturnValue:
    mine = passkeys_of(db(), me().user_id)
    return render_template("portal/recover.html", passkeys=mine, next=_next())


@blueprint.post("/recover")
@posted_from(recover_page)
def recover() -> ResponseReturnValue:
    passkeys.start_recovery(node(), db(), assurance())
    return done("Recovery has started.", _next())


@blueprint.post("/recover/cancel")
def cancel_recovery() -> ResponseReturnValue:
    spend_passkey_answer("recovery")
    passkeys.cancel_recovery(node(), db(), assurance())
    message = "The recovery is cancelled. If you did not start it, secure your account."
    return done(message, "account.index")


@blueprint.before_app_request
def _find_banners() -> None:
    """An error page shows these banners too, so they hold nothing that needs the database."""
    if request.blueprint in (None, "brand") or for_machine() or not signed_in():
        return
    user_id = me().user_id
    under_way, held_until = passkeys.recovery_and_hold(node(), db(), user_id)
    if under_way:
        db().expunge(under_way)
        g.recovery = under_way
    if held_until and held_until > now():
        g.held_until = held_until
    elif held_until and request.method == "GET":
        paused = passkeys.still_paused(db(), user_id, held_until, now())
        g.still_paused = [agent.name for agent in paused]


@blueprint.app_template_global()
def removable_until(mine: list[Passkey]) -> datetime | None:
    """Return until when any sign-in method can remove an account's passkeys, if it still can."""
    if mine and passkeys.is_provisional(mine[0], now()):
        return mine[0].enrolled_at + passkeys.WAITING_PERIOD
    return None


@blueprint.app_template_global()
def has_unapproved_trading() -> bool:
    return passkeys.has_unapproved_trading(db(), me().user_id, now())


@blueprint.app_template_global("has_passkey")
@per_request
def _has_passkey() -> bool:
    return has_passkey(db(), me().user_id)


@blueprint.app_template_global()
def should_offer_passkey() -> bool:
    if not node().settings.offers_passkeys or "declined_passkey" in session or _has_passkey():
        return False
    return passkeys.has_granted_trading(db(), me().user_id)


def _begin_adding() -> str:
    return passkeys.begin_adding(node(), db(), assurance(), session_binding(Purpose.ENROL))


def _challenge(challenge_id: str) -> Challenge:
    return find_challenge(db(), challenge_id, Method.PASSKEY, session_binding(Purpose.ENROL), now())


def _next() -> str:
    return next_page("/account")
