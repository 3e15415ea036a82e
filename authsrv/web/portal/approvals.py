"""/approvals: the owner's yes or no to a write, given where no model can give it.

An open page fetches itself again with `?live`, and static/approvals.js copies in what has changed.
"""

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor
from authsrv.core.text import one_line, parse_amount
from authsrv.domain.accounts.sessions import lock_session
from authsrv.domain.accounts.step_up import Title
from authsrv.domain.activity.timeline import entry_of
from authsrv.domain.writes import approvals, outcomes, trusting
from authsrv.domain.writes.approvals import review
from authsrv.domain.writes.request_notifications import announce_answer
from authsrv.guard.protocol.write_fields import MAX_LINE
from authsrv.web import access_log
from authsrv.web.confirming import assurance, resumable, spend_passkey_answer
from authsrv.web.context import db, node, now
from authsrv.web.forms import SEEN, done, posted_from
from authsrv.web.portal.arguments import as_sent, lay_out
from authsrv.web.portal.paging import paged
from authsrv.web.session import me

blueprint = Blueprint("approvals", __name__, url_prefix="/approvals")
blueprint.add_app_template_filter(lay_out)
blueprint.add_app_template_filter(as_sent)

_MAX_KEPT = 100


@blueprint.before_request
def _log_no_updates() -> None:
    if request.method == "GET" and "live" in request.args:
        access_log.line().routine = True


@blueprint.app_template_global()
def all_answered() -> bool:
    return not approvals.count_waiting(db(), me().user_id, now())


@blueprint.get("")
def index() -> ResponseReturnValue:
    """List the open requests, and those named by `keep`, which stay to show how they ended."""
    user_id, keep = me().user_id, request.args.getlist("keep")[-_MAX_KEPT:]
    page = paged(lambda offset, limit: approvals.open_for(db(), user_id, now(), offset, limit))
    writes = {*page.items, *approvals.find_requests(db(), user_id, keep)}
    newest_first = sorted(writes, key=lambda write: (write.created_at, write.id), reverse=True)
    reviews = [review(db(), write, now()) for write in newest_first]
    return render_template("portal/approvals.html", page=page, reviews=reviews)


@blueprint.get("/<write_id>")
def show(write_id: str) -> ResponseReturnValue:
    try:
        write = approvals.get_request(db(), me().user_id, write_id)
    except NotFound as refusal:
        access_log.line().refusal = refusal
        return render_template("portal/approval_elsewhere.html"), 404
    entry = entry_of(db(), write, now()) if write.started_at else None
    return render_template("portal/approval.html", review=review(db(), write, now()), entry=entry)


@blueprint.post("/<write_id>")
@posted_from(show)
def decide(write_id: str) -> ResponseReturnValue:
    write = approvals.get_request(db(), me().user_id, write_id)
    match request.form.get("decision"):
        case "allow" if request.form.get("trust_payee", "") not in ("", "0", "false", "no", "off"):
            spend_passkey_answer(write.id)
            lock_session(db(), me())
            seen_trusted = request.form.get(f"{SEEN}trusted", "").split()
            trusting.approve_and_trust(node(), db(), write, assurance(), but=seen_trusted)
        case "allow":
            spend_passkey_answer(write.id)
            approvals.approve(db(), write, now(), assurance())
        case "deny":
            approvals.reject(db(), write, Actor.USER, now())
        case _:
            raise RequestError("Choose Approve or Reject.")
    announce_answer(node(), db(), me())
    db().commit()
    if "from_list" in request.form:
        return redirect(url_for(".index", keep=write.id, _anchor=write.id), 303)
    return redirect(url_for(".show", write_id=write_id), 303)


@blueprint.post("/<write_id>/outcome")
@resumable(Title.SETTLE)
@posted_from(show)
def settle(write_id: str) -> ResponseReturnValue:
    lock_session(db(), me())
    write = approvals.get_request(db(), me().user_id, write_id)
    seen_state = request.form.get(f"{SEEN}state")
    outcomes.settle(node(), db(), write, _settlement(), assurance(), seen_state)
    return done("Settled.", ".show", write_id=write_id)


def _settlement() -> outcomes.Settlement:
    outcome, typed = request.form.get("outcome"), request.form.get("amount_usd", "").strip()
    amount, note = parse_amount(typed) if typed else None, one_line(request.form.get("note", ""))
    if outcome not in ("succeeded", "failed", "not_run"):
        raise RequestError("Choose what happened.")
    if outcome == "not_run" and amount:
        raise RequestError("If nothing ran, leave the amount empty.")
    if outcome == "failed" and amount is None:
        raise RequestError("Enter the amount that it moved.")
    if len(note) > MAX_LINE:
        raise RequestError(f"Use at most {MAX_LINE} characters for the note.")
    return outcomes.Settlement(outcome=outcome, amount_usd=amount, note=note or None)
