"""Answers the relay's HTTP requests from a child process, which it starts when one is needed."""

import asyncio
import contextvars
import math
import secrets
import time
from collections.abc import Callable, Container
from dataclasses import dataclass

from authsrv.gateway.stdio.child import QUESTIONS, Call, Child, Greeting
from authsrv.gateway.stdio.process import Program
from authsrv.guard.http.sse import StreamEvent
from authsrv.guard.http.upstream import Delivery, UpstreamReply, failed
from authsrv.guard.http.watch import PERSON_SECONDS
from authsrv.guard.policy.calls import CANNOT_ASK, CAPABILITIES_KEY, MODERN
from authsrv.guard.policy.offerings import LISTS
from authsrv.guard.policy.refusals import UpstreamFailed
from authsrv.guard.protocol.exact_json import Json, as_object, encode

RESTART_SECONDS = 1.0  # the least time between starts, which doubles with each one that fails
_LONGEST_PAUSE = 30.0
_CACHEABLE = (*LISTS, "resources/read", "server/discover")  # from 2026-07-28, these say so
_NOT_OFFERED = ("resources/subscribe", "resources/unsubscribe", "subscriptions/listen")


@dataclass(slots=True)
class WholeReply:
    status: int
    body: bytes = b""
    session: str = ""

    def header(self, name: str) -> str:
        return {"content-type": "application/json", "mcp-session-id": self.session}.get(name, "")

    async def read(self) -> bytes:
        body, self.body = self.body, b""
        return body

    def close(self) -> None:
        pass


class CallReply:
    """It is JSON if the response comes first, and a stream if progress or a question does."""

    status = 200

    def __init__(self, call: Call, delivery: Delivery, park: Callable[[str, Call], None]) -> None:
        """`park` keeps a call open until its client comes back with the answer to a question."""
        self._call, self._delivery, self._park = call, delivery, park
        self._first = b""
        self._streams = self._over = False

    async def begin(self) -> None:
        try:
            self._first = await self.read()
        except BaseException:
            self.close()
            raise

    def header(self, name: str) -> str:
        kind = "text/event-stream" if self._streams else "application/json"
        return kind if name == "content-type" else ""

    async def read(self) -> bytes:
        if self._first or self._over:
            first, self._first = self._first, b""
            return first
        message = await self._call.receive()
        is_question = "method" in message and "id" in message
        # A question that the call's rule forbids goes on to the relay, which refuses it.
        if is_question and self._delivery.is_modern and self._delivery.may_ask:
            self._park(message["id"], self._call)
            message = {"result": _input_required(message)}
        if "method" in message:
            self._streams = True
            return StreamEvent(encode(message)).encode()
        self._over, body = True, response_to(self._delivery, message)
        return StreamEvent(body).encode() if self._streams else body

    def close(self) -> None:
        if not self._over:
            self._call.child.abandon(self._call)


