"""What a tool, resource or prompt asks of its caller."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from typing import Any, Literal, Protocol, TypeVar

from authsrv.guard.policy.calls import Caller, CredentialKind, Link
from authsrv.guard.policy.refusals import NoCredential, Refusal
from authsrv.guard.protocol.exact_json import Json

T = TypeVar("T")
Kind = Literal["public", "setup", "read", "write", "depends"]
Callback = Callable[..., T | Awaitable[T]]

# A write is confirmed with a connection's owner, and only these credentials have a connection.
CAN_WRITE: tuple[CredentialKind, ...] = ("app", "key")
CAN_READ: tuple[CredentialKind, ...] = ("app", "key", "custom")
ANYONE: tuple[CredentialKind, ...] = ("none", "app", "key", "bootstrap", "custom")

_WORDS: dict[CredentialKind, str] = {
    "none": "no credential",
    "app": "a signed-in app",
    "key": "an agent key",
    "bootstrap": "a bootstrap token",
    "custom": "this service's own sign-in",
}


@dataclass(frozen=True)
class Read:
    """A call that spends nothing."""

    scope: str | None = None  # None: the rule's


@dataclass(frozen=True)
class Write:
    """A call that the owner must agree to, in the server's words and at the server's price."""

    summary: str
    amount_usd: Decimal | int | str | None  # None is unknown, and needs approval on the site
    _: KW_ONLY
    payee: str | Sequence[str] = ()  # who gets the money. None is refused, as a missing payee
    action: str | None = None  # the name that limits use, where one tool runs many actions
    exit: bool = False  # it closes a position, so the agent's limits cannot shut it out
    scope: str | None = None  # None: the rule's, or else the first that writes


@dataclass(frozen=True)
class Outcome:
    """How a write ended, as the operator's function reads that from its result."""

    state: Literal["succeeded", "failed", "not_run"]  # only `not_run` releases the whole amount
    note: str | None = None  # for the owner
    amount_usd: Decimal | int | str | None = None  # what really moved, once nothing more can

    def __post_init__(self) -> None:
        if self.state not in ("succeeded", "failed", "not_run"):
            raise ValueError("An outcome is succeeded, failed or not_run.")
        if self.state == "not_run" and Decimal(self.amount_usd or 0):
            raise ValueError("A write that has not run has no amount.")


class AssumedSuccess(Outcome):
    """The server answered without an error, and no function read the answer."""


@dataclass(frozen=True)
class Call:
    """What the operator's checks are shown. The arguments are validated, as the tool gets them."""

    caller: Caller
    tool: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class ScopeOrder:
    """The resource's scopes in order. Each implies those before it."""

    read: tuple[str, ...]
    write: tuple[str, ...]

    @property
    def all(self) -> tuple[str, ...]:
        return self.read + self.write

    def for_read(self, scope: str | None) -> str:
        if scope in self.write:
            raise ValueError(f"{scope} writes, so its calls are confirmed: declare a write.")
        return _one_of(self.read, scope, "read_scopes")

    def for_write(self, scope: str | None) -> str:
        return _one_of(self.write, scope, "write_scopes")


def _one_of(scopes: tuple[str, ...], scope: str | None, setting: str) -> str:
    if scope is None and scopes:
        return scopes[0]
    if scope is None or scope not in scopes:
        raise ValueError(f"{setting} has no {scope or 'scope'}. It has: {', '.join(scopes)}.")
    return scope


Decide = Callable[[Call, Json], Awaitable[Read | Write]]  # gets the input schema that apps see


