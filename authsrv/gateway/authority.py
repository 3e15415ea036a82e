"""Checks tokens and decides writes by calling the domain, on threads that Flask does not share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import BaseModel, ValidationError

from authsrv.core import errors
from authsrv.core.database import OUTAGES, STATEMENT_TIMEOUT, reason_for
from authsrv.core.node import Node
from authsrv.domain.writes.waiting import Answers
from authsrv.gateway.operations import perform
from authsrv.guard.authority import TIMEOUT_SECONDS, Authority, caller_from, refusal_for
from authsrv.guard.builtin_tools import invalid_arguments
from authsrv.guard.callers import Caller
from authsrv.guard.exact_json import Json
from authsrv.guard.refusals import CannotCheck, Refusal

log = logging.getLogger(__name__)

Introspect = Callable[[str, str], Awaitable[Json]]  # gives the claims for a resource id and a token

THREADS = 16
DATABASE_SECONDS = 5


class LocalAuthority(Authority):
    resource_id: str
    introspect: Introspect

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        # Onboarding waits for mail servers and chains, so it must not take the writes' threads.
        self._for_writes, self._for_onboarding = (
            ThreadPoolExecutor(THREADS, name, STATEMENT_TIMEOUT.set, (DATABASE_SECONDS,))
            for name in ("gateway", "onboarding")
        )

    async def authenticate(self, token: str) -> Caller | None:
        try:
            claims = await self.introspect(self.resource_id, token)
        except errors.Refusal:
            raise CannotCheck from None
        return caller_from(claims, token) if claims["active"] else None

    async def call(self, operation: str, body: Json) -> Any:
        threads = self._for_onboarding if operation.startswith("onboarding/") else self._for_writes
        work = threads.submit(perform, self._node, self.resource_id, operation, body)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reply = await asyncio.wrap_future(work)
        except ValidationError as error:
            raise Refusal("INVALID_REQUEST", invalid_arguments(error).message) from None
        except errors.Refusal as error:
            wait = getattr(error, "retry_after", 0)
            raise refusal_for(error.status, error.code, error.message, wait) from None
        except TimeoutError:
            log.error("The database did not answer the gateway in time.")
        except OUTAGES as error:
            log.error("The database failed: %s", reason_for(error))
        except Exception:
            log.exception("The gateway could not do %s.", operation)
        else:
            return reply.model_dump(exclude_none=True) if isinstance(reply, BaseModel) else reply
        raise CannotCheck

    async def wait_for_answer(self, write_id: str) -> None:
        await self._node.shared(Answers).wait(write_id)

    def close(self) -> None:
        for threads in self._for_writes, self._for_onboarding:
            threads.shutdown(wait=False, cancel_futures=True)
