"""/approvals: the owner's yes or no to a write, given where no model can give it."""

import json

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.core.errors import Refusal
from authsrv.core.events import Actor
from authsrv.domain.writes import approvals
from authsrv.domain.writes.queries import recent_twin
from authsrv.domain.writes.states import state_of
from authsrv.web.context import db, now
from authsrv.web.forms import posted_from
from authsrv.web.portal.paging import paged
from authsrv.web.session import me
from authsrv.web.step_up import assurance

blueprint = Blueprint("approvals", __name__, url_prefix="/approvals")


@blueprint.get("")
def index() -> ResponseReturnValue:
    page = paged(
        lambda offset, limit: approvals.waiting_for(db(), me().user_id, now(), offset, limit)
    )
    return render_template("portal/approvals.html", page=page)


@blueprint.get("/<write_id>")
def show(write_id: str) -> ResponseReturnValue:
    write = approvals.get_request(db(), me().user_id, write_id)
    # Escaped to ASCII, so that no look-alike or invisible character is approved unseen.
    arguments = json.dumps(json.loads(write.arguments), indent=2)
    return render_template(
        "portal/approval.html",
        write=write,
        state=state_of(write, now()),
        earlier=recent_twin(db(), write, now()),
        arguments=arguments,
    )


@blueprint.post("/<write_id>")
@posted_from(show)
def decide(write_id: str) -> ResponseReturnValue:
    write = approvals.get_request(db(), me().user_id, write_id)
    match request.form.get("decision"):
        case "allow":
            approvals.approve(db(), write, now(), assurance(write.id))
        case "deny":
            approvals.reject(db(), write, Actor.USER, now())
        case _:
            raise Refusal("Choose Approve or Reject.")
    db().commit()
    return redirect(url_for(".show", write_id=write_id), 303)
