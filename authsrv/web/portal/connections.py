"""/connections: see, change and revoke what has access.

Revoking one connection, an agent's or all asks once, and `decision=allow` answers.
"""

from functools import partial

from flask import Blueprint, flash, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.core.errors import RequestError
from authsrv.core.text import counted, one_line
from authsrv.domain.accounts.sessions import lock_session
from authsrv.domain.activity import timeline
from authsrv.domain.activity.attention import changes_by_operator, needing_attention
from authsrv.domain.agents.agents import find_ownership
from authsrv.domain.connections import manage
from authsrv.domain.connections.limit_fields import sentences
from authsrv.domain.connections.limits import agent_limits, limits_of
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.search import AccessFilter, Filter, Search, StatusFilter
from authsrv.domain.lifecycle.account_lifecycle import revoke_own_connections
from authsrv.domain.writes.ledger import DAY, tally, unpriced_since
from authsrv.web.confirming import assurance, resumable
from authsrv.web.connection_form import read_edited_limits, read_seen
from authsrv.web.context import db, node, now
from authsrv.web.forms import SEEN, done, posted_from
from authsrv.web.portal.agent_names import my_ownerships
from authsrv.web.portal.paging import paged
from authsrv.web.session import me, next_page

blueprint = Blueprint("connections", __name__)

MAX_SEARCH_WORDS = 8
ACTIVITY_SHOWN = 8
CHANGES_SHOWN = 3
NAMED = 5  # how many of the connections the question lists


@blueprint.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for(".index"))


@blueprint.get("/connections")
def index() -> ResponseReturnValue:
    search, which = Search(db(), me().user_id, now()), _read_filter()
    is_mailed = node().mailer and me().method.address
    return render_template(
        "portal/connections.html",
        by_operator=[] if is_mailed else changes_by_operator(db(), me(), now(), CHANGES_SHOWN + 1),
        changes_shown=CHANGES_SHOWN,
        which=which,
        is_filtered=which != Filter(),
        page=paged(partial(search.find, which), search.total(which)),
        counts=search.counts(Filter()),
        unused=search.total(Filter(status=StatusFilter.UNUSED)),
        attention=needing_attention(db(), me().user_id, my_ownerships(), now()),
        ownerships={one.agent_id: one for one in my_ownerships()},
        resources=search.resources,
    )


@blueprint.get("/connections/<connection_id>")
def show(connection_id: str) -> ResponseReturnValue:
    connection = manage.get_connection(db(), me().user_id, connection_id)
    is_live = connection.is_live(now())
    ownership = find_ownership(db(), me().user_id, connection.agent_id) if is_live else None
    its = timeline.ActivityFilter(me().user_id, connection_id=connection_id)
    return render_template(
        "portal/connection.html",
        connection=connection,
        ownership=ownership,
        limits=ownership and limits_of(connection, agent_limits(ownership)),
        tally=ownership and tally(db(), ownership, now()),
        unpriced_today=ownership and unpriced_since(db(), ownership, now() - DAY),
        activity=timeline.read_entries(db(), its, now(), 0, ACTIVITY_SHOWN),
    )


@blueprint.post("/connections/<connection_id>")
@resumable("Save the connection's settings")
@posted_from(show)
def save(connection_id: str) -> ResponseReturnValue:
    connection = manage.get_connection(db(), me().user_id, connection_id)
    lock_session(db(), me())
    form, resource = request.form, connection.resource
    wanted = manage.Edit(form.get("scope"), form.get("label"), read_edited_limits(connection))
    seen = manage.Edit(form.get(f"{SEEN}scope"), form.get(f"{SEEN}label"), read_seen(resource))
    owner = manage.lock_for_edit(db(), connection, now())
    merged = manage.change_connection(node(), db(), connection, owner, wanted, assurance(), seen)
    kept = sentences("{label} stays {value}.", merged.kept, merged.limits, resource)
    message = " ".join([f"Saved. Its access is “{connection.access}”.", *kept])
    return done(message, ".show", connection_id=connection_id)


@blueprint.get("/connections/<connection_id>/revoke")
def ask_to_revoke(connection_id: str) -> ResponseReturnValue:
    connection = manage.get_connection(db(), me().user_id, connection_id)
    if not connection.is_live(now()):
        return done(f"“{connection.label}” has already ended.", next_page())
    return render_template("portal/revoke.html", connection=connection, back=next_page())


@blueprint.post("/connections/<connection_id>/revoke")
@resumable(lambda: _title("Revoke the connection"))
def revoke(connection_id: str) -> ResponseReturnValue:
    connection = manage.get_connection(db(), me().user_id, connection_id)
    if request.form.get("decision") != "allow":
        return _undecided(".ask_to_revoke", connection_id=connection_id)
    manage.revoke(db(), me().user_id, now(), Connection.id == connection.id)
    return done(f"“{connection.label}” no longer has access.", next_page())


@blueprint.get("/connections/revoke")
def ask_to_revoke_many() -> ResponseReturnValue:
    search = Search(db(), me().user_id, now())
    which = Filter(agent_id=request.args.get("agent_id") or None)
    if not (named := search.find(which, 0, NAMED)):
        return done("There is nothing to revoke.", next_page())
    return render_template(
        "portal/revoke_many.html",
        agent_id=which.agent_id,
        named=named,
        counts=search.counts(which),
        # Ask again only once. Otherwise an intruder could stall it by adding connections.
        last_added=None if "again" in request.args else search.last_added(which),
        back=next_page(),
    )


@blueprint.post("/connections/revoke")
@resumable(
    lambda: _title("Revoke all connections" + ("" if "all" in request.form else " to the agent"))
)
def revoke_many() -> ResponseReturnValue:
    agent_id = request.form.get("agent_id")
    if not (agent_id or "all" in request.form):
        raise RequestError("Choose an agent, or all connections.")
    if request.form.get("decision") != "allow":
        return _undecided(".ask_to_revoke_many", agent_id=agent_id)
    if _has_grown(Filter(agent_id=agent_id)):
        flash("Nothing was revoked yet: a connection was added after you were asked.")
        return _undecided(".ask_to_revoke_many", agent_id=agent_id, again="1")
    if agent_id:
        count = manage.revoke(db(), me().user_id, now(), Connection.agent_id == agent_id)
    else:
        count = revoke_own_connections(node(), db(), me())
    return done(f"Revoked {counted(count, 'connection')}.", next_page())


def _read_filter() -> Filter:
    words = one_line(request.args.get("q", "")[:100]).split()[:MAX_SEARCH_WORDS]
    agent_id = request.args.get("agent") or None
    access = request.args.get("access", type=AccessFilter)
    return Filter(tuple(words), agent_id, access, request.args.get("status", type=StatusFilter))


def _has_grown(which: Filter) -> bool:
    """Say whether a connection was added after the question that this form answers was shown."""
    if (seen := request.form.get("seen_last_added", type=float)) is None:
        return False
    last = Search(db(), me().user_id, now()).last_added(which)
    return last is not None and last.timestamp() > seen


def _title(action: str) -> str:
    """Return the title under which this form is kept if its sender must sign in again."""
    return action if request.form.get("decision") == "allow" else "Review what to revoke"


def _undecided(question: str, **arguments: str | None) -> ResponseReturnValue:
    if request.form.get("decision") == "deny":
        return done("Nothing was revoked.", next_page())
    return redirect(url_for(question, next=request.form.get("next"), **arguments), 303)  # type: ignore[arg-type]
