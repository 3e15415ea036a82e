"""Finds the rule of whatever a request names.

The SDK has no public way from a name to its function, so this is the one module that reads the
server's managers. The `mcp` extra pins the minor version for its sake.
"""

import inspect
from collections.abc import Callable
from typing import Any, get_args, get_origin
from urllib.parse import unquote

from mcp.server.mcpserver import Elicit, ListRoots, MCPServer, Sample
from mcp.server.mcpserver.resolve import _type_hints, returns_input_required
from mcp.server.mcpserver.tools import Tool
from pydantic import ValidationError

from authsrv.guard.messages import Json
from authsrv.guard.refusals import Refusal
from authsrv.guard.rules import Rule, parameters_of

_QUESTIONS = (Elicit, Sample, ListRoots)


class Declarations:
    def __init__(self, server: MCPServer[Any]) -> None:
        self._tools = server._tool_manager
        self._prompts = server._prompt_manager
        self._resources = server._resource_manager
        self._rules: dict[Callable[..., Any], Rule] = {}

    def declare(self, function: Callable[..., Any], rule: Rule) -> None:
        if self._rules.setdefault(inspect.unwrap(function), rule) is not rule:
            raise ValueError(f"{function.__name__} has two rules. Keep one.")
        wanted = parameters_of(rule.decide) if rule.decide else None
        offered = parameters_of(function)
        if wanted and offered is not None and (unknown := sorted(wanted - offered)):
            raise ValueError(f"{function.__name__} has no argument {unknown[0]} for its rule.")
        if taken := sorted(set(rule.guard_arguments) & set(offered or ())):
            raise ValueError(f"{taken[0]} is the guard's: take it off {function.__name__}.")

    def decoded(self, tool: str, arguments: Json) -> Json:
        """Some clients send an object as JSON text, which the SDK decodes."""
        return self._tools._tools[tool].fn_metadata.pre_parse_json(arguments)

    def validated(self, tool: str, arguments: Json) -> Json:
        """The arguments as the tool will get them, so that a rule judges what will really run."""
        found = self._tools._tools[tool]
        try:
            return found._to_keywords(found.fn_metadata.validate_arguments(arguments))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise Refusal("INVALID_ARGUMENTS", "; ".join(faults)) from None

    def output_schema(self, tool: str) -> Json | None:
        return found.output_schema if (found := self._tools.get_tool(tool)) else None

    def asks_for_input(self, tool: str) -> bool:
        """Whether the annotations of the tool, or of its resolvers, say that it asks the client."""
        found = self._tools._tools[tool]
        returned = [_type_hints(plan.fn).get("return") for plan in found.resolver_plans.values()]
        arms = [get_origin(arm) or arm for each in returned for arm in (each, *get_args(each))]
        return returns_input_required(found.fn) or any(arm in _QUESTIONS for arm in arms)

    def tools(self) -> list[tuple[Tool, Rule | None]]:
        return [(tool, self._rule(tool)) for tool in self._tools.list_tools()]

    def writing_tool(self, name: str) -> Tool | None:
        return (
            self._tools.get_tool(name) if (rule := self.tool_rule(name)) and rule.decide else None
        )

    def tool_rule(self, name: str) -> Rule | None:
        return self._rule(self._tools.get_tool(name))

    def prompt_rule(self, name: str) -> Rule | None:
        return self._passive_rule(self._prompts.get_prompt(name))

    def resource_rule(self, uri: str) -> Rule | None:
        """By a listed URI or URI template, as written."""
        listed = self._resources._resources.get(uri) or self._resources._templates.get(uri)
        return self._passive_rule(listed)

    def rules_for_reading(self, uri: str) -> list[Rule | None]:
        """Return the rules of all that might serve a URI, so that no spelling avoids one."""
        if exact := self._resources._resources.get(uri):
            return [self._passive_rule(exact)]
        templates = self._resources.list_templates()
        candidates = [
            *(r for r in self._resources.list_resources() if unquote(r.uri) == unquote(uri)),
            *(t for t in templates if t.parsed_template.match(uri) is not None),
        ]
        return [self._passive_rule(each) for each in candidates] or [None]

    def variables_in(self, uri: str) -> list[object]:
        """What each template would take from a URI as its arguments."""
        if uri in self._resources._resources:
            return []
        return [each.parsed_template.match(uri) for each in self._resources.list_templates()]

    def without_a_rule(self) -> list[str]:
        passive: list[Any] = [
            *self._prompts.list_prompts(),
            *self._resources.list_resources(),
            *self._resources.list_templates(),
        ]
        return [tool.name for tool, rule in self.tools() if not rule] + [
            each.name for each in passive if not self._passive_rule(each)
        ]

    def _rule(self, registered: object) -> Rule | None:
        function = getattr(registered, "fn", None)
        return self._rules.get(inspect.unwrap(function)) if function else None

    def _passive_rule(self, registered: object) -> Rule | None:
        """Only a tool call can be confirmed, so a resource or prompt gets no rule that writes."""
        rule = self._rule(registered)
        return rule if rule and not rule.decide else None
