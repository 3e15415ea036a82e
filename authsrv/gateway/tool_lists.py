"""What the upstream has listed about its tools and templates, and how long that is relied on."""

import logging
import math
import random
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from urllib.parse import parse_qsl, unquote
from weakref import WeakKeyDictionary

from authsrv.gateway.file import ToolEntry
from authsrv.gateway.schemas import decoded
from authsrv.gateway.tool_rules import tidy_start
from authsrv.guard.policy.arguments import not_taken
from authsrv.guard.policy.calls import Caller, Link
from authsrv.guard.policy.offerings import list_all
from authsrv.guard.policy.refusals import RpcError, UpstreamFailed
from authsrv.guard.policy.rules import ToolSpec
from authsrv.guard.protocol.exact_json import Json, as_object, encode, parse, with_floats

log = logging.getLogger(__name__)

LIST_SECONDS = 60  # how long a list of tools is relied on
MOST_LISTS = 1024
MOST_BYTES = 32 * 1024 * 1024  # of the schemas in all lists, which a server may vary by caller
_EXPRESSION = re.compile(r"\{([+#./;?&]?)([^{}]*)\}")  # RFC 6570 §2.2


@dataclass
class _ToolList:
    asked_at: float
    schemas: dict[str, bytes]  # by tool, as JSON, which takes far less memory than when parsed
    size: int

    def spec(self, name: str) -> ToolSpec | None:
        return _spec(self.schemas[name]) if name in self.schemas else None


class ToolLists:
    def __init__(self, entries: Mapping[str, ToolEntry], *, shared: bool) -> None:
        """With `shared`, the upstream gets the same credential for every caller."""
        self._entries, self._shared = entries, shared
        self._lists: dict[str, _ToolList] = {}  # by the connection that it was listed for
        self._changed_at = self._unwatched_at = -math.inf
        # An upstream may list different templates to each caller, so each request asks for its own.
        self._templates: WeakKeyDictionary[Link, list[str]] = WeakKeyDictionary()

    async def variables_in(self, uri: str, link: Link) -> list[object]:
        if link not in self._templates:
            listed = await _list(link, "resources/templates/list")
            self._templates[link] = [entry["uriTemplate"] for entry in listed or ()]
        path, _, query = uri.partition("#")[0].partition("?")
        in_query: list[object] = [{name: value} for name, value in parse_qsl(query)]
        return in_query + [_variables(template, path) for template in self._templates[link]]

    async def tool(self, name: str, who: Caller, arguments: Iterable[str], link: Link) -> ToolSpec:
        """Go by the list that this connection was last given, if that is still good."""
        is_write = self._entries[name].can_write
        listed = self._lists.get(who.holder) or (None if is_write else self._borrowed(name))
        spec = listed.spec(name) if listed else None
        # The tool may have changed, or be another for this caller, so no kept list refuses a call.
        in_doubt = bool(not_taken(spec.input_schema, arguments)) if spec else is_write
        if in_doubt or not (listed and self._is_current(listed, is_write)):
            await self._list_tools(who, link, needed=is_write)
            spec = self.known_tool(name, who)
        return spec or ToolSpec()

    def known_tool(self, name: str, who: Caller) -> ToolSpec | None:
        listed = self._lists.get(who.holder) or self._borrowed(name)
        return listed.spec(name) if listed else None

    def expire(self) -> None:
        """Calls that are under way keep their schemas, and the next ones ask again."""
        self._changed_at = time.monotonic()

    def expire_for_writes(self) -> None:
        """The server could now restart unnoticed. If it keeps no connection open, that is usual."""
        self._unwatched_at = time.monotonic()

    def expire_for(self, who: Caller) -> None:
        if own := self._lists.get(who.holder):
            own.asked_at = -math.inf

    def _borrowed(self, name: str) -> _ToolList | None:
        """Return the newest list with this tool, so that many agents do not each need a list."""
        for each in reversed(self._lists.values()) if self._shared else ():
            if name in each.schemas:
                return each
        return None

    def _is_current(self, listed: _ToolList, is_write: bool) -> bool:
        if is_write and listed.asked_at <= self._unwatched_at:
            return False
        # It expires a little early, at random, so that one call renews it and not many at once.
        seconds = LIST_SECONDS * (1 - random.random() / 10)  # noqa: S311
        return listed.asked_at > max(self._changed_at, time.monotonic() - seconds)

    async def _list_tools(self, who: Caller, link: Link, *, needed: bool) -> None:
        asked_at = time.monotonic()
        if (entries := await _list(link, "tools/list", needed=needed)) is None:
            return
        schemas = {
            tool["name"]: encode([tool.get("inputSchema"), tool.get("outputSchema")])
            for tool in entries
            if tool["name"] in self._entries
        }
        self._lists.pop(who.holder, None)  # so that the oldest is always the first
        newest = next(reversed(self._lists.values()), None)
        is_alike = newest is not None and newest.schemas == schemas
        if newest and is_alike:  # most are, and can share memory
            schemas = newest.schemas
        self._lists[who.holder] = _ToolList(asked_at, schemas, sum(map(len, schemas.values())))
        while len(self._lists) > MOST_LISTS or not (is_alike or self._fit_in_memory()):
            del self._lists[next(iter(self._lists))]

    def _fit_in_memory(self) -> bool:
        sizes = {id(each.schemas): each.size for each in self._lists.values()}
        return len(sizes) == 1 or sum(sizes.values()) <= MOST_BYTES


@lru_cache(4096)
def _spec(schemas: bytes) -> ToolSpec:
    taken, given = parse(schemas)
    returned = with_floats(given) if isinstance(given, dict) else None
    return ToolSpec(as_object(taken), returned, decode=partial(decoded, as_object(taken)))


async def _list(link: Link, method: str, *, needed: bool = True) -> list[Json] | None:
    """Return a list or, if it is not `needed`, None after an error."""
    try:
        return await list_all(link, method)
    except RpcError as error:
        if error.status != 200:  # such as a session's end
            raise
        log.error("An upstream answered %s with the error %s.", method, error.error.get("code"))
        if needed:
            raise UpstreamFailed from None
        return None


def _variables(template: str, path: str) -> Json:
    """Match segment by segment. A regular expression made from a template could take very long."""
    wanted = _EXPRESSION.sub(
        lambda e: {"/": f"/{{{e[2]}}}", "?": "", "&": "", "#": ""}.get(e[1], e[0]), template
    )
    found: Json = {}
    for pattern, segment in zip(wanted.partition("?")[0].split("/"), path.split("/"), strict=False):
        match _EXPRESSION.split(pattern):
            case [literal] if tidy_start(literal) != tidy_start(segment):
                return {}
            case [before, _, name, after]:
                found[name.rstrip("*")] = unquote(segment).removeprefix(before).removesuffix(after)
    return found
