"""Tools that the guard runs itself, by passing the call on to authsrv."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from pydantic import ConfigDict, ValidationError, create_model
from pydantic.alias_generators import to_camel

from authsrv.guard.policy.authority import Authority
from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.policy.rules import Call, Rule, ScopeOrder, ToolSpec, make_rule
from authsrv.guard.protocol.exact_json import Json, as_object, encode


class BuiltinTool(NamedTuple):
    description: str  # what the model reads
    rule: Rule
    spec: ToolSpec


_AGENT_NAME = {"agent_name": (str | None, None)}
# For each tool: its step in the API, its arguments and its description.
_ONBOARDING: dict[str, tuple[str, dict[str, Any], str]] = {
    "startEmailOnboarding": (
        "email/start",
        {"email": str, **_AGENT_NAME},
        "Begin creating a new agent: mails a code to the person who will own it.",
    ),
    "completeEmailOnboarding": (
        "email/complete",
        {"challenge_id": str, "code": str},
        "Create the agent with the mailed code. Save the agentApiKey: it is shown once.",
    ),
    "startWalletOnboarding": (
        "wallet/start",
        {"address": str, "chain_id": int, **_AGENT_NAME},
        "Begin creating a new agent: gives a message for the owner's wallet to sign.",
    ),
    "completeWalletOnboarding": (
        "wallet/complete",
        {"challenge_id": str, "signature": str},
        "Create the agent with the wallet's signature. Save the agentApiKey: it is shown once.",
    ),
}


def onboarding_tools(authority: Authority, scopes: ScopeOrder) -> dict[str, BuiltinTool]:
    rule = make_rule("public", scopes, accepts=("none", "key", "bootstrap"))

    def tool(step: str, takes: dict[str, Any], description: str) -> BuiltinTool:
        async def run(who: Caller, fields: Json) -> Json:
            if step.endswith("/start"):  # authsrv limits each caller's starts
                fields["caller_address"] = who.address
            reply = as_object(await authority.call(f"onboarding/{step}", fields))
            return {to_camel(name): value for name, value in reply.items()}

        return BuiltinTool(description, rule, _spec(takes, run))

    return {name: tool(*parts) for name, parts in _ONBOARDING.items()}


def revoke_tool(authority: Authority, scopes: ScopeOrder) -> dict[str, BuiltinTool]:
    async def run(who: Caller, fields: Json) -> Json:
        await authority.call("connections/revoke", {"token": who.token})
        return {"revoked": True}

    description = "Revoke the credential that makes this call, at once and for good."
    rule = make_rule("setup", scopes, accepts=("app", "key", "bootstrap"))
    return {"revoke_agent_access": BuiltinTool(description, rule, _spec({}, run))}


def invalid_arguments(error: ValidationError) -> Refusal:
    faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return Refusal("INVALID_ARGUMENTS", "; ".join(faults))


def _spec(takes: dict[str, Any], run: Callable[[Caller, Json], Awaitable[Json]]) -> ToolSpec:
    shape = create_model("Arguments", __config__=ConfigDict(alias_generator=to_camel), **takes)

    def validate(arguments: Json) -> Json:
        try:
            return shape.model_validate(arguments).model_dump(by_alias=True)
        except ValidationError as error:
            raise invalid_arguments(error) from None

    async def as_result(call: Call) -> Json:
        fields = shape.model_validate(call.arguments).model_dump(exclude_none=True)
        reply = await run(call.caller, fields)
        text: dict[str, Any] = {"type": "text", "text": encode(reply).decode()}
        return {"content": [text], "structuredContent": reply, "isError": False}

    schema = shape.model_json_schema()
    del schema["title"]
    return ToolSpec(schema, validate=validate, run=as_result)