class StdioUpstream:
    def __init__(self, program: Program, timeout: float | None, label: str = "") -> None:
        """`label` says whose process this is."""
        whose = f" of {label}" if label else ""
        self.name = f"The command {program.mask(program.command[0])}{whose}"
        self.timeout, self.sessionless = timeout, True
        self.on_change: Callable[[], None] = lambda: None  # its tools may be others now
        self._program = program
        self._child: Child | None = None
        self._run: asyncio.Task[None] | None = None
        self._parked: dict[str, Call] = {}  # by the question that a modern client has been given
        self._pause, self._next_start, self._closed = RESTART_SECONDS, 0.0, False

    async def aclose(self) -> None:
        self._closed = True
        if self._child and self._run:
            self._child.end()
            await self._run

    async def send(self, delivery: Delivery) -> UpstreamReply:
        if (message := delivery.message) is None:  # sessions hold nothing, and have no stream
            return WholeReply(200 if delivery.method == "DELETE" else 405)
        if "method" not in message or "id" not in message:
            self._tell(message, _caller(delivery))
            return WholeReply(202)
        method, params = message["method"], message.get("params", {})
        if (version := delivery.headers.get("mcp-protocol-version", "")) > MODERN:
            data = {"supported": [MODERN], "requested": version}
            return _error(delivery, -32022, "Unsupported protocol version", 400, data=data)
        if method in _NOT_OFFERED:
            return _error(delivery, -32601, "Method not found")
        child, greeting = await self._started()
        if (result := greeting.answer(method, params)) is not None:
            session = _new_session(params) if method == "initialize" else ""
            return WholeReply(200, response_to(delivery, {"result": result}), session)
        call: Call | None
        if greeting.modern or params.get("requestState") is None:
            is_write, can = bool(delivery.caller.write_id), _capabilities(delivery, params)
            call = Call(child, method, params, _caller(delivery), message["id"], is_write, can)
            child.begin(call)
        else:
            call = self._resumed(method, params, _caller(delivery))
        delivery.reached = True
        if call is None and delivery.caller.write_id:
            raise failed(self, "was no longer waiting for the answer to a write's question")
        if call is None:
            return _error(delivery, -32602, "That question is no longer open.")
        reply = CallReply(call, delivery, self._park)
        await reply.begin()
        return reply

    def _park(self, question: str, call: Call) -> None:
        def lapse() -> None:
            if self._parked.pop(question, None):
                call.child.abandon(call)

        self._parked[question] = call
        asyncio.get_running_loop().call_later(PERSON_SECONDS, lapse)

    def _resumed(self, method: str, params: Json, caller: tuple[str, str]) -> Call | None:
        """Give the child a modern client's answer, and return the call that was waiting for it."""
        call = self._parked.get(question := str(params["requestState"]))
        if call is None or (call.caller, call.method) != (caller, method):
            return None
        if call.params.get("name") != params.get("name"):
            return None
        del self._parked[question]
        call.params = params  # it has a new progress token
        answer = as_object(params.get("inputResponses")).get("question")
        call.child.answer(call, question, {"result": answer} if answer else CANNOT_ASK)
        return call

    def _tell(self, message: Json, caller: tuple[str, str]) -> None:
        """Pass on an answer or a cancellation, if it is for a call of this same caller's."""
        if (child := self._child) is None:
            return
        cancels = message.get("method") == "notifications/cancelled"
        for call in [call for call in child.calls.values() if call.caller == caller]:
            if "method" not in message:
                child.answer(call, message["id"], message)
            elif cancels and message.get("params", {}).get("requestId") == call.client_id:
                child.abandon(call)

    async def _started(self) -> tuple[Child, Greeting]:
        child = self._child
        if child is None or child.ended.is_set():
            pausing = child and not child.greeting and time.monotonic() < self._next_start
            if pausing or self._closed:
                raise UpstreamFailed  # the log has said why it did not start
            child = self._child = Child(self._program, self, self.on_change)
            # The process outlasts this request, so its log lines must not carry the request's id.
            run = self._run_after(self._run, child)
            self._run = asyncio.create_task(run, context=contextvars.Context())
        if not child.settled.is_set():
            try:
                await asyncio.wait_for(child.settled.wait(), self.timeout)
            except TimeoutError:
                child.report(f"has not answered its handshake in {self.timeout:g} seconds")
                raise UpstreamFailed from None
        if child.greeting is None:
            raise UpstreamFailed
        return child, child.greeting

    async def _run_after(self, previous: asyncio.Task[None] | None, child: Child) -> None:
        if previous:
            await previous
        await asyncio.sleep(self._next_start - time.monotonic())
        started, self._next_start = time.monotonic(), math.inf
        await child.run()
        if child.greeting:
            self._next_start, self._pause = started + RESTART_SECONDS, RESTART_SECONDS
        else:
            self._next_start = time.monotonic() + self._pause
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)


def _error(
    delivery: Delivery, code: int, message: str, status: int = 200, **more: Json
) -> WholeReply:
    error = {"code": code, "message": message, **more}
    return WholeReply(status, response_to(delivery, {"error": error}))


def _caller(delivery: Delivery) -> tuple[str, str]:
    return delivery.caller.holder, delivery.headers.get("mcp-session-id", "")


def _new_session(params: Json) -> str:
    """The id lists what the client can be asked. The relay seals it, so nothing is stored."""
    declared = as_object(params.get("capabilities"))
    return "-".join([secrets.token_hex(12), *(c for c in QUESTIONS.values() if c in declared)])


def _capabilities(delivery: Delivery, params: Json) -> Container[str]:
    if delivery.is_modern:
        return as_object(as_object(params.get("_meta")).get(CAPABILITIES_KEY))
    return delivery.headers.get("mcp-session-id", "").split("-")


def response_to(delivery: Delivery, outcome: Json) -> bytes:
    """`outcome` has a `result` or an `error`."""
    request = as_object(delivery.message)
    response = outcome | {"jsonrpc": "2.0", "id": request["id"]}
    if delivery.is_modern and isinstance(result := response.get("result"), dict):
        required = {"ttlMs": 0, "cacheScope": "private"} if request["method"] in _CACHEABLE else {}
        response["result"] = required | result
    return encode(response)


def _input_required(request: Json) -> Json:
    """From 2026-07-28 a question is a result, and the client repeats its call with the answer."""
    question = {"method": request["method"], "params": request.get("params", {})}
    asked = {"inputRequests": {"question": question}, "requestState": request["id"]}
    return {"resultType": "input_required", **asked}
