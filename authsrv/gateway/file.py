"""The operator's gateway file. A mistake in it is refused with its key and how to mend it."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from limits.errors import ConfigurationError
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from authsrv.core.errors import RequestError
from authsrv.domain.writes.write_request import check_name
from authsrv.gateway.payees import PATH, check_template
from authsrv.guard.policy.arguments import IDENTITY_ARGUMENTS
from authsrv.guard.policy.call_limits import DEFAULT_LIMIT, IN_MEMORY
from authsrv.guard.policy.calls import CredentialKind
from authsrv.guard.protocol.pinned import read_pinned
from authsrv.guard.protocol.write_fields import MAX_AMOUNT

MAX_MIB = 1
MAX_BYTES = MAX_MIB * 1024 * 1024
FIELD = re.compile(rf"\{{({PATH})\}}")  # in a summary

_HOW_TO_START = "`authsrv gateway init URL` prints a file to start from."
_VALUES = {
    "headers": 'Give a text, { env = "NAME" } or { code = "function" }.',
    "env": 'Give a text in quotes, or { env = "NAME" }.',
    "arguments": "Input should be 'agent_id', 'agent_name', 'user_id', 'identity', 'connection_id'"
    """ or 'client_id', or else { value = … }, { env = "NAME" } or { code = "function" }.""",
}


class Mistake(RequestError):
    """Whoever reads a file adds its path to the message, with `about_field`."""

    def __init__(self, key: tuple[object, ...], advice: str) -> None:
        parts = (toml_key(str(part)) for part in key)
        super().__init__(f"{'.'.join(parts)}: {advice}" if key else advice)


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else quoted(name)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # but for DEL, JSON's escapes are TOML's


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, str_strip_whitespace=True)


class FromEnvironment(_Table):
    env: str


class FromCode(_Table):
    code: str


class Constant(_Table):
    value: JsonValue


class Entry(_Table):
    rule: str
    scope: str | None = None
    accepts: list[CredentialKind] | None = None


class ItemEntry(Entry):
    """The rule of a resource or a prompt."""

    rule: Literal["public", "read", "setup"]


class ToolEntry(Entry):
    rule: Literal["public", "read", "setup", "write", "depends", "actions"]
    summary: str | None = None
    amount: str | int | float | None = None  # the path of an argument, or a constant
    payee: list[Annotated[str, AfterValidator(check_template)]] = Field([], min_length=1)
    quote: str | None = None
    describe: str | None = None
    outcome: str | None = None
    exit: bool = False
    may_ask: bool = False
    actions: list[str] = []
    manifests: list[str] = []

    @property
    def can_write(self) -> bool:
        return self.rule in ("write", "depends", "actions")

    @property
    def is_priced(self) -> bool:
        return bool(self.describe or self.quote) or self.amount is not None

    @field_validator("amount", mode="before")
    @classmethod
    def _is_a_path_or_dollars(cls, amount: Any) -> Any:
        if isinstance(amount, str) and re.search(r"[^\W\d]", amount):
            return amount
        if type(amount) in (int, float) and 0 <= amount <= MAX_AMOUNT:
            return amount
        raise ValueError("name the argument that holds US dollars, or give a number with no quotes")

    @field_validator("payee", mode="before")
    @classmethod
    def _is_one_or_several(cls, payee: Any) -> Any:
        return payee if isinstance(payee, list) else [payee]

    @model_validator(mode="after")
    def _has_only_its_rules_keys(self) -> Self:
        takes = {
            "write": {"summary", "amount", "quote", "exit"},
            "depends": {"actions"},
            "actions": {"manifests", "quote", "actions"},
        }.get(self.rule, set())
        takes |= {"describe", "outcome", "may_ask", "payee"} if self.can_write else set()
        given = self.model_fields_set
        if stray := sorted(given - takes - {"rule", "scope", "accepts"}):
            raise ValueError(f'rule = "{self.rule}" takes no {stray[0]}. Remove one of the two')
        for key, source in ("describe", "a function"), ("quote", "a quote"):
            if key in given and (rival := sorted(given & {"summary", "amount", "quote"} - {key})):
                raise ValueError(
                    f"{source} gives the summary and amount. Remove {key} or {rival[0]}"
                )
        if (self.rule == "depends" or self.actions) and not self.describe:
            raise ValueError('add describe = "FUNCTION", which returns a Read or a Write')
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


class _Account(_Table):
    """What the file sets for all callers, and a listed agent may set for itself."""

    upstream: Annotated[str, AfterValidator(_is_a_url)] | None = None
    headers: dict[str, FromEnvironment | FromCode | str] = {}
    env: dict[str, FromEnvironment | str] = {}
    arguments: dict[str, CallerField | FromEnvironment | FromCode | Constant] = {}


class AgentEntry(_Account):
    owner: str


class GatewayFile(_Account):
    command: list[str] = Field([], min_length=1)
    code: str | None = None
    multi_tenant: bool = False
    agents: dict[str, AgentEntry] = Field({}, min_length=1)
    resource: str | None = None
    name: str | None = None
    timeout: float = Field(55, gt=0, le=86_400)  # the TypeScript SDK's clients give up at 60
    rate_limit: str = DEFAULT_LIMIT
    rate_store: str = IN_MEMORY
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []
    onboarding_tools: bool = False
    revoke_tool: bool = False
    public_tool_list: bool = False
    key_prefix: str | None = None
    check: str | None = None
    verify: str | None = None
    identity_arguments: list[str] = list(IDENTITY_ARGUMENTS)
    shown_arguments: list[str] = []
    tools: dict[str, ToolEntry] = {}
    resources: dict[str, ItemEntry] = {}
    prompts: dict[str, ItemEntry] = {}
    surveyed: dict[str, list[str]] = {}  # each tool's arguments, which only `check` looks at

    @property
    def is_open_to_all(self) -> bool:
        """Whether it leaves unsaid whose money the server holds."""
        return not (self.agents or self.multi_tenant)

    @property
    def serves_strangers(self) -> bool:
        entries = [*self.tools.values(), *self.resources.values(), *self.prompts.values()]
        return self.public_tool_list or any(entry.rule == "public" for entry in entries)


def read_file(path: Path) -> GatewayFile:
    try:
        data = read_pinned(path, MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Mistake((), f"It is over {MAX_MIB} MiB. Check that this is the right file.")
        # PowerShell's `>` writes UTF-16.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if not text.strip():
            raise Mistake((), f"It is empty. {_HOW_TO_START}")
        file = GatewayFile.model_validate(tomllib.loads(text))
    except OSError as error:
        raise Mistake((), f"{error.strerror}. {_HOW_TO_START}") from None
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise Mistake(*_explain(faults[0])) from None
    except ValueError as error:
        pasted = " It holds a no-break space: type a plain one." if b"\xc2\xa0" in data else ""
        raise Mistake((), f"It is not valid TOML in UTF-8: {error}.{pasted}") from None
    _cross_check(file)
    return file


@contextmanager
def blaming(*key: str) -> Iterator[None]:
    """Report what goes wrong in this block as a mistake at this key."""
    try:
        yield
    except (ValueError, RequestError, ConfigurationError) as error:
        raise Mistake(key, str(error)) from None


def _cross_check(file: GatewayFile) -> None:
    for name, tool in file.tools.items():
        if "*" in name:
            raise Mistake(("tools", name), "Tools take no wildcard. Give each its own rule.")
        try:
            for written in (name, *tool.actions) if tool.can_write else ():
                check_name(written)
        except ValueError as error:
            raise Mistake(("tools", name), f"Rename it: {error}.") from None
        if tool.quote is not None and getattr(file.tools.get(tool.quote), "rule", None) != "read":
            advice = f'A quote changes nothing, so give it {tool.quote} = {{ rule = "read" }}.'
            raise Mistake(("tools", name, "quote"), advice)
        if tool.summary is not None and re.search(r"[{}]|^$", FIELD.sub("x", tool.summary)):
            advice = 'Write a line with only arguments\' names in braces, such as "Tip {to}".'
            raise Mistake(("tools", name, "summary"), advice)
    if "" in file.agents:
        raise Mistake(("agents", ""), "Give the agent an id.")
    for table, entries in ("resources", file.resources), ("prompts", file.prompts):
        for name in entries:
            if "*" in name[:-1] and "{" not in name:
                raise Mistake((table, name), "Put * only at the end.")


def _explain(fault: ErrorDetails) -> tuple[tuple[Any, ...], str]:
    key = fault["loc"]
    at = 2 if key[0] == "agents" else 0
    if len(key) > at + 1 and key[at] in _VALUES:
        return key[: at + 2], _VALUES[str(key[at])]
    if key[0] == "command":
        return key[:1], 'Give a list of words, such as ["broker-mcp", "--paper"].'
    if key[2:3] == ("payee",):
        key = key[:3]  # without its place in the list, which a single payee is put in
    misplaced = len(key) > 1 and key[-1] in GatewayFile.model_fields
    where = " A key of the whole file goes above the first [table]." if misplaced else ""
    if fault["type"] == "extra_forbidden":
        tables: dict[object, type[_Table]] = {"tools": ToolEntry, "agents": AgentEntry}
        table = GatewayFile if len(key) == 1 else tables.get(key[0], ItemEntry)
        known = difflib.get_close_matches(str(key[-1]), table.model_fields, 1) or table.model_fields
        return key, "There is no such key." + (where or f" Use {', '.join(known)}.")
    if fault["type"] == "model_type":
        example = 'owner = "you@example.com"' if key[0] == "agents" else 'rule = "read"'
        return key, f"Write it as {{ {example} }}.{where}"
    if fault["type"] == "missing":
        return key, "This key is missing. Add it."
    message = fault["msg"].removeprefix("Value error, ")
    return key, f"{message[0].upper()}{message[1:]}."
