"""Keeps a read's reply to a chat app within 80 KiB, so that it cannot fill the model's context."""

from jsonschema import Draft202012Validator
from referencing import Registry

from authsrv.guard.exact_json import Json, encode
from authsrv.guard.refusals import Refusal

LIMIT = 80 * 1024

_NOTICE = "\n[This reply was cut at 80 KiB. Ask for less to see the rest.]"
_ENVELOPE = 512  # room for the notice and the JSON-RPC around the result


def truncate_tool_result(result: Json, schema: Json | None) -> Json:
    rest: Json = result | {"content": []}
    rest_size = _size(rest)  # a large structure is slow to measure, so that is done once
    if rest_size + _size(result.get("content", [])) - len("[]") <= LIMIT:
        return result
    structure = rest.get("structuredContent")
    if (schema or {}).get("properties") == {"result": {"type": "string"}} and structure:
        # The Python SDK repeats a returned string in this form.
        text = _start_of(str(structure.get("result")), LIMIT // 2 - _ENVELOPE)
        rest["structuredContent"] = {"result": text + _NOTICE}
    elif structure is not None and rest_size > LIMIT - _ENVELOPE:
        # A structure cannot be cut, so the reply becomes text. Clients refuse a result that has
        # no structured content if the tool has an output schema, so that must allow a stand-in.
        del rest["structuredContent"]
        if schema:
            rest["structuredContent"] = {"truncated": _NOTICE.strip()}
            if not fits(rest["structuredContent"], schema):
                raise _too_large()
        if not result.get("content"):
            result = {"content": [{"type": "text", "text": encode(structure).decode()}]}
    kept = _blocks_within(result.get("content", []), _room_beside(rest))
    return rest | {"content": [*kept, {"type": "text", "text": _NOTICE.strip()}]}


def truncate_resource(result: Json) -> Json:
    # An MCP App's page goes to the app's frame and not to the model, and works only if whole.
    uris = [str(each.get("uri")) for each in result.get("contents", [])]
    if _size(result) <= LIMIT or (uris and all(uri.startswith("ui://") for uri in uris)):
        return result
    kept = _blocks_within(result.get("contents", []), _room_beside(result | {"contents": []}))
    if not kept or "text" not in kept[-1]:
        raise _too_large()
    return result | {"contents": [*kept[:-1], kept[-1] | {"text": kept[-1]["text"] + _NOTICE}]}


def whole_or_refused(result: Json) -> Json:
    if _size(result) > LIMIT:
        raise _too_large()
    return result


def fits(value: Json, schema: Json) -> bool:
    """Whether a client will accept `value` as the structured content of a tool with this schema."""
    try:
        return Draft202012Validator(schema, registry=Registry()).is_valid(value)  # fetches nothing
    except Exception:  # the schema is the server's, and may be faulty in any way
        return False


def _room_beside(rest: Json) -> int:
    if (room := LIMIT - _ENVELOPE - _size(rest)) < 0:
        raise _too_large()
    return room


def _blocks_within(blocks: list[Json], room: int) -> list[Json]:
    kept = []
    for block in blocks:
        if (size := _size(block) + 1) > room:
            room -= _size(block | {"text": ""})
            if "text" in block and room > 0:
                kept.append(block | {"text": _start_of(block["text"], room)})
            break
        kept.append(block)
        room -= size
    return kept


def _start_of(text: str, room: int) -> str:
    """As much as fits in `room` bytes of JSON, where a character takes from one to six."""
    text = text[:room]
    while text and (size := _size(text)) > room:
        text = text[: len(text) * room // size]
    return text


def _size(value: object) -> int:
    return len(encode(value))


def _too_large() -> Refusal:
    return Refusal("RESULT_TOO_LARGE", "The reply is over 80 KiB and cannot be cut. Ask for less.")
