"""The limit on calls for each connection, or for each network address with no credential."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from typing import cast

import limits
from limits.aio.storage import Storage
from limits.aio.strategies import FixedWindowRateLimiter
from limits.storage import storage_from_string

from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.refusals import CannotCheck, RateLimited
from authsrv.guard.protocol.addresses import network_of

log = logging.getLogger(__name__)

DEFAULT_LIMIT = "60/minute"
IN_MEMORY = "memory://"

_OTHERS_PER_CALL = 10  # lists, handshakes and the like have an allowance of their own
_CALLERS_PER_PROXY = 50
_STORE_SECONDS = 2  # the stores' clients would wait for ever


class Windows:
    """Counts in this process. The library's own store scans every key at every call."""

    def __init__(self, seconds: int) -> None:
        self._seconds = seconds
        self.open: OrderedDict[str, list[float]] = OrderedDict()  # each key's end and count

    def hit(self, key: str, allowed: int, now: float) -> float | None:
        """Count a call. If it is one too many, return the seconds until its window ends."""
        # Windows are equally long, so they end in the order that they began.
        while self.open and next(iter(self.open.values()))[0] <= now:
            self.open.popitem(last=False)
        window = self.open.setdefault(key, [now + self._seconds, 0])
        window[1] += 1
        return window[0] - now if window[1] > allowed else None


class RateLimiter:
    def __init__(self, limit: str, store: str | Storage = IN_MEMORY, resource: str = "") -> None:
        try:
            [self._limit] = limits.parse_many(limit)
        except ValueError:
            raise ValueError("rate_limit takes one limit, such as 60/minute.") from None
        self._resource, self._windows = resource, Windows(self._limit.get_expiry())
        if isinstance(store, str) and (uri := store.removeprefix("async+")) != IN_MEMORY:
            store = cast("Storage", storage_from_string(f"async+{uri}"))
        self._shared = None if isinstance(store, str) else FixedWindowRateLimiter(store)

    async def count(self, who: Caller, peer: str, *, is_call: bool = True) -> None:
        kind, times = ("call", 1) if is_call else ("other", _OTHERS_PER_CALL)
        await self._hit(f"{kind}:{who.holder or network_of(who.address)}", times)
        if not who.holder and who.address != peer:  # the peer may be no proxy, and invent addresses
            await self._hit(f"{kind}:proxy:{peer}", times * _CALLERS_PER_PROXY)

    async def _hit(self, key: str, times: int) -> None:
        if self._shared:
            wait = await self._hit_shared(self._shared, key, times)
        else:
            wait = self._windows.hit(key, self._limit.amount * times, time.monotonic())
        if wait is not None:
            seconds = max(1, math.ceil(wait))
            message = f"The limit is {self._times(times)}. Try again in {seconds} seconds."
            raise RateLimited(message, seconds)

    async def _hit_shared(
        self, store: FixedWindowRateLimiter, key: str, times: int
    ) -> float | None:
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                if await store.hit(limit := self._times(times), self._resource, key):
                    return None
                window = await store.get_window_stats(limit, self._resource, key)
        except Exception:  # each store has its own errors, and none may lift the limit
            log.exception("The rate limit's store failed.")
            raise CannotCheck from None
        return window.reset_time - time.time()  # noqa: TID251 (the library's clock)

    def _times(self, times: int) -> limits.RateLimitItem:
        return type(self._limit)(self._limit.amount * times, self._limit.multiples)
