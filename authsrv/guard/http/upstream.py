"""What a host provides to reach the MCP server: in this process, or across the network."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from authsrv.guard.http.asgi import Exchange, number_in
from authsrv.guard.http.shares import Scarce
from authsrv.guard.http.sse import MAX_MESSAGE_BYTES
from authsrv.guard.policy.calls import MODERN, Caller
from authsrv.guard.policy.refusals import (
    RateLimited,
    Refusal,
    RpcError,
    UpstreamFailed,
    UpstreamRefused,
)
from authsrv.guard.protocol import exact_json
from authsrv.guard.protocol.exact_json import Json, as_object

log = logging.getLogger(__name__)

MAX_REPLY_VALUES = 250_000  # in one message of a server's

_PASSED_ON = (400, 404, 405, 409, 410, 413, 422)  # statuses that an MCP client can act on


@dataclass(slots=True)
class Delivery:
    """One HTTP request to the server. The host sets the last three fields."""

    method: str
    headers: dict[str, str]
    message: Json | None
    caller: Caller
    origin: Exchange  # the client's request that led to this one
    may_ask: bool = True  # whether the request's rule lets the server put a question to the client
    reached: bool = False  # whether the server may have acted on it
    refusal: Refusal | None = None  # what a Python tool raised
    parse: Callable[[bytes], Any] = exact_json.parse  # reads the replies, and may mask secrets

    @property
    def is_modern(self) -> bool:
        return self.headers.get("mcp-protocol-version", "") >= MODERN


class UpstreamReply(Protocol):
    status: int

    def header(self, name: str) -> str: ...

    async def read(self) -> bytes:
        """Return the next piece of the body, or nothing at its end."""

    def close(self) -> None:
        """Hang up, unless the reply is over."""


class Upstream(Protocol):
    name: str  # for the log
    timeout: float | None  # how many seconds it may be silent
    sessionless: bool  # whether it is known to answer a request that had no handshake

    async def send(self, delivery: Delivery) -> UpstreamReply:
        """Return once the reply's headers have come. Raise `UpstreamFailed` if they do not."""


def is_stream(reply: UpstreamReply) -> bool:
    return reply.header("content-type").lower().startswith("text/event-stream")


async def read_json(reply: UpstreamReply, delivery: Delivery) -> Any:
    """Return the whole body, parsed. Raise `ValueError` if it is not JSON, or is too large."""
    if not reply.header("content-type").lower().startswith("application/json"):
        raise ValueError("it is not JSON")
    size, chunks = 0, []
    declared = number_in(reply.header("content-length"))
    while chunk := await reply.read():
        size += len(chunk)
        if max(size, declared) > MAX_MESSAGE_BYTES:
            raise ValueError(f"it is over {MAX_MESSAGE_BYTES // 2**20} MiB")
        await delivery.origin.seat.receive(Scarce.REPLY_BYTES, max(size, declared), len(chunk))
        chunks.append(chunk)
    body = b"".join(chunks)
    chunks.clear()
    return await parse_reply(body, delivery)


async def parse_reply(data: bytes, delivery: Delivery) -> Any:
    await delivery.origin.seat.prepare_to_parse(Scarce.REPLY_BYTES, data, MAX_REPLY_VALUES)
    return delivery.parse(data)


def was_turned_away(status: int, delivery: Delivery) -> bool:
    """Whether this status shows that the server ran nothing. After any other, it may have."""
    return status in (401, 403, 429) or (status == 404 and "mcp-session-id" in delivery.headers)


async def failure_of(reply: UpstreamReply, delivery: Delivery, upstream: Upstream) -> Exception:
    """Return the client's error for an error status. No page, redirect or challenge goes on."""
    status, sent = reply.status, delivery.message or {}
    answer: Json = {}
    with suppress(ValueError):
        answer = as_object(await read_json(reply, delivery)) if status in _PASSED_ON else {}
    error = as_object(answer.get("error"))
    if error and status == 400 and answer.get("id") == sent.get("id"):
        return RpcError(error, status)  # MCP 2026-07-28 sends some JSON-RPC errors in this way
    if status >= 500 or (delivery.caller.write_id and delivery.reached):
        return failed(upstream, f"answered HTTP {status}")
    if status == 429:
        return RateLimited("The MCP server is busy.", number_in(reply.header("retry-after"), 5))
    wrong_url = status in (404, 405) and sent and "mcp-session-id" not in delivery.headers
    if status in _PASSED_ON and (error or not wrong_url):
        bare = {"code": -32600, "message": f"The MCP server answered {status}."}
        return RpcError(error or bare, status)
    advice = "the headers that it is sent" if status in (401, 403) else "its URL"
    log.error("%s answered HTTP %d. Check %s.", upstream.name, status, advice)
    return UpstreamRefused(status, reply.header("location"))


def failed(upstream: Upstream, what: str) -> UpstreamFailed:
    log.error("%s %s.", upstream.name, what)
    return UpstreamFailed()
