"""The one place where a call is let through or refused.

This is SDK middleware, so it judges the very message that will be dispatched: no header, batch or
second reading of the body can tell it one thing and the tool another. A refusal that needs an
HTTP status is left on the `Visit`, and `routes` sends it in place of the SDK's response.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from jsonschema import Draft202012Validator
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.mcpserver.tools import Tool
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, METHOD_NOT_FOUND, CallToolResult, Result
from mcp_types.methods import serialize_server_result

from authsrv.guard import callers, cutting, listing
from authsrv.guard.callers import Caller
from authsrv.guard.challenges import challenge
from authsrv.guard.confirmation import Attempt, Confirmation, input_not_allowed
from authsrv.guard.pace import Pace
from authsrv.guard.refusals import HttpRefusal, InsufficientScope, NoCredential, Refusal
from authsrv.guard.registry import Registry, asks_for_input, validated
from authsrv.guard.rules import (
    CAN_WRITE,
    IDEMPOTENCY_ARGUMENT,
    TOKEN_ARGUMENT,
    Call,
    Callback,
    Read,
    Rule,
    Scopes,
    Write,
    ask,
    check_credential,
    parameters_of,
)

log = logging.getLogger(__name__)

Context = ServerRequestContext[Any, Any]

VISIT = "authsrv.visit"  # its key in the ASGI scope

_PROTOCOL_METHODS = ("initialize", "server/discover", "ping", "logging/setLevel")


@dataclass
class Visit:
    """One HTTP request, as `routes` hands it to the gate."""

    caller: Caller
    peer: str  # the address at the other end of the socket
    chatgpt: bool = False
    refusal: HttpRefusal | None = None


@dataclass(frozen=True)
class Gate:
    registry: Registry
    scopes: Scopes
    checks: list[Callback[object]]
    pace: Pace
    confirmation: Confirmation
    metadata_url: str

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        visit: Visit | None = getattr(ctx.request, "scope", {}).get(VISIT)
        if visit is None:
            raise MCPError(INTERNAL_ERROR, "This server answers only through guard.app().")
        entered = callers.current.set(visit.caller)
        try:
            return await self._dispatch(ctx, visit, call_next)
        except Refusal as refusal:
            if ctx.method == "tools/call" and (result := self._as_result(ctx, visit, refusal)):
                return _for_the_wire(ctx, result)
            if isinstance(refusal, HttpRefusal):
                visit.refusal = refusal
            raise
        finally:
            callers.current.reset(entered)

    async def _dispatch(self, ctx: Context, visit: Visit, call_next: CallNext) -> HandlerResult:
        who, params, find = visit.caller, ctx.params or {}, self.registry
        to_app = who.credential == "app"
        match ctx.method:
            case "tools/call":
                return await self._call_tool(ctx, visit, call_next)
            case "resources/read":
                uri = str(params.get("uri"))
                await self._admit(visit, find.rules_for_reading(uri))
                callers.check_identity(who, find.variables_in(uri))
                result = await _proceed(ctx, call_next)
                return cutting.cut_resource(result) if to_app else result
            case "prompts/get":
                await self._admit(visit, [find.prompt_rule(str(params.get("name")))])
                callers.check_identity(who, params.get("arguments"))
                result = await _proceed(ctx, call_next)
                return cutting.whole_or_refused(result) if to_app else result
            case "completion/complete":
                ref = _object(params.get("ref"))
                if ref.get("type") == "ref/prompt":
                    await self._admit(visit, [find.prompt_rule(str(ref.get("name")))])
                else:
                    await self._admit(visit, [find.resource_rule(str(ref.get("uri")))])
                return await call_next(ctx)
            case "subscriptions/listen":
                if _object(params.get("notifications")).get("resourceSubscriptions"):
                    raise Refusal("NOT_AVAILABLE", "A subscription would outlast a revocation.")
                await self.pace.count(visit.caller, visit.peer)
                return await call_next(ctx)
            case "tools/list" | "prompts/list" | "resources/list" | "resources/templates/list":
                return self._list(await _proceed(ctx, call_next), visit)
            case method if method in _PROTOCOL_METHODS:
                return await call_next(ctx)
            case method if method.startswith("notifications/") and ctx.request_id is None:
                return await call_next(ctx)
        raise MCPError(METHOD_NOT_FOUND, "Method not found", ctx.method)

    async def _admit(self, visit: Visit, rules: Iterable[Rule | None]) -> None:
        await self.pace.count(visit.caller, visit.peer)
        for rule in rules:
            if rule is None and visit.caller.credential == "none":
                raise NoCredential
            if rule is None:
                raise Refusal("NOT_AVAILABLE", "This server offers nothing by that name.")
            rule.admit(visit.caller)

    async def _call_tool(self, ctx: Context, visit: Visit, call_next: CallNext) -> HandlerResult:
        who, params = visit.caller, ctx.params or {}
        name, sent = str(params.get("name")), params.get("arguments") or {}
        tool, rule = self.registry.tool(name), self.registry.tool_rule(name)
        await self._admit(visit, [rule])
        assert tool is not None
        assert rule is not None
        if not isinstance(sent, dict):
            raise Refusal("INVALID_ARGUMENTS", "The arguments must be a JSON object.")
        sent = tool.fn_metadata.pre_parse_json(sent)  # some clients send an object as JSON text
        callers.check_identity(who, sent)
        arguments = {key: value for key, value in sent.items() if key not in rule.guard_arguments}
        onward = replace(ctx, params={**params, "arguments": arguments})

        need = await self._judge(who, tool, rule, arguments)
        if isinstance(need, Read):
            result = await _proceed(onward, call_next)
            if who.credential == "app":
                return cutting.cut_tool_result(result, tool.output_schema)
            return result

        assert need.scope is not None
        token, key = sent.get(TOKEN_ARGUMENT), sent.get(IDEMPOTENCY_ARGUMENT)
        if not rule.may_ask and asks_for_input(tool):
            raise input_not_allowed(name)
        stored = callers.without_keys(arguments)
        attempt = Attempt(who, name, stored, need, need.scope, token, key, rule.may_ask)
        reply = await self.confirmation.run(
            onward, attempt, lambda params: _proceed(replace(ctx, params=params), call_next)
        )
        return _for_the_wire(ctx, reply) if isinstance(reply, Result) else reply

    async def _judge(
        self, who: Caller, tool: Tool, rule: Rule, sent: Mapping[str, Any]
    ) -> Read | Write:
        """Run the operator's checks and rule. If either crashes, the tool does not run."""
        try:
            arguments = validated(tool, sent)
            for check in self.checks:
                if await ask(check, Call(who, tool.name, arguments)) is not None:
                    raise TypeError("A check returns nothing: it refuses by raising Refusal.")
            if rule.decide is None:
                return Read()
            wanted = parameters_of(rule.decide)
            given = {k: v for k, v in arguments.items() if wanted is None or k in wanted}
            return self._with_scope(who, rule, await ask(rule.decide, **given))
        except MCPError:
            raise
        except Exception:
            log.exception("A check or the rule of %r failed.", tool.name)
            raise Refusal("CHECK_FAILED", "This call could not be checked. Nothing ran.") from None

    def _with_scope(self, who: Caller, rule: Rule, need: object) -> Read | Write:
        if isinstance(need, Write):
            check_credential(who, CAN_WRITE)
            default = rule.scope if rule.kind == "write" else None
            scope = self.scopes.for_write(need.scope or default)
            who.require(scope)
            return replace(need, scope=scope)
        if isinstance(need, Read) and rule.kind == "depends":
            if need.scope:
                who.require(self.scopes.for_read(need.scope))
            return need
        raise TypeError(f"The rule returned {type(need).__name__}, not a Write.")

    def _list(self, page: dict[str, Any], visit: Visit) -> dict[str, Any]:
        """Leave out what this kind of credential can never use. More scope can be asked for."""
        credential, find = visit.caller.credential, self.registry
        page = dict(page)
        for field, key, rule_of in (
            ("tools", "name", find.tool_rule),
            ("prompts", "name", find.prompt_rule),
            ("resources", "uri", find.resource_rule),
            ("resourceTemplates", "uriTemplate", find.resource_rule),
        ):
            if field in page:
                page[field] = [
                    self._listed_tool(entry, rule, visit) if field == "tools" else entry
                    for entry in page[field]
                    if (rule := rule_of(entry[key])) and credential in rule.accepts
                ]
        return page | {"cacheScope": "private"} if "cacheScope" in page else page

    def _listed_tool(self, tool: dict[str, Any], rule: Rule, visit: Visit) -> dict[str, Any]:
        tool = listing.as_listed(tool, rule, visit.caller.credential)
        return listing.with_security_schemes(tool, rule, self.scopes) if visit.chatgpt else tool

    def _as_result(self, ctx: Context, visit: Visit, refusal: Refusal) -> CallToolResult | None:
        result = refusal.as_result()
        if isinstance(refusal, InsufficientScope) and visit.chatgpt:
            header = challenge(refusal, self.metadata_url, self.scopes)
            result.meta = {"mcp/www_authenticate": [header]}
        elif isinstance(refusal, HttpRefusal):
            return None
        # The TypeScript SDK 1.x holds even an error's structured content to the output schema.
        tool = self.registry.tool(str((ctx.params or {}).get("name")))
        if Draft202012Validator((tool and tool.output_schema) or {}).is_valid(refusal.body):
            result.structured_content = refusal.body
        return result


async def _proceed(ctx: Context, call_next: CallNext) -> dict[str, Any]:
    result = await call_next(ctx)
    return _for_the_wire(ctx, result) if isinstance(result, Result) else cast(Any, result)


def _for_the_wire(ctx: Context, result: Result) -> dict[str, Any]:
    """The SDK sends what middleware returns as it is, so fit it to the protocol's version here."""
    data = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    return serialize_server_result(ctx.method, ctx.protocol_version, data)


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
