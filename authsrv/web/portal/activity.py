"""/activity: what a user's agents did, and the changes to their access."""

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from authsrv.core.errors import NotFound
from authsrv.domain.activity.entries import State
from authsrv.domain.activity.exports import activity_csv
from authsrv.domain.activity.timeline import ActivityFilter, connection_choices, read_entries
from authsrv.web.context import db, node, now
from authsrv.web.downloads import download, spend_download
from authsrv.web.portal.paging import paged
from authsrv.web.session import me

blueprint = Blueprint("activity", __name__)


@blueprint.get("/activity")
def index() -> ResponseReturnValue:
    which = _filter()
    return render_template(
        "portal/activity.html",
        which=which,
        page=paged(lambda offset, limit: read_entries(db(), which, now(), offset, limit)),
        connections=connection_choices(db(), which),
        states=[(state.value, state.label) for state in State],
    )


@blueprint.get("/activity.csv")
def export() -> ResponseReturnValue:
    which = _filter()
    spend_download(which.user_id)
    return download(activity_csv(node(), which), "activity.csv", "text/csv")


def _filter() -> ActivityFilter:
    agent_id, connection_id, state = map(request.args.get, ("agent", "connection", "state"))
    # Ignoring a bad filter would look like an answer, and PostgreSQL's text cannot hold a NUL.
    if (state and state not in list(State)) or "\0" in f"{agent_id}{connection_id}":
        raise NotFound("There is no such filter. Open Activity and choose one.")
    return ActivityFilter(me().user_id, agent_id, connection_id, State(state) if state else None)
