"""While a call or a stream stays open: when to end it, and what its client may still be sent."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from authsrv.guard.http.asgi import STOPPING, Exchange
from authsrv.guard.http.sse import StreamEvent
from authsrv.guard.policy.authority import Authority
from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.confirmation import input_not_allowed, outcome_unknown
from authsrv.guard.policy.refusals import CannotCheck, DeadCredential, Refusal
from authsrv.guard.policy.rules import CAN_WRITE, Rulebook, write_names
from authsrv.guard.protocol.decisions import MINUTES

# A check may take as long again, so a stream ends within 5 seconds of a revocation.
RECHECK_SECONDS = 2.0
KEEP_ALIVE_SECONDS = 15.0  # for a wait that has no limit, which a proxy would cut if it were silent
PERSON_SECONDS = 60 * MINUTES  # the longest wait for a write's result, or for a person's answer

_QUICK_SECONDS = 0.1  # most replies come sooner, and cost only a timer


@dataclass(eq=False)
class Watch:
    """Ends the wait for the server when the client leaves, the server is silent, or access is lost.

    Use it inside `asyncio.timeout(None)`, whose deadline it moves to end the wait.
    """

    deadline: asyncio.Timeout
    client: Exchange
    timeout: float | None
    still_allowed: Callable[[], Awaitable[bool]] | None
    is_write: bool
    is_listening: bool
    server_was_silent: bool = False
    lost_access: Refusal | None = None

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._silent_at = math.inf if self.timeout is None else self._loop.time() + self.timeout
        self._watcher: asyncio.TimerHandle | asyncio.Task[None]
        self._watcher = self._loop.call_later(_QUICK_SECONDS, self._start)

    def heard(self, allow: float = 0) -> None:
        """Note that the server has sent something. It may now be silent for at least `allow`."""
        if self.timeout is not None:
            self._silent_at = max(self._silent_at, self._loop.time() + max(self.timeout, allow))

    def stop(self) -> None:
        self._watcher.cancel()

    def _start(self) -> None:
        self._watcher = self._loop.create_task(self._watch())

    async def _watch(self) -> None:
        keep_alive_at = self._loop.time() + KEEP_ALIVE_SECONDS
        while not await self.client.hangs_up_within(self._tick()) and await self._is_allowed():
            if self._loop.time() >= self._silent_at:
                self.server_was_silent = True
                break
            if self.timeout is None and self._loop.time() >= keep_alive_at:
                keep_alive_at = self._loop.time() + KEEP_ALIVE_SECONDS
                await self._keep_alive()
        # A write that has started is seen through, so that its outcome can be reported.
        self.deadline.reschedule(self._loop.time() + (PERSON_SECONDS if self.is_write else 0))
        if self.is_write and (self.server_was_silent or self.lost_access):
            self.client.refusal = outcome_unknown() if self.server_was_silent else None
            await self.client.send_result(outcome_unknown().as_result())

    async def _keep_alive(self) -> None:
        if self.client.takes_stream:
            with suppress(TimeoutError):  # a client that does not read must not delay the checks
                async with asyncio.timeout(_QUICK_SECONDS):
                    await self.client.send_event(StreamEvent())

    def _tick(self) -> float:
        """Wake on a common beat, so that the checks of many streams share one query."""
        seconds = min(RECHECK_SECONDS, self.timeout or RECHECK_SECONDS)
        return seconds - self._loop.time() % (seconds / 8)

    async def _is_allowed(self) -> bool:
        streaming = self.client.streaming
        # An app is told how its write ended, unless that means keeping a stream open.
        if self.still_allowed is None or (self.is_write and not streaming):
            return True
        if self.is_listening and STOPPING in self.client.scope:
            return False
        try:
            async with asyncio.timeout(RECHECK_SECONDS):
                self.lost_access = None if await self.still_allowed() else DeadCredential()
        except (Refusal, TimeoutError):  # an outage lets nobody go on reading a stream
            if self.is_listening or (streaming and not self.is_write):
                self.lost_access = CannotCheck()
        return self.lost_access is None


@dataclass(frozen=True)
class Streams:
    authority: Authority
    rules: Rulebook

    async def still_allowed(self, who: Caller) -> bool:
        if who.credential == "none":
            return True
        now = await self.authority.authenticate(who.token)
        return now is not None and now.holder == who.holder and set(now.scopes) >= set(who.scopes)

    async def may_ask(self, who: Caller) -> bool:
        """Whether the server may put a question on a session's own stream.

        Such a question does not say which call it is for, so each of the caller's running writes
        must be allowed to ask. Only authsrv knows them all, since they may run on other nodes.
        """
        if who.credential not in CAN_WRITE:
            return True
        try:
            running = await self.authority.running_writes(who.token)
        except Refusal:
            return False
        tools = self.rules.tools()
        asking = {name: rule for name, rule in tools.items() if rule and rule.may_ask}
        silent = {name: rule for name, rule in tools.items() if name not in asking}
        forbidden = set(running) - (set(write_names(asking)) - set(write_names(silent)))
        for name in forbidden:
            input_not_allowed(name)  # this tells the operator, in the log
        return not forbidden
