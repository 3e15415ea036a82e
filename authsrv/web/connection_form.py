"""Reading the fields that consent, keys and connections share: the agent and the limits.

Beside each limit, a form has a hidden `seen_` field with the value that the page showed.
"""

from collections.abc import Container, Iterable
from dataclasses import replace

from flask import request

from authsrv.core.errors import RequestError
from authsrv.domain.accounts.sessions import lock_session
from authsrv.domain.agents.agents import parse_agent_name
from authsrv.domain.agents.models import PERIODS
from authsrv.domain.connections.issue import (
    Grant,
    limits_for_scope,
    lock_resource,
    require_for_grant,
)
from authsrv.domain.connections.limit_fields import (
    PUBLIC_NAMES,
    InvalidLimits,
    LimitFields,
    Limits,
    parse_limits,
)
from authsrv.domain.connections.limits import NO_LIMITS, check_limits
from authsrv.domain.connections.models import Connection
from authsrv.domain.ownership import picker
from authsrv.domain.ownership.sources import sources_of
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import NotListed
from authsrv.web.confirming import assurance
from authsrv.web.context import db, node, now
from authsrv.web.forms import SEEN, choose_new_agent
from authsrv.web.session import me


def choose_agent(grant: Grant) -> picker.Choice:
    """Check or create the form's agent. This may commit, so validate the other fields first."""
    form, user_id = request.form, me().user_id
    match form.get("agent_id"):
        case None | "":
            raise RequestError("Choose an agent.")
        case "new" if not grant.resource.admits_new_agents:
            raise NotListed
        case "new":
            if sources_of(node()).agents_api:  # ask now: creating an agent there cannot be undone
                name = parse_agent_name(form.get("agent_name", ""))
                require_for_grant(db(), grant, name, Limits())
            return choose_new_agent()
        case "registry" if sources_of(node()).registry:
            return picker.choose_from_registry(node(), db(), user_id, form.get("registry_id", ""))
        case agent_id:
            return picker.choose(node(), db(), user_id, str(agent_id))


def read_limits(
    resource: Resource, listed: Iterable[str] = (), hidden: Container[str] = ()
) -> LimitFields:
    """Return the limits in the form. `listed` names tools to accept although undeclared."""
    fields = {name: value for name, value in _fields(resource).items() if name not in hidden}
    if fields.get("confirm") == "never":  # which hides this field
        fields.pop("ask_above", None)
    if isinstance(tools := fields.get("tools"), list):
        offered = {*(resource.write_tools or ()), *listed, *request.form.getlist(f"{SEEN}tools")}
        fields["tools"] = offered.intersection(tools)
        # An empty list that is already stored must not keep the other fields from being saved.
        if not fields["tools"] and _fields(resource, SEEN).get("tools") != []:
            raise InvalidLimits({"tools": "Choose at least one action, or allow them all."})
    return parse_limits(fields, resource)


def read_edited_limits(connection: Connection) -> LimitFields:
    """Return the limits in a connection's settings, without those that its choices have hidden.

    A browser still sends a field that static/style.css hides, with whatever was typed in it.
    """
    form, resource = request.form, connection.resource
    hidden = set()
    scope = form.get("scope") or connection.scope
    if connection.client_id and not resource.scopes.writes(scope):
        hidden |= {"confirm", "ask_above"}
    always_asks = form.get("confirm") == "site" and not form.get("ask_above")
    if hidden or always_asks:
        hidden |= {period.field for period in PERIODS if form.get(SEEN + period.field) == ""}
    return read_limits(resource, connection.allowed_tools or (), hidden)


def read_seen(resource: Resource) -> LimitFields:
    return parse_limits(_seen_fields(resource), resource)


def read_grant(resource: Resource, scope: str, label: str, client_id: str | None = None) -> Grant:
    """Return a new connection with the limits that were typed for it. It has no agent yet."""
    limits = NO_LIMITS.updated(read_limits(resource))
    who = me().user_id, me().identity, ""
    grant = Grant(*who, resource, scope, label, limits, assurance=assurance(), client_id=client_id)
    if request.form.get("agent_id") == "new":  # check now: creating the agent cannot be undone
        check_limits(limits_for_scope(limits, resource, scope), now(), grant.credential)
    return grant


def lock_grant(grant: Grant, choice: picker.Choice) -> Grant:
    """Lock the session and the resource, and give the grant its agent."""
    lock_session(db(), me())  # which may change its identity
    lock_resource(db(), grant.resource.id)
    grant = replace(grant, identity=me().identity, agent_id=choice.take(db(), now()))
    return replace(grant, seen=_seen_for_new(grant))


def _seen_for_new(grant: Grant) -> LimitFields:
    resource, agent_id, typed = grant.resource, grant.agent_id, grant.limits
    fields = _seen_fields(resource)
    inherited = ("write_limit", "tools", "end_date") if grant.replaces_id else ()
    seen = {name: fields[name] for name in inherited if name in fields}
    for period in PERIODS:
        if period.field in fields:  # the page listed the limit of each agent that has one
            shown = {period.field: request.form.get(f"{SEEN}{period.field}:{agent_id}")}
            # The field starts blank. Typing the amount that was shown is a choice, not "no change".
            if parse_limits(shown, resource)[period.name] != getattr(typed, period.name):
                seen |= shown
    return parse_limits(seen, resource)


def _seen_fields(resource: Resource) -> dict[str, object]:
    sent = _fields(resource)
    return {name: value for name, value in _fields(resource, SEEN).items() if name in sent}


def _fields(resource: Resource, prefix: str = "") -> dict[str, object]:
    form = request.form
    offered = set(PUBLIC_NAMES.values()) - {"tools"} if resource.confirms_writes else {"end_date"}
    fields: dict[str, object] = {
        name: form[prefix + name] for name in offered if prefix + name in form
    }
    if resource.confirms_writes and (allow := form.get(f"{prefix}allow")) is not None:
        fields["tools"] = None if allow == "all" else form.getlist(f"{prefix}tools")
    return fields
