"""What a caller is told that the server offers: its items that have a rule, and built-in tools."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from authsrv.guard.policy.arguments import (
    IDEMPOTENCY_ARGUMENT,
    ArgumentRules,
    declared_in,
    token_argument,
)
from authsrv.guard.policy.builtin_tools import BuiltinTool
from authsrv.guard.policy.calls import CAPABILITIES_KEY, Caller, CredentialKind, Link, McpRequest
from authsrv.guard.policy.refusals import RpcError
from authsrv.guard.policy.rules import Rule, Rulebook, Schemas, ScopeOrder, ToolSpec
from authsrv.guard.protocol.exact_json import Json, as_object
from authsrv.guard.protocol.oauth import implied_by

LISTS = {  # the field of each list's result, and the field that names one of its entries
    "tools/list": ("tools", "name"),
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}

_GUARDED = ("tools", "prompts", "resources", "completions", "logging")
_APPS, _TASKS = "io.modelcontextprotocol/ui", "io.modelcontextprotocol/tasks"
_TOKEN = {
    "type": "string",
    "description": "Leave out at first. After CONFIRMATION_REQUIRED, and once the person has "
    "agreed, repeat the call with the token from that reply.",
}
_IDEMPOTENCY_KEY = {
    "type": "string",
    "description": "For keys that write unattended: a retry with the same value runs nothing.",
}


@dataclass(frozen=True)
class Offerings:
    rules: Rulebook
    schemas: Schemas
    scopes: ScopeOrder
    arguments: ArgumentRules
    builtins: dict[str, BuiltinTool] = field(default_factory=dict)

    def tool_rule(self, name: str) -> Rule | None:
        return self.builtins[name].rule if name in self.builtins else self.rules.tool_rule(name)

    async def tool(self, name: str, who: Caller, arguments: Json, link: Link) -> ToolSpec:
        if name in self.builtins:
            return self.builtins[name].spec
        return await self.schemas.tool(name, who, arguments.keys() - self.arguments.ours, link)

    def output_schema(self, tool: str, who: Caller) -> Json | None:
        return spec.output_schema if (spec := self.schemas.known_tool(tool, who)) else None

    def filtered(self, request: McpRequest, method: str, page: Json) -> Json:
        """Leave out what this kind of credential can never use. Keep what more scope would open."""
        name, key = LISTS[method]
        entries = entries_of(page, method)
        if name == "tools":
            return {name: self._listed(request, self._servers_own(entries))}
        rule_of = self.rules.prompt_rule if name == "prompts" else self.rules.resource_rule
        credential = request.caller.credential
        return {name: [e for e in entries if (r := rule_of(e[key])) and credential in r.accepts]}

    def listed_builtins(self, request: McpRequest) -> list[Json]:
        return self._listed(request, self._builtin_entries())

    def describe_tools(self, tools: list[Json], credential: CredentialKind | None) -> list[Json]:
        """Return the entries of `GET /tools`: those that such a credential can use, or all."""
        tools = self._servers_own(tools) + self._builtin_entries()
        return [_with_rule(*each) for each in self._shown(tools, credential, to_keys=True)]

    def _listed(self, request: McpRequest, tools: list[Json]) -> list[Json]:
        credential = request.caller.credential
        shown = self._shown(tools, credential, to_keys=credential == "key")
        if request.openai:
            return [_with_security_schemes(tool, rule, self.scopes) for tool, rule in shown]
        return [tool for tool, _ in shown]

    def _shown(
        self, tools: list[Json], credential: CredentialKind | None, *, to_keys: bool
    ) -> Iterator[tuple[Json, Rule]]:
        """Yield each tool that such a credential can use, as it is listed, with its rule."""
        secrets = self.arguments.secrets_in([tool.get("inputSchema") for tool in tools])
        for tool in tools:
            if (rule := self.tool_rule(tool["name"])) and credential in (None, *rule.accepts):
                offered = self.arguments.offered(as_object(tool.get("inputSchema")), secrets)
                yield _as_listed(tool, offered, rule, to_keys=to_keys), rule

    def _servers_own(self, tools: list[Json]) -> list[Json]:
        return [t for t in tools if t["name"] not in self.builtins and not _needs_a_task(t)]

    def _builtin_entries(self) -> list[Json]:
        return [
            {"name": name, "description": tool.description, "inputSchema": tool.spec.input_schema}
            for name, tool in self.builtins.items()
        ]


def entries_of(page: Json, method: str) -> list[Json]:
    """Return the entries of one page of a list, without any that are malformed."""
    name, key = LISTS[method]
    entries = page[name] if isinstance(page.get(name), list) else []
    return [entry for entry in entries if isinstance(as_object(entry).get(key), str)]


async def list_all(link: Link, method: str) -> list[Json]:
    """Ask for every page of one of the server's lists. If it lacks the method, it has none."""
    entries: list[Json] = []
    params: Json = {}
    for _ in range(100):  # a faulty server's pages may never end
        try:
            page = await link.ask(method, params)
        except RpcError as error:
            if error.is_unknown_method:
                return []
            raise
        entries += entries_of(page, method)
        if page.get("nextCursor") is None:
            break
        params = {"cursor": page["nextCursor"]}
    return entries


