"""The operator's gateway file. A mistake in it is refused with its key and how to mend it."""

import difflib
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from dotenv import dotenv_values
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from authsrv.core.errors import RequestError
from authsrv.guard.callers import CredentialKind
from authsrv.guard.rules import IDEMPOTENCY_ARGUMENT, TOKEN_ARGUMENT

MAX_BYTES = 1024 * 1024
FIELD = re.compile(r"\{([\w.-]+)\}")  # in a summary: the name of an argument, or a dotted path

_HOW_TO_START = "`authsrv gateway init URL` prints a file to start from."
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_OWN_HEADERS = re.compile(
    r"(authsrv-|mcp-|content-).*|accept(-encoding)?|connection|last-event-id|transfer-encoding",
    re.IGNORECASE,
)


class Mistake(RequestError):
    def __init__(self, file: Path, key: tuple[object, ...], advice: str) -> None:
        parts = (str(p) if re.fullmatch(r"[\w-]+", str(p)) else json.dumps(p) for p in key)
        super().__init__(": ".join(filter(None, [str(file), ".".join(parts), advice])))


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, str_strip_whitespace=True)


class FromEnvironment(_Table):
    env: str


class ItemEntry(_Table):
    """The rule of a resource or a prompt."""

    rule: Literal["public", "read", "setup"]
    scope: str | None = None
    accepts: list[CredentialKind] | None = None


class ToolEntry(_Table):
    rule: Literal["public", "read", "setup", "write", "actions"]
    scope: str | None = None
    accepts: list[CredentialKind] | None = None
    summary: str | None = None
    amount: str | None = Field(None, min_length=1)
    quote: str | None = None
    exit: bool = False
    may_ask: bool = False
    manifests: list[str] = []

    @model_validator(mode="after")
    def _has_only_its_rules_keys(self) -> Self:
        takes = {
            "write": {"summary", "amount", "quote", "exit", "may_ask"},
            "actions": {"manifests", "quote", "may_ask"},
        }.get(self.rule, set())
        if stray := sorted(self.model_fields_set - takes - {"rule", "scope", "accepts"}):
            raise ValueError(f'rule = "{self.rule}" takes no {stray[0]}. Remove one of the two')
        if self.quote and (self.amount or self.summary):
            raise ValueError("a quote gives the summary and the amount. Remove those, or the quote")
        if self.rule == "actions" and not self.manifests:
            raise ValueError('add manifests = ["FILE"]')
        return self


def _is_a_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give the server's whole URL, such as http://127.0.0.1:3001/mcp")
    if not parts.netloc.isascii():
        raise ValueError("write the host in its xn-- form")
    if "@" in parts.netloc:
        raise ValueError("put the credentials under [headers], and not in the URL")
    return url


CallerField = Literal["agent_id", "agent_name", "user_id", "identity", "connection_id", "client_id"]


class GatewayFile(_Table):
    upstream: Annotated[str, AfterValidator(_is_a_url)]
    resource: str | None = None
    name: str | None = None
    timeout: float = Field(55, gt=0, le=86_400)  # the TypeScript SDK's clients give up at 60
    rate_limit: str = "60/minute"
    rate_store: str = "memory://"
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []
    onboarding_tools: bool = False
    revoke_tool: bool = False
    headers: dict[str, FromEnvironment | str] = {}
    arguments: dict[str, CallerField] = {}
    tools: dict[str, ToolEntry] = {}
    resources: dict[str, ItemEntry] = {}
    prompts: dict[str, ItemEntry] = {}


