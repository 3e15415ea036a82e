"""Writes a gateway file to start from. All that it takes from the upstream is untrusted text."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from authsrv.core import ASSETS
from authsrv.core.errors import RequestError
from authsrv.core.text import counted, one_line
from authsrv.domain.writes.write_request import check_name
from authsrv.gateway.accounts import SHARED
from authsrv.gateway.backend import backends_of
from authsrv.gateway.file import MAX_BYTES, MAX_MIB, GatewayFile, quoted, toml_key
from authsrv.gateway.masking import Mask
from authsrv.gateway.survey import (
    TOOLS,
    Redirected,
    arguments_of,
    hint_of,
    read_lists,
    secret_arguments,
)
from authsrv.guard.policy.arguments import ID_ARGUMENTS
from authsrv.guard.policy.offerings import LISTS
from authsrv.guard.protocol.exact_json import Json, as_object
from authsrv.guard.protocol.write_fields import shorten

_WIDTH = 100
_START_SECONDS = 180  # npx or uvx may first download the server

_READ_VERBS = frozenset(
    {"describe", "estimate", "fetch", "find", "get", "has", "is", "list", "lookup", "preview"}
    | {"read", "retrieve", "search", "show", "view"}
)
# With one of these, such a tool may also do something, or hand out what could spend.
_DOUBTFUL = re.compile(
    r"\b(and|or|then|sale|loan|faucet|airdrop|keys?|secrets?|seed|mnemonic|password|credentials?"
    r"|signed|(access|auth|api) token)\b"
)

_Kind = Literal["write", "likely read", "read"]


class _Tool(NamedTuple):
    name: str
    kind: _Kind
    description: str
    arguments: list[str]


class Starter:
    """Surveys the server that `file` names. It holds the credentials of `owner`, if given."""

    def __init__(self, file: GatewayFile, owner: str | None, *, accept_reads: bool) -> None:
        self.file, self.owner, self.accept_reads = file, owner, accept_reads
        try:
            lists = self._survey()
        except Redirected as redirect:
            self.file = file.model_copy(update={"upstream": redirect.url})
            lists = self._survey()
        listed = lists[TOOLS]
        self.tools = list(_sort_into_kinds(listed))
        self.left_out = sorted({each["name"] for each in listed} - {t.name for t in self.tools})
        self.secrets = sorted({name for name, _ in secret_arguments(listed)})
        taken = {name for tool in listed for name in arguments_of(tool)}
        self.identities = [name for name in ID_ARGUMENTS if name in taken]
        # The page of an MCP App is a resource that need not be listed.
        has_pages = any("ui" in as_object(tool.get("_meta")) for tool in listed)
        self.resources = lists["resources/list"] or lists["resources/templates/list"] or has_pages
        self.prompts = lists["prompts/list"]

    def text(self) -> str:
        """Return the file as TOML, with a rule for all that the server lists."""
        templates = Environment(  # noqa: S701 (its own filters escape for TOML)
            loader=FileSystemLoader(ASSETS / "templates"),
            undefined=StrictUndefined,
            trim_blocks=True,
        )
        templates.filters.update(key=toml_key, quoted=quoted, comment=_comment)
        templates.filters.update(agent_id=_agent_id, words=_words, ascii=json.dumps)
        templates.tests["printable"] = str.isprintable
        text = templates.get_template("gateway.toml.jinja").render(vars(self))
        if len(text.encode()) > MAX_BYTES:
            raise RequestError(f"The upstream's tools do not fit in a file of {MAX_MIB} MiB.")
        return text

    def notes(self) -> Iterator[str]:
        """Yield what the operator should know or do before serving the file."""
        if likely := sum(tool.kind == "likely read" for tool in self.tools):
            advice = (
                "They are reads, which run unasked, so check that group."
                if self.accept_reads
                else "They are writes until you accept them: edit it, or add --accept-reads."
            )
            yield f"The file groups {counted(likely, 'tool')} named like reads. {advice}"
        if self.secrets:
            names = one_line(", ".join(self.secrets))[:500]
            yield f"Hid these secrets from apps: {names}. [arguments] says how to fill or show one."
        if self.file.command and self.file.multi_tenant and not self.identities:
            yield "Under [arguments], name the one that tells the server which agent is calling."

    def _survey(self) -> dict[str, list[Json]]:
        # A command's file must say whose money it is. No tool is called, so any answer will do.
        answer = {"multi_tenant": True, "arguments": {"agent_id": "agent_id"}}
        file = self.file.model_copy(update=answer | {"timeout": _START_SECONDS})
        backends, _ = backends_of(Path(), file)
        return read_lists(backends[SHARED], LISTS)


def _sort_into_kinds(listed: list[Json]) -> Iterator[_Tool]:
    """Yield the tools that can have a rule. One that is listed twice gets the stricter kind."""
    # The server may have read a key from somewhere that we do not know.
    mask = Mask(str(schema.get("default", "")) for _, schema in secret_arguments(listed))
    by_name = defaultdict(list)
    for tool in listed:
        if _can_have_a_rule(tool["name"]):
            by_name[tool["name"]].append(tool)
    # Some servers begin every name with their own, as in `broker_get_account`.
    first_words = {word for name in by_name for word in _words(name)[:1]}
    has_prefix = len(by_name) > 1 and len(first_words) == 1 and not first_words & _READ_VERBS
    for name, entries in by_name.items():
        kind = _kind_of(entries, _words(name)[1:] if has_prefix else _words(name))
        described = entries[0].get("description")
        description = mask.text(described) if isinstance(described, str) else ""
        yield _Tool(name, kind, description, arguments_of(entries[0]))


def _kind_of(entries: list[Json], words: list[str]) -> _Kind:
    read_only = [hint_of(tool, "readOnlyHint") for tool in entries]
    if all(hint is True for hint in read_only):
        return "read"
    if False in read_only or any(hint_of(tool, "destructiveHint") for tool in entries):
        return "write"
    if not words or words[0] not in _READ_VERBS or _DOUBTFUL.search(" ".join(words)):
        return "write"
    # `list_orders` reads, but `list_nft` puts one up for sale.
    sells = words[0] == "list" and not any(word.endswith("s") for word in words)
    return "write" if sells else "likely read"


def _can_have_a_rule(name: str) -> bool:
    try:
        return "*" not in check_name(name)
    except ValueError:
        return False


def _agent_id(owner: str) -> str:
    name = re.sub(r"^\w+:", "", owner).partition("@")[0]
    return "-".join([*re.findall(r"[a-z0-9]+", name.lower()[:20]), "agent"])


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", name)]


def _comment(text: str) -> str:
    return shorten(f"# {one_line(text[:1000])}", _WIDTH)
