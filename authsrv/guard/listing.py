"""Lists as a caller sees them: filtered, with the guard's arguments and the rules' hints."""

from authsrv.guard.callers import Credential
from authsrv.guard.messages import Json, McpRequest
from authsrv.guard.rules import IDEMPOTENCY_ARGUMENT, TOKEN_ARGUMENT, Rule, Rulebook, ScopeOrder

_TOKEN = {
    "type": "string",
    "description": "Leave out at first. After CONFIRMATION_REQUIRED, and once the person has "
    "agreed, repeat the call with the token from that reply.",
}
_IDEMPOTENCY_KEY = {
    "type": "string",
    "description": "For keys that write unattended: a retry with the same value runs nothing.",
}


def filtered(page: Json, request: McpRequest, find: Rulebook, scopes: ScopeOrder) -> Json:
    """Leave out what this kind of credential can never use. Keep what more scope would open."""
    credential, page = request.caller.credential, dict(page)

    def listed(tool: Json, rule: Rule) -> Json:
        tool = as_listed(tool, rule, credential)
        return with_security_schemes(tool, rule, scopes) if request.chatgpt else tool

    for field, key, rule_of in (
        ("tools", "name", find.tool_rule),
        ("prompts", "name", find.prompt_rule),
        ("resources", "uri", find.resource_rule),
        ("resourceTemplates", "uriTemplate", find.resource_rule),
    ):
        if field in page:
            page[field] = [
                listed(entry, rule) if field == "tools" else entry
                for entry in page[field]
                if (rule := rule_of(entry[key])) and credential in rule.accepts
            ]
    return page | {"cacheScope": "private"} if "cacheScope" in page else page


def as_listed(tool: Json, rule: Rule, credential: Credential) -> Json:
    if rule.kind == "read":
        return tool | {"annotations": {"readOnlyHint": True, **tool.get("annotations", {})}}
    if rule.decide is None:
        return tool
    schema = tool["inputSchema"]
    properties = {**schema.get("properties", {}), TOKEN_ARGUMENT: _TOKEN}
    if credential == "key":
        properties[IDEMPOTENCY_ARGUMENT] = _IDEMPOTENCY_KEY
    return tool | {"inputSchema": schema | {"properties": properties}}


def with_security_schemes(tool: Json, rule: Rule, scopes: ScopeOrder) -> Json:
    """ChatGPT offers to step up only for a tool that lists these, and looks in two places."""
    scheme = {"type": "oauth2", "scopes": scopes.up_to(rule.scope)} if rule.scope else None
    schemes = {"securitySchemes": [scheme or {"type": "noauth"}]}
    return tool | schemes | {"_meta": tool.get("_meta", {}) | schemes}


def with_rule(tool: Json, rule: Rule) -> Json:
    """An entry of `GET /tools`."""
    described = {"kind": rule.kind, "scope": rule.scope, "accepts": rule.accepts}
    actions = {"write_actions": rule.actions} if rule.actions else {}
    return as_listed(tool, rule, "key") | {"rule": described | actions}
