"""`Prefer: wait=N`, for a view that would otherwise reply that a request is still pending.

A view never waits, because it would hold a thread. It replies, and says what that reply could wait
for. The ASGI front then holds the reply back, and runs the view again if the owner answers in time.
A plain WSGI server sends the reply at once, as RFC 7240 allows. It could not tell whether the
caller is still there.
"""

from dataclasses import dataclass
from typing import cast

from flask import request

from authsrv.guard.http.waiting import preferred_wait

WAIT = "authsrv.wait"  # the key of the request's `Wait` in the WSGI environment


@dataclass
class Wait:
    write_id: str = ""
    seconds: int = 0
    confirmation_token: str | None = None  # of the request, for the view's second run


def current_wait() -> Wait:
    return cast("Wait", request.environ.setdefault(WAIT, Wait()))


def seconds_to_wait() -> int:
    return preferred_wait(request.headers.get("Prefer", "")) or 0


def offer_to_wait(write_id: str, confirmation_token: str | None = None) -> None:
    wait = current_wait()
    wait.write_id, wait.confirmation_token = write_id, confirmation_token
    wait.seconds = seconds_to_wait()
