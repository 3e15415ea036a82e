"""Applies the policy to an in-memory client, with every write approved."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, cast

from mcp.server.context import CallNext, HandlerResult
from mcp.shared.exceptions import MCPError

from authsrv.guard.policy.authority import Authority
from authsrv.guard.policy.call_limits import RateLimiter
from authsrv.guard.policy.calls import MODERN, Caller, Dispatch, McpRequest, current_caller
from authsrv.guard.policy.confirmation import Confirmation
from authsrv.guard.policy.judge import Policy
from authsrv.guard.policy.refusals import Refusal, RpcError, is_tool_error
from authsrv.guard.policy.rules import Write
from authsrv.guard.protocol.exact_json import Json
from authsrv.guard.sdk.in_process import Context, carried_refusal


class Rehearsal(Authority):
    """Middleware for `Guard.testing`. `writes` holds what the owner would have been asked."""

    def __init__(self, policy: Policy, who: Caller) -> None:
        super().__init__()
        self.writes: list[Write] = []
        self._who, unlimited = who, RateLimiter("1000000/second")
        writes = Confirmation(self, policy.writes.sealer)
        self._policy = replace(policy, rate_limiter=unlimited, writes=writes)

    async def __call__(self, ctx: Context, onward: CallNext) -> HandlerResult:
        if ctx.request_id is None:
            return await onward(ctx)
        request = McpRequest(ctx.method, dict(ctx.params or {}), self._who, ctx.protocol_version)
        try:
            result = await self._policy.apply(request, _DirectLink(ctx, onward, self._who))
        except RpcError as error:
            raise MCPError(**error.error) from None
        except Refusal as refusal:
            if not is_tool_error(ctx.method, refusal):
                raise MCPError(**refusal.as_error()) from None
            result = self._policy.as_result(request, refusal)
        return {"resultType": "complete"} | result if ctx.protocol_version >= MODERN else result

    async def authenticate(self, token: str) -> Caller | None:
        return None

    async def wait_for_answer(self, write_id: str) -> None:
        raise AssertionError("Every write is approved at once.")

    async def call(self, operation: str, body: Json) -> Any:
        if operation != "writes":
            return None
        if "continues" not in body:
            usd = body["amount_usd"] and Decimal(body["amount_usd"])
            options = {name: body[name] for name in ("action", "exit", "scope")}
            self.writes.append(Write(body["summary"], usd, payee=body.get("payee", ()), **options))
        return {"status": "run", "write_id": f"test-write-{len(self.writes)}"}


@dataclass
class _DirectLink:
    ctx: Context
    onward: CallNext
    who: Caller
    reached: bool = True

    async def forward(self, params: Json, dispatch: Dispatch) -> Json:
        entered = current_caller.set(replace(self.who, write_id=dispatch.write_id))
        try:
            return cast(Json, await self.onward(replace(self.ctx, params=params)))
        except MCPError as error:
            raise carried_refusal(error) or error from None
        finally:
            current_caller.reset(entered)

    async def ask(self, method: str, params: Json) -> Json:
        """Call another tool, in the envelope of the call that is being judged."""
        return await self.forward({**(self.ctx.params or {}), **params}, Dispatch(method))
