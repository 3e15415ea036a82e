"""Making a key or a bootstrap token. Each is shown once."""

from collections.abc import Callable

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from authsrv.core.errors import RequestError
from authsrv.domain.accounts.sessions import lock_session
from authsrv.domain.accounts.step_up import Title
from authsrv.domain.connections.limits import NO_LIMITS, stored_limits
from authsrv.domain.connections.manage import get_connection
from authsrv.domain.connections.models import Connection
from authsrv.domain.keys.minting import BOOTSTRAP_LABEL, lock_ceiling, mint_for_owner, parse_label
from authsrv.domain.ownership import picker
from authsrv.domain.resources.models import SETUP, Resource
from authsrv.domain.resources.resources import all_resources
from authsrv.web.confirming import resumable
from authsrv.web.connection_form import choose_agent, lock_grant, read_grant, read_limits
from authsrv.web.context import db, node
from authsrv.web.forms import create_once, done, posted_from
from authsrv.web.session import me

blueprint = Blueprint("keys", __name__, url_prefix="/keys")


@blueprint.get("/new")
def new() -> ResponseReturnValue:
    resources = all_resources(db())
    resource = _chosen(resources)
    return render_template(
        "portal/key_form.html",
        resources=resources,
        resource=resource,
        options=picker.options_at(node(), db(), me().user_id, resource),
    )


@blueprint.post("/new")
@resumable("Create the key")
@posted_from(new)
def create() -> ResponseReturnValue:
    return _show_once(_make_key)


@blueprint.post("/bootstrap")
@resumable(Title.BOOTSTRAP)
@posted_from(new)
def bootstrap() -> ResponseReturnValue:
    return _show_once(_make_bootstrap_token)


def _make_key(resource: Resource) -> tuple[Connection, str]:
    scope = resource.scopes.get(request.form.get("scope") or resource.scopes.lowest.name).name
    grant = read_grant(resource, scope, parse_label(request.form.get("label", "")))
    return mint_for_owner(node(), db(), lock_grant(grant, choose_agent(grant)))


def _make_bootstrap_token(resource: Resource) -> tuple[Connection, str]:
    label = parse_label(request.form.get("label", "").strip() or BOOTSTRAP_LABEL)
    grant = read_grant(resource, SETUP, label)
    choice = choose_agent(grant)
    lock_session(db(), me())
    lock_ceiling(db(), resource, request.form.get("ceiling", resource.scopes.lowest.name))
    return mint_for_owner(node(), db(), lock_grant(grant, choice))


def _chosen(resources: list[Resource]) -> Resource | None:
    wanted = request.args.get("resource")
    found = [resource for resource in resources if wanted in (None, resource.id)]
    return found[0] if len(found) == 1 else None


def _show_once(make: Callable[[Resource], tuple[Connection, str]]) -> ResponseReturnValue:
    resource = _chosen(all_resources(db()))

    def create_and_show() -> tuple[str, ResponseReturnValue]:
        if resource is None:
            raise RequestError("Choose a server.")
        connection, secret = make(resource)
        # Rendered before the commit: if that fails, no key exists that nobody has seen.
        return connection.id, render_template(
            "portal/key_shown.html",
            connection=connection,
            secret=secret,
            limits=stored_limits(db(), connection),
            wanted=NO_LIMITS.updated(read_limits(resource)),
        )

    return create_once(create_and_show, _already_made)


def _already_made(connection_id: str) -> ResponseReturnValue:
    label = get_connection(db(), me().user_id, connection_id).label
    message = (
        f"That form has already made “{label}”, and its secret is shown only once."
        " If you did not copy it, revoke it and create another."
    )
    return done(message, "connections.show", connection_id=connection_id)
