"""How a write gets its summary and its amount: from its arguments, a quote tool or a manifest."""

import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from authsrv.core.text import shorten
from authsrv.gateway.file import FIELD, ToolEntry
from authsrv.guard.arguments import filled_in
from authsrv.guard.confirmation import parse_amount
from authsrv.guard.exact_json import Number, as_object, encode, with_floats
from authsrv.guard.messages import Link
from authsrv.guard.refusals import Refusal, RpcError
from authsrv.guard.rules import Call, Read, Rulebook, Write

log = logging.getLogger(__name__)

Describe = Callable[[Call, Link], Awaitable[Write]]

_VALUE_LENGTH = 80  # so that one long value cannot push the others out of the summary


def from_arguments(entry: ToolEntry) -> Describe:
    async def describe(call: Call, link: Link) -> Write:
        given = call.arguments
        summary = FIELD.sub(lambda name: _shown(_at(given, name[1])), entry.summary or "")
        amount = _dollars(_at(given, entry.amount)) if entry.amount else None
        return Write(summary.strip() or f"Call {call.tool}", amount, exit=entry.exit)

    return describe


def from_quote(quote: str, is_exit: bool, rules: Rulebook, fills: Mapping[str, str]) -> Describe:
    async def describe(call: Call, link: Link) -> Write:
        schema = (await rules.tool(quote, link)).input_schema
        arguments = filled_in(dict(call.arguments), schema, fills, call.caller)
        try:
            result = await link.ask("tools/call", {"name": quote, "arguments": arguments})
        except RpcError as error:
            raise _no_quote(str(error)) from None
        if result.get("isError"):
            blocks = result["content"] if isinstance(result.get("content"), list) else []
            raise _no_quote(" ".join(str(as_object(each).get("text", "")) for each in blocks))
        quoted = as_object(result.get("structuredContent"))
        try:
            summary, amount = quoted.get("summary"), _dollars(quoted.get("amount_usd"))
        except Refusal:
            summary = None
        if not (isinstance(summary, str) and summary.strip()):
            log.error("%s must return summary and amount_usd as structured content.", quote)
            raise _no_quote("The server gave no usable summary and amount.")
        return Write(summary, amount, exit=is_exit or quoted.get("exit") is True)

    return describe


def from_manifests(files: list[Path], quoted: Describe | None, write_scope: str) -> dict[str, Any]:
    """Return the `decide` and `actions` of a rule. Raise `ValueError` for a faulty manifest."""
    from authsrv.guard.actions import decider, writes_in  # manifests are slow to import
    from authsrv.guard.manifests import Action, Catalog

    catalog = Catalog.load(files)
    for finding in catalog.findings:
        raise ValueError(str(finding))

    async def decide(exact: Call, link: Link) -> Read | Write:
        async def describe(action: Action, call: Call, link: Link) -> Write:
            if quoted:
                return await quoted(exact, link)
            return Write(f"{action.name}: {action.description}", None)

        call = replace(exact, arguments=with_floats(dict(exact.arguments)))
        return await decider(catalog, describe, write_scope)(call, link)

    return {"decide": decide, "actions": writes_in(catalog)}


def _at(arguments: Mapping[str, Any], path: str) -> object:
    """Return the value that a path such as `order.usd` names, or `None` if it is missing."""
    value: object = dict(arguments)
    for name in path.split("."):
        value = as_object(value).get(name)
    return value


def _dollars(value: object) -> Decimal:
    """Read an amount in a form that all servers read alike. `Decimal` would accept `1_0` too."""
    text = str(value).strip() if type(value) in (int, str, Number) else ""
    return parse_amount(
        text if re.fullmatch(r"[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?", text) else None
    )


def _shown(value: object) -> str:
    if value is None:
        return "(none)"
    text = value if isinstance(value, str) else encode(value).decode()
    return shorten(" ".join(text.split()), _VALUE_LENGTH)


def _no_quote(reason: str) -> Refusal:
    return Refusal("QUOTE_FAILED", f"This call could not be priced, so nothing ran. {reason[:500]}")