def read_file(path: Path) -> GatewayFile:
    try:
        with path.open("rb") as opened:
            data = opened.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Mistake(path, (), "It is over 1 MiB. Check that this is the right file.")
        # PowerShell's `>` writes UTF-16.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if not text.strip():
            raise Mistake(path, (), f"It is empty. {_HOW_TO_START}")
        file = GatewayFile.model_validate(tomllib.loads(text))
    except OSError as error:
        raise Mistake(path, (), f"{error.strerror}. {_HOW_TO_START}") from None
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise Mistake(path, *_explain(faults[0])) from None
    except ValueError as error:
        pasted = " It holds a no-break space: type a plain one." if b"\xc2\xa0" in data else ""
        raise Mistake(path, (), f"It is not valid TOML in UTF-8: {error}.{pasted}") from None
    for key, advice in _cross_check(file):
        raise Mistake(path, key, advice)
    return file


def upstream_headers(path: Path, file: GatewayFile) -> dict[str, str]:
    """Return `[headers]`, with values from the environment or `.env` where the file says so."""
    headers = {}
    for name, given in file.headers.items():
        if not _HEADER_NAME.fullmatch(name) or _OWN_HEADERS.fullmatch(name):
            raise Mistake(path, ("headers", name), "This header cannot be set. Use another name.")
        if isinstance(given, FromEnvironment):
            saved = dotenv_values(".env", interpolate=False, encoding="utf-8-sig")
            if not (value := (os.environ.get(given.env) or saved.get(given.env) or "").strip()):
                raise Mistake(
                    path, ("headers", name), f"Set {given.env} in the environment or .env."
                )
        else:
            value = given
        if not (value.isascii() and value.isprintable()):
            raise Mistake(path, ("headers", name), "The value must be one line of ASCII.")
        headers[name] = value
    return headers


def _cross_check(file: GatewayFile) -> list[tuple[tuple[str, ...], str]]:
    faults: list[tuple[tuple[str, ...], str]] = []
    for name, tool in file.tools.items():
        if "*" in name:
            faults.append((("tools", name), "Tools take no wildcard. Give each its own rule."))
        if tool.rule in ("write", "actions") and not re.fullmatch(r"[!-~]{1,128}", name):
            faults.append((("tools", name), "A write's name must be ASCII, with no space."))
        if tool.quote is not None and getattr(file.tools.get(tool.quote), "rule", None) != "read":
            advice = f'A quote changes nothing, so give it {tool.quote} = {{ rule = "read" }}.'
            faults.append((("tools", name, "quote"), advice))
        if tool.summary is not None and re.search(r"[{}]|^$", FIELD.sub("x", tool.summary)):
            advice = 'Write a line with only arguments\' names in braces, such as "Tip {to}".'
            faults.append((("tools", name, "summary"), advice))
    for table, entries in ("resources", file.resources), ("prompts", file.prompts):
        faults += [
            ((table, k), "Put * only at the end.")
            for k in entries
            if "*" in k[:-1] and "{" not in k
        ]
    guards = {TOKEN_ARGUMENT, IDEMPOTENCY_ARGUMENT} & file.arguments.keys()
    return faults + [
        (("arguments", name), "This is the gateway's own. Remove it.") for name in guards
    ]


def _explain(fault: ErrorDetails) -> tuple[tuple[Any, ...], str]:
    key = fault["loc"]
    if key[:1] == ("headers",) and len(key) > 1:
        return key[:2], 'Give a text, or { env = "NAME" }.'
    if fault["type"] == "extra_forbidden":
        table = GatewayFile if len(key) == 1 else ToolEntry if key[0] == "tools" else ItemEntry
        known = difflib.get_close_matches(str(key[-1]), table.model_fields, 1) or table.model_fields
        return key, f"There is no such key. Use {', '.join(known)}."
    if fault["type"] == "model_type":
        where = (
            " A key of the whole file goes above the first [table]."
            if key[-1] in GatewayFile.model_fields
            else ""
        )
        return key, 'Write it as { rule = "read" }.' + where
    if fault["type"] == "missing":
        return key, "This key is missing. Add it."
    message = fault["msg"].removeprefix("Value error, ")
    return key, f"{message[0].upper()}{message[1:]}."
