"""Coping with an outside service that hangs, fails or asks us to wait."""

import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from authsrv.core.clock import Clock, latest_stamp
from authsrv.core.errors import Unavailable
from authsrv.core.outbound.fetch import FetchError, HttpReply, post_json

WIDTH = 16  # threads that one service can keep waiting
MAX_DELAY = 30  # seconds
MAX_RETRY_AFTER = 3600
_FORGET_AFTER = timedelta(minutes=1)


class Bulkhead:
    """Refuses a call when too many are waiting, so a hung service cannot take every thread."""

    def __init__(self) -> None:
        self._places = threading.BoundedSemaphore(WIDTH)

    def __enter__(self) -> None:
        if not self._places.acquire(blocking=False):
            raise Unavailable("We are waiting on another service. Try again in a moment.")

    def __exit__(self, *_: object) -> None:
        self._places.release()


class Backoff:
    """A delay that starts at one second after `tries` failures in a row, and then doubles."""

    def __init__(self, clock: Clock, tries: int = 1) -> None:
        self._clock, self._tries = clock, tries
        self._lock = threading.Lock()
        self._failures = 0
        self._since = self._until = clock()

    def seconds_left(self) -> float:
        with self._lock:
            now = self._catch_up()
            return max((self._until - now).total_seconds(), 0) if self._until > self._since else 0

    def note(self, *, failed: bool, at_least: float = 0) -> None:
        """Count a failure, and wait `at_least` so many seconds. A success starts the count anew."""
        with self._lock:
            if not failed:
                self._failures = 0
                return
            now = self._since = self._catch_up()
            if self._until <= now:  # concurrent requests that fail count as one failure
                self._failures += 1
            doublings = min(self._failures - self._tries, 10)
            delay = min(2**doublings, MAX_DELAY) if doublings >= 0 else 0
            self._until = max(self._until, now + timedelta(seconds=at_least or delay))

    def _catch_up(self) -> datetime:
        """Return the time, after forgetting failures that are old or are dated in the future."""
        now = self._clock()
        if self._since > latest_stamp(now) or now > self._until + _FORGET_AFTER:
            self._failures, self._since, self._until = 0, now, now
        return now


class Throttle(Backoff):
    """A client for one service, which sends nothing while a 429 or `Retry-After` is in force."""

    def post_json(self, url: str, payload: object, **options: Any) -> HttpReply:
        if seconds := self.seconds_left():
            raise FetchError(f"it asked us to wait, and {seconds:.0f} seconds are left")
        reply = post_json(url, payload, **options)
        wait = retry_after(reply, self._clock()) if reply.status >= 400 else 0
        self.note(failed=wait > 0 or reply.status == 429, at_least=wait)
        return reply


def retry_after(reply: HttpReply, now: datetime) -> float:
    """Return the seconds that `Retry-After` asks for (RFC 9110 §10.2.3), or else 0."""
    text, seconds = reply.headers.get("Retry-After", "").strip(), 0.0
    with suppress(ValueError, OverflowError):
        if text.isdecimal():
            seconds = float(text)
        else:
            date = parsedate_to_datetime(text)
            seconds = (date.replace(tzinfo=date.tzinfo or UTC) - now).total_seconds()
    return min(max(seconds, 0), MAX_RETRY_AFTER)
