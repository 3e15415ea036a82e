"""JSON that keeps every digit of its numbers, and that every parser reads the same way."""

import json
import secrets
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from pydantic_core import to_json

Json = dict[str, Any]

MAX_DEPTH = 200  # of a client's message

_NOT_OPENERS = bytes(set(range(256)) - set(b",[{"))  # each value follows one of these three
_NOT_OPENERS_OR_QUOTES = _NOT_OPENERS.replace(b'"', b"")
_NOT_COLONS_OR_QUOTES = bytes(set(range(256)) - set(b':"'))
_LINE_BREAKS = {each.encode(): b"\\u%04x" % ord(each) for each in "\x85\u2028\u2029"}


class Number:
    """A number with a fraction or an exponent, as it was written. A float would round it."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def parse_strictly(data: bytes) -> Any:
    """Read a client's JSON. Raise `ValueError` for anything that parsers might disagree on."""
    data = data.removeprefix(BOM_UTF8)
    try:
        value = _STRICT.decode(data)  # it refuses NaN, lone surrogates and broken UTF-8
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    objects = objects_in(value, MAX_DEPTH)
    # A colon follows each key. The decoder keeps one of a repeated key, which leaves a colon over.
    if sum(map(len, objects)) != _count_outside_strings(data, _NOT_COLONS_OR_QUOTES):
        raise ValueError("a key is repeated")
    # Keys that are distinct in the whole message are so in each of its objects.
    if not (_are_distinct(set().union(*objects)) or all(map(_are_distinct, objects))):
        raise ValueError("a key differs from another only in case, or holds a NUL")
    return value


def parse(data: bytes) -> Any:
    """Read a server's JSON. It may hold what a client's may not: NaN, or half of an emoji."""
    try:
        try:
            return _STRICT.decode(data)
        except msgspec.DecodeError:
            return _LENIENT.decode(data.removeprefix(BOM_UTF8).decode(errors="replace"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def count_values(data: bytes, limit: int) -> int:
    """Estimate how many values parsing would make, at little cost. Raise `ValueError` past `limit`.

    A value takes far more time and memory than a byte of text does.
    """
    count = len(data.translate(None, _NOT_OPENERS))
    if count > limit:  # but so many of them may be inside strings
        count = _count_outside_strings(data, _NOT_OPENERS_OR_QUOTES, limit)
    if count > limit:
        raise ValueError(f"it has over {limit:,} values")
    return count


def encode(value: object) -> bytes:
    """Return one line of JSON, even for a reader that also splits lines at U+2028 and its like."""
    try:
        data = _ENCODER.encode(value)
    except UnicodeEncodeError:
        # A lone surrogate, as JavaScript makes by cutting an emoji, is written as its JSON escape.
        return indented(value, None, (",", ":")).encode()
    if not data.isascii():
        for line_break, escape in _LINE_BREAKS.items():
            if line_break[-1] in data:  # one byte is found far sooner than several
                data = data.replace(line_break, escape)
    return data


def indented(
    value: object, indent: int | None = 2, separators: tuple[str, str] | None = None
) -> str:
    """Return JSON in ASCII, by default laid out for a person to read."""
    # The json module cannot write a number from its text. So a `Number` is written as a string
    # between marks that no sender can know, and then loses the marks and the quotes.
    mark = secrets.token_hex(16)
    text = json.dumps(
        value, indent=indent, separators=separators, default=lambda n: mark + n.text + mark
    )
    return text.replace(f'"{mark}', "").replace(f'{mark}"', "")


def with_floats(value: Json) -> Json:
    """Return a copy for code that knows no `Number`, such as validators and operators' rules."""
    copy: Json = json.loads(encode(value))
    return copy


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy in which each key, and each value that holds no others, is converted."""
    if isinstance(value, dict):
        return {convert(str(name)): mapped(each, convert) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(each, convert) for each in value]
    return convert(value)


def fold(key: str) -> str:
    """Return what a key is to a parser that ignores case, as Go's and .NET's do."""
    return key.lower() if key.isascii() else key.replace("İ", "i").replace("ı", "i").casefold()  # noqa: RUF001


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def objects_in(value: object, max_depth: int = sys.maxsize) -> list[Json]:
    """Return every object in a parsed value. Raise `ValueError` if it is nested too deeply."""
    level, objects = [value], []
    for _ in range(max_depth + 1):
        inner: list[object] = []
        for each in level:
            if type(each) is dict:
                objects.append(each)
                inner += each.values()
            elif type(each) is list:
                inner += each
        if not (level := inner):
            return objects
    raise ValueError("it is nested too deeply")


def _are_distinct(keys: Collection[str]) -> bool:
    """Whether every parser tells these keys apart. One in C would end a key at a NUL."""
    folded = fold("\0".join(keys)).split("\0")
    return not keys or len(folded) == len(set(folded)) == len(keys)


def _count_outside_strings(data: bytes, ignored: bytes, limit: int = sys.maxsize) -> int:
    """Count the bytes outside JSON's strings, but for `ignored`. Past `limit`, only roughly."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    marks = unescaped.translate(None, ignored).replace(b'""', b"")
    if (quotes := marks.count(b'"')) > 4 * limit:  # a value and its key have at most four
        return quotes
    return sum(map(len, marks.split(b'"')[::2]))


def _as_written(value: object) -> msgspec.Raw:
    """Encode what msgspec cannot: a `Number`, or an operator's value, such as a NumPy float."""
    return msgspec.Raw(value.text if isinstance(value, Number) else to_json(value))


_ENCODER = msgspec.json.Encoder(enc_hook=_as_written)
_STRICT = msgspec.json.Decoder(float_hook=Number)
_LENIENT = json.JSONDecoder(parse_float=Number, parse_constant=Number)
