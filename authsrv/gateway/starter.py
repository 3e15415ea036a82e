"""Writes a gateway file to start from. All that it takes from the upstream is untrusted text."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from authsrv.core.errors import RequestError
from authsrv.core.text import one_line, shorten
from authsrv.gateway.file import MAX_BYTES, GatewayFile
from authsrv.gateway.survey import arguments_of, read_lists
from authsrv.guard.exact_json import Json, as_object
from authsrv.guard.offerings import LISTS

_WIDTH = 100

_TOP = """\
# Run this with `authsrv serve --gateway FILE`. docs/reference/gateway.md describes every key.
upstream = {upstream}
# resource = "https://mcp.example.com/mcp"  # the URL that apps add; by default, <issuer>/mcp

[headers]  # sent to the upstream, which should refuse any request without them"""

_TOOLS = """
# A tool with no rule is hidden and refused. The reads below are the tools that call themselves
# read-only: check them, because a read runs with no approval.
# The owner approves each write. To show its cost and count it against limits, name its arguments:
#   tip = { rule = "write", summary = "Tip {to} {usd} dollars", amount = "usd" }
[tools]"""


def starting_file(file: GatewayFile, headers: dict[str, str]) -> str:
    """Return `file`'s upstream and headers as TOML, with a rule for all that the upstream lists."""
    lists = read_lists(file.upstream, headers, LISTS)
    text = "\n".join(_lines(file, lists)) + "\n"
    if len(text.encode()) > MAX_BYTES:
        raise RequestError("The upstream lists more tools than fit in a gateway file of 1 MiB.")
    return text


def _lines(file: GatewayFile, lists: dict[str, list[Json]]) -> Iterator[str]:
    yield _TOP.format(upstream=_string(file.upstream))
    for name, value in file.headers.items():
        text = _string(value) if isinstance(value, str) else f"{{ env = {_string(value.env)} }}"
        yield f"{_key(name)} = {text}"
    if not file.headers:
        yield '# Authorization = { env = "UPSTREAM_AUTHORIZATION" }'

    tools = lists["tools/list"]
    yield "\n[arguments]  # hidden from apps, and filled in from the caller"
    taken = {name for tool in tools for name in arguments_of(tool)}
    filled = [f'{name} = "agent_id"' for name in ("agentId", "agent_id") if name in taken]
    yield from filled or ['# account = "agent_id"']

    yield _TOOLS
    by_name = defaultdict(list)
    for tool in tools:
        by_name[tool["name"]].append(tool)
    for name, entries in by_name.items():
        yield from _tool(name, entries)

    # The page of an MCP App is a resource that need not be listed.
    has_pages = any("ui" in as_object(tool.get("_meta")) for tool in tools)
    if lists["resources/list"] or lists["resources/templates/list"] or has_pages:
        yield '\n[resources]  # by URI; a final * matches any ending\n"*" = { rule = "read" }'
    if lists["prompts/list"]:
        yield '\n[prompts]  # by name; a final * matches any ending\n"*" = { rule = "read" }'


def _tool(name: str, entries: list[Json]) -> Iterator[str]:
    """Yield a tool's lines. If it is listed twice, it is a read only if both entries say so."""
    reads = all(as_object(each.get("annotations")).get("readOnlyHint") is True for each in entries)
    yield ""
    # The file drops the spaces around a name, so a rule for " pay" would be a rule for "pay".
    allowed = r"\S(.*\S)?" if reads else r"[!-~]{1,128}"
    if "*" in name or not (name.isprintable() and re.fullmatch(allowed, name)):
        yield _comment(f"Left out, because a rule cannot have this name: {json.dumps(name)}")
        return
    if isinstance(description := entries[0].get("description"), str) and description.strip():
        yield _comment(description)
    if not reads and (arguments := arguments_of(entries[0])):
        yield _comment(f"Arguments: {', '.join(arguments)}")
    yield f'{_key(name)} = {{ rule = "{"read" if reads else "write"}" }}'


def _comment(text: str) -> str:
    return shorten(f"# {one_line(text[:1000])}", _WIDTH)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _string(name)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # for printable text, JSON's escapes are TOML's
