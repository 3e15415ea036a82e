"""Rules for the upstream, and for actions that read from it."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic import HttpUrl

from authsrv.guard.manifests.abi import words
from authsrv.guard.manifests.findings import Fault, Faults, Place, quote, within
from authsrv.guard.manifests.model import Entry, Invoke, UpstreamBlock

_PLACEHOLDER = re.compile(r"\{([\w.$-]+)\}")
_BINDING = re.compile(r"\$param\.|\$(self|owner)$")

# Matched against the words of a tool's name, or of a path's last segment.
_EXECUTOR = re.compile(
    r"^(execute|exec|eval)\b|\b(execute|exec|eval|shell)$"
    r"|\b(execute|exec|eval|run|call|invoke) (any )?"
    r"(code|script|python|js|sql|query|command|tool|api|endpoint)\b"
)
_DISPATCH_TOOLS = {"run", "call", "invoke", "proxy", "request"}
_DISPATCH_PARAMS = {
    *("endpoint", "endpoint path", "api path", "url", "rpc method", "tool", "tool name"),
    *("command", "script", "sql"),
}
_ONE_THING = "A read does one fixed thing: list each operation as its own action."


def upstream_faults(upstream: UpstreamBlock) -> Faults:
    if upstream.transport == "contract_call":
        if upstream.url is not None:
            yield Fault(("url",), "upstream", "contract_call takes no url.", "Remove it.")
        if upstream.auth != "none":
            yield Fault(("auth",), "upstream", "contract_call takes no auth.", 'Set it to "none".')
    elif not _is_https(upstream.url or ""):
        yield Fault(
            ("url",),
            "https",
            f"{upstream.transport} needs an https URL.",
            "Give one that starts with https:// and has no user name or placeholder.",
        )


def _is_https(text: str) -> bool:
    try:
        url = HttpUrl(text)
    except ValueError:
        return False
    # The URL parser accepts characters that other parsers read differently, such as a backslash.
    plain = re.fullmatch(r"(?i)https://[^/\s\\{}][^\s\\{}]*", text)
    return bool(plain) and not (url.username or url.password)


def read_faults(entry: Entry, transport: str | None) -> Faults:
    if transport == "contract_call":
        yield Fault(
            ("readOnly",),
            "transport",
            "A read needs the transport mcp_remote or rest.",
            "Move it to a manifest with one of those.",
        )
        return
    if entry.output_schema is None:
        yield Fault(
            ("outputSchema",), "field", "A read describes what it returns.", "Add outputSchema."
        )
    if entry.invoke is None:
        yield Fault(("invoke",), "invoke", "The read does not say what it calls.", "Add invoke.")
    elif transport == "mcp_remote":
        yield from within(("invoke",), _mcp_faults(entry.invoke, entry))
    elif transport == "rest":
        yield from within(("invoke",), _rest_faults(entry.invoke, entry))
    is_free_path = "path" in path_params(entry)
    for name, schema in entry.properties.items():
        is_listed = isinstance(schema, dict) and ("enum" in schema or "const" in schema)
        dispatches = words(name) in _DISPATCH_PARAMS or (is_free_path and name == "path")
        if dispatches and not is_listed:
            message = f"{quote(name)} lets the caller choose what runs."
            yield Fault(("inputSchema", "properties", name), "executor", message, _ONE_THING)


def path_params(entry: Entry) -> list[str]:
    return _PLACEHOLDER.findall(entry.invoke.path or "") if entry.invoke else []


def leaves_base(path: str) -> bool:
    return any(part.split(";")[0] in (".", "..") for part in re.split(r"[/\\]", unquote(path)))


def _mcp_faults(invoke: Invoke, entry: Entry) -> Faults:
    if not (invoke.tool and invoke.tool.strip()):
        yield Fault(("tool",), "invoke", "No MCP tool is named.", "Name the tool to call.")
    elif _is_executor(invoke.tool) or _takes_input(invoke.tool, entry):
        message = f"{quote(invoke.tool)} runs whatever its input names."
        yield Fault(("tool",), "executor", message, _ONE_THING)
    for place, text in _strings(invoke.arguments, ("arguments",)):
        if _takes_input(text, entry):
            message = f"{quote(text)} is not a literal."
            yield Fault(place, "literal", message, "Fix its value, or move it to inputSchema.")


def _rest_faults(invoke: Invoke, entry: Entry) -> Faults:
    if invoke.method not in ("GET", "POST"):
        yield Fault(("method",), "invoke", "A read's method is GET or POST.", "Use one of them.")
    path = invoke.path or ""
    if not path or leaves_base(path) or re.search(r"^//|^[^/]*:|[?#\\\x00-\x20]", path):
        yield Fault(
            ("path",),
            "path",
            f"{quote(invoke.path)} is not a path under upstream.url.",
            "Write one like /pools/{pool}, with no host, dot segment or query.",
        )
    segments = path.rstrip("/").split("/")
    if _EXECUTOR.search(words(_PLACEHOLDER.sub("", segments[-1]))):
        yield Fault(("path",), "executor", f"{quote(path)} runs its input.", _ONE_THING)
    for segment in segments:
        if "{" in segment or "}" in segment:
            yield from _placeholder_faults(("path",), segment, entry)
    for place, text in _strings({"query": invoke.query, "body": invoke.body}, ()):
        if _takes_input(text, entry):
            yield from _placeholder_faults(place, text, entry)


def _placeholder_faults(place: Place, text: str, entry: Entry) -> Faults:
    if not (match := _PLACEHOLDER.fullmatch(text)):
        message = f"{quote(text)} is neither one placeholder nor a literal."
        yield Fault(place, "placeholder", message, "Let {param} fill the whole segment or value.")
    elif match[1] not in entry.properties:
        message = f"{quote(text)} names no parameter."
        yield Fault(place, "placeholder", message, "Add it to inputSchema.properties.")


def _is_executor(tool: str) -> bool:
    return words(tool) in _DISPATCH_TOOLS or bool(_EXECUTOR.search(words(tool)))


def _takes_input(text: str, entry: Entry) -> bool:
    """Return whether a caller fills in any of the text. Other braces, as in GraphQL, are text."""
    names_one = entry.properties.keys() & _PLACEHOLDER.findall(text)
    return bool(names_one or _PLACEHOLDER.fullmatch(text) or _BINDING.match(text))


def _strings(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _strings(item, (*place, key))
