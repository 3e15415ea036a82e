"""Finds the rule of whatever a request names.

The SDK has no public way from a name to its function, so this module reads the server's managers.
That is one reason why the minor version of `mcp` is pinned.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, get_args, get_origin
from urllib.parse import unquote

from mcp.server.mcpserver import Elicit, ListRoots, MCPServer, Sample
from mcp.server.mcpserver.resolve import _type_hints, returns_input_required
from mcp.server.mcpserver.tools import Tool
from pydantic import ValidationError

from authsrv.guard.policy.arguments import KEY_ARGUMENTS
from authsrv.guard.policy.builtin_tools import invalid_arguments
from authsrv.guard.policy.calls import Caller, Link
from authsrv.guard.policy.functions import parameters_of
from authsrv.guard.policy.rules import Rule, ToolSpec
from authsrv.guard.protocol.exact_json import Json, as_object

Function = Callable[..., Any]

_QUESTIONS = (Elicit, Sample, ListRoots)


class Declarations:
    def __init__(self, server: MCPServer[Any]) -> None:
        self._tools = server._tool_manager
        self._prompts = server._prompt_manager
        self._resources = server._resource_manager
        self._rules: dict[Function, Rule] = {}
        self._stand_ins: dict[str, Function] = {}
        self._specs: dict[str, tuple[Tool, ToolSpec]] = {}

    def declare(self, function: Function, rule: Rule, wanted: frozenset[str] | None) -> None:
        """`wanted` names the function's arguments that its rule reads."""
        if self._rules.setdefault(inspect.unwrap(function), rule) is not rule:
            raise ValueError(f"{function.__name__} has two rules. Keep one.")
        offered = parameters_of(function)
        if wanted and offered is not None and (unknown := sorted(wanted - offered)):
            raise ValueError(f"{function.__name__} has no argument {unknown[0]} for its rule.")
        if taken := sorted(set(KEY_ARGUMENTS) & set(offered or ())):
            raise ValueError(f"{taken[0]} is the guard's: take it off {function.__name__}.")

    def stand_in_for(self, uri: str, function: Function) -> None:
        """Give a resource that has no function the rule of this one."""
        self._stand_ins[uri] = function

    async def tool(self, name: str, who: Caller, arguments: Iterable[str], link: Link) -> ToolSpec:
        return self.known_tool(name, who) or ToolSpec()

    def known_tool(self, name: str, who: Caller) -> ToolSpec | None:
        if (tool := self._tools.get_tool(name)) is None:
            return None
        if name not in self._specs or self._specs[name][0] is not tool:
            self._specs[name] = tool, _spec_of(tool)
        return self._specs[name][1]

    def tools(self) -> dict[str, Rule | None]:
        return {tool.name: self._rule(tool) for tool in self._tools.list_tools()}

    def writing_tool(self, name: str) -> Tool | None:
        rule = self.tool_rule(name)
        return self._tools.get_tool(name) if rule and rule.decide else None

    def can_stream(self, request: Json) -> bool:
        """Return False for the call of a tool that has no way to send progress or a log line."""
        params = as_object(request.get("params"))
        tool = (
            self._tools.get_tool(params["name"]) if request.get("method") == "tools/call" else None
        )
        if tool is None or "progressToken" in as_object(params.get("_meta")):
            return True
        return bool(tool.context_kwarg or tool.resolved_params)

    def tool_rule(self, name: str) -> Rule | None:
        return self._rule(self._tools.get_tool(name))

    def prompt_rule(self, name: str) -> Rule | None:
        return self._passive_rule(self._prompts.get_prompt(name))

    def resource_rule(self, uri: str) -> Rule | None:
        listed = self._resources._resources.get(uri) or self._resources._templates.get(uri)
        return self._passive_rule(listed)

    def rules_for_reading(self, uri: str) -> list[Rule | None]:
        if exact := self._resources._resources.get(uri):
            return [self._passive_rule(exact)]
        templates = self._resources.list_templates()
        candidates = [
            *(r for r in self._resources.list_resources() if unquote(r.uri) == unquote(uri)),
            *(t for t in templates if t.parsed_template.match(uri) is not None),
        ]
        return [self._passive_rule(each) for each in candidates] or [None]

    async def variables_in(self, uri: str, link: Link) -> list[object]:
        if uri in self._resources._resources:
            return []
        return [each.parsed_template.match(uri) for each in self._resources.list_templates()]

    def without_a_rule(self) -> list[str]:
        passive: list[Any] = [
            *self._prompts.list_prompts(),
            *self._resources.list_resources(),
            *self._resources.list_templates(),
        ]
        return [name for name, rule in self.tools().items() if not rule] + [
            each.name for each in passive if not self._passive_rule(each)
        ]

    def _rule(self, registered: object) -> Rule | None:
        function = getattr(registered, "fn", None) or self._stand_ins.get(
            getattr(registered, "uri", "")
        )
        return self._rules.get(inspect.unwrap(function)) if function else None

    def _passive_rule(self, registered: object) -> Rule | None:
        """Return the rule of a resource or prompt, unless it writes: only tools are confirmed."""
        rule = self._rule(registered)
        return rule if rule and not rule.decide else None


def _spec_of(tool: Tool) -> ToolSpec:
    def validate(arguments: Json) -> Json:
        try:
            return tool._to_keywords(tool.fn_metadata.validate_arguments(arguments))
        except ValidationError as error:
            raise invalid_arguments(error) from None

    returned = [_type_hints(plan.fn).get("return") for plan in tool.resolver_plans.values()]
    arms = [get_origin(arm) or arm for each in returned for arm in (each, *get_args(each))]
    asks = returns_input_required(tool.fn) or any(arm in _QUESTIONS for arm in arms)
    decode = tool.fn_metadata.pre_parse_json
    return ToolSpec(tool.parameters, tool.output_schema, asks, decode, validate)
