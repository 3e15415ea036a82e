"""Checks tokens and decides writes by calling the domain, on threads that Flask does not share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from pydantic import BaseModel
from werkzeug.routing import Map, Rule

from authsrv.core.db.engine import DATABASE_SECONDS, OUTAGES, STATEMENT_TIMEOUT, reason_for
from authsrv.core.errors import RequestError, refusing_invalid
from authsrv.core.node import Node
from authsrv.domain.resource_calls import OPERATIONS, call_with
from authsrv.domain.writes.waiting import Answers
from authsrv.guard.http.shares import current_seat
from authsrv.guard.policy.authority import Authority, caller_from, refusal_for
from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.refusals import CannotCheck
from authsrv.guard.policy.rules import Callback
from authsrv.guard.protocol.decisions import TIMEOUT_SECONDS
from authsrv.guard.protocol.exact_json import Json, encode
from authsrv.guard.protocol.write_fields import MAX_REQUEST_BYTES, too_large

log = logging.getLogger(__name__)

Introspect = Callable[[str, str], Awaitable[Json]]  # gives the claims for a resource id and a token

THREADS = 16
_ROUTES = Map(Rule(path, endpoint=perform) for path, perform in OPERATIONS.items()).bind("")


class LocalAuthority(Authority):
    resource_id: str
    introspect: Introspect

    def __init__(self, node: Node, verify: Callback[Caller | None] | None = None) -> None:
        super().__init__(verify)
        self._node = node
        # Onboarding waits for mail servers and chains, so it must not take the writes' threads.
        self._for_writes, self._for_onboarding = (
            ThreadPoolExecutor(THREADS, name, STATEMENT_TIMEOUT.set, (DATABASE_SECONDS,))
            for name in ("gateway", "onboarding")
        )

    async def authenticate(self, token: str) -> Caller | None:
        try:
            claims = await self.introspect(self.resource_id, token)
        except RequestError:
            raise CannotCheck from None
        return caller_from(claims, token) if claims["active"] else await self.ask_verifier(token)

    async def call(self, operation: str, body: Json) -> Any:
        threads = self._for_onboarding if operation.startswith("onboarding/") else self._for_writes
        seat = current_seat.get()
        work = partial(_perform, self._node, self.resource_id, operation, body)
        try:
            async with seat.thread(), asyncio.timeout(TIMEOUT_SECONDS):
                reply = await asyncio.wrap_future(threads.submit(seat.charge, work))
        except RequestError as error:
            raise refusal_for(error.status, error.code, error.message, error.retry_after) from None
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

    async def aclose(self) -> None:
        await super().aclose()
        for threads in self._for_writes, self._for_onboarding:
            threads.shutdown(wait=False, cancel_futures=True)


def _perform(node: Node, resource_id: str, operation: str, body: Json) -> BaseModel | None:
    """Do one operation of /api/v1, named by its path, with no HTTP request, and commit it."""
    if len(encode(body)) > MAX_REQUEST_BYTES:
        raise RequestError(too_large())
    node.require_trusted_database()
    perform, arguments = _ROUTES.match(f"/{operation}")
    with refusing_invalid():
        parsed = perform.__annotations__["body"].model_validate(body)
    with node.session() as db:
        given = {"node": node, "db": db, "now": node.clock(), "body": parsed}
        caller = {"resource_id": resource_id, "requester": resource_id}
        reply: BaseModel | None = call_with(perform, {**given, **caller, **arguments})
        db.commit()
    return reply
