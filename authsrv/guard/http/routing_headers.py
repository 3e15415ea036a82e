"""The headers that repeat parts of a message for proxies, from MCP 2026-07-28 on.

They are always made from the message that was judged, and never copied from the client.
"""

import re
from base64 import b64encode
from collections.abc import Iterator

from authsrv.guard.exact_json import Json, Number, as_object

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_PLAIN = re.compile(r"(?!=\?base64\?)(?! )[ -~]*(?<! )")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def routing_headers(method: str, params: Json, input_schema: Json | None = None) -> dict[str, str]:
    headers = {"mcp-method": _encoded(method)}
    if isinstance(name := params.get(_NAMED_BY.get(method, "")), str):
        headers["mcp-name"] = _encoded(name)
    if input_schema:
        headers.update(_mirrored(input_schema, params.get("arguments")))
    return headers


def _mirrored(schema: Json, value: object) -> Iterator[tuple[str, str]]:
    for key, declared in as_object(schema.get("properties")).items():
        name, given = as_object(declared).get("x-mcp-header"), as_object(value).get(key)
        if isinstance(given, dict):
            yield from _mirrored(as_object(declared), given)
        elif isinstance(given, str | int | Number) and _TOKEN.fullmatch(str(name or "")):
            text = str(given).lower() if isinstance(given, bool) else str(given)
            yield f"mcp-param-{name}".lower(), _encoded(text)


def _encoded(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return f"=?base64?{b64encode(text.encode(errors='replace')).decode()}?="
