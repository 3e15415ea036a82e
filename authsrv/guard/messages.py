"""An MCP request as the policy sees it, and the policy's way to the server behind it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from authsrv.guard.callers import Caller
from authsrv.guard.exact_json import Json, as_object

MODERN = "2026-07-28"  # from this version on there is no handshake and no session
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"


@dataclass(slots=True)
class McpRequest:
    method: str
    params: Json
    caller: Caller
    version: str = ""
    peer: str = ""  # the address at the other end of the socket
    chatgpt: bool = False
    can_answer: bool = True  # whether the server has a way to ask this client for input

    @property
    def elicitation(self) -> Json | None:
        """The client's capability to show questions, if a result can carry one to it."""
        declared = as_object(as_object(self.params.get("_meta")).get(CAPABILITIES_KEY))
        can = declared.get("elicitation")
        return can if self.version >= MODERN and isinstance(can, dict) else None


class Dispatch(NamedTuple):
    """What the policy needs to handle a result, which may arrive later on a resumed stream."""

    method: str
    tool: str = ""
    write_id: str = ""
    attempt_id: str = ""
    may_ask: bool = True


class Link(Protocol):
    """Sends to the server on behalf of one client's request."""

    reached: bool  # whether the server may have received what was last forwarded

    async def forward(self, params: Json, dispatch: Dispatch) -> Json:
        """Send the client's request with these params, and return its result."""

    async def ask(self, method: str, params: Json) -> Json:
        """Send a request of the guard's own, of which the client sees nothing."""