@dataclass(frozen=True)
class Rule:
    kind: Kind
    accepts: tuple[CredentialKind, ...]
    scope: str | None  # the lowest scope that any call needs
    decide: Decide | None = None  # for a tool that can write
    actions: tuple[str, ...] = ()
    may_ask: bool = False  # a write may ask the client for input, which no approval covers
    outcome: Callback[Outcome] | None = None  # reads a write's result
    result_is_proof: bool = True  # False if the tool may answer a rejection without an error

    def __post_init__(self) -> None:
        if not self.accepts or not set(self.accepts) <= _WORDS.keys():
            raise ValueError(f"accepts is a list of some of these: {', '.join(_WORDS)}.")
        if "none" in self.accepts and self.kind != "public":
            raise ValueError("Only a public rule accepts callers with no credential.")
        if self.kind == "write" and not set(self.accepts) <= set(CAN_WRITE):
            raise ValueError("Only apps and keys can write: no other credential can be confirmed.")

    def admit(self, who: Caller) -> None:
        check_credential(who, self.accepts)
        # A bootstrap token has no scope but `setup`, so it is enough that the rule accepts it.
        if self.scope and who.credential != "bootstrap":
            who.require(self.scope)


def make_rule(
    kind: Kind,
    scopes: ScopeOrder,
    scope: str | None = None,
    accepts: Sequence[CredentialKind] | None = None,
    **more: Any,
) -> Rule:
    """Make a rule, with its kind's defaults for what the operator left out."""
    defaults = {"public": ANYONE, "setup": ("bootstrap",), "write": CAN_WRITE}
    accepted: Any = defaults.get(kind, CAN_READ) if accepts is None else tuple(accepts)
    if kind == "write":
        scope = scopes.for_write(scope)
    elif kind == "setup" and accepted == ("bootstrap",):
        scope = "setup"
    elif kind != "public":
        scope = scopes.for_read(scope)
    elif scope:
        raise ValueError("A public rule takes no scope.")
    return Rule(kind, accepted, scope, **more)


def write_names(tools: Mapping[str, Rule | None]) -> list[str]:
    """Return the tools and actions that write, among which owners choose."""
    writing = ((tool, rule) for tool, rule in tools.items() if rule and rule.decide)
    return sorted({name for tool, rule in writing for name in rule.actions or [tool]})


@dataclass(frozen=True)
class ToolSpec:
    """What a host knows about one tool."""

    input_schema: Json = field(default_factory=dict)
    output_schema: Json | None = None
    asks_for_input: bool = False
    decode: Callable[[Json], Json] = dict  # reads arguments that a client sent as JSON text
    validate: Callable[[Json], Json] | None = None  # gives the arguments as the tool gets them
    run: Callable[[Call], Awaitable[Json]] | None = None  # for a tool that the guard runs itself


class Rulebook(Protocol):
    """How a host finds the rule of whatever a request names."""

    def tools(self) -> Mapping[str, Rule | None]: ...

    def tool_rule(self, name: str) -> Rule | None: ...

    def prompt_rule(self, name: str) -> Rule | None: ...

    def resource_rule(self, uri: str) -> Rule | None:
        """Return the rule of a URI or URI template, as the server lists it."""

    def rules_for_reading(self, uri: str) -> list[Rule | None]:
        """Return the rules of all that might serve a URI, so that no spelling avoids one."""


class Schemas(Protocol):
    """How a host finds which arguments the server's tools and templates take."""

    async def variables_in(self, uri: str, link: Link) -> list[object]:
        """Return what each of the server's templates would take from a URI as its arguments."""

    async def tool(self, name: str, who: Caller, arguments: Iterable[str], link: Link) -> ToolSpec:
        """Describe a tool that has a rule, for one call. This may ask the server."""

    def known_tool(self, name: str, who: Caller) -> ToolSpec | None:
        """Describe a tool, if that can be done without asking the server."""


def check_credential(who: Caller, accepts: tuple[CredentialKind, ...]) -> None:
    if who.credential in accepts:
        return
    if who.credential == "none":
        raise NoCredential
    wanted = " or ".join(_WORDS[kind] for kind in accepts)
    raise Refusal("CREDENTIAL_NOT_ACCEPTED", f"This needs {wanted}, not {_WORDS[who.credential]}.")
