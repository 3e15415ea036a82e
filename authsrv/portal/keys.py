"""Making a key or a bootstrap token. Each is shown once."""

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from authsrv.accounts.sessions import hold_session
from authsrv.connections.issue import mint_bootstrap, mint_key, parse_label
from authsrv.connections.limits import Limits
from authsrv.connections.models import Connection
from authsrv.core.database import lock
from authsrv.core.errors import Refusal
from authsrv.resources.models import Resource
from authsrv.resources.registry import all_resources
from authsrv.resources.scopes import SETUP
from authsrv.services import notices, picker
from authsrv.web.context import db, node, now
from authsrv.web.forms import posted_from
from authsrv.web.terms import hold_terms, read_agent, read_limits
from authsrv.web.visitor import is_fresh, me, require_fresh, this_page, to_sign_in

blueprint = Blueprint("keys", __name__, url_prefix="/keys")


@blueprint.get("/new")
def new() -> ResponseReturnValue:
    if not is_fresh():
        return to_sign_in(this_page(), fresh="1")
    resources = all_resources(db())
    return render_template(
        "portal/key_form.html",
        resources=resources,
        resource=_chosen(resources),
        options=picker.options(node(), db(), me().user_id),
    )


@blueprint.post("/new")
@posted_from(new)
def create() -> ResponseReturnValue:
    resource = _begin()
    scope = resource.scopes.get(request.form.get("scope") or resource.scopes.lowest.name)
    label, limits = parse_label(request.form.get("label", "")), read_limits(resource, Limits())
    terms = hold_terms(read_agent(), resource, scope.name, limits)
    return _show_once(*mint_key(db(), terms, label, now()))


@blueprint.post("/bootstrap")
@posted_from(new)
def bootstrap() -> ResponseReturnValue:
    resource, choice = _begin(), read_agent()
    hold_session(db(), me())
    # Held, so that a higher ceiling either is seen here or finds this token and ends it.
    lock(db(), Resource, Resource.id == resource.id)
    shown = request.form.get("ceiling", resource.scopes.lowest.name)
    if not resource.scopes.covers(shown, resource.bootstrap_ceiling):
        raise Refusal("A bootstrap token can now do more than this page said. Check and try again.")
    return _show_once(*mint_bootstrap(db(), hold_terms(choice, resource, SETUP, Limits()), now()))


def _chosen(resources: list[Resource]) -> Resource | None:
    wanted = request.args.get("resource")
    found = [resource for resource in resources if wanted in (None, resource.id)]
    return found[0] if len(found) == 1 else None


def _begin() -> Resource:
    require_fresh()
    if (resource := _chosen(all_resources(db()))) is None:
        raise Refusal("Choose a server.")
    return resource


def _show_once(connection: Connection, secret: str) -> ResponseReturnValue:
    notices.connected(node(), db(), connection)
    # Rendered first: if that fails, no key exists that nobody has seen.
    page = render_template("portal/key_shown.html", connection=connection, secret=secret)
    db().commit()
    return page
