"""What can be wrong with a manifest, and with a call to one of its actions."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

Place = tuple[str | int, ...]


class Fault(NamedTuple):
    """A broken rule, placed relative to the part of the manifest that was being checked."""

    place: Place
    rule: str
    message: str
    fix: str


Faults = Iterator[Fault]


@dataclass(frozen=True)
class Finding:
    file: str
    path: str
    rule: str
    message: str
    fix: str

    def __str__(self) -> str:
        return _printable(f"{self.file}: {self.path}: {self.message} {self.fix} [{self.rule}]")


class UnknownAction(Exception):
    pass


class InvalidParams(Exception):
    """The text is fit for the caller."""


def within(place: Place, faults: Iterable[Fault]) -> Faults:
    return (fault._replace(place=place + fault.place) for fault in faults)


def spell(place: Place, root: str = "") -> str:
    """Write a place as a path, such as `actions[0].write.exit`, or `$` for the whole file."""
    steps = (
        f".{step}" if isinstance(step, str) and _is_plain(step) else f"[{quote(step)}]"
        for step in place
    )
    return (root + "".join(steps)).removeprefix(".") or "$"


def quote(value: Any) -> str:
    return brief(json.dumps(value, default=str), 100)


def brief(text: str, limit: int = 240) -> str:
    """Shorten a text by cutting its middle, because validators put the reason at the end."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-limit // 2 :]}"
    return _printable(text)


def _is_plain(key: str) -> bool:
    return len(key) <= 100 and key.isascii() and key.removeprefix("$").isidentifier()


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
