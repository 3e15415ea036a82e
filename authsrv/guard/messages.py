"""An MCP request, as the policy sees it."""

from dataclasses import dataclass
from typing import Any

from authsrv.guard.callers import Caller

Json = dict[str, Any]


@dataclass(frozen=True)
class McpRequest:
    method: str
    params: Json
    caller: Caller
    peer: str  # the address at the other end of the socket
    chatgpt: bool
    can_answer: bool  # whether the server has a way to ask this client for input
    elicitation: Json | None  # the client's capability, where a result can carry a question


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
