"""The one place where a request is let through or refused, whichever host received it."""

import logging
from collections.abc import Awaitable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import anyio

from authsrv.guard.policy import functions, offerings, truncation
from authsrv.guard.policy.call_limits import RateLimiter
from authsrv.guard.policy.calls import HANDSHAKES, Caller, Dispatch, Link, McpRequest
from authsrv.guard.policy.confirmation import (
    AwaitingApproval,
    Confirmation,
    JudgedWrite,
    clipped,
    input_not_allowed,
    parse_amount,
    payees_of,
    summarize,
)
from authsrv.guard.policy.refusals import (
    NOT_RUN_KEY,
    CannotCheck,
    DeadCredential,
    Detached,
    InvalidRequest,
    NoCredential,
    Refusal,
    RpcError,
    UpstreamFailed,
)
from authsrv.guard.policy.rules import (
    CAN_WRITE,
    AssumedSuccess,
    Call,
    Callback,
    Outcome,
    Read,
    Rule,
    ToolSpec,
    Write,
    check_credential,
)
from authsrv.guard.protocol.decisions import ConfirmationRequired
from authsrv.guard.protocol.exact_json import Json, as_object, encode, with_floats

log = logging.getLogger(__name__)

_NEED_NO_RULE = (*offerings.LISTS, *HANDSHAKES, "ping", "logging/setLevel", "resources/unsubscribe")


