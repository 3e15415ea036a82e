"""Reads a client's JSON-RPC message strictly, so that the server cannot read it another way.

The bytes that arrived are never sent on. The server gets the parsed message, encoded again.

From MCP 2026-07-28 on, routing headers repeat parts of a message. A proxy in front may have trusted
the client's, so they must agree with its message (Streamable HTTP, "Server Validation"). The
server's are made anew, from the message that was judged.
"""

import re
from base64 import b64encode
from collections.abc import Iterator

from authsrv.guard.http.asgi import Exchange
from authsrv.guard.policy.calls import MODERN, VERSION_KEY
from authsrv.guard.policy.refusals import RpcError
from authsrv.guard.protocol.exact_json import Json, Number, as_object, fold, parse_strictly

_MAX_ID_LENGTH = 256
_REQUEST = {"jsonrpc", "id", "method", "params"}
_RESPONSES = ({"jsonrpc", "id", "result"}, {"jsonrpc", "id", "error"})
# The policy reads these keys. A server that ignores case would also read `Arguments` as one.
_READ_BY_THE_POLICY = {
    fold(key): key
    for key in (
        *("name", "arguments", "uri", "ref", "type", "context", "capabilities", "task", "_meta"),
        *("notifications", "resourceSubscriptions", "requestState", "inputResponses"),
    )
}

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_PLAIN = re.compile(r"(?!=\?base64\?.*\?=$)(?! )[ -~]*(?<! )")
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
HEADER_VALUE = re.compile(r"[ -~]*")
_ZERO_FRACTION = re.compile(r"(?<=[0-9])\.0+$")


def parse_message(body: bytes) -> Json:
    """Return one request, notification or response. Raise `RpcError` for anything else."""
    try:
        message = parse_strictly(body)
    except ValueError as error:
        raise malformed(f"The body is not unambiguous JSON: {error}.", -32700) from None
    if not isinstance(message, dict) or message.get("jsonrpc") != "2.0":
        raise malformed("Send one JSON-RPC 2.0 message. Batches are not accepted.")
    if "id" in message and (
        type(message["id"]) not in (str, int) or len(str(message["id"])) > _MAX_ID_LENGTH
    ):
        raise malformed("The id must be a short string or an integer.")
    if message.keys() in _RESPONSES:
        return message
    if not isinstance(message.get("method"), str) or not message.keys() <= _REQUEST:
        raise malformed("A request has only jsonrpc, id, method and params.")
    if message.get("params") is None:
        message.pop("params", None)
    elif not isinstance(params := message["params"], dict):
        raise malformed("The params must be an object.")
    else:
        for key in (
            *params,
            *as_object(params.get("ref")),
            *as_object(params.get("notifications")),
        ):
            if (spelling := _READ_BY_THE_POLICY.get(fold(key), key)) != key:
                raise malformed(f"Spell the key {spelling} in just that way.")
    return message


def malformed(message: str, code: int = -32600) -> RpcError:
    return RpcError({"code": code, "message": message}, 400)


def routing_headers(method: str, params: Json, input_schema: Json | None = None) -> dict[str, str]:
    headers = {"mcp-method": method, "mcp-name": _name_in(method, params)}
    for name, value in _mirrored(input_schema or {}, params.get("arguments")):
        headers[name] = _as_text(value)
    return {name: _encoded(text) for name, text in headers.items() if text is not None}


def check_routing_headers(client: Exchange, method: str, params: Json) -> None:
    version = as_object(params.get("_meta")).get(VERSION_KEY, client.version)
    if max(str(version), client.version) < MODERN:
        return
    if version != client.version:
        raise _mismatch("mcp-protocol-version")
    if client.header(b"mcp-method") != method:
        raise _mismatch("mcp-method")
    if (name := _name_in(method, params)) and not _carries(client.header(b"mcp-name"), name):
        raise _mismatch("mcp-name")


def check_param_headers(client: Exchange, input_schema: Json, arguments: Json) -> None:
    for name, value in _mirrored(input_schema, arguments):
        sent, text = client.header(name.encode()), _as_text(value) or ""
        if isinstance(value, int | Number):  # 42.0 is 42
            sent, text = _ZERO_FRACTION.sub("", sent), _ZERO_FRACTION.sub("", text)
        if not _carries(sent, text):
            raise _mismatch(name)


def _name_in(method: str, params: Json) -> str | None:
    return name if isinstance(name := params.get(_NAMED_BY.get(method, "")), str) else None


def _mirrored(schema: Json, value: object) -> Iterator[tuple[str, object]]:
    """Yield each header that the schema declares, with its argument or None."""
    for key, declared in as_object(schema.get("properties")).items():
        name, given = as_object(declared).get("x-mcp-header"), as_object(value).get(key)
        if isinstance(name, str) and HEADER_NAME.fullmatch(name):
            yield f"mcp-param-{name}".lower(), given
        yield from _mirrored(as_object(declared), given)


def _as_text(value: object) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int | Number) else None


def _carries(header: str, text: str) -> bool:
    return header in (_encoded(text), _in_base64(text))


def _encoded(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else _in_base64(text)


def _in_base64(text: str) -> str:
    return f"=?base64?{b64encode(text.encode(errors='replace')).decode()}?="


def _mismatch(header: str) -> RpcError:
    return malformed(f"The {header} header is missing, or does not match the body.", -32020)
