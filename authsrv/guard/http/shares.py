"""Fair shares of one worker, so that no account can take the service from another.

Each request has a `Seat` in its caller's `Share`. Through it the request holds what is scarce,
namely sockets and memory, and is refused past the share's limit. Processor time is never refused:
an account that has used more than its part waits, for as long as others want the worker.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.refusals import CannotCheck, RateLimited
from authsrv.guard.protocol.addresses import network_of
from authsrv.guard.protocol.exact_json import count_values

T = TypeVar("T")

MIB = 1024 * 1024
MOST_OPEN_EACH = 256  # calls, and as many listening streams
THREADS_EACH = 4
THREADS_FOR_MANY = 32  # for a network or a server, behind which there may be many people

_MOST_OPEN = 8192
_TIME_SHARE = 0.25  # of the worker's time, while others want it
_CONTENDED_SECONDS = 10  # others count as wanting it for this long after a request of theirs
_BURST_SECONDS = 0.05  # a share may owe this much waiting before it has to wait
_MOST_OWED_SECONDS = 2
_LONG_STEP_SECONDS = 0.01
_REFUSAL_SECONDS = 1  # the longest that a refusal is held back
# Rough costs of handling a message, from reading it to passing it on.
_SECONDS_PER_REQUEST, _SECONDS_PER_BYTE = 3e-4, 1e-8
_SECONDS_PER_VALUE, _SECONDS_PER_REPLY_VALUE = 2e-6, 5e-7  # a client's are checked far more closely
_BYTES_PER_VALUE = 64
_TINY_BYTES = 1024  # most messages are this small, and a request's own place and cost cover them


class WorkerFull(CannotCheck):
    """The shares together hold all that the worker can spare."""


class Scarce(StrEnum):
    CALLS = "open requests"
    STREAMS = "listening streams"
    REQUEST_BYTES = "bytes of requests in flight"
    REPLY_BYTES = "bytes of replies in flight"


class Party(NamedTuple):
    """Whose share a request uses. An owner's browser has its own, so that it can always revoke."""

    kind: Literal["account", "browser", "network", "server"]
    name: str


def party_of(who: Caller) -> Party:
    if who.credential == "none":
        return Party("network", network_of(who.address))
    return Party("account", who.user_id or who.agent_id)


