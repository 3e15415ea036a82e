"""/account: sign-in methods, signed-in browsers, and securing or deleting the account."""

from flask import Blueprint, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.domain import passkeys
from authsrv.domain.accounts.sessions import sessions_of
from authsrv.domain.accounts.step_up import Change, NeedsStepUp, Proposal, Title, passkeys_of
from authsrv.domain.accounts.users import identities_of
from authsrv.domain.agents.agents import ownerships_of
from authsrv.domain.lifecycle import account_lifecycle
from authsrv.domain.lifecycle.personal_data import export_user
from authsrv.domain.ownership.picker import ask_owned_through
from authsrv.web.confirming import assurance, resumable
from authsrv.web.context import db, download, node, now, spend_download
from authsrv.web.forms import done, posted_from
from authsrv.web.portal.passkeys import say_removed
from authsrv.web.session import browser, forget_sign_in, me

blueprint = Blueprint("account", __name__, url_prefix="/account")


@blueprint.get("")
def index() -> ResponseReturnValue:
    return render_template(
        "portal/account.html",
        identities=identities_of(db(), me().user_id),
        passkeys=passkeys_of(db(), me().user_id),
        sessions=sessions_of(db(), me().user_id, now()),
    )


@blueprint.get("/export")
def export() -> ResponseReturnValue:
    spend_download(me().user_id)
    return download(export_user(node(), me().user_id), "account.json", "application/json")


@blueprint.post("/sessions/<session_id>/end")
def end_session(session_id: str) -> ResponseReturnValue:
    account_lifecycle.sign_out_browser(db(), me(), browser(), session_id)
    return done("That browser is signed out.", ".index")


@blueprint.get("/unlink")
def unlink_page() -> ResponseReturnValue:
    name, user_id = request.args.get("identity", ""), me().user_id
    [identity], remaining = account_lifecycle.split_identities(node(), db(), user_id, [name])
    address = account_lifecycle.rejoins_by(db(), identity)
    both = [name, address.name] if address and set(remaining) - {address} else []
    return render_template(
        "portal/unlink.html",
        identity=identity,
        why_it_stays=account_lifecycle.why_it_stays(db(), me(), [identity], remaining, now()),
        address=address,
        lost=ask_owned_through(node(), db(), user_id, [name]),
        lost_with_both=both and ask_owned_through(node(), db(), user_id, both),
    )


@blueprint.post("/unlink")
@resumable(Title.UNLINK)
@posted_from(unlink_page)
def unlink() -> ResponseReturnValue:
    identities = [request.args.get("identity", ""), *request.args.getlist("also")]
    account_lifecycle.unlink(node(), db(), assurance(), browser(), identities)
    return done("Unlinked. Your other browsers are signed out.", ".index")


@blueprint.get("/secure")
def secure_page() -> ResponseReturnValue:
    identities = identities_of(db(), me().user_id)
    return render_template(
        "portal/secure.html",
        identities=identities,
        passkeys=passkeys_of(db(), me().user_id),
        secured="done" in request.args,
    )


@blueprint.post("/secure")
@resumable("Secure your account")
def secure() -> ResponseReturnValue:
    """Secure the account at once, and then deal with lost passkeys, which may need confirming.

    Confirming sends the form again, which also ends whatever such a passkey has begun meanwhile.
    """
    account_lifecycle.secure_account(node(), db(), me(), browser())
    flash("Other browsers are signed out, every connection has ended, and no payee is trusted.")
    g.form_page = url_for(".secure_page", done=1)
    if lost := request.form.getlist("lost"):
        try:
            removed = passkeys.remove_lost(node(), db(), assurance(), lost)
        except NeedsStepUp as needed:
            again = Change("Other browsers, apps and keys", "any new ones lose their access too")
            needed.action = Proposal(needed.action.title, (*needed.action.changes, again))
            raise
        return done(say_removed(removed) if removed else "Recovery has started.", g.form_page)
    return redirect(g.form_page, 303)


@blueprint.get("/delete")
def delete_page() -> ResponseReturnValue:
    agents = [ownership.agent for ownership in ownerships_of(db(), me().user_id)]
    active = [agent for agent in agents if agent.is_local and not agent.archived_at]
    return render_template("portal/delete.html", active=active)


@blueprint.post("/delete")
@resumable(Title.DELETE)
@posted_from(delete_page)
def delete() -> ResponseReturnValue:
    account_lifecycle.delete_account(node(), db(), assurance())
    forget_sign_in()
    return done("Your account is deleted.", "signin.page")
