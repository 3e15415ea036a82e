"""The Python guard's calls to authsrv, over HTTP."""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Literal
from urllib.parse import quote

import aiohttp
from pydantic import BaseModel, Field, StrictBool, TypeAdapter

from authsrv.guard.authority import TIMEOUT_SECONDS, Authority, caller_from, refusal_for, understand
from authsrv.guard.callers import Caller
from authsrv.guard.config import Config
from authsrv.guard.decisions import WAIT_SECONDS
from authsrv.guard.exact_json import Json
from authsrv.guard.refusals import CannotCheck, Refusal
from authsrv.guard.rules import Callback, call_operator

log = logging.getLogger(__name__)

_IDLE_SECONDS = 4  # uvicorn closes an idle connection after 5
_POLL_SECONDS = 0.5  # for an authsrv that replies without waiting, as under a WSGI server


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


class _Error(BaseModel):
    error: str
    error_description: str = ""


_LIVENESS, _ACTIVE, _ERROR = TypeAdapter(_Liveness), TypeAdapter(_Active), TypeAdapter(_Error)
_STATE = TypeAdapter(_State)


class AuthsrvClient(Authority):
    # aiohttp takes a third of the CPU that httpx does. Introspection has sockets of its own, so
    # that reads do not wait for writes that are waiting for the database.
    _introspection: aiohttp.ClientSession
    _api: aiohttp.ClientSession
    _waiting: aiohttp.ClientSession  # a socket for each waiting call

    def __init__(self, config: Config, verify: Callback[Caller | None] | None) -> None:
        super().__init__()
        self._config, self._verify = config, verify
        self._base = config.internal_url or config.issuer

    @asynccontextmanager
    async def connected(self, writes: Sequence[str]) -> AsyncIterator[None]:
        """Open the sockets, and declare the server's writes as soon as authsrv answers."""
        async with (
            self._new_session() as self._introspection,
            self._new_session() as self._api,
            self._new_session(sockets=0, seconds=WAIT_SECONDS + TIMEOUT_SECONDS) as self._waiting,
            self.running(),
        ):
            declare = asyncio.create_task(
                self.until_stored("writes/declaration", {"tools": writes})
            )
            try:
                yield
            finally:
                declare.cancel()

    async def authenticate(self, token: str) -> Caller | None:
        form = {"token": token, "resource": self._config.resource}
        try:
            reply = await self._send(self._introspection, "/introspect", data=form)
        except Refusal:  # a 4xx says nothing about the token
            raise CannotCheck from None
        if not understand(_LIVENESS, reply).active:
            return await self._ask_verifier(token)
        found = understand(_ACTIVE, reply)
        if (found.iss, found.aud) != (self._config.issuer, self._config.resource):
            advice = "Check AUTHSRV_ISSUER and AUTHSRV_RESOURCE."
            log.error("A token is from %r for %r. %s", found.iss, found.aud, advice)
            raise CannotCheck  # the token is good, and a 401 would sign its app out
        return caller_from(reply, token)

    async def call(self, operation: str, body: Json) -> Any:
        return await self._send(self._api, f"/api/v1/{operation}", json=body)

    async def wait_for_answer(self, write_id: str) -> None:
        path = f"/api/v1/writes/{quote(write_id, safe='')}"
        options = {"method": "GET", "headers": {"Prefer": f"wait={WAIT_SECONDS}"}}
        while True:
            try:
                reply = await self._send(self._waiting, path, **options)
                if understand(_STATE, reply).state != "pending":
                    return
            except CannotCheck:
                pass  # authsrv may be restarting
            except Refusal:
                return  # asking for a decision will tell why
            await asyncio.sleep(_POLL_SECONDS)

    async def _ask_verifier(self, token: str) -> Caller | None:
        try:
            who = await call_operator(self._verify, token) if self._verify else None
            return replace(who, credential="custom", token=token) if who else None
        except Exception:  # a failure of the operator's code does not mean that the token is bad
            log.exception("The verifier of custom credentials failed.")
            raise CannotCheck from None

    def _new_session(
        self, sockets: int = 100, seconds: float = TIMEOUT_SECONDS
    ) -> aiohttp.ClientSession:
        pair = f"{self._config.client_id}:{self._config.client_secret}"
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=sockets, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"},
            timeout=aiohttp.ClientTimeout(total=seconds),
        )

    async def _send(self, session: aiohttp.ClientSession, path: str, **body: Any) -> Any:
        declaring = path.endswith("/declaration")
        method, url = body.pop("method", "PUT" if declaring else "POST"), self._base + path
        try:
            async with session.request(method, url, allow_redirects=False, **body) as response:
                status, content = response.status, await response.read()
            if status == 401:
                log.error("authsrv does not accept AUTHSRV_CLIENT_ID and AUTHSRV_CLIENT_SECRET.")
            elif status in (200, 201, 204):
                return None if status == 204 else json.loads(content)
            elif 400 <= status < 500:
                fault = understand(_ERROR, json.loads(content))
                wait = response.headers.get("Retry-After", "")
                seconds = int(wait) if wait.isdecimal() else 60
                raise refusal_for(status, fault.error, fault.error_description, seconds)
            else:
                log.error("authsrv answered %s with HTTP %s.", path, status)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            level = logging.WARNING if declaring else logging.ERROR  # it may not have started yet
            log.log(level, "authsrv at %s gave no answer: %s", self._base, type(error).__name__)
        raise CannotCheck
