"""Tells a write that failed in a resolver, such as a declined question, from one that began."""

from collections.abc import Awaitable
from contextvars import ContextVar
from typing import Any

from mcp.server.mcpserver.tools import Tool
from mcp.shared.exceptions import MCPError

from authsrv.guard.refusals import NOT_RUN_KEY, NotRun

_began: ContextVar[list[bool]] = ContextVar("began")


async def noting_not_run(tool: Tool | None, call: Awaitable[Any]) -> Any:
    """Await a write's call, and mark its failure as not run if the tool's body never began."""
    if tool is None or not tool.resolved_params:
        return await call
    _note_beginning(tool)
    entered = _began.set(began := list[bool]())
    try:
        result = await call
    except MCPError as error:
        if began:
            raise
        code = error.data.get("code") if isinstance(error.data, dict) else None
        refusal = NotRun(code or "INPUT_UNAVAILABLE", error.message)
        raise MCPError(error.code, error.message, refusal.body) from refusal
    finally:
        _began.reset(entered)
    if result.get("isError") and not began:
        result["_meta"] = result.get("_meta", {}) | {NOT_RUN_KEY: True}
    return result


def _note_beginning(tool: Tool) -> None:
    """Wrap the `call_fn` of a tool, which the SDK calls once every resolver has succeeded."""
    if "call_fn" not in vars(metadata := tool.fn_metadata):
        call_fn = metadata.call_fn

        def noting(*args: Any, **kwargs: Any) -> Any:
            _began.get([]).append(True)
            return call_fn(*args, **kwargs)

        vars(metadata)["call_fn"] = noting
