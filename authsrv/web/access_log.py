"""Each request's id, its line in the log, and its count in the metrics."""

import logging
import random
import time
from dataclasses import dataclass, field
from typing import cast

from flask import Flask, Response, current_app, g, request

from authsrv.core.errors import RequestError
from authsrv.core.logs import redact, request_id

log = logging.getLogger(__name__)
LINE_KEY = "authsrv.log_line"  # in the WSGI environment
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
# These come all the time, so only their failures are logged.
_ROUTINE = ("/introspect", "/healthz", "/readyz", "/metrics", "/static/<path:filename>")


@dataclass(slots=True)
class LogLine:
    """A request's line, which is filled in as the request goes on."""

    method: str
    route: str = "unrouted"  # the URL rule, since a real path may hold a secret
    refusal: RequestError | None = None
    routine: bool = False  # such requests come all the time, so only their failures are logged
    ids: dict[str, str] = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)

    def write(self, app: Flask, status: int) -> None:
        """Log the request, and count it in the metrics."""
        seconds, route, refusal = time.perf_counter() - self.started, self.route, self.refusal
        if counts := app.extensions.get("metrics"):
            counts.timer(route, status).observe(seconds)
            if refusal:
                counts.refused(refusal.code)
        if refusal or status >= 400 or not (self.routine or route in _ROUTINE):
            method = self.method if self.method in _METHODS else "OTHER"
            ms = round(seconds * 1e3, 1)
            fields = {"method": method, "route": route, "status": status, "ms": ms}
            if refusal:
                fields |= {"error": refusal.code, "cause": refusal.cause or redact(refusal.message)}
            log.info("%s %s %d", method, route, status, extra={"fields": fields | self.ids})


def new_request_id() -> str:
    """Give the request that is beginning an id, which is on all that is logged for it."""
    request_id.set(given := f"{random.getrandbits(64):016x}")
    return given


def line() -> LogLine:
    """Return the line of Flask's request. A form's `g.refusal` gets into it by itself."""
    return cast("LogLine", request.environ[LINE_KEY])


def finish(response: Response) -> Response:
    its = line()
    its.route = request.url_rule.rule if request.url_rule else its.route
    its.refusal = its.refusal or g.get("refusal")
    its.write(current_app, response.status_code)
    response.headers["X-Request-Id"] = str(request_id.get())
    return response