def guarded_capabilities(capabilities: Json) -> Json:
    """Leave out what needs methods that the guard refuses: tasks, and most extensions."""
    kept = {name: value for name, value in capabilities.items() if name in _GUARDED}
    extensions = as_object(capabilities.get("extensions"))
    return kept | {"extensions": {_APPS: extensions[_APPS]}} if _APPS in extensions else kept


def decline_tasks(params: Json) -> None:
    """Keep the server from answering with a task, whose result would not pass the policy."""
    params.pop("task", None)
    for declared in (
        params.get("capabilities"),
        as_object(params.get("_meta")).get(CAPABILITIES_KEY),
    ):
        if isinstance(declared, dict):
            declared.pop("tasks", None)
            as_object(declared.get("extensions")).pop(_TASKS, None)


def _needs_a_task(tool: Json) -> bool:
    return as_object(tool.get("execution")).get("taskSupport") == "required"


def _as_listed(tool: Json, schema: Json, rule: Rule, *, to_keys: bool) -> Json:
    """Return a tool with the `schema` that apps are offered, and with the guard's arguments."""
    own, tool = as_object(tool.get("inputSchema")), tool | {"inputSchema": schema}
    tool.pop("execution", None)
    if rule.kind == "read":
        tool["annotations"] = {"readOnlyHint": True, **as_object(tool.get("annotations"))}
    if rule.decide:
        schema["properties"] = declared_in(schema) | {token_argument(own): _TOKEN}
    if rule.decide and to_keys and IDEMPOTENCY_ARGUMENT not in declared_in(own):
        schema["properties"][IDEMPOTENCY_ARGUMENT] = _IDEMPOTENCY_KEY
    return tool


def _with_security_schemes(tool: Json, rule: Rule, scopes: ScopeOrder) -> Json:
    """Add `securitySchemes` to the tool and its `_meta`. ChatGPT needs them to offer a step-up."""
    needed = rule.scope and {"type": "oauth2", "scopes": implied_by(rule.scope, scopes.all)}
    schemes = {"securitySchemes": [needed or {"type": "noauth"}]}
    return tool | schemes | {"_meta": as_object(tool.get("_meta")) | schemes}


def _with_rule(tool: Json, rule: Rule) -> Json:
    """Add the rule to a tool, as `GET /tools` shows it."""
    described = {"kind": rule.kind, "scope": rule.scope, "accepts": rule.accepts}
    actions = {"write_actions": rule.actions} if rule.actions else {}
    return tool | {"rule": described | actions}
