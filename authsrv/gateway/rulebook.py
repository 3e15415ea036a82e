"""The file's rules, by the name or the URI that a request gives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from authsrv.guard.policy.rules import Rule


@dataclass(frozen=True)
class FileRules:
    tool_rules: dict[str, Rule]
    prompts: dict[str, Rule]
    resources: dict[str, Rule]

    def tools(self) -> Mapping[str, Rule]:
        return self.tool_rules

    def tool_rule(self, name: str) -> Rule | None:
        return self.tool_rules.get(name)

    def prompt_rule(self, name: str) -> Rule | None:
        return _most_specific(self.prompts, name)

    def resource_rule(self, uri: str) -> Rule | None:
        return _most_specific(self.resources, uri)

    def rules_for_reading(self, uri: str) -> list[Rule | None]:
        """Return the rules of a URI, and of the forms that the upstream may normalize it to."""
        if uri not in self.resources and {".", ".."} & set(re.split(r"[/:]", _tidy(uri))):
            return [None]
        tidied = {
            _tidy(key) if key[-1:] != "*" else tidy_start(key): rule
            for key, rule in self.resources.items()
        }
        also = (_most_specific(tidied, form) for form in (_tidy(uri), tidy_start(uri)))
        return [self.resource_rule(uri), *filter(None, also)]


def _most_specific(rules: Mapping[str, Rule], name: str) -> Rule | None:
    if name in rules:
        return rules[name]
    matching = [key for key in rules if key.endswith("*") and name.startswith(key[:-1])]
    return rules[max(matching, key=len)] if matching else None


def tidy_start(uri: str) -> str:
    """Undo the spellings that URL parsers treat as the same."""
    return re.sub(
        r"/+", "/", re.sub(r"[\x00-\x20]", "", unquote(uri)).replace("\\", "/")
    ).casefold()


def _tidy(uri: str) -> str:
    return re.split(r"[?#]", tidy_start(uri))[0].rstrip("/")
