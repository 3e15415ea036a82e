"""Turn every error into a response: JSON for programs, a page that says what to do for people."""

import logging
import re

from flask import current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from sqlalchemy.exc import DataError, IntegrityError
from werkzeug.exceptions import HTTPException, InternalServerError

from authsrv.core.db.engine import OUTAGES, reason_for
from authsrv.core.errors import RequestError, Unavailable
from authsrv.domain.accounts.step_up import NeedsStepUp
from authsrv.guard.policy.refusals import HttpRefusal, headers_for
from authsrv.guard.protocol.write_fields import too_large
from authsrv.web import access_log, confirming
from authsrv.web.context import for_machine
from authsrv.web.session import this_page

log = logging.getLogger(__name__)

_HTTP_ERRORS = {
    404: ("not_found", "There is nothing at this address. Check the link."),
    405: (
        "invalid_request",
        "This address does not take that kind of request. Go back and try again.",
    ),
    413: ("invalid_request", too_large()),
    500: ("server_error", "Something went wrong on our side. Try again."),
}


def as_refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, CSRFError):
        return RequestError(
            "This form is out of date, or cookies are blocked. Reload the page and try again.",
            cause=error.description,
        )
    if isinstance(error, HTTPException):
        code, message = _HTTP_ERRORS.get(error.code or 0, ("", "The request could not be read."))
        refusal = RequestError(message, code=code)
        refusal.status = error.code or 400
        return refusal
    if isinstance(error, HttpRefusal):  # from the HTTP layer that the front shares with the guard
        refusal = RequestError(error.message, error.retry_after, code=error.error)
        refusal.status = error.status
        return refusal
    if isinstance(error, DataError):  # PostgreSQL's text cannot hold a NUL
        return RequestError("The request holds characters that are not allowed.")
    if isinstance(error, (*OUTAGES, IntegrityError)):  # an IntegrityError is a lost race
        log.error("The database failed: %s", reason_for(error))
        return Unavailable("The service is briefly unavailable. Try again in a moment.")
    log.error("A request failed", exc_info=error)
    return as_refusal(InternalServerError())


def error_body(refusal: RequestError) -> dict[str, str]:
    # RFC 6749 §5.2 allows a description only printable ASCII, without quote or backslash.
    description = re.sub(r"[^ !#-\[\]-~]", "'", refusal.message)
    return {"error": refusal.code, "error_description": description}


def error_headers(refusal: RequestError) -> dict[str, str]:
    if refusal.status == 401:
        scheme = "Bearer" if refusal.code == "invalid_token" else "Basic"
        return {"WWW-Authenticate": f'{scheme} realm="authsrv"'}
    return headers_for(refusal.status, refusal.retry_after)


def _page_of_form() -> str | None:
    """Return the page whose form posts here. A refusal leaves this address in the browser's bar."""
    try:
        endpoint, arguments = current_app.url_map.bind("").match(request.path, "POST")
    except HTTPException:
        return None
    if not (page := getattr(current_app.view_functions[endpoint], "form_page", None)):
        return None
    page = f"{endpoint.rpartition('.')[0]}.{page}"  # in the same blueprint
    return None if page == request.endpoint else url_for(page, **arguments)


def respond(error: Exception) -> ResponseReturnValue:
    refusal = as_refusal(error)
    if request.method == "GET" and refusal.status in (404, 405) and (page := _page_of_form()):
        return redirect(page)
    access_log.line().refusal = refusal
    headers = error_headers(refusal)
    headers.pop("Connection", None)  # WSGI leaves it to the server
    if methods := getattr(error, "valid_methods", None):
        headers["Allow"] = ", ".join(methods)
    unrouted = request.endpoint is None and "text/html" not in request.headers.get("Accept", "")
    if for_machine() or request.is_json or unrouted:
        return error_body(refusal), refusal.status, headers
    if isinstance(refusal, NeedsStepUp):
        try:
            return confirming.put_off(refusal)
        except Exception as failure:  # Flask would not call this handler a second time
            return respond(failure)
    return render_template("error.html", refusal=refusal, back=this_page()), refusal.status, headers
