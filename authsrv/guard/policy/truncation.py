"""Keeps the text of a read's reply short, so that it cannot fill a chat model's context.

Only what the model reads as text counts: not images, audio, blobs, `_meta` or an MCP App's page.
"""

from jsonschema import Draft202012Validator
from referencing import Registry

from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.protocol.exact_json import Json, as_object, encode, with_floats

LIMIT_KIB = 80
LIMIT = LIMIT_KIB * 1024

_NOTICE = f"\n[This reply was cut at {LIMIT_KIB} KiB. Ask for less to see the rest.]"
_ROOM = LIMIT - 512  # the rest is for the notice and the JSON-RPC around the result


def truncate_tool_result(result: Json, schema: Json | None) -> Json:
    blocks, structure = result.get("content", []), result.get("structuredContent")
    size = 0 if structure is None else _size(structure)
    if size + sum(map(_text_size, blocks)) <= LIMIT:
        return result
    rest = dict(result)
    if size > _ROOM // 2 and (cut := _with_longest_string_cut(structure, size, schema)):
        rest["structuredContent"], size = cut, _size(cut)
    elif size > _ROOM:
        # The structure cannot be cut, so the reply becomes text. Clients refuse a result that has
        # no structured content if the tool has an output schema, so that must allow a stand-in.
        del rest["structuredContent"]
        size, blocks = 0, blocks or [{"type": "text", "text": encode(structure).decode()}]
        if schema:
            rest["structuredContent"] = {"truncated": _NOTICE.strip()}
            if not fits(rest["structuredContent"], schema):
                raise _too_large()
    notice = {"type": "text", "text": _NOTICE.strip()}
    return rest | {"content": [*_blocks_within(blocks, _ROOM - size), notice]}


def truncate_resource(result: Json) -> Json:
    contents = result.get("contents", [])
    if sum(map(_text_size, contents)) <= LIMIT:
        return result
    kept = _blocks_within(contents, _ROOM)
    texts = [each for each in kept if "text" in each and _text_size(each)]
    if not texts:
        raise _too_large()
    texts[-1]["text"] += _NOTICE
    return result | {"contents": kept}


def whole_or_refused(prompt: Json) -> Json:
    if sum(_text_size(message["content"]) for message in prompt.get("messages", [])) > LIMIT:
        raise _too_large()
    return prompt


def fits(value: Json, schema: Json) -> bool:
    """Whether a client will accept `value` as the structured content of a tool with this schema."""
    try:
        return Draft202012Validator(schema, registry=Registry()).is_valid(value)  # fetches nothing
    except Exception:  # the schema is the server's, and may be faulty in any way
        return False


def _with_longest_string_cut(structure: object, size: int, schema: Json | None) -> Json | None:
    """Fit a structure into half the room, if it is mostly one string, as SDKs wrap one."""
    fields = as_object(structure)
    strings = {name: value for name, value in fields.items() if isinstance(value, str)}
    if not strings:
        return None
    name = max(strings, key=lambda name: len(strings[name]))
    if (room := _ROOM // 2 - (size - _size(strings[name]))) <= 0:
        return None
    cut = fields | {name: _start_of(strings[name], room) + _NOTICE}
    return cut if not schema or fits(with_floats(cut), schema) else None


def _text_size(block: Json) -> int:
    """Measure a content block, or the contents of a resource, as far as the model reads it."""
    item = block.get("resource", block)
    if "data" in item or "blob" in item or str(item.get("uri")).startswith("ui://"):
        return 0
    return _size({name: value for name, value in item.items() if name != "_meta"}) + 1


def _blocks_within(blocks: list[Json], room: int) -> list[Json]:
    """Keep text for as long as there is room, and every block that is not text."""
    kept = []
    for block in blocks:
        item, size = block.get("resource", block), _text_size(block)
        if size <= max(room, 0):
            kept.append(block)
        elif "text" in item and (left := room - _text_size(item | {"text": ""})) > 0:
            cut = item | {"text": _start_of(item["text"], left)}
            kept.append(cut if item is block else block | {"resource": cut})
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
    message = f"The reply is over {LIMIT_KIB} KiB and cannot be cut. Ask for less."
    return Refusal("RESULT_TOO_LARGE", message)
