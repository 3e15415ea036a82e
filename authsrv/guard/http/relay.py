"""Carries one client's request to the server, and streams back what the server says meanwhile.

The client sees the server's session and event ids only sealed, for its own connection. So no other
connection can use them, and any node can tell that without storing anything.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from authsrv.guard.http.asgi import Exchange
from authsrv.guard.http.parser import HEADER_VALUE, routing_headers
from authsrv.guard.http.shares import Scarce, WorkerFull
from authsrv.guard.http.sse import EventReader, StreamEvent
from authsrv.guard.http.upstream import (
    Delivery,
    Upstream,
    UpstreamReply,
    failed,
    failure_of,
    is_stream,
    parse_reply,
    read_json,
)
from authsrv.guard.http.watch import PERSON_SECONDS, Streams, Watch
from authsrv.guard.policy.calls import (
    CAPABILITIES_KEY,
    MODERN,
    VERSION_KEY,
    Caller,
    Dispatch,
    answer_unasked,
)
from authsrv.guard.policy.confirmation import input_not_allowed
from authsrv.guard.policy.refusals import (
    NOT_RUN_KEY,
    BrokenOff,
    Detached,
    NotRun,
    RateLimited,
    Refusal,
    RpcError,
)
from authsrv.guard.policy.rules import ToolSpec
from authsrv.guard.protocol import exact_json
from authsrv.guard.protocol.exact_json import Json, as_object
from authsrv.guard.protocol.sealing import Sealer

_SECONDS_PER_EVENT = 5e-5  # roughly, to pass one on


class Ticket(NamedTuple):
    """A request that awaits its result. It is sealed into each event id of its stream."""

    dispatch: Dispatch
    client_id: str | int | None
    server_id: str | int | None


@dataclass(frozen=True)
class Route:
    """What all the relays of one endpoint share."""

    upstream: Upstream
    sealer: Sealer
    known_tool: Callable[[str, Caller], ToolSpec | None] = lambda name, who: None
    streams: Streams | None = None  # None where no client listens


class Relay:
    def __init__(self, route: Route, client: Exchange, who: Caller, meta: object = None) -> None:
        """`meta` is the `_meta` of the client's request."""
        self._route, self._client, self._who = route, client, who
        self._meta, self._version = as_object(meta), client.version
        self._asked_forbidden = self._resumable = self.reached = False
        self.own_progress = 0  # how many reports of progress the guard sent while the call waited
        self._session = ""  # the server's own id for it
        if not client.plain and (sealed := client.header(b"mcp-session-id")):
            self._session = self._unseal("session", sealed, "Session not found")
            client.reply_headers.append((b"mcp-session-id", sealed.encode("latin-1")))

    def forward(self, params: Json, dispatch: Dispatch) -> Awaitable[Json]:
        # A client can send two requests under one id, and a server may then mix up their results.
        # That must not falsify a write's outcome or show a list unfiltered, so those get new ids.
        renamed = dispatch.write_id or dispatch.method.endswith("/list") or self._client.plain
        ticket = Ticket(dispatch, self._client.id, _new_id() if renamed else self._client.id)
        return self._request(params, ticket, streamed=self._client.takes_stream)

    async def ask(self, method: str, params: Json) -> Json:
        kept = (VERSION_KEY, CAPABILITIES_KEY)
        if meta := {key: self._meta[key] for key in kept if key in self._meta}:
            params = params | {"_meta": meta}
        return await self._request(
            params, Ticket(Dispatch(method), None, _new_id()), streamed=False
        )

    @property
    def in_session(self) -> bool:
        return bool(self._session)

    async def tell(self, message: Json) -> None:
        """Send a notification, or the client's response to a request of the server's."""
        await self._send(self._delivery("POST", message))

    async def end_session(self) -> None:
        await self._send(self._delivery("DELETE"))

    def resumed(self) -> tuple[str | None, Ticket | None]:
        """Return where the client wants a stream resumed, and which request that stream is for."""
        if not (sealed := self._client.header(b"last-event-id")):
            return None, None
        event_id, ticket = self._unseal(f"event {self._session}", sealed, "Stream not found")
        return event_id, ticket and Ticket(Dispatch(*ticket[0]), *ticket[1:])

    async def listen(self, after: str | None, ticket: Ticket | None) -> Json:
        """Relay the server's own stream, or resume a request's and return its result."""
        self.reached = self._resumable = True
        return await self._send(self._to_listen(after), ticket, streamed=True)

    async def _request(self, params: Json, ticket: Ticket, *, streamed: bool) -> Json:
        message = {"jsonrpc": "2.0", "id": ticket.server_id, "method": ticket.dispatch.method}
        delivery = self._delivery("POST", message | {"params": params})
        delivery.may_ask = ticket.dispatch.may_ask
        if ticket.dispatch.write_id:
            delivery.caller = replace(self._who, write_id=ticket.dispatch.write_id)
        try:
            return await self._send(delivery, ticket, streamed=streamed)
        finally:
            if ticket.dispatch.write_id:
                self.reached = delivery.reached

    def _delivery(self, method: str, message: Json | None = None) -> Delivery:
        headers = {"accept": "application/json, text/event-stream"}
        if self._version:
            headers["mcp-protocol-version"] = self._version
        if self._session:
            headers["mcp-session-id"] = self._session
        if message:
            headers["content-type"] = "application/json"
        if message and "method" in message and self._version >= MODERN:
            params, called = message.get("params", {}), message["method"] == "tools/call"
            tool = self._route.known_tool(params["name"], self._who) if called else None
            headers |= routing_headers(
                message["method"], params, tool.input_schema if tool else None
            )
        return Delivery(method, headers, message, self._who, self._client)

    def _to_listen(self, after: str | None) -> Delivery:
        delivery = self._delivery("GET")
        delivery.headers["accept"] = "text/event-stream"
        if after and HEADER_VALUE.fullmatch(after):
            delivery.headers["last-event-id"] = after
        return delivery

    async def _send(
        self, delivery: Delivery, ticket: Ticket | None = None, *, streamed: bool = False
    ) -> Json:
        """Return the result that `ticket` awaits. With `streamed`, the client gets the rest."""
        upstream, streams = self._route.upstream, self._route.streams
        subscribes = ticket is not None and ticket.dispatch.method == "subscriptions/listen"
        listening, is_write = delivery.method == "GET" or subscribes, bool(delivery.caller.write_id)
        recheck = partial(streams.still_allowed, self._who) if streams else None
        timeout = None if listening else upstream.timeout
        try:
            async with asyncio.timeout(None) as deadline:
                watch = Watch(deadline, self._client, timeout, recheck, is_write, listening)
                try:
                    return await self._exchange(delivery, ticket, streamed, watch)
                finally:
                    watch.stop()
        except TimeoutError:
            if watch.server_was_silent:
                raise failed(upstream, f"was silent for {timeout:g} seconds") from None
            if watch.lost_access and not listening:
                raise watch.lost_access from None
            raise Detached from None
        except ValueError as error:
            raise failed(upstream, f"sent a message that cannot be read: {error}") from None
        except (RateLimited, WorkerFull) as refusal:
            # These tell the client that nothing ran, which is untrue of a write that was sent.
            if ticket and ticket.dispatch.write_id and (delivery.reached or listening):
                raise failed(
                    upstream, f"answered a write, and there was no room: {refusal}"
                ) from None
            raise

    async def _exchange(
        self, delivery: Delivery, ticket: Ticket | None, streamed: bool, watch: Watch
    ) -> Json:
        upstream, listening = self._route.upstream, watch.is_listening
        reply = await upstream.send(delivery)
        try:
            if not 200 <= reply.status < 300:
                if listening and ticket and ticket.dispatch.write_id:  # it may yet succeed
                    raise failed(upstream, "would not resume the stream of a write")
                raise delivery.refusal or await failure_of(reply, delivery, upstream)
            if ticket and ticket.dispatch.method == "initialize":
                self._open_session(reply.header("mcp-session-id"))
            if ticket is None and not listening:
                return {}
            if not is_stream(reply):
                response = as_object(await read_json(reply, delivery))
                return self._result_in(response, ticket, delivery)
            if listening and streamed:
                await self._client.open_stream()
            place = StreamEvent(retry=b"1000")
            read = partial(self._read, delivery, ticket, streamed, watch, place)
            while not (response := await read(reply)):
                if streamed or place.id is None:
                    break
                # The server wants its stream resumed, and this client cannot do that.
                reply.close()
                await asyncio.sleep(max(float(place.retry or 0), 50) / 1000)
                reply = await upstream.send(self._to_listen(place.id))
                if not is_stream(reply):
                    break
            return self._result_in(response, ticket, delivery)
        finally:
            reply.close()

    async def _read(
        self,
        delivery: Delivery,
        ticket: Ticket | None,
        streamed: bool,
        watch: Watch,
        place: StreamEvent,
        reply: UpstreamReply,
    ) -> Json:
        """Return the response that `ticket` awaits, if it comes. `place` notes where to resume."""

        async def handle(event: StreamEvent) -> Json | None:
            message = as_object(event.data and await parse_reply(event.data, delivery))
            place.id, place.retry = event.id or place.id, event.retry or place.retry
            if streamed and event.id:
                event.id = self._seal(f"event {self._session}", [event.id, ticket])
            if "method" not in message and message:
                if ticket and message.get("id") == ticket.server_id:
                    self._client.last_event_id = event.id if streamed else None
                    return message
                return None  # a result that the policy cannot match to a request is not shown
            if "id" in message:
                if not await self._may_ask(message, ticket, streamed):
                    return None
                watch.heard(allow=PERSON_SECONDS)
            if streamed:
                self._resumable |= event.id is not None
                if self.own_progress and message.get("method") == "notifications/progress":
                    _count_on(as_object(message.get("params")), self.own_progress)
                data = exact_json.encode(message) if message else b""
                await self._client.send_event(StreamEvent(data, event.id, event.retry))
            return None

        reader, seat = EventReader(), self._client.seat
        while chunk := await self._next_chunk(reply):
            watch.heard()
            await seat.receive(Scarce.REPLY_BYTES, reader.size + len(chunk), len(chunk))
            for event in reader.feed(chunk):
                if response := await handle(event):
                    return response
                event.data = b""  # free it, because the stream may now be silent for hours
                await seat.work(_SECONDS_PER_EVENT)
            seat.hold_bytes(Scarce.REPLY_BYTES, reader.size)
        if self._resumable or (ticket and ticket.dispatch.method == "subscriptions/listen"):
            raise Detached
        return {}

    async def _next_chunk(self, reply: UpstreamReply) -> bytes:
        try:
            return await reply.read()
        except Refusal:
            if self._resumable:
                raise BrokenOff from None
            raise

    async def _may_ask(self, request: Json, ticket: Ticket | None, streamed: bool) -> bool:
        """Whether a request of the server's goes to the client. If not, answer it here."""
        is_ping, streams = request["method"] == "ping", self._route.streams
        if ticket:
            allowed = ticket.dispatch.may_ask
        else:
            allowed = is_ping or (streams is not None and await streams.may_ask(self._who))
        if streamed and (allowed or is_ping):
            return True
        self._asked_forbidden |= not (allowed or is_ping)
        with suppress(Refusal):
            reply = await self._route.upstream.send(self._delivery("POST", answer_unasked(request)))
            reply.close()
        return False

    def _result_in(self, response: Json, ticket: Ticket | None, delivery: Delivery) -> Json:
        result, error = response.get("result"), response.get("error")
        if ticket is None or not (isinstance(result, dict) or isinstance(error, dict)):
            raise failed(self._route.upstream, "replied with no JSON-RPC response")
        if self._asked_forbidden and (error or as_object(result).get("isError")):
            refusal = input_not_allowed(ticket.dispatch.tool)
            meta = as_object(as_object(result).get("_meta"))
            if meta.get(NOT_RUN_KEY) is True or isinstance(delivery.refusal, NotRun):
                raise refusal
            # The tool may have traded before it asked, so the amount stays counted.
            message = f"{refusal.message} It had begun, so check its effect before trying again."
            raise Refusal(refusal.body["code"], message)
        if isinstance(result, dict):
            return result
        raise delivery.refusal or RpcError(as_object(error))

    def _open_session(self, session: str) -> None:
        self._session, headers = session, self._client.reply_headers
        headers[:] = [header for header in headers if header[0] != b"mcp-session-id"]
        if session:
            headers.append((b"mcp-session-id", self._seal("session", session).encode()))

    def _seal(self, kind: str, value: object) -> str:
        return self._who.seal(self._route.sealer, kind, value)

    def _unseal(self, kind: str, sealed: str, not_found: str) -> Any:
        if (value := self._who.unseal(self._route.sealer, kind, sealed)) is None:
            raise RpcError({"code": -32600, "message": not_found}, 404)
        return value


def _count_on(report: Json, start: int) -> None:
    """Progress must only rise (MCP, "Progress"), so the tool's goes on from the guard's."""
    for name, value in exact_json.with_floats(report).items():
        if name in ("progress", "total") and isinstance(value, int | float):
            report[name] = value + start


def _new_id() -> str:
    return secrets.token_urlsafe(12)
