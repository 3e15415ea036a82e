"""Forms that keep what was typed: through a refusal, and through a fresh sign-in."""

import functools
import json
from collections.abc import Callable
from datetime import timedelta
from itertools import product
from typing import Any, TypeVar, cast

from flask import flash, g, make_response, redirect, request, session, url_for
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, ValidationError
from werkzeug.datastructures import MultiDict

from authsrv.core.errors import Refusal
from authsrv.domain.accounts.sessions import NeedsFreshSignIn
from authsrv.web.context import db, now
from authsrv.web.errors import error_headers
from authsrv.web.session import to_sign_in

Body = TypeVar("Body", bound=BaseModel)
View = Callable[..., ResponseReturnValue]

SEEN = "seen_"  # a hidden field with this prefix holds the value that the page showed for a field
DRAFT_LIFETIME = timedelta(minutes=30)
_DRAFT_BYTES = 2000  # for all drafts together: they travel in the cookie


def posted_from(page: View) -> Callable[[View], View]:
    """Show this view's refusals on `page`, a view of the same blueprint."""

    def decorate(view: View) -> View:
        @functools.wraps(view)
        def wrapper(**arguments: Any) -> ResponseReturnValue:
            path = url_for(f".{page.__name__}", **arguments)
            if path in (drafts := _drafts()):
                session["draft"] = {other: drafts[other] for other in drafts if other != path}
            try:
                check_single(request.form, but={"tools", f"{SEEN}tools"})
                return view(**arguments)
            except NeedsFreshSignIn:
                _keep_draft(path)
                return to_sign_in(
                    f"{path}?{request.query_string.decode('latin-1')}".rstrip("?"), fresh="1"
                )
            except Refusal as refusal:
                db().rollback()
                g.refusal = refusal
                response = make_response(page(**arguments))
                if response.status_code == 200:
                    response.status_code = refusal.status
                    response.headers.update(error_headers(refusal))
                return response

        return wrapper

    return decorate


def typed() -> MultiDict[str, str]:
    """Return what the person changed in this page's form. Other fields show current values."""
    if "typed" not in g:
        draft = _drafts().get(request.path, {})
        g.typed = MultiDict(_edits() if "refusal" in g else draft.get("fields"))
    return cast("MultiDict[str, str]", g.typed)


def resumed() -> bool:
    """Whether this page's form was sent, and then put off for a fresh sign-in."""
    return request.path in _drafts()


def _edits() -> dict[str, list[str]]:
    form = request.form
    untouched = {name for name in form if form.getlist(name) == form.getlist(SEEN + name)}
    if set(form.getlist("tools")) != set(form.getlist(f"{SEEN}tools")):
        untouched.discard("allow")
    if "allow" not in untouched:  # "allow" and the ticked tools together are one limit
        untouched.discard("tools")
    return {
        name: sent
        for name, sent in form.lists()
        if name not in {"csrf_token", "form_id", *untouched} and not name.startswith(SEEN)
    }


def _drafts() -> dict[str, dict[str, Any]]:
    """Return the unexpired drafts by path. One lasts through reloads, until its form is sent."""
    stored = session.get("draft")
    drafts = stored.items() if isinstance(stored, dict) else ()
    return {path: draft for path, draft in drafts if draft["until"] > now().timestamp()}


def _keep_draft(path: str) -> None:
    fields = _edits()
    # A draft never restores the scope: the person must choose more access again.
    if fields.pop("scope", None):
        fields["choose_scope"] = ["again"]
    until = int((now() + DRAFT_LIFETIME).timestamp())
    # If the drafts do not fit in the cookie, drop other pages' drafts, then the ticked tools (which
    # allows none), then all fields. A shortened draft is marked, so that its page can say so.
    lost = {"incomplete": ["yes"]}
    others = _drafts()
    emptied = {other: draft | {"fields": lost} for other, draft in others.items()}
    for kept, rest in product((fields, fields | lost | {"tools": []}, lost), (others, emptied, {})):
        drafts = rest | {path: {"until": until, "fields": kept}}
        if len(json.dumps(drafts)) < _DRAFT_BYTES:
            session["draft"] = drafts
            return


def done(message: str, endpoint: str, **arguments: Any) -> ResponseReturnValue:
    db().commit()
    flash(message)
    return redirect(url_for(endpoint, **arguments), 303)


def check_single(values: MultiDict[str, str], but: set[str] | None = None) -> None:
    """RFC 6749 §3.1: two values for one name could be read two ways."""
    if any(len(sent) > 1 and name not in (but or ()) for name, sent in values.lists()):
        raise Refusal("A parameter was sent more than once.")


def json_body(model: type[Body]) -> Body:
    try:
        return model.model_validate_json(request.get_data() or b"{}")
    except ValidationError as error:
        fault = error.errors()[0]
        raise Refusal(
            f"{'.'.join(map(str, fault['loc']))[:60] or 'body'}: {fault['msg']}."
        ) from None
