"""One run of a server, from its handshake to its end, with the calls of all who share it.

Each call gets an id of authsrv's own, which is its progress token too. So no two callers' ids meet.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from authsrv.gateway.stdio.process import Process, Program
from authsrv.guard.http.upstream import Upstream
from authsrv.guard.http.watch import PERSON_SECONDS
from authsrv.guard.policy.calls import (
    CANNOT_ASK,
    CAPABILITIES_KEY,
    HANDSHAKE_VERSIONS,
    HANDSHAKES,
    HELLO,
    MODERN,
    PLAIN_ENVELOPE,
    TOOLS_CHANGED,
    VERSION_KEY,
    answer_unasked,
)
from authsrv.guard.policy.offerings import LISTS
from authsrv.guard.policy.refusals import UpstreamFailed
from authsrv.guard.protocol.exact_json import Json, as_object

log = logging.getLogger(__name__)

IDLE_SECONDS = 3600.0
START_SECONDS = 120.0  # `npx` and `uvx` may have to download the server first

_REPEAT_SECONDS = 10
_MOST_QUEUED = 256  # messages for one call whose client is slow to read them
QUESTIONS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling"}

INITIALIZE: Json = HELLO | {"capabilities": {capability: {} for capability in QUESTIONS.values()}}
_SERVER_KEY = "io.modelcontextprotocol/serverInfo"
_ENVELOPE = (
    *(VERSION_KEY, CAPABILITIES_KEY),
    *("io.modelcontextprotocol/clientInfo", "io.modelcontextprotocol/logLevel"),
)


@dataclass(frozen=True)
class Greeting:
    """The server's result for `initialize`, or if it is `modern`, for `server/discover`.

    authsrv greets the server once, in one protocol version. This lets clients of any other use it.
    """

    result: Json
    modern: bool

    def answer(self, method: str, params: Json) -> Json | None:
        """Return the result of a request that a shared server must not get, or need not."""
        if method in ("ping", "logging/setLevel"):
            return {}
        if method not in HANDSHAKES:
            return None
        # Changes, subscriptions and log lines are left out, as they belong to no one caller.
        offered = as_object(self.result.get("capabilities"))
        can: Json = {name: {} for name in ("tools", "prompts", "resources") if name in offered}
        can |= {name: offered[name] for name in ("completions", "extensions") if name in offered}
        answer: Json = {"capabilities": can}
        if instructions := self.result.get("instructions"):
            answer["instructions"] = instructions
        info = self.result.get("serverInfo") or as_object(self.result.get("_meta")).get(_SERVER_KEY)
        info = info or {"name": "server", "version": ""}
        if method == "server/discover":
            return answer | {"supportedVersions": [MODERN], "_meta": {_SERVER_KEY: info}}
        version = str(self.result.get("protocolVersion", HANDSHAKE_VERSIONS[-1]))
        if (wanted := params.get("protocolVersion")) in HANDSHAKE_VERSIONS:
            version = min(version, wanted)
        return answer | {"protocolVersion": version, "serverInfo": info}

    def translated(self, params: Json) -> Json:
        """Add or remove what 2026-07-28 puts in each request in place of a handshake."""
        meta = as_object(params.get("_meta"))
        if self.modern:
            return params | {"_meta": PLAIN_ENVELOPE | meta}
        rest = {key: value for key, value in params.items() if key != "_meta"}
        meta = {key: value for key, value in meta.items() if key not in _ENVELOPE}
        return rest | {"_meta": meta} if meta else rest


@dataclass(eq=False, slots=True)
class Call:
    child: "Child"
    method: str
    params: Json
    caller: tuple[str, str] = ("", "")  # the credential's holder, and its session if it has one
    client_id: object = None  # None for a request of authsrv's own
    is_write: bool = False
    capabilities: Container[str] = ()  # the client's
    id: int = 0
    timer: asyncio.TimerHandle | None = None
    questions: dict[str, Any] = field(default_factory=dict)  # the server's ids, by the client's
    inbox: asyncio.Queue[Json | None] = field(default_factory=asyncio.Queue)

    @property
    def progress_token(self) -> object:
        return as_object(self.params.get("_meta")).get("progressToken")

    @property
    def could_ask(self) -> bool:
        return self.method not in LISTS

    async def receive(self) -> Json:
        if (message := await self.inbox.get()) is None:
            raise UpstreamFailed  # the child has ended, and the log says why
        return message


class Child:
    def __init__(self, program: Program, upstream: Upstream, on_change: Callable[[], None]) -> None:
        self._program, self._upstream, self._on_change = program, upstream, on_change
        self._process = Process(program, self._route, self.report, self.end)
        self._ids = itertools.count(1)
        self._abandoned: dict[tuple[str, str], float] = {}  # when each caller last left a call
        self._probe: asyncio.Task[None] | None = None
        self._used_at, self._reported = time.monotonic(), ("", 0.0)
        self.calls: dict[int, Call] = {}
        self.greeting: Greeting | None = None
        self.settled, self.ended = asyncio.Event(), asyncio.Event()  # settled: greeted, or ended

    async def run(self) -> None:
        """Start the process, and return when it is gone."""
        try:
            if not self.ended.is_set():
                await self._process.start()
                self.greeting = await asyncio.wait_for(self._greet(), START_SECONDS)
                self.settled.set()
                await self._until_idle()
        except TimeoutError:
            self.end(f"did not answer within {START_SECONDS:g} seconds of starting")
        except UpstreamFailed:
            await self.ended.wait()  # if its input is closed, it is about to tell why
        except Exception as error:
            self.end(f"cannot be started: {getattr(error, 'strerror', error)}")
        finally:
            self.end()
            await self._process.stop()

    def end(self, fault: str = "") -> None:
        if fault and not self.ended.is_set():
            self.report(fault)
        self._on_change()
        self.ended.set()
        self.settled.set()
        for call in list(self.calls.values()):
            self._finish(call, None)

    def report(self, fault: str) -> None:
        """Log a fault with what the process printed, but not once for each call that it hits."""
        last, when = self._reported
        if fault != last or time.monotonic() - when > _REPEAT_SECONDS:
            self._reported = fault, time.monotonic()
            log.error("%s %s.%s", self._upstream.name, fault, self._process.last_words())

    def begin(self, call: Call) -> None:
        """Send a request. Raise `UpstreamFailed` only if none of it was sent."""
        call.id = next(self._ids)
        params = self.greeting.translated(call.params) if self.greeting else call.params
        if call.progress_token is not None:
            params = params | {"_meta": params["_meta"] | {"progressToken": call.id}}
        if not self._write({"id": call.id, "method": call.method, "params": params}):
            if self.greeting and not self.ended.is_set():
                self.report("is not reading its standard input")
            raise UpstreamFailed
        self.calls[call.id] = call
        if call.client_id is not None and (timeout := self._upstream.timeout):
            call.timer = asyncio.get_running_loop().call_later(timeout, self._overdue, call)

    def answer(self, call: Call, question: str, answer: Json) -> None:
        if question in call.questions:
            self._write(answer | {"id": call.questions.pop(question)})

    def abandon(self, call: Call) -> None:
        """Stop waiting for a call, unless it is over. A write is left to run to its end."""
        if self.calls.pop(call.id, None) is None:
            return
        if not call.is_write:
            self._write({"method": "notifications/cancelled", "params": {"requestId": call.id}})
        for question in list(call.questions):
            self.answer(call, question, CANNOT_ASK)
        if call.could_ask:
            self._abandoned = self._lately_abandoned() | {call.caller: time.monotonic()}
        call.inbox.put_nowait({"error": {"code": -32800, "message": "The call was cancelled."}})

    def _write(self, message: Json) -> bool:
        return not self.ended.is_set() and self._process.write(message)

    async def _ask(self, method: str, params: Json) -> Json:
        self.begin(call := Call(self, method, params))
        try:
            return await call.receive()
        finally:
            self.calls.pop(call.id, None)

    async def _greet(self) -> Greeting:
        response = await self._ask("initialize", INITIALIZE)
        if "result" in response:
            self._write({"method": "notifications/initialized"})
            return Greeting(as_object(response["result"]), modern=False)
        discovered = await self._ask("server/discover", {"_meta": PLAIN_ENVELOPE})
        if "result" in discovered:
            return Greeting(as_object(discovered["result"]), modern=True)
        reason = self._program.mask(str(as_object(response.get("error")).get("message")))
        self.end(f"refused the handshake: {' '.join(reason[:300].split())}")
        raise UpstreamFailed

    async def _until_idle(self) -> None:
        while not self.ended.is_set():
            left = IDLE_SECONDS - (0 if self.calls else time.monotonic() - self._used_at)
            if left <= 0:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), left)

    def _route(self, message: Json) -> None:
        method, params = message.get("method"), as_object(message.get("params"))
        if method is None:
            if call := self._call(message.get("id")):
                self._finish(call, message)
        elif "id" in message:
            self._put_question(message)
        elif method == TOOLS_CHANGED:
            self._on_change()
        elif method == "notifications/progress":
            call = self._call(params.get("progressToken"))
            if call and (token := call.progress_token) is not None:
                self._pass_on(call, message | {"params": params | {"progressToken": token}})

    def _call(self, call_id: object) -> Call | None:
        return self.calls.get(call_id) if isinstance(call_id, int) else None

    def _finish(self, call: Call, response: Json | None) -> None:
        del self.calls[call.id]
        self._used_at = time.monotonic()
        if call.timer:
            call.timer.cancel()
        call.inbox.put_nowait(response)

    def _pass_on(self, call: Call, message: Json) -> bool:
        if call.timer:
            call.timer.cancel()
        if has_room := call.inbox.qsize() + len(call.questions) < _MOST_QUEUED:
            call.inbox.put_nowait(message)
        return has_room

    def _put_question(self, request: Json) -> None:
        """Over stdio a question does not say which call it is for, so there must be only one."""
        call, needed = self._only_call(), QUESTIONS.get(request["method"])
        if call and needed and needed in call.capabilities:
            question = secrets.token_urlsafe()
            if self._pass_on(call, request | {"id": question}):
                call.questions[question] = request["id"]
                return
        self._write(answer_unasked(request))

    def _only_call(self) -> Call | None:
        calls = [call for call in self.calls.values() if call.could_ask]
        if len(calls) == 1 and self._lately_abandoned().keys() <= {calls[0].caller}:
            return calls[0]
        return None

    def _lately_abandoned(self) -> dict[tuple[str, str], float]:
        """The server may still be at work on these callers' calls, and never says when it stops."""
        since = time.monotonic() - PERSON_SECONDS
        return {caller: when for caller, when in self._abandoned.items() if when > since}

    def _overdue(self, call: Call) -> None:
        if call.id in self.calls:
            self.report(f"has not answered {call.method} in {self._upstream.timeout:g} seconds")
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._end_if_hung())

    async def _end_if_hung(self) -> None:
        """Many servers answer nothing while a tool works, so none is ended during a write."""
        try:
            await asyncio.wait_for(self._ask("tools/list", {}), self._upstream.timeout)
        except (TimeoutError, UpstreamFailed):
            if any(call.is_write for call in self.calls.values()):
                self.report("answers nothing, but is left to finish a write")
            else:
                self.end("hangs, so it is being stopped")
