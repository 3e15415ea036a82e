"""The streams on which clients listen to the server, outside any one call."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from authsrv.guard.addresses import network_of
from authsrv.guard.authority import Authority
from authsrv.guard.callers import Caller
from authsrv.guard.confirmation import input_not_allowed
from authsrv.guard.refusals import RateLimited, Refusal
from authsrv.guard.rules import CAN_WRITE, Rulebook, write_names

MOST_OPEN_EACH = 256  # for one connection, or for one network address with no credential


@dataclass(frozen=True)
class Streams:
    authority: Authority
    rules: Rulebook
    _open: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def counted(self, who: Caller) -> Iterator[None]:
        """Count a stream while it is open, and refuse one too many."""
        key = who.holder or network_of(who.address)
        if self._open[key] >= MOST_OPEN_EACH:
            raise RateLimited(f"This connection already has {MOST_OPEN_EACH} streams open.")
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]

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
