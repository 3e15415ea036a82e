"""/agents: the list, and each agent's page with its spending, limits and pause."""

from flask import Blueprint, flash, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from authsrv.core.events import Actor
from authsrv.domain.accounts.sessions import lock_session
from authsrv.domain.accounts.step_up import Title
from authsrv.domain.activity import timeline
from authsrv.domain.agents.agents import NotYours, find_ownership, rename_agent, restore_agent
from authsrv.domain.agents.models import PERIODS, Ownership, OwnershipStatus
from authsrv.domain.connections.limit_fields import (
    LimitFields,
    differences,
    parse_limits,
    sentences,
)
from authsrv.domain.connections.limits import agent_limits
from authsrv.domain.connections.manage import change_agent_limits
from authsrv.domain.connections.search import Filter, Search
from authsrv.domain.ownership import picker
from authsrv.domain.ownership.sources import sources_of
from authsrv.domain.ownership.transfers import archive_agent
from authsrv.domain.resources.resources import paused_resources
from authsrv.domain.writes.ledger import DAY, spent_by_day, start_of, tally, unpriced_since
from authsrv.domain.writes.pausing import pause_agent, resume_agent
from authsrv.web.confirming import assurance, resumable
from authsrv.web.context import db, node, now
from authsrv.web.forms import SEEN, choose_new_agent, create_once, done, posted_from
from authsrv.web.portal.activity import reader_zone
from authsrv.web.portal.agent_names import my_ownerships
from authsrv.web.session import me

blueprint = Blueprint("agents", __name__, url_prefix="/agents")

CHART_DAYS = 30
SHOWN = 5  # of its connections, and of its trades


@blueprint.get("")
def index() -> ResponseReturnValue:
    user_id = me().user_id
    options = picker.refresh_options(node(), db(), user_id)
    search = Search(db(), user_id, now())
    return render_template(
        "portal/agents.html",
        options=options,
        ownerships={one.agent_id: one for one in my_ownerships()},
        counts=search.counts(Filter()),
        resources=search.resources,
    )


@blueprint.post("")
@posted_from(index)
def create() -> ResponseReturnValue:
    to_list = redirect(url_for(".index"), 303)
    create_once(lambda: (choose_new_agent().take(db(), now()), to_list), repeat=lambda _: to_list)
    flash("Your agent is ready.")
    return to_list


@blueprint.post("/add")
@posted_from(index)
def add() -> ResponseReturnValue:
    picker.choose_from_registry(node(), db(), me().user_id, request.form.get("registry_id", ""))
    return done("Your agent is added.", ".index")


@blueprint.post("/rename")
@posted_from(index)
def rename() -> ResponseReturnValue:
    name = request.form.get("name", "")
    agent = rename_agent(db(), me().user_id, _agent_id(), name, now())
    return done(f"It is now called “{agent.name}”.", ".index")


@blueprint.post("/archive")
@posted_from(index)
def archive() -> ResponseReturnValue:
    agent = archive_agent(db(), me().user_id, _agent_id(), now())
    return done(f"“{agent.name}” is archived, and its connections have ended.", ".index")


@blueprint.post("/restore")
@posted_from(index)
def restore() -> ResponseReturnValue:
    agent = restore_agent(db(), me().user_id, _agent_id(), now())
    return done(f"“{agent.name}” is restored. Connect your apps to it again.", ".index")


@blueprint.get("/<agent:agent_id>")
def show(agent_id: str) -> ResponseReturnValue:
    ownership = find_or_adopt(agent_id)
    search, its = Search(db(), me().user_id, now()), Filter(agent_id=agent_id)
    trades = timeline.ActivityFilter(me().user_id, agent_id, trades_only=True)
    zone = reader_zone()
    days = spent_by_day(db(), ownership, now(), min(CHART_DAYS, node().settings.history_days), zone)
    return render_template(
        "portal/agent.html",
        ownership=ownership,
        limits=agent_limits(ownership),
        resources=search.resources,
        tally=tally(db(), ownership, now()),
        unpriced_today=unpriced_since(db(), ownership, now() - DAY),
        days=days,
        zone=zone.key,
        unpriced=unpriced_since(db(), ownership, start_of(min(days), zone)),
        counts=search.counts(its),
        connections=search.find(its, 0, SHOWN),
        latest=timeline.read_entries(db(), trades, now(), 0, SHOWN),
    )


@blueprint.get("/<agent:agent_id>/archive")
def ask_to_archive(agent_id: str) -> ResponseReturnValue:
    agent = find_or_adopt(agent_id).agent
    connections = Search(db(), me().user_id, now()).total(Filter(agent_id=agent_id))
    return render_template("portal/archive.html", agent=agent, connections=connections)


@blueprint.post("/<agent:agent_id>/limit")
@resumable("Save the agent's limits")
@posted_from(show)
def limit(agent_id: str) -> ResponseReturnValue:
    lock_session(db(), me())
    typed, seen = _limits(), _limits(SEEN)
    merged = change_agent_limits(node(), db(), me().user_id, agent_id, typed, seen, assurance())
    changed = differences(merged.before, merged.limits)
    text = "{label} is now {value}." if changed else "{label} stays {value}."
    said = sentences(text, changed or sorted(typed), merged.limits, None)
    return done(" ".join(said) or "Nothing was changed.", ".show", agent_id=agent_id)


@blueprint.post("/<agent:agent_id>/pause")
@resumable("Pause trading")
def pause(agent_id: str) -> ResponseReturnValue:
    pause_agent(db(), me().user_id, agent_id, Actor.USER, now())
    message = "Paused, and any open request is cancelled. What has already started is not stopped."
    return done(message, ".show", agent_id=agent_id)


@blueprint.post("/<agent:agent_id>/resume")
@resumable(Title.RESUME)
@posted_from(show)
def resume(agent_id: str) -> ResponseReturnValue:
    lock_session(db(), me())
    resume_agent(node(), db(), me().user_id, agent_id, assurance())
    message = "Resumed. Its apps and keys have their access back."
    if paused := ", ".join(resource.name for resource in paused_resources(db())):
        service = node().settings.service_name
        message = f"Your pause is lifted. Trading is still paused at {paused}, by {service}."
    elif find_or_adopt(agent_id).status is not OwnershipStatus.OWNER:
        message = "Your pause is lifted. Access is still paused until we confirm that you own it."
    return done(message, ".show", agent_id=agent_id)


def _limits(prefix: str = "") -> LimitFields:
    sent = {period.field: request.form.get(prefix + period.field) for period in PERIODS}
    return parse_limits({name: text for name, text in sent.items() if text is not None})


def find_or_adopt(agent_id: str) -> Ownership:
    """Return the user's ownership. One that only the agents API knows of is committed first."""
    user_id = me().user_id
    ownership = find_ownership(db(), user_id, agent_id)
    if ownership is None and sources_of(node()).agents_api:
        picker.choose(node(), db(), user_id, agent_id)
        ownership = find_ownership(db(), user_id, agent_id)
    if ownership is None:
        raise NotYours(cause="the user has no ownership of the agent")
    return ownership


def _agent_id() -> str:
    return request.form.get("agent_id", "")