class Shares:
    """All the shares of a worker that may open this many files. Use it on one event loop."""

    def __init__(self, files: int = 65_536) -> None:
        # A call or a stream may take two sockets, so these leave a fifth for everything else.
        most_open = min(files // 5, _MOST_OPEN)
        open_each = min(most_open // 4, MOST_OPEN_EACH)
        self.limits = {  # for each share, and in all
            Scarce.CALLS: (open_each, most_open),
            Scarce.STREAMS: (open_each, most_open),
            Scarce.REQUEST_BYTES: (16 * MIB, 64 * MIB),
            Scarce.REPLY_BYTES: (48 * MIB, 128 * MIB),
        }
        self.held: Counter[Scarce] = Counter()
        self.in_use: dict[Party, Share] = {}
        self._latest_party: Party | None = None
        # When that party last sent a request, and when any other party last did.
        self._latest_at = self._other_at = float("-inf")

    def note(self, party: Party) -> None:
        """Note that this party has sent a request."""
        if party != self._latest_party:
            self._latest_party, self._other_at = party, self._latest_at
        self._latest_at = time.monotonic()

    def has_rivals(self, party: Party) -> bool:
        last = self._other_at if party == self._latest_party else self._latest_at
        return time.monotonic() < last + _CONTENDED_SECONDS


class Share:
    def __init__(self, shares: Shares, party: Party) -> None:
        self.shares, self.party = shares, party
        self.seats = 0
        self._held: dict[Scarce, int] = {}
        self._rested_at = 0.0
        self._is_being_timed = False

    @cached_property
    def _queue(self) -> asyncio.Lock:
        return asyncio.Lock()

    @cached_property
    def threads(self) -> asyncio.Semaphore:
        is_one_person = self.party.kind in ("account", "browser")
        return asyncio.Semaphore(THREADS_EACH if is_one_person else THREADS_FOR_MANY)

    def take(self, what: Scarce, amount: int) -> None:
        """A negative amount gives some back. Raise a 429 past this share, or a 503 past all."""
        own = self._held.get(what, 0) + amount
        if amount > 0:
            each, in_all = self.shares.limits[what]
            if own > each and self.party.kind != "server":  # a server calls for many accounts
                raise RateLimited(f"This {self.party.kind} is at its limit of {each:,} {what}.", 1)
            # The last quarter is kept for those who use little, and a half for those signed in.
            room = in_all * (1 if own <= max(each // 16, 1) else 0.75)
            room *= 0.5 if self.party.kind == "network" else 1
            if self.shares.held[what] + amount > room:
                raise WorkerFull(f"The service has too many {what}. Try again shortly.")
        self._held[what] = own
        self.shares.held[what] += amount

    def spend(self, seconds: float) -> None:
        if self.party.kind != "server":
            now = time.monotonic()
            rested_at = max(self._rested_at, now) + seconds / _TIME_SHARE
            self._rested_at = min(rested_at, now + _MOST_OWED_SECONDS)

    def time_this_step(self) -> None:
        """Rest by how long the running step really takes, which on a slow host is far longer."""
        started, self._is_being_timed = time.monotonic(), True

        def rest() -> None:
            now, self._is_being_timed = time.monotonic(), False
            seconds = min((now - started) * (1 / _TIME_SHARE - 1), _MOST_OWED_SECONDS)
            self._rested_at = max(self._rested_at, now + seconds)

        asyncio.get_running_loop().call_soon(rest)

    async def take_turn(self) -> None:
        """Wait, in order, until this share has rested from the time that it spent."""
        if self._owed() <= 0 and not self._is_being_timed:
            return
        async with self._queue:
            await asyncio.sleep(0)  # so that the last step has been timed
            if (owed := self._owed()) > 0 and self.shares.has_rivals(self.party):
                await asyncio.sleep(owed)
            elif owed > 0:  # just long enough for a rival's first request to be read
                await asyncio.sleep(owed / 100)
                self._rested_at = 0

    async def slow_refusal(self) -> None:
        """Even refusals add up, if each is at once followed by another request."""
        self.spend(_SECONDS_PER_REQUEST)
        if (owed := self._owed()) > 0 and self.shares.has_rivals(self.party):
            await asyncio.sleep(min(owed, _REFUSAL_SECONDS))

    def _owed(self) -> float:
        return self._rested_at - time.monotonic() - _BURST_SECONDS


class Seat:
    """What one request holds. Until it has entered a share, nothing limits it."""

    def __init__(self) -> None:
        self._share: Share | None = None
        self._held: dict[Scarce, int] = {}
        self.last_charge = 0.0  # in seconds of processor time

    async def enter(self, shares: Shares, party: Party, body_bytes: int = 0) -> None:
        """Take a place, and wait for a turn. Call `leave` afterwards, even if this refuses."""
        shares.note(party)
        share = shares.in_use.get(party) or shares.in_use.setdefault(party, Share(shares, party))
        self._share = share
        share.seats += 1
        try:
            self.hold(Scarce.CALLS, 1)
            self.hold_bytes(Scarce.REQUEST_BYTES, body_bytes)
        except (RateLimited, WorkerFull):
            self.hold(Scarce.CALLS, 0)
            await share.slow_refusal()
            raise
        await self.work(_SECONDS_PER_REQUEST + body_bytes * _SECONDS_PER_BYTE)

    def leave(self) -> None:
        if share := self._share:
            for what, amount in self._held.items():
                share.take(what, -amount)
            self._held.clear()
            share.seats -= 1
            if not share.seats:
                del share.shares.in_use[share.party]

    def hold(self, what: Scarce, amount: int) -> None:
        """Hold this much from now on, in place of what this request held before."""
        if self._share and (more := amount - self._held.get(what, 0)):
            self._share.take(what, more)
            self._held[what] = amount

    def hold_bytes(self, what: Scarce, size: int) -> None:
        self.hold(what, size if size > _TINY_BYTES else 0)

    async def receive(self, what: Scarce, size: int, new_bytes: int) -> None:
        """Make room for a message of `size` bytes, of which some have just come."""
        if size > _TINY_BYTES:
            self.hold(what, size)
            await self.work(new_bytes * _SECONDS_PER_BYTE)

    async def prepare_to_parse(self, what: Scarce, data: bytes, most_values: int) -> None:
        """Make room for the message's values. Raise `ValueError` if it has too many."""
        if len(data) > _TINY_BYTES:
            values = count_values(data, most_values)
            self.hold(what, len(data) + values * _BYTES_PER_VALUE)
            each = _SECONDS_PER_REPLY_VALUE if what is Scarce.REPLY_BYTES else _SECONDS_PER_VALUE
            await self.work(values * each)

    async def work(self, seconds: float) -> None:
        """Wait for a turn at work on the event loop, which is to take about this long."""
        if self._share:
            await self._share.take_turn()
            self._share.spend(seconds)
            if seconds > _LONG_STEP_SECONDS:
                self._share.time_this_step()

    @asynccontextmanager
    async def thread(self) -> AsyncIterator[None]:
        """Wait until this request may keep a thread busy. Run the thread's work with `charge`."""
        if not self._share:
            yield
            return
        async with self._share.threads:
            await self._share.take_turn()
            yield

    def charge(self, work: Callable[[], T]) -> T:
        before = time.thread_time()
        try:
            return work()
        finally:
            self.last_charge = time.thread_time() - before
            if self._share:
                self._share.spend(self.last_charge)


current_seat: ContextVar[Seat] = ContextVar("current_seat", default=Seat())  # noqa: B039
