"""Long lists, a page at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from flask import request

SIZE = 25

Item = TypeVar("Item")


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: Sequence[Item]
    number: int
    has_more: bool


def paged(fetch: Callable[[int, int], Sequence[Item]]) -> Page[Item]:
    """Return the page that the request asks for. `fetch` takes an offset and a limit."""
    number = min(max(request.args.get("page", 1, int), 1), 100_000)
    items = fetch((number - 1) * SIZE, SIZE + 1)
    return Page(items[:SIZE], number, len(items) > SIZE)
