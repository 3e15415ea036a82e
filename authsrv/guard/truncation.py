"""Keeps a read's reply to a chat app within 80 KiB, so that it cannot fill the model's context."""

from pydantic_core import to_json

from authsrv.guard.messages import Json
from authsrv.guard.refusals import Refusal

LIMIT = 80 * 1024

_NOTICE = "\n[This reply was cut at 80 KiB. Ask for less to see the rest.]"
_ENVELOPE = 512  # room for the notice and the JSON-RPC around the result


def truncate_tool_result(result: Json, schema: Json | None) -> Json:
    if _size(result) <= LIMIT:
        return result
    rest: Json = result | {"content": []}
    # The SDK repeats a returned string as {"result": ...}. No other structure can be cut.
    only_text = (schema or {}).get("properties") == {"result": {"type": "string"}}
    if only_text and "structuredContent" in result:
        text = _start_of(result["structuredContent"]["result"], LIMIT // 2 - _ENVELOPE)
        rest["structuredContent"] = {"result": text + _NOTICE}
    kept = _blocks_within(result.get("content", []), _room_beside(rest))
    return rest | {"content": [*kept, {"type": "text", "text": _NOTICE.strip()}]}


def truncate_resource(result: Json) -> Json:
    if _size(result) <= LIMIT:
        return result
    kept = _blocks_within(result.get("contents", []), _room_beside(result | {"contents": []}))
    if not kept or "text" not in kept[-1]:
        raise _too_large()
    return result | {"contents": [*kept[:-1], kept[-1] | {"text": kept[-1]["text"] + _NOTICE}]}


def whole_or_refused(result: Json) -> Json:
    if _size(result) > LIMIT:
        raise _too_large()
    return result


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
    return len(to_json(value))


def _too_large() -> Refusal:
    return Refusal("RESULT_TOO_LARGE", "The reply is over 80 KiB and cannot be cut. Ask for less.")
