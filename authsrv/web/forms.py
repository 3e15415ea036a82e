"""Forms that keep what was typed, and that act once however often they are sent.

What was typed survives a refusal, and going back from a confirmation.
"""

import functools
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

from flask import flash, g, make_response, redirect, request, url_for
from flask.typing import ResponseReturnValue
from pydantic import BaseModel
from werkzeug.datastructures import MultiDict

from authsrv.core.errors import RequestError, refusing_invalid
from authsrv.core.outbound.resilience import Bulkhead
from authsrv.core.secrets import new_id
from authsrv.domain.accounts.step_up import NeedsStepUp
from authsrv.domain.connections import submissions
from authsrv.domain.ownership import picker
from authsrv.web.confirming import find_step
from authsrv.web.context import db, node, now, per_request
from authsrv.web.errors import error_headers
from authsrv.web.session import me

Parsed = TypeVar("Parsed", bound=BaseModel)
PageView = Callable[..., ResponseReturnValue]

SEEN = "seen_"  # a hidden field with this prefix holds the value that the page showed for a field
WAIT_SECONDS = 15
_POLL_SECONDS = 0.1
_waiting = Bulkhead()


def posted_from(page: PageView) -> Callable[[PageView], PageView]:
    """Show this view's refusals on `page`, a view of the same blueprint."""

    def decorate(view: PageView) -> PageView:
        @functools.wraps(view)
        def wrapper(**arguments: Any) -> ResponseReturnValue:
            path = url_for(f".{page.__name__}", **arguments)
            g.form_page = f"{path}?{request.query_string.decode('latin-1')}".rstrip("?")
            try:
                check_single(request.form, but={"tools", f"{SEEN}tools"})
                return view(**arguments)
            except NeedsStepUp:
                raise
            except RequestError as refusal:
                db().rollback()
                g.refusal = refusal
                response = make_response(page(**arguments))
                if response.status_code == 200:
                    response.status_code = refusal.status
                    response.headers.update(error_headers(refusal))
                return response

        wrapper.form_page = page.__name__  # type: ignore[attr-defined]
        return wrapper

    return decorate


@per_request
def typed() -> MultiDict[str, str]:
    """Return what the person changed in this page's form. Other fields show current values."""
    if "refusal" in g:
        return _edits(request.form)
    step = find_step(request.args.get("resume"))
    is_ours = step and step.page.partition("?")[0] == request.path
    return _edits(MultiDict(step.form if step and is_ours else {}))


def _edits(form: MultiDict[str, str]) -> MultiDict[str, str]:
    untouched = {name for name in form if form.getlist(name) == form.getlist(SEEN + name)}
    if set(form.getlist("tools")) != set(form.getlist(f"{SEEN}tools")):
        untouched.discard("allow")
    if "allow" not in untouched:  # "allow" and the ticked tools together are one limit
        untouched.discard("tools")
    skipped = {"csrf_token", "form_id", *untouched}
    return MultiDict(
        {
            name: sent
            for name, sent in form.lists()
            if not (name in skipped or name.startswith(SEEN))
        }
    )


def done(message: str, to: str, **arguments: Any) -> ResponseReturnValue:
    """Commit, and show a message on the next page. `to` is its path, or else its endpoint."""
    db().commit()
    flash(message)
    return redirect(to if to.startswith("/") else url_for(to, **arguments), 303)


def check_single(values: MultiDict[str, str], but: set[str] | None = None) -> None:
    """RFC 6749 §3.1: two values for one name could be read two ways."""
    if any(len(sent) > 1 and name not in (but or ()) for name, sent in values.lists()):
        raise RequestError("A parameter was sent more than once.")


def json_body(model: type[Parsed]) -> Parsed:
    with refusing_invalid():
        return model.model_validate_json(request.get_data() or b"{}")


def submitted() -> str:
    """Return text that is the same for two posts only if one repeats the other."""
    fields = sorted(field for field in request.form.lists() if field[0] != "csrf_token")
    return json.dumps([me().user_id, request.full_path, fields])


def create_once(
    create: Callable[[], tuple[str, ResponseReturnValue]],
    repeat: Callable[[str], ResponseReturnValue],
    key: str | None = None,
) -> ResponseReturnValue:
    """Call `create`, which returns the new row's id and the reply, and commit.

    If the form has been acted on, call `repeat` with that id instead. A form is known by `key`, or
    else by its hidden `form_id` and its contents. A script that sends neither creates each time.
    """
    attempt_id = new_id("att")
    g.form_key = key = key or (submitted() if request.form.get("form_id") else attempt_id)
    if earlier_id := _claim_or_wait(key, attempt_id):
        return repeat(earlier_id)
    try:
        created_id, reply = create()
    except RequestError:
        db().rollback()
        submissions.release(db(), key, attempt_id)
        db().commit()
        raise
    submissions.finish(db(), key, attempt_id, created_id, now())
    db().commit()
    return reply


def choose_new_agent() -> picker.Choice:
    """Create the agent that the form names. Call this inside `create_once`."""
    name = request.form.get("agent_name", "")
    return picker.choose_new(node(), db(), me().user_id, name, g.form_key)


def _claim_or_wait(key: str, attempt_id: str) -> str | None:
    """Return the id of what another request created, or None once this one has the claim."""
    gives_up_at = time.monotonic() + WAIT_SECONDS
    while not submissions.claim(db(), key, attempt_id, now()):
        created_id = submissions.created_by(db(), key)
        db().rollback()
        if created_id:
            return created_id
        if time.monotonic() > gives_up_at:
            raise submissions.InProgress(cause="an earlier post of the form has not finished")
        with _waiting:
            time.sleep(_POLL_SECONDS)
    return None
