"""The guard's calls to authsrv. Whatever is not a clear answer is `CannotCheck`."""

import asyncio
import base64
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote

import aiohttp
from pydantic import BaseModel, Field, StrictBool, TypeAdapter, ValidationError

from authsrv.guard.callers import Caller
from authsrv.guard.config import Config
from authsrv.guard.decisions import Decision, ReportedOutcome, Run
from authsrv.guard.refusals import CannotCheck, RateLimited, Refusal

log = logging.getLogger(__name__)
T = TypeVar("T")

_UNDISPATCHED = "/api/v1/writes/undispatched"
_SECONDS = 10
_IDLE_SECONDS = 4  # uvicorn closes an idle connection after 5
_ASK_PAUSES = (0.1, 0.4)  # seconds before each repeat of a request for a decision
_REPORT_SECONDS = 1  # how long a report may hold up the tool's reply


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


class _Error(BaseModel):
    error: str
    error_description: str = ""


_LIVENESS = TypeAdapter(_Liveness)
_ACTIVE = TypeAdapter(_Active)
_ERROR = TypeAdapter(_Error)
_OBJECT = TypeAdapter(dict[str, Any])
_DECISION: TypeAdapter[Decision] = TypeAdapter(Annotated[Decision, Field(discriminator="status")])


class AuthsrvClient:
    _session: aiohttp.ClientSession  # aiohttp takes a third of the CPU that httpx does

    def __init__(self, config: Config) -> None:
        self._config = config
        self._base = config.internal_url or config.issuer
        self._reports: set[asyncio.Task[None]] = set()
        self._abandoned: dict[str, str] = {}  # attempt id to token, until authsrv has been told

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        pair = f"{self._config.client_id}:{self._config.client_secret}"
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"},
            timeout=aiohttp.ClientTimeout(total=_SECONDS),
        ) as self._session:
            yield
            if self._reports:
                _, unsent = await asyncio.wait(self._reports, timeout=_SECONDS)
                for report in unsent:
                    log.error("Stopping before authsrv has stored %s.", report.get_name())
                    report.cancel()

    async def introspect(self, token: str) -> Caller | None:
        try:
            body = await self._send("POST", "/introspect", data={"token": token})
        except Refusal:  # a 4xx says nothing about the token
            raise CannotCheck from None
        if not _parse(_LIVENESS, body).active:
            return None
        found = _parse(_ACTIVE, body)
        if (found.iss, found.aud) != (self._config.issuer, self._config.resource):
            log.error(
                "A token is from %r for %r. Check AUTHSRV_ISSUER and AUTHSRV_RESOURCE.",
                found.iss,
                found.aud,
            )
            raise CannotCheck  # the token is good, and a 401 would sign its app out
        return Caller(
            credential=found.credential,
            agent_id=found.agent_id,
            agent_name=found.agent_name,
            scopes=tuple(found.scope.split()),
            user_id=found.sub,
            identity=found.identity or "",
            connection_id=found.connection_id,
            client_id=found.client_id or "",
            token=token,
        )

    async def declare(self, names: Sequence[str]) -> None:
        """Tell authsrv which writes there are. It may start after us, so keep trying."""
        await self._until_stored("PUT", "/api/v1/writes/declaration", {"tools": names})

    async def decide(self, write: Mapping[str, Any]) -> Decision:
        """Ask whether a write may run. If no clear answer comes, withdraw the attempt."""
        # Until authsrv knows that an attempt was abandoned, it would tell a retry ALREADY_RAN.
        for attempt_id, token in list(self._abandoned.items()):
            if token == write["token"]:
                await self._send("POST", _UNDISPATCHED, json={"attempt_id": attempt_id})
                self._abandoned.pop(attempt_id, None)
        pauses, deadline = list(_ASK_PAUSES), time.monotonic() + _SECONDS
        decision, maybe_reserved = None, False
        try:
            while True:
                try:
                    reply = await self._send("POST", "/api/v1/writes", json=write)
                    return (decision := _parse(_DECISION, reply))
                except (CannotCheck, asyncio.CancelledError) as error:
                    maybe_reserved = True
                    if not (isinstance(error, Refusal) and pauses and time.monotonic() < deadline):
                        raise
                await asyncio.sleep(pauses.pop(0))
        finally:
            if maybe_reserved and not isinstance(decision, Run):
                self._abandon(write["attempt_id"], write["token"])

    async def report(
        self, write_id: str, outcome: ReportedOutcome, detail: str | None = None
    ) -> None:
        """Say how a write ended. If authsrv is slow or down, go on trying in the background."""
        path = f"/api/v1/writes/{quote(write_id, safe='')}/outcome"
        report = self._in_background(path, {"outcome": outcome, "detail": detail})
        await asyncio.wait([report], timeout=_REPORT_SECONDS)

    def _abandon(self, attempt_id: str, token: str) -> None:
        self._abandoned[attempt_id] = token
        report = self._in_background(_UNDISPATCHED, {"attempt_id": attempt_id})
        report.add_done_callback(lambda _: self._abandoned.pop(attempt_id, None))

    def _in_background(self, path: str, body: object) -> asyncio.Task[None]:
        report = asyncio.create_task(self._until_stored("POST", path, body), name=f"{path} {body}")
        self._reports.add(report)
        report.add_done_callback(self._reports.discard)
        return report

    async def _until_stored(self, method: str, path: str, body: object) -> None:
        pause = 0.1
        while True:
            try:
                await self._send(method, path, quiet=pause < 2, json=body)
                return
            except (CannotCheck, RateLimited):
                await asyncio.sleep(pause)
                pause = min(pause * 2, _SECONDS)
            except Refusal as refusal:
                log.error("authsrv refused %s: %s", path, refusal.message)
                return

    async def revoke(self, token: str) -> None:
        await self._send("POST", "/api/v1/connections/revoke", json={"token": token})

    async def onboard(self, step: str, **fields: Any) -> dict[str, Any]:
        given = {name: value for name, value in fields.items() if value is not None}
        return _parse(_OBJECT, await self._send("POST", f"/api/v1/onboarding/{step}", json=given))

    async def _send(self, method: str, path: str, *, quiet: bool = False, **body: Any) -> bytes:
        try:
            async with self._session.request(
                method, self._base + path, allow_redirects=False, **body
            ) as response:
                status, content = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            if not quiet:
                log.error("authsrv at %s did not answer: %s", self._base, type(error).__name__)
            raise CannotCheck from None
        if status in (200, 201, 204):
            return content
        if status == 401:
            log.error("authsrv does not accept AUTHSRV_CLIENT_ID and AUTHSRV_CLIENT_SECRET.")
            raise CannotCheck
        if not 400 <= status < 500:
            log.error("authsrv answered %s with HTTP %s.", path, status)
            raise CannotCheck
        fault = _parse(_ERROR, content)
        if status == 429:
            wait = response.headers.get("Retry-After", "")
            raise RateLimited(fault.error_description, int(wait) if wait.isdecimal() else 60)
        raise Refusal(fault.error.upper(), fault.error_description)


def _parse(shape: TypeAdapter[T], body: bytes) -> T:
    try:
        return shape.validate_json(body)
    except ValidationError as error:
        # Log only where the reply is wrong, because it may hold a secret.
        log.error("authsrv's reply was not understood, at %s.", error.errors()[0]["loc"])
        raise CannotCheck from None
