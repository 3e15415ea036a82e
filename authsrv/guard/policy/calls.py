"""A call as the policy sees it: who is calling, what they ask, and the way to the server."""

import hashlib
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from authsrv.guard.policy.refusals import InsufficientScope
from authsrv.guard.protocol.decisions import WAIT_SECONDS
from authsrv.guard.protocol.exact_json import Json, as_object
from authsrv.guard.protocol.sealing import Sealer

MODERN = "2026-07-28"  # from this version on there is no handshake and no session
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
HANDSHAKES = ("initialize", "server/discover")
HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
# When the guard is itself the client, it sends one of these: in its handshake, or in each `_meta`.
HELLO: Json = {
    "protocolVersion": HANDSHAKE_VERSIONS[-1],
    "capabilities": {},
    "clientInfo": {"name": "authsrv", "version": "1"},
}
PLAIN_ENVELOPE: Json = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}}
TOOLS_CHANGED = "notifications/tools/list_changed"

CredentialKind = Literal["none", "app", "key", "bootstrap", "custom"]


@dataclass(frozen=True, kw_only=True)
class Caller:
    """One request's credential. With no credential, every text is empty."""

    agent_id: str
    scopes: Collection[str]  # with those they imply
    credential: CredentialKind = "custom"
    agent_name: str = ""
    user_id: str = ""
    identity: str = ""
    connection_id: str = ""
    client_id: str = ""
    token: str = field(default="", repr=False)
    address: str = ""  # the network address, as far as it can be told
    write_id: str = ""  # inside a write: authsrv's id for it

    @property
    def holder(self) -> str:
        """Whom sessions and rate limits belong to. Empty for a caller with no credential."""
        if self.credential == "custom":
            return repr((self.user_id, self.agent_id))
        return self.connection_id

    def at(self, address: str) -> "Caller":
        """Return a copy with this address. `dataclasses.replace` is too slow for every call."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), address=address)
        return copy

    def require(self, scope: str) -> None:
        """Answer 403 `insufficient_scope` unless the caller holds `scope`."""
        if scope not in self.scopes:
            raise InsufficientScope(scope)

    def seal(self, sealer: Sealer, purpose: str, value: object) -> str:
        """Seal a value that belongs to this caller's connection, such as a session's id."""
        return sealer.seal(purpose, [value, _short(self.holder), self._app(), len(self.scopes)])

    def unseal(self, sealer: Sealer, purpose: str, text: str) -> Any:
        """Return the value if it is this caller's, and otherwise None.

        An app steps up by signing in again, which opens a new connection, and then goes on in its
        old session. So a value also belongs to the same app for the same agent, with more access.
        """
        value, holder, app, scopes = sealer.unseal(purpose, text) or [None] * 4
        stepped_up = app is not None and app == self._app() and len(self.scopes) > scopes
        return value if holder == _short(self.holder) or stepped_up else None

    def _app(self) -> str | None:
        is_app = self.credential == "app"
        return _short(repr((self.user_id, self.agent_id, self.client_id))) if is_app else None


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


NOBODY = Caller(agent_id="", scopes=(), credential="none")

current_caller: ContextVar[Caller] = ContextVar("caller")


def caller() -> Caller:
    """The caller of the tool, resource, prompt, rule or check that is running."""
    try:
        return current_caller.get()
    except LookupError:
        raise RuntimeError("caller() works only inside a call that the guard let in.") from None


class Waiter(Protocol):
    """A client's request, which can be kept open while the owner decides."""

    @property
    def preference(self) -> int | None:
        """The seconds that the client has asked to wait, if it has said."""

    async def wait(self, answer: Coroutine[Any, Any, None], seconds: float, message: str) -> bool:
        """Return whether `answer` came in time. `message` goes with each report of progress."""

    async def has_left(self) -> bool: ...

    def describe(self) -> Json:
        """Return what authsrv needs in order to tell whether the client cancelled this call."""


@dataclass(slots=True)
class McpRequest:
    method: str
    params: Json
    caller: Caller
    version: str = ""
    peer: str = ""  # the address at the other end of the socket
    openai: bool = False  # whether the client is ChatGPT or Codex
    can_answer: bool = True  # whether the server has a way to ask this client for input
    waiter: Waiter | None = None
    counted: bool = False  # whether the rate limit counted it before it was parsed
    # Given a tool's schema and arguments, this refuses a call whose HTTP headers say otherwise.
    check_headers: Callable[[Json, Json], None] | None = None

    @property
    def wait_seconds(self) -> int:
        """How long this call may wait for the owner. Only an app's call waits without asking."""
        if self.waiter is None:
            return 0
        usual = WAIT_SECONDS if self.caller.credential == "app" else 0
        return usual if (asked := self.waiter.preference) is None else asked

    @property
    def elicitation(self) -> Json | None:
        """The client's capability to show questions, if a result can carry one to it."""
        declared = as_object(as_object(self.params.get("_meta")).get(CAPABILITIES_KEY))
        can = declared.get("elicitation")
        return can if self.version >= MODERN and isinstance(can, dict) else None


CANNOT_ASK = {"error": {"code": -32601, "message": "The client cannot be asked just now."}}


def answer_unasked(request: Json) -> Json:
    """Answer a server's request that cannot be passed on to the client."""
    answer = {"result": {}} if request["method"] == "ping" else CANNOT_ASK
    return {"jsonrpc": "2.0", "id": request["id"], **answer}


class Dispatch(NamedTuple):
    """What the policy needs to handle a result, which may arrive later on a resumed stream."""

    method: str
    tool: str = ""
    write_id: str = ""
    attempt_id: str = ""
    may_ask: bool = True


class Link(Protocol):
    """Sends to the server on behalf of one client's request."""

    reached: bool  # whether the server may have received the write that was forwarded

    def forward(self, params: Json, dispatch: Dispatch) -> Awaitable[Json]:
        """Send the client's request with these params, and return its result."""

    async def ask(self, method: str, params: Json) -> Json:
        """Send a request of the guard's own, of which the client sees nothing."""
