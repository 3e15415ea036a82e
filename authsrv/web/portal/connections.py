"""/connections: see, change and revoke what has access."""

from collections import defaultdict
from collections.abc import Sequence

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.core.errors import Refusal
from authsrv.core.events import history_of
from authsrv.domain.accounts.sessions import lock_session
from authsrv.domain.admin.account_lifecycle import revoke_own_connections
from authsrv.domain.agents.agents import find_ownership, ownerships_of
from authsrv.domain.connections import manage
from authsrv.domain.connections.limit_fields import sentences
from authsrv.domain.connections.limits import limits_of
from authsrv.domain.connections.models import Connection
from authsrv.domain.resources.resources import all_resources
from authsrv.domain.writes.approvals import count_waiting
from authsrv.domain.writes.ledger import spent_today
from authsrv.web.connection_form import read_limits, read_seen
from authsrv.web.context import db, node, now
from authsrv.web.forms import SEEN, done, posted_from
from authsrv.web.portal.paging import paged
from authsrv.web.session import me
from authsrv.web.step_up import assurance, resumable

blueprint = Blueprint("connections", __name__)

RECENTLY_ENDED = 10


@blueprint.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for(".index"))


@blueprint.get("/connections")
def index() -> ResponseReturnValue:
    user_id = me().user_id
    page = paged(lambda offset, limit: manage.live_connections(db(), user_id, now(), offset, limit))
    return render_template(
        "portal/connections.html",
        page=page,
        groups=_grouped(page.items),
        counts=manage.count_by_agent(db(), user_id, now()),
        ownerships={one.agent_id: one for one in ownerships_of(db(), user_id)},
        ended=manage.ended_connections(db(), user_id, now(), RECENTLY_ENDED),
        waiting=count_waiting(db(), user_id, now()),
        resources=all_resources(db()),
    )


@blueprint.get("/connections/<connection_id>")
def show(connection_id: str) -> ResponseReturnValue:
    connection = _mine(connection_id)
    is_live = connection.is_live(now())
    ownership = find_ownership(db(), me().user_id, connection.agent_id) if is_live else None
    return render_template(
        "portal/connection.html",
        connection=connection,
        ownership=ownership,
        limits=ownership and limits_of(connection, ownership.daily_limit),
        spent=ownership and spent_today(db(), ownership, now()),
        page=paged(lambda offset, limit: history_of(db(), connection.id, offset, limit)),
    )


@blueprint.post("/connections/<connection_id>/scope")
@resumable("Change the connection's access")
@posted_from(show)
def change_scope(connection_id: str) -> ResponseReturnValue:
    connection = _mine(connection_id)
    lock_session(db(), me())
    scope, seen = request.form.get("scope", ""), request.form.get(f"{SEEN}scope")
    manage.change_scope(node(), db(), connection, scope, seen, assurance())
    message = f"Access is now “{connection.access}”, from the next call."
    if "page" in request.form:
        return _back_to_list(message)
    return done(message, ".show", connection_id=connection_id)


@blueprint.post("/connections/<connection_id>/limits")
@resumable("Save the connection's limits")
@posted_from(show)
def change_limits(connection_id: str) -> ResponseReturnValue:
    connection = _mine(connection_id)
    lock_session(db(), me())
    resource = connection.resource
    typed, seen = read_limits(resource, connection.allowed_tools or ()), read_seen(resource)
    merged = manage.change_limits(node(), db(), connection, typed, seen, assurance())
    kept = sentences("{label} stays {value}.", merged.kept, merged.limits, resource)
    return done(" ".join(["The limits are saved.", *kept]), ".show", connection_id=connection_id)


@blueprint.post("/connections/<connection_id>/revoke")
@resumable("Revoke the connection")
def revoke(connection_id: str) -> ResponseReturnValue:
    connection = _mine(connection_id)
    manage.revoke(db(), me().user_id, now(), Connection.id == connection.id)
    return _back_to_list(f"“{connection.label}” no longer has access.")


@blueprint.post("/connections/revoke")
@resumable(lambda: "Revoke all connections" + ("" if "all" in request.form else " to the agent"))
def revoke_many() -> ResponseReturnValue:
    if agent_id := request.form.get("agent_id"):
        count = manage.revoke(db(), me().user_id, now(), Connection.agent_id == agent_id)
    elif "all" in request.form:
        count = revoke_own_connections(db(), me(), now())
    else:
        raise Refusal("Choose an agent, or all connections.")
    return done(f"Revoked {count} connection{'' if count == 1 else 's'}.", ".index")


def _grouped(connections: Sequence[Connection]) -> list[list[Connection]]:
    """Group by site, keeping verified apps apart from those that only claim the same site."""
    groups = defaultdict(list)
    for connection in connections:
        client = connection.client
        groups[connection.site, client and (client.domain or client.vouched_for)].append(connection)
    return list(groups.values())


def _back_to_list(message: str) -> ResponseReturnValue:
    number = request.form.get("page", 1, int)
    return done(message, ".index", page=number if number > 1 else None)


def _mine(connection_id: str) -> Connection:
    return manage.get_connection(db(), me().user_id, connection_id)
