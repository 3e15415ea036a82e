"""Applies the policy as SDK middleware, so that it sees the very message that is dispatched."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.mcpserver.exceptions import UnexpectedResourceError, UnexpectedToolError
from mcp.server.mcpserver.tools import Tool
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from authsrv.guard import callers
from authsrv.guard.messages import Json, McpRequest, as_object
from authsrv.guard.policy import Policy
from authsrv.guard.refusals import HttpRefusal, Refusal
from authsrv.guard.sdk.resolvers import noting_not_run

VISIT = "authsrv.visit"  # its key in the ASGI scope


@dataclass
class Visit:
    """What `routes` knows of a request. It sends a `refusal` in place of the SDK's response."""

    caller: callers.Caller
    peer: str
    chatgpt: bool = False
    refusal: HttpRefusal | None = None


async def enforce(
    policy: Policy,
    tools: Callable[[str], Tool | None],
    ctx: ServerRequestContext[Any],
    onward: CallNext,
) -> HandlerResult:
    async def forward(params: Json) -> Json:
        try:
            tool = tools(params["name"]) if ctx.method == "tools/call" else None
            return cast(Json, await noting_not_run(tool, onward(replace(ctx, params=params))))
        except MCPError as error:
            raise error.__cause__ if isinstance(error.__cause__, Refusal) else error from None

    visit: Visit | None = getattr(ctx.request, "scope", {}).get(VISIT)
    if visit is None:
        raise MCPError(INTERNAL_ERROR, "This server answers only through guard.app().")
    modern, params = ctx.protocol_version in MODERN_PROTOCOL_VERSIONS, dict(ctx.params or {})
    can = (ctx.meta or {}).get("io.modelcontextprotocol/clientCapabilities") if modern else None
    asks = as_object(can).get("elicitation")
    request = McpRequest(ctx.method, params, visit.caller, visit.peer, visit.chatgpt, modern, asks)
    entered = callers.current.set(visit.caller)
    try:
        if ctx.method.startswith("notifications/") and ctx.request_id is None:
            return await onward(ctx)
        if (result := await policy.apply(request, forward)) is None:
            raise MCPError(METHOD_NOT_FOUND, "Method not found", ctx.method)
        return {"resultType": "complete"} | result if modern else result
    except Refusal as refusal:
        visit.refusal = refusal if isinstance(refusal, HttpRefusal) else None
        raise MCPError(INVALID_PARAMS, refusal.message, refusal.body) from None
    finally:
        callers.current.reset(entered)


def passing_refusals(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Carry a `Refusal` out inside an `MCPError`. The SDK reports any other error as a crash."""

    async def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            return await method(*args, **kwargs)
        except Exception as error:
            cause: BaseException | None = error
            wrappers = ValueError if method.__name__ == "get_prompt" else UnexpectedToolError
            while isinstance(cause, wrappers | UnexpectedResourceError):
                cause = cause.__cause__
            if isinstance(cause, Refusal):
                raise MCPError(INVALID_PARAMS, cause.message, cause.body) from cause
            raise

    return wrapped
