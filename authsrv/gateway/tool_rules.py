"""The rules and checks of a gateway file, and which rule a name or a URI gets.

A write gets its summary and its amount from its arguments, a function, a tool or a manifest.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

from authsrv.gateway.file import FIELD, Entry, GatewayFile, ToolEntry, blaming
from authsrv.gateway.operator_code import OperatorCode
from authsrv.gateway.payees import payees_in
from authsrv.gateway.schemas import check_arguments, number_in_text, with_numbers
from authsrv.guard.http.shares import current_seat
from authsrv.guard.policy.arguments import declared_in
from authsrv.guard.policy.confirmation import parse_amount, payees_of
from authsrv.guard.policy.functions import cannot_price, deciding, read, with_decimals
from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.policy.rules import (
    Call,
    Callback,
    Decide,
    Kind,
    Read,
    Rule,
    ScopeOrder,
    Write,
    make_rule,
)
from authsrv.guard.protocol.exact_json import Json, Number, as_object, encode, with_floats
from authsrv.guard.protocol.write_fields import shorten

log = logging.getLogger(__name__)

_VALUE_LENGTH = 80  # so that one long value cannot push the others out of the summary


class FileRules:
    def __init__(self, file: GatewayFile, code: OperatorCode, scopes: ScopeOrder) -> None:
        def rule(table: str, name: str, entry: Entry, **writing: Any) -> Rule:
            kind = cast("Kind", "depends" if entry.rule == "actions" else entry.rule)
            with blaming(table, name):
                return make_rule(kind, scopes, entry.scope, entry.accepts, **writing)

        self.tool_rules = {
            name: rule("tools", name, tool, **_writing(name, tool, code, scopes))
            for name, tool in file.tools.items()
        }
        self.resources = {uri: rule("resources", uri, one) for uri, one in file.resources.items()}
        self.prompts = {name: rule("prompts", name, one) for name, one in file.prompts.items()}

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


def checks_in(file: GatewayFile, code: OperatorCode) -> list[Callback[object]]:
    if file.check is None:
        return []
    function = code.function(file.check, "check", takes=1)

    async def check(call: Call) -> object:
        return await function(replace(call, arguments=with_decimals(call.arguments)))

    return [check]


def _writing(name: str, tool: ToolEntry, code: OperatorCode, scopes: ScopeOrder) -> dict[str, Any]:
    """Return the fields that a rule has only if its tool can write."""
    if not tool.can_write:
        return {}
    fields: dict[str, Any] = {"may_ask": tool.may_ask, "actions": tuple(tool.actions)}
    fields["result_is_proof"] = False
    priced = _from_quote(tool.quote, tool.exit) if tool.quote else None
    if tool.describe:
        function = code.function(tool.describe, "tools", name, "describe")
        priced = _from_function(function, tool.exit)
    if tool.outcome:
        fields["outcome"] = code.function(tool.outcome, "tools", name, "outcome", takes=1)
    if tool.rule == "actions":
        with blaming("tools", name):
            manifests = [code.folder / each for each in tool.manifests]
            priced, writes = _from_manifests(manifests, tool.actions, priced, scopes)
            fields["actions"] += writes
    decide = priced or _from_arguments(tool)
    if tool.payee:
        decide = _with_payees(decide, tool.payee)
    return fields | {"decide": _after_checking_input(decide)}


def _with_payees(decide: Decide, templates: list[str]) -> Decide:
    """Add the payees that the file names to any that a function gives."""

    async def paying(call: Call, schema: Json) -> Read | Write:
        if not isinstance(need := await decide(call, schema), Write):
            return need
        given = _with_defaults(call, schema)
        named: list[Any] = [payee for each in templates for payee in payees_in(given, each)]
        return replace(need, payee=[*payees_of(need), *named])

    return paying


def _with_defaults(call: Call, schema: Json) -> Json:
    defaults = {n: as_object(each).get("default") for n, each in declared_in(schema).items()}
    return {n: v for n, v in defaults.items() if v is not None} | dict(call.arguments)


def _after_checking_input(decide: Decide) -> Decide:
    async def checked(call: Call, schema: Json) -> Read | Write:
        await (seat := current_seat.get()).work(0)  # validating can take far longer than parsing
        seat.charge(lambda: check_arguments(dict(call.arguments), schema))
        return await decide(call, schema)

    return checked


def _from_arguments(entry: ToolEntry) -> Decide:
    async def describe(call: Call, schema: Json) -> Write:
        given = _with_defaults(call, schema)
        summary = FIELD.sub(lambda name: _shown(_at(given, name[1])), entry.summary or "")
        named = isinstance(amount := entry.amount, str)
        dollars = None if amount is None else _dollars(_at(given, str(amount)) if named else amount)
        return Write(summary.strip() or f"Call {call.tool}", dollars, exit=entry.exit)

    return describe


def _from_function(function: Callback[Read | Write], is_exit: bool) -> Decide:
    decide = deciding(function)

    async def describe(call: Call, schema: Json) -> Read | Write:
        arguments = with_decimals(with_numbers(schema, _with_defaults(call, schema)))
        need = await decide(replace(call, arguments=arguments), schema)
        return replace(need, exit=True) if is_exit and isinstance(need, Write) else need

    return describe


def _from_quote(quote: str, is_exit: bool) -> Decide:
    async def describe(call: Call, schema: Json) -> Write:
        quoted = as_object(await read(quote, **call.arguments))
        try:
            summary, amount = quoted.get("summary"), _dollars(quoted.get("amount_usd"))
        except Refusal:
            summary = None
        if not (isinstance(summary, str) and summary.strip()):
            log.error("%s must return summary and amount_usd.", quote)
            raise cannot_price("The server gave no usable summary and amount.")
        return Write(summary, amount, exit=is_exit or quoted.get("exit") is True)

    return describe


def _from_manifests(
    files: list[Path], others: list[str], priced: Decide | None, scopes: ScopeOrder
) -> tuple[Decide, tuple[str, ...]]:
    """Return a rule's `decide`, and the manifests' writes. Raise `ValueError` for a faulty one.

    `others` are actions that no manifest can describe, such as orders at an exchange.
    """
    from authsrv.guard.manifests import Action, Catalog
    from authsrv.guard.manifests.actions import decider  # manifests are slow to import

    catalog, write_scope = Catalog.load(files), scopes.for_write(None)
    if catalog.findings:
        raise ValueError(str(catalog.findings[0]))
    if both := catalog.actions.keys() & set(others):
        raise ValueError(f"A manifest has {min(both)} too. Remove it from actions.")

    async def decide(exact: Call, schema: Json) -> Read | Write:
        async def describe(action: Action, call: Call, schema: Json) -> Write:
            if priced is None:
                return Write(action.summary, None)
            if not isinstance(write := await priced(exact, schema), Write):
                raise TypeError(f"{action.name} writes, so it must be described by a Write.")
            return write

        if priced and (name := exact.arguments.get("action")) in others:
            need = await priced(exact, schema)
            return replace(need, action=name) if isinstance(need, Write) else need
        call = replace(exact, arguments=with_floats(dict(exact.arguments)))
        return await decider(catalog, describe, write_scope)(call, schema)

    return decide, catalog.writes


def _at(arguments: Json, path: str) -> object:
    """Return the value that a path such as `order.usd` names, or `None` if it is missing."""
    value: object = arguments
    for name in path.split("."):
        value = as_object(value).get(name)
    return value


def _dollars(value: object) -> Decimal:
    is_scalar = type(value) in (int, float, str, Number, Decimal)
    return parse_amount(number_in_text(str(value)) if is_scalar else None)


def _shown(value: object) -> str:
    if value is None:
        return "(none)"
    text = value if isinstance(value, str) else encode(value).decode()
    return shorten(" ".join(text.split()), _VALUE_LENGTH)
