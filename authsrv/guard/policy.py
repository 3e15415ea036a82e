"""The one place where a request is let through or refused."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace

from jsonschema import Draft202012Validator

from authsrv.guard import callers, listing, truncation
from authsrv.guard.bearer import challenge
from authsrv.guard.callers import Caller
from authsrv.guard.confirmation import Attempt, Confirmation, Forward, input_not_allowed
from authsrv.guard.messages import Json, McpRequest, as_object
from authsrv.guard.rate_limits import RateLimiter
from authsrv.guard.refusals import HttpRefusal, InsufficientScope, NoCredential, Refusal
from authsrv.guard.rules import (
    CAN_WRITE,
    Call,
    Callback,
    Read,
    Rule,
    Rulebook,
    ScopeOrder,
    Write,
    call_operator,
    check_credential,
    parameters_of,
)

log = logging.getLogger(__name__)

_PROTOCOL_METHODS = ("initialize", "server/discover", "ping", "logging/setLevel")


@dataclass(frozen=True)
class Policy:
    rules: Rulebook
    scopes: ScopeOrder
    checks: list[Callback[object]]
    rate_limiter: RateLimiter
    confirmation: Confirmation
    metadata_url: str

    async def apply(self, request: McpRequest, forward: Forward) -> Json | None:
        """Return the result for the client, or None if the method is not one that is guarded."""
        who, params, find = request.caller, request.params, self.rules
        to_app = who.credential == "app"
        match request.method:
            case "tools/call":
                try:
                    return await self._call_tool(request, forward)
                except Refusal as refusal:
                    return self._as_result(request, refusal)
            case "resources/read":
                uri = str(params.get("uri"))
                await self._admit(request, find.rules_for_reading(uri))
                callers.check_identity(who, find.variables_in(uri))
                result = await forward(params)
                return truncation.truncate_resource(result) if to_app else result
            case "prompts/get":
                await self._admit(request, [find.prompt_rule(str(params.get("name")))])
                callers.check_identity(who, params.get("arguments"))
                result = await forward(params)
                return truncation.whole_or_refused(result) if to_app else result
            case "completion/complete":
                ref = as_object(params.get("ref"))
                if ref.get("type") == "ref/prompt":
                    await self._admit(request, [find.prompt_rule(str(ref.get("name")))])
                else:
                    await self._admit(request, [find.resource_rule(str(ref.get("uri")))])
            case "subscriptions/listen":
                if as_object(params.get("notifications")).get("resourceSubscriptions"):
                    raise Refusal("NOT_AVAILABLE", "A subscription would outlast a revocation.")
                await self._admit(request, [])
            case "tools/list" | "prompts/list" | "resources/list" | "resources/templates/list":
                return listing.filtered(await forward(params), request, find, self.scopes)
            case method if method not in _PROTOCOL_METHODS:
                return None
        return await forward(params)

    async def _admit(self, request: McpRequest, rules: Iterable[Rule | None]) -> None:
        await self.rate_limiter.count(request.caller, request.peer)
        for rule in rules:
            if rule is None and request.caller.credential == "none":
                raise NoCredential
            if rule is None:
                raise Refusal("NOT_AVAILABLE", "This server offers nothing by that name.")
            rule.admit(request.caller)

    async def _call_tool(self, request: McpRequest, forward: Forward) -> Json:
        who, params = request.caller, request.params
        name, sent = str(params.get("name")), params.get("arguments") or {}
        await self._admit(request, [rule := self.rules.tool_rule(name)])
        assert rule is not None
        if not isinstance(sent, dict):
            raise Refusal("INVALID_ARGUMENTS", "The arguments must be a JSON object.")
        sent = self.rules.decoded(name, sent)
        callers.check_identity(who, sent)
        arguments = {key: value for key, value in sent.items() if key not in rule.guard_arguments}
        params = params | {"arguments": arguments}

        need = await self._classify(who, name, rule, arguments)
        if isinstance(need, Write):
            if not rule.may_ask and self.rules.asks_for_input(name):
                raise input_not_allowed(name)
            if not request.can_answer and self.rules.asks_for_input(name):
                raise Refusal("INPUT_UNAVAILABLE", "This tool asks, and this client cannot answer.")
            attempt = Attempt(replace(request, params=params), sent, need, rule.may_ask)
            return await self.confirmation.run(attempt, forward)
        result = await forward(params)
        if who.credential == "app":
            return truncation.truncate_tool_result(result, self.rules.output_schema(name))
        return result

    async def _classify(self, who: Caller, tool: str, rule: Rule, sent: Json) -> Read | Write:
        """Run the operator's checks and rule. If either crashes, the tool does not run."""
        try:
            arguments = self.rules.validated(tool, sent)
            for check in self.checks:
                if await call_operator(check, Call(who, tool, arguments)) is not None:
                    raise TypeError("A check returns nothing: it refuses by raising Refusal.")
            if rule.decide is None:
                return Read()
            wanted = parameters_of(rule.decide)
            given = {k: v for k, v in arguments.items() if wanted is None or k in wanted}
            return self._with_scope(who, rule, await call_operator(rule.decide, **given))
        except Refusal:
            raise
        except Exception:
            log.exception("A check or the rule of %r failed.", tool)
            raise Refusal("CHECK_FAILED", "This call could not be checked. Nothing ran.") from None

    def _with_scope(self, who: Caller, rule: Rule, need: object) -> Read | Write:
        if isinstance(need, Write):
            check_credential(who, CAN_WRITE)
            default = rule.scope if rule.kind == "write" else None
            who.require(scope := self.scopes.for_write(need.scope or default))
            return replace(need, scope=scope)
        if isinstance(need, Read) and rule.kind == "depends":
            if need.scope:
                who.require(self.scopes.for_read(need.scope))
            return need
        raise TypeError(f"The rule returned {type(need).__name__}, not a Write.")

    def _as_result(self, request: McpRequest, refusal: Refusal) -> Json:
        result = refusal.as_result()
        if isinstance(refusal, InsufficientScope) and request.chatgpt:
            header = challenge(refusal, self.metadata_url, self.scopes)
            result["_meta"] = {"mcp/www_authenticate": [header]}
        elif isinstance(refusal, HttpRefusal):
            raise refusal
        # The TypeScript SDK 1.x checks even an error's structured content against the schema.
        schema = self.rules.output_schema(str(request.params.get("name")))
        if Draft202012Validator(schema or {}).is_valid(refusal.body):
            result["structuredContent"] = refusal.body
        return result