@dataclass(frozen=True)
class Policy:
    offered: offerings.Offerings
    rate_limiter: RateLimiter
    writes: Confirmation
    checks: list[Callback[object]] = field(default_factory=list)

    async def apply(self, request: McpRequest, link: Link) -> Json:
        """Return the result for the client, or raise a `Refusal` or an `RpcError`."""
        method, params, who = request.method, request.params, request.caller
        if not request.counted:
            await self.rate_limiter.count(who, request.peer, is_call=method not in _NEED_NO_RULE)
        offerings.decline_tasks(params)
        _remove_our_keys(as_object(params.get("_meta")))
        match method:
            case "tools/call":
                return await self._call_tool(request, link)
            case "resources/read" | "resources/subscribe":
                await self._admit_to_resource(who, params.get("uri"), link)
            case "subscriptions/listen":
                uris = as_object(params.get("notifications")).get("resourceSubscriptions") or []
                for uri in uris if isinstance(uris, list) else [None]:
                    await self._admit_to_resource(who, uri, link)
            case "prompts/get":
                _admit(who, [self.offered.rules.prompt_rule(_text(params.get("name")))])
                self.offered.arguments.check_identity(who, params.get("arguments"))
            case "completion/complete":
                ref = as_object(params.get("ref"))
                if ref.get("type") == "ref/prompt":
                    _admit(who, [self.offered.rules.prompt_rule(_text(ref.get("name")))])
                else:
                    _admit(who, [self.offered.rules.resource_rule(_text(ref.get("uri")))])
                self.offered.arguments.check_identity(who, params.get("context"))
            case _ if method not in _NEED_NO_RULE:
                raise RpcError({"code": -32601, "message": "Method not found", "data": method}, 404)
        dispatch = Dispatch(method)
        result = await self.finish(request, dispatch, link, link.forward(params, dispatch))
        if method == "tools/list" and params.get("cursor") is None:
            result["tools"] += self.offered.listed_builtins(request)
        return result

    async def finish(
        self, request: McpRequest, dispatch: Dispatch, link: Link, reply: Awaitable[Json]
    ) -> Json:
        """Wait for the server's result, and return what the caller may see of it."""
        if dispatch.write_id:
            read_outcome = partial(self._read_outcome, request.caller, dispatch.tool, link)
            return await self.writes.settle(request.caller, dispatch, link, reply, read_outcome)
        result, method = await reply, dispatch.method
        if "cacheScope" in result:  # what a caller gets depends on its credential
            result["cacheScope"] = "private"
        if method in offerings.LISTS:
            result |= self.offered.filtered(request, method, result)
        elif method in HANDSHAKES:
            offered = as_object(result.get("capabilities"))
            result["capabilities"] = offerings.guarded_capabilities(offered)
        elif request.caller.credential == "app" and len(encode(result)) > truncation.LIMIT:
            if method == "tools/call":
                return truncation.truncate_tool_result(
                    result, self.offered.output_schema(dispatch.tool, request.caller)
                )
            if method == "resources/read":
                return truncation.truncate_resource(result)
            if method == "prompts/get":
                return truncation.whole_or_refused(result)
        return result

    def as_result(self, request: McpRequest, refusal: Refusal) -> Json:
        """Put a refusal as a tool's error, which the model reads."""
        result = refusal.as_result()
        schema = self.offered.output_schema(str(request.params.get("name")), request.caller)
        # The TypeScript SDK 1.x checks even an error's structured content against the schema.
        if schema is None or truncation.fits(refusal.body, schema):
            result["structuredContent"] = refusal.body
        return result

    async def _admit_to_resource(self, who: Caller, uri: object, link: Link) -> None:
        _admit(who, self.offered.rules.rules_for_reading(_text(uri)))
        self.offered.arguments.check_identity(
            who, await self.offered.schemas.variables_in(_text(uri), link)
        )

    async def _call_tool(self, request: McpRequest, link: Link) -> Json:
        as_sent = dict(request.params)
        try:
            return await self._check_and_call(request, link)
        except AwaitingApproval as awaiting:
            pending = awaiting.pending
            await self.writes.wait(request, awaiting)
        # Access, prices and limits may have changed meanwhile, so everything is checked again.
        if (who := await self.writes.authority.authenticate(request.caller.token)) is None:
            raise DeadCredential
        again = replace(request, params=as_sent, caller=who.at(request.caller.address))
        return await self._check_and_call(again, link, pending)

    async def _check_and_call(
        self, request: McpRequest, link: Link, awaited: ConfirmationRequired | None = None
    ) -> Json:
        who, params, name = request.caller, request.params, _text(request.params.get("name"))
        sent = {} if params.get("arguments") is None else params["arguments"]
        rule = self.offered.tool_rule(name)
        need: Read | Write | None = None
        try:
            _admit(who, [rule])
            assert rule is not None
            if not isinstance(sent, dict):
                raise InvalidRequest("INVALID_ARGUMENTS", "The arguments must be a JSON object.")
            spec = await self.offered.tool(name, who, sent, link)
            if request.check_headers:
                request.check_headers(spec.input_schema, sent)
            sent = spec.decode(sent)
            params["arguments"] = self.offered.arguments.for_tool(
                sent, spec.input_schema, who, can_write=rule.decide is not None
            )
            call, need, objection = await self._classify(request, rule, spec, link)
            if objection:
                raise objection
            if isinstance(need, Write):
                need = _permitted(request, rule, spec, need)
        except Refusal as refusal:
            await self._record_if_write(request, rule, need, refusal, awaited)
            raise
        if isinstance(need, Write):
            read_outcome = partial(self._read_outcome, who, name, link)
            schema, keys = spec.input_schema, self.offered.arguments.keys
            filled = [each for each in self.offered.arguments.fills if each not in sent]
            judged = JudgedWrite(need, sent, schema, filled, keys, rule.may_ask, read_outcome)
            # Once authsrv is asked, the amount may be reserved. So finish if the client hangs up.
            with anyio.CancelScope(shield=True):
                return await self.writes.run(request, judged, link, awaited)
        if need and need.scope:
            who.require(need.scope)
        if spec.run:
            return await spec.run(call)
        dispatch = Dispatch(request.method, name)
        return await self.finish(request, dispatch, link, link.forward(params, dispatch))

    async def _classify(
        self, request: McpRequest, rule: Rule, spec: ToolSpec, link: Link
    ) -> tuple[Call, Read | Write | None, Refusal | None]:
        """Run the operator's checks and rule, and return the call, its kind and any refusal.

        The rule runs even after a check has refused, so that the history can describe the write.
        """
        call = Call(request.caller, request.params["name"], request.params["arguments"])
        if not (self.checks or rule.decide or spec.validate):
            return call, None, None
        need, objection = None, None
        try:
            with self._running_for(request.caller, link):
                if spec.validate:
                    call = replace(call, arguments=spec.validate(with_floats(dict(call.arguments))))
                try:
                    for check in self.checks:
                        if await functions.call_operator(check, call) is not None:
                            raise TypeError("A check returns nothing. To refuse, raise Refusal.")
                except Refusal as refusal:
                    objection = refusal
                need = await self._decide(rule, call, spec)
        except Refusal as refusal:
            objection = objection or refusal
        except (RpcError, Detached):
            raise
        except Exception:
            if objection is None:
                log.exception("A check or the rule of %r failed.", call.tool)
                objection = Refusal("CHECK_FAILED", "This call could not be checked. Nothing ran.")
        return call, need, objection

    async def _decide(self, rule: Rule, call: Call, spec: ToolSpec) -> Read | Write:
        if rule.decide is None:
            return Read()
        need = await rule.decide(call, self.offered.arguments.offered(spec.input_schema))
        if isinstance(need, Write):
            default = rule.scope if rule.kind == "write" else None
            return replace(need, scope=self.offered.scopes.for_write(need.scope or default))
        if isinstance(need, Read) and rule.kind == "depends":
            return Read(need.scope and self.offered.scopes.for_read(need.scope))
        raise TypeError(f"The rule returned {type(need).__name__}, not a Write.")

    async def _read_outcome(
        self, who: Caller, tool: str, link: Link, result: Json
    ) -> Outcome | None:
        """Return how a write ended, or None if the operator's function could not tell."""
        is_error = result.get("isError") or result.get("resultType", "complete") != "complete"
        # Only an error's text becomes the note, because any other result may hold a secret.
        error = functions.text_of(result) if result.get("isError") else None
        if as_object(result.get("_meta")).get(NOT_RUN_KEY) is True:
            return Outcome("not_run", error)
        failed, rule = Outcome("failed", error), self.offered.tool_rule(tool)
        if rule is None or rule.outcome is None:
            success = Outcome if rule and rule.result_is_proof else AssumedSuccess
            return failed if is_error else success("succeeded")
        try:
            with self._running_for(who, link):
                told = await functions.call_operator(rule.outcome, functions.content_of(result))
            if told.amount_usd is not None:
                told = replace(told, amount_usd=parse_amount(told.amount_usd))
            # The function sees only the content, so it may take the text of an error for a receipt.
            if is_error and told.state == "succeeded":
                return failed
            return replace(told, note=told.note or error)
        except Exception:
            log.exception("The outcome function of %r failed, so its amount stays counted.", tool)
            return failed if is_error else None

    def _running_for(self, who: Caller, link: Link) -> AbstractContextManager[None]:
        return functions.running_for(who, partial(self._read_for_function, who, link))

    async def _read_for_function(self, who: Caller, link: Link, name: str, given: Json) -> Json:
        rule = self.offered.rules.tool_rule(name)
        if rule is None or rule.kind not in ("read", "public"):
            raise TypeError(f"read() calls only a tool whose rule is read, and {name} has none.")
        if who.credential == "none":
            rule.admit(who)
        schema = (await self.offered.schemas.tool(name, who, given, link)).input_schema
        arguments = self.offered.arguments.filled_in(given, schema, who)
        try:
            return await link.ask("tools/call", {"name": name, "arguments": arguments})
        except RpcError as error:
            raise functions.cannot_price(str(error)) from None

    async def _record_if_write(
        self,
        request: McpRequest,
        rule: Rule | None,
        need: Read | Write | None,
        refusal: Refusal,
        awaited: ConfirmationRequired | None,
    ) -> None:
        who, name = request.caller, request.params["name"]
        action = as_object(request.params.get("arguments")).get("action")
        authsrv_is_down = isinstance(refusal, CannotCheck) and not isinstance(
            refusal, UpstreamFailed
        )
        if rule is None or who.credential not in CAN_WRITE or authsrv_is_down:
            return
        if rule.kind == "write" or action in rule.actions or isinstance(need, Write):
            refused: Json = {"token": who.token, "tool": name}
            refused |= {"action": action} if action in rule.actions else {}
            refused |= {"write_id": awaited.write_id} if awaited else {}
            with suppress(Refusal):  # the amount may be what was wrong
                refused |= summarize(who, name, need) if isinstance(need, Write) else {}
            code = clipped(str(refusal.body["code"]))
            reason = {"code": code, "message": clipped(refusal.message) or code}
            await self.writes.authority.tell("writes/refused", refused | reason, code)


def _remove_our_keys(meta: Json) -> None:
    """A server that echoes a call's `_meta` would let the client write the result's."""
    for key in [key for key in meta if key.lower().startswith("authsrv/")]:
        del meta[key]


def _permitted(request: McpRequest, rule: Rule, spec: ToolSpec, write: Write) -> Write:
    """Refuse a write that could not run even if the owner approved it."""
    check_credential(request.caller, CAN_WRITE)
    request.caller.require(str(write.scope))
    if spec.asks_for_input and not rule.may_ask:
        raise input_not_allowed(request.params["name"])
    if spec.asks_for_input and not request.can_answer:
        raise Refusal(
            "INPUT_UNAVAILABLE", "This tool asks for input, which this client cannot give."
        )
    amount = None if write.amount_usd is None else parse_amount(write.amount_usd)
    return replace(write, amount_usd=amount, payee=payees_of(write))


def _admit(who: Caller, rules: Iterable[Rule | None]) -> None:
    for rule in rules:
        if rule is None and who.credential == "none":
            raise NoCredential
        if rule is None:
            raise InvalidRequest("NOT_AVAILABLE", "This server offers nothing by that name.")
        rule.admit(who)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequest("INVALID_ARGUMENTS", "The name or URI must be a string.")
    return value
