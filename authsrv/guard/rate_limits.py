"""The limit on calls per connection."""

import logging
import math
import time
from collections import OrderedDict

import anyio
import limits
from limits.aio.storage import MemoryStorage, Storage
from limits.aio.strategies import FixedWindowRateLimiter
from limits.storage import storage_from_string

from authsrv.guard.addresses import network_of
from authsrv.guard.callers import Caller
from authsrv.guard.refusals import CannotCheck, RateLimited

log = logging.getLogger(__name__)

_CALLERS_PER_PROXY = 50
_STORE_SECONDS = 2  # the stores' clients wait for ever


class _Memory(MemoryStorage):
    """The library's store reads every connection's count at every call, to drop the old ones."""

    def __init__(self) -> None:
        super().__init__()
        self.expirations = OrderedDict()

    async def incr(self, key: str, expiry: float, amount: int = 1) -> int:
        # Windows are equally long, so they end in the order that they began. `get` drops one that
        # has ended.
        while self.expirations and not await self.get(next(iter(self.expirations))):
            pass
        self.storage[key] = await self.get(key) + amount
        self.expirations.setdefault(key, time.time() + expiry)  # noqa: TID251 (limits' clock)
        return self.storage[key]


class RateLimiter:
    def __init__(self, limit: str, store: str | Storage, resource: str) -> None:
        if isinstance(store, str):
            uri = store.removeprefix("async+")
            storage = _Memory() if uri == "memory://" else storage_from_string(f"async+{uri}")
        else:
            storage = store
        self._limiter = FixedWindowRateLimiter(storage)
        self._limit, *others = limits.parse_many(limit)
        if others:
            raise ValueError("rate_limit takes one limit, such as 60/minute.")
        self._ceiling = type(self._limit)(
            self._limit.amount * _CALLERS_PER_PROXY, self._limit.multiples
        )
        self._resource = resource

    async def count(self, who: Caller, peer: str) -> None:
        name = who.connection_id or who.user_id or who.agent_id
        await self._hit(self._limit, f"{who.credential}:{name or network_of(who.address)}")
        if not name and who.address != peer:  # the peer may be no proxy, and make addresses up
            await self._hit(self._ceiling, f"proxy:{peer}")

    async def _hit(self, limit: limits.RateLimitItem, key: str) -> None:
        try:
            with anyio.fail_after(_STORE_SECONDS):
                if await self._limiter.hit(limit, self._resource, key):
                    return
                window = await self._limiter.get_window_stats(limit, self._resource, key)
        except Exception:  # each store has its own errors, and none may lift the limit
            log.exception("The rate limit's store failed.")
            raise CannotCheck from None
        wait = max(1, math.ceil(window.reset_time - time.time()))  # noqa: TID251 (limits' clock)
        raise RateLimited(f"The limit is {limit}. Try again in {wait} seconds.", wait)
