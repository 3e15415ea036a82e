"""The Python guard's calls to authsrv, over HTTP."""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, nullcontext
from typing import Any, Literal
from urllib.parse import quote, urlsplit

from pydantic import BaseModel, Field, StrictBool

from authsrv.guard.config import Config
from authsrv.guard.http.asgi import number_in
from authsrv.guard.http.connection import Pool, encode_request
from authsrv.guard.policy.authority import Authority, caller_from, refusal_for, understand
from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.refusals import CannotCheck, Refusal
from authsrv.guard.policy.rules import Callback
from authsrv.guard.protocol.decisions import TIMEOUT_SECONDS, WAIT_SECONDS, Error
from authsrv.guard.protocol.exact_json import Json, encode

log = logging.getLogger(__name__)

_SOCKETS = 100  # for introspection, and as many again for the API
_POLL_SECONDS = 0.5  # for an authsrv that replies without waiting, as under a WSGI server

_DECLARE = "writes/declaration"
_FORM = {"content-type": "application/x-www-form-urlencoded"}
_JSON = {"content-type": "application/json"}
_WAIT = {"prefer": f"wait={WAIT_SECONDS}"}


class _Liveness(BaseModel):
    active: StrictBool


class _Active(BaseModel):
    iss: str
    aud: str
    scope: str
    sub: str
    agent_id: str = Field(min_length=1)
    agent_name: str
    connection_id: str
    credential: Literal["app", "key", "bootstrap"]
    identity: str | None = None
    client_id: str | None = None


class _State(BaseModel):
    state: str
    wait: bool = True


class AuthsrvClient(Authority):
    _pool: Pool
    # Each has its own sockets, so that reads do not wait for writes that wait for the database.
    _introspection: asyncio.Semaphore
    _api: asyncio.Semaphore
    _declaration: Json
    _declaring: asyncio.Task[None]

    def __init__(self, config: Config, verify: Callback[Caller | None] | None) -> None:
        super().__init__(verify)
        self._config = config
        self._base = config.internal_url or config.issuer
        parts, pair = urlsplit(self._base), f"{config.client_id}:{config.client_secret}"
        self._prefix, self._resource_field = parts.path, f"resource={quote(config.resource)}"
        self._headers = {
            "host": parts.netloc,
            "user-agent": "authsrv-guard",
            "authorization": f"Basic {base64.b64encode(pair.encode()).decode()}",
        }

    @asynccontextmanager
    async def connected(self, writes: Sequence[str]) -> AsyncIterator[None]:
        """Keep sockets open, and declare the server's writes as soon as authsrv answers."""
        self._introspection, self._api = asyncio.Semaphore(_SOCKETS), asyncio.Semaphore(_SOCKETS)
        with closing(Pool(self._base)) as self._pool:
            self._declaration = {"tools": writes}
            self._declaring = asyncio.create_task(self.until_stored(_DECLARE, self._declaration))
            try:
                yield
            finally:
                self._declaring.cancel()
                await self.aclose()

    async def authenticate(self, token: str) -> Caller | None:
        form = f"token={quote(token)}&{self._resource_field}".encode()
        try:
            reply = await self._send(self._introspection, "POST", "/introspect", _FORM, form)
        except Refusal:  # a 4xx says nothing about the token
            raise CannotCheck from None
        if not understand(_Liveness, reply).active:
            return await self.ask_verifier(token)
        found = understand(_Active, reply)
        if (found.iss, found.aud) != (self._config.issuer, self._config.resource):
            advice = "Check AUTHSRV_ISSUER and AUTHSRV_RESOURCE."
            log.error("A token is from %r for %r. %s", found.iss, found.aud, advice)
            raise CannotCheck  # the token is good, and a 401 would sign its app out
        return caller_from(reply, token)

    async def call(self, operation: str, body: Json) -> Any:
        # The terms that onboarding states depend on the declaration, so that must come first.
        if operation.startswith("onboarding/") and not self._declaring.done():
            await self.call(_DECLARE, self._declaration)
        method = "PUT" if operation == _DECLARE else "POST"
        return await self._send(self._api, method, f"/api/v1/{operation}", _JSON, encode(body))

    async def wait_for_answer(self, write_id: str) -> None:
        path = f"/api/v1/writes/{quote(write_id, safe='')}"
        seconds = WAIT_SECONDS + TIMEOUT_SECONDS
        while True:
            try:
                reply = await self._send(nullcontext(), "GET", path, _WAIT, seconds=seconds)
                status = understand(_State, reply)
                if status.state != "pending" or not status.wait:
                    return
            except CannotCheck:
                pass  # authsrv may be restarting
            except Refusal:
                return  # asking for a decision will tell why
            await asyncio.sleep(_POLL_SECONDS)

    async def _send(
        self,
        turn: AbstractAsyncContextManager[None],
        method: str,
        path: str,
        headers: dict[str, str],
        body: bytes = b"",
        seconds: float = TIMEOUT_SECONDS,
    ) -> Any:
        try:
            request = encode_request(method, self._prefix + path, self._headers | headers, body)
            async with asyncio.timeout(seconds), turn:
                status, wait, content = await self._exchange(request)
            if status == 401:
                log.error("authsrv does not accept AUTHSRV_CLIENT_ID and AUTHSRV_CLIENT_SECRET.")
            elif status in (200, 201, 204):
                return None if status == 204 else json.loads(content)
            elif 400 <= status < 500:
                fault = understand(Error, json.loads(content))
                raise refusal_for(status, fault.error, fault.error_description, wait)
            else:
                log.error("authsrv answered %s with HTTP %s.", path, status)
        except (OSError, ValueError) as error:
            # When the writes are declared, it may not have started yet.
            level = logging.WARNING if method == "PUT" else logging.ERROR
            log.log(level, "authsrv at %s gave no answer: %s", self._base, type(error).__name__)
        raise CannotCheck

    async def _exchange(self, request: bytes) -> tuple[int, int, bytes]:
        """Return the reply's status, its Retry-After and its body."""
        connection = await self._pool.request(request)
        try:
            content = bytearray()
            while chunk := await connection.read():
                content += chunk
            wait = number_in(connection.header("retry-after"), 60)
            return connection.status, wait, bytes(content)
        finally:
            self._pool.release(connection)
