"""The ways the guard, or the operator's code, says no."""

import json
from typing import Any

NOT_RUN_KEY = "authsrv/notRun"  # in a result's `_meta`: the tool changed nothing


class Refusal(Exception):
    """Raise this from a tool, a rule or a check: the model gets the code and the message."""

    def __init__(self, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        known = {name: value for name, value in details.items() if value is not None}
        self.message, self.body = message, {"code": code, "message": message, **known}

    def as_error(self, code: int = -32602) -> dict[str, Any]:
        return {"code": code, "message": self.message, "data": self.body}

    def as_result(self) -> dict[str, Any]:
        text = json.dumps(self.body, ensure_ascii=False, default=str)
        return {"content": [{"type": "text", "text": text}], "isError": True}


class NotRun(Refusal):
    """Raise this from a write that changed nothing: its amount stops counting against limits."""


class InvalidRequest(Refusal):
    """A request is malformed or names an unknown item. MCP makes that a JSON-RPC error."""


def is_tool_error(method: str, refusal: Refusal) -> bool:
    """Whether MCP has it sent as a tool's result, for the model, and not as a JSON-RPC error."""
    return method == "tools/call" and not isinstance(refusal, InvalidRequest)


class HttpRefusal(Refusal):
    """A refusal that the client, not the model, must act on. It replaces the whole response."""

    status, error, text = 400, "invalid_request", ""

    def __init__(self, message: str = "", retry_after: int = 5, *, status: int = 0) -> None:
        super().__init__(self.error.upper(), message or self.text)
        self.retry_after, self.status = retry_after, status or self.status


def headers_for(status: int, retry_after: int) -> dict[str, str]:
    """Return the headers that go with a refusal's status, other than a challenge."""
    if status in (408, 413):  # the rest of the body is still on its way
        return {"Connection": "close"}
    return {"Retry-After": str(retry_after)} if status in (429, 503) else {}


class NoCredential(HttpRefusal):
    status, error = 401, "authentication_required"
    text = "Authentication required. Sign in, or send an agent key in the Authorization header."


class DeadCredential(HttpRefusal):
    status, error = 401, "invalid_token"
    text = "This token or key is unknown, expired or revoked."


class AccessDenied(HttpRefusal):
    status, error = 403, "access_denied"


class InsufficientScope(HttpRefusal):
    status, error = 403, "insufficient_scope"
    text = "This call needs {}. Sign in again, or raise this connection's access"

    def __init__(self, scope: str, page: str = "") -> None:
        super().__init__(self.text.format(scope) + (f" at {page}" if page else "."))
        self.scope = scope


class RateLimited(HttpRefusal):
    status, error = 429, "too_many_requests"


class CannotCheck(HttpRefusal):
    status, error = 503, "temporarily_unavailable"
    text = "Access cannot be checked just now, so nothing was run. Try again shortly."


class UpstreamFailed(CannotCheck):
    """The server behind the guard gave no usable reply."""

    text = "The MCP server did not answer. Try again shortly."


class UpstreamRefused(UpstreamFailed):
    """The server turned the guard itself away, which only the operator can mend."""

    text = "The MCP server is not set up to accept this request. Its operator can see why."

    def __init__(self, answered: int, location: str) -> None:
        super().__init__()
        self.answered, self.location = answered, location


class RpcError(Exception):
    """A JSON-RPC error for the client: the server's own, or the guard's for a malformed message."""

    def __init__(self, error: dict[str, Any], status: int = 200) -> None:
        super().__init__(error.get("message"))
        self.error, self.status = error, status
        self.is_unknown_method = error.get("code") == -32601


class Detached(Exception):
    """The result will not come on this request: the client left, or is to resume the stream."""


class BrokenOff(Detached):
    """The server's stream broke. The client may try to resume it, but the server may have died."""
