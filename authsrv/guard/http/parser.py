"""Reads a client's JSON-RPC message strictly, so that the server cannot read it another way.

The bytes that arrived are never sent on. The server gets the parsed message, encoded again.
"""

from authsrv.guard.exact_json import Json, as_object, fold, parse_strictly
from authsrv.guard.refusals import RpcError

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
