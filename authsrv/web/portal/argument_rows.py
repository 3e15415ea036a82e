"""A write's arguments, laid out for the person who approves them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

_MAX_ROWS = 30
_WORD_BREAK = re.compile(r"[_\-]+|(?<=[a-z0-9])(?=[A-Z])")


@dataclass(frozen=True)
class Arguments:
    rows: list[tuple[str, str]]  # each a label and a value
    exact: str  # JSON in ASCII, in which no character is invisible or looks like another
    cut: bool  # there are more values than rows
    unusual: bool  # some character is not plain ASCII


def lay_out(stored: str) -> Arguments:
    arguments = json.loads(stored)
    rows = list(islice(_rows(arguments, ()), _MAX_ROWS + 1)) if arguments else []
    unusual = not json.dumps(arguments, ensure_ascii=False).isascii()
    exact = json.dumps(arguments, indent=2)
    return Arguments(rows[:_MAX_ROWS], exact, cut=len(rows) > _MAX_ROWS, unusual=unusual)


def _rows(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if value and isinstance(value, dict):
        for name, item in value.items():
            yield from _rows(item, (*path, _label(name)))
    elif value and isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _rows(item, (*path[:-1], f"{path[-1]} {number}"))
    else:
        yield " / ".join(path), _in_words(value)


def _label(name: str) -> str:
    """Turn `limit_price` or `limitPrice` into "Limit price"."""
    words = " ".join(filter(None, _WORD_BREAK.split(name))) or json.dumps(name)
    return _visible(words.capitalize() if words.isascii() else words)


def _in_words(value: object) -> str:
    match value:
        case bool():
            return "Yes" if value else "No"
        case int() | float():
            return json.dumps(value)
        case str() if value.strip():
            return _visible(value)
    return "(none)" if value is None else "(empty)"


def _visible(text: str) -> str:
    """Spell out the characters that show as nothing, or that reorder the text around them."""
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
