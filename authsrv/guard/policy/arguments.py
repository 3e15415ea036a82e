"""A call's arguments: whom they may name, which go to the tool, and what an approval covers."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from authsrv.guard.policy.calls import Caller
from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.protocol.exact_json import Json, as_object, fold, objects_in

KEY_ARGUMENTS = ("agentApiKey", "agent_api_key")  # the guard's own, which no tool is given
ID_ARGUMENTS = ("agentId", "agent_id")
IDENTITY_ARGUMENTS = (*ID_ARGUMENTS, *KEY_ARGUMENTS)
IDEMPOTENCY_ARGUMENT = "idempotencyKey"
TOKEN_ARGUMENTS = ("confirmationToken", "authsrvConfirmationToken")

_CALL_ID = "toolCallId"  # one chat host adds this to every call, with a new value for each try
# With any of these, a schema may take arguments that its `properties` do not name.
_OPENERS = ("patternProperties", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "$ref")


@dataclass(frozen=True)
class ArgumentRules:
    """What holds for the arguments of all a server's tools. Only the gateway hides any."""

    identity: Collection[str] = IDENTITY_ARGUMENTS  # these must name the caller's own agent or key
    hidden: Collection[str] = ()  # the host supplies these, so apps neither see nor send them
    fills: Mapping[str, Callable[[Caller], object]] = field(default_factory=dict)  # of the hidden
    # Picks the names of secrets, which are refused at any depth.
    secrets_among: Callable[[Collection[str]], set[str]] | None = None

    def check_identity(self, who: Caller, arguments: object) -> set[str]:
        """Refuse arguments that name another key or agent, at any depth. Return all their keys."""
        objects = objects_in(arguments)
        names: set[str] = set().union(*objects)
        joined = fold("".join(names))  # there may be thousands, so they are first searched at once
        if who.credential == "none" or not any(map(joined.count, self._identity)):
            return names
        naming = {name for name in names if fold(name) in self._identity}
        for each in objects:
            for name in sorted(naming.intersection(each)):
                own = who.token if fold(name) in self.keys else who.agent_id
                if each[name] is not None and str(each[name]) not in ("", own):
                    raise Refusal(
                        "AGENT_IDENTITY_MISMATCH",
                        f"This connection acts for one agent only, and {name} names another.",
                    )
        return names

    def for_tool(self, sent: Json, schema: Json, who: Caller, *, can_write: bool) -> Json:
        """Return the arguments that the tool gets, or refuse the call.

        To run a call without one of its arguments could change its meaning, as a limit order with
        no limit is a market order. So only those that were never meant for the tool are taken out.
        """
        names, given = self.check_identity(who, sent), dict(sent)
        for name in self.ours.intersection(sent):
            for_writes = (token_argument(schema), IDEMPOTENCY_ARGUMENT) if can_write else ()
            is_the_guards = name in (_CALL_ID, *for_writes) and name not in declared_in(schema)
            if is_the_guards or self._repeats_the_host(name, sent[name], schema, who):
                del given[name]
        if len(given) < len(sent):
            names = set().union(*objects_in(given))
        if self.secrets_among and (secrets := self.secrets_among(names)):
            raise _invalid("This server takes no secret such as", secrets, "Leave it out.")
        hidden = [name for name in given if fold(name) in self._hidden] if self.hidden else []
        if unknown := {*hidden, *not_taken(schema, given)}:
            offered = ", ".join(declared_in(self.offered(schema))) or "no arguments"
            raise _invalid("This tool does not take", unknown, f"It takes {offered}.")
        return self.filled_in(given, schema, who)

    def filled_in(self, arguments: Json, schema: Json, who: Caller) -> Json:
        if not self.hidden:
            return arguments
        given = {name: v for name, v in arguments.items() if name not in self.hidden}
        return given | fitting({name: fill(who) for name, fill in self.fills.items()}, schema)

    def secrets_in(self, schemas: object) -> set[str]:
        """Return the secret names that these schemas declare or require."""
        if not self.secrets_among:
            return set()
        objects = objects_in(schemas)
        required = (each["required"] for each in objects if type(each.get("required")) is list)
        return self.secrets_among(set(map(str, chain(*required))).union(*objects))

    def offered(self, schema: Json, secrets: set[str] | None = None) -> Json:
        """Return a copy of a tool's input schema, without what apps may not send.

        For many tools, it is quicker to find all their `secrets` at once.
        """
        secrets = self.secrets_in(schema) if secrets is None else secrets
        offered = dict(_without(secrets, schema) if secrets else schema)
        if self.hidden and "properties" in schema:
            declared = declared_in(offered).items()
            offered["properties"] = {name: v for name, v in declared if name not in self.hidden}
        if self.hidden and isinstance(schema.get("required"), list):
            offered["required"] = [name for name in offered["required"] if name not in self.hidden]
        return offered

    def _repeats_the_host(self, name: str, value: object, schema: Json, who: Caller) -> bool:
        """Whether an argument only says what the host knows. `check_identity` has seen it."""
        if name in self.fills:
            return value == self.fills[name](who)
        return name in self.identity and (name in KEY_ARGUMENTS or not takes(schema, name))

    @cached_property
    def ours(self) -> frozenset[str]:
        """The arguments that a call may have although its tool does not declare them."""
        guards = _CALL_ID, *TOKEN_ARGUMENTS, IDEMPOTENCY_ARGUMENT
        return frozenset([*guards, *self.fills, *self.identity])

    @cached_property
    def keys(self) -> frozenset[str]:
        """The arguments that hold the caller's key, folded. Its value is never stored or shown."""
        named = map(fold, (*KEY_ARGUMENTS, *self.identity))
        return frozenset(name for name in named if name.endswith("key"))

    @cached_property
    def _identity(self) -> frozenset[str]:
        return frozenset(map(fold, self.identity))

    @cached_property
    def _hidden(self) -> frozenset[str]:
        return frozenset(map(fold, self.hidden))


def declared_in(schema: Json) -> Json:
    return as_object(schema.get("properties"))


def takes(schema: Json, name: str) -> bool:
    return not not_taken(schema, [name])


def not_taken(schema: Json, names: Iterable[str]) -> list[str]:
    """Return the arguments that a tool neither declares nor invites."""
    if not isinstance(declared := schema.get("properties"), dict):
        return []
    if not (others := [name for name in names if name not in declared]):
        return []
    if schema.get("additionalProperties", False) is False and schema.keys().isdisjoint(_OPENERS):
        return others
    alike = set(map(fold, declared))  # a server that ignores case would read another as these
    return [name for name in others if fold(name) in alike]


def fitting(values: Json, schema: Json) -> Json:
    """Return those of the host's values that a tool declares. With no schema, return them all."""
    return {name: v for name, v in values.items() if not schema or name in declared_in(schema)}


def token_argument(schema: Json) -> str:
    """Return the name under which a write takes our confirmation token. The tool's own wins."""
    usual, other = TOKEN_ARGUMENTS
    return other if usual in declared_in(schema) else usual


def for_approval(value: Any, keys: frozenset[str]) -> Any:
    """Return arguments as authsrv stores and shows them: without the caller's key."""
    if isinstance(value, dict):
        return {name: for_approval(v, keys) for name, v in value.items() if fold(name) not in keys}
    return [for_approval(each, keys) for each in value] if isinstance(value, list) else value


def as_approved(approved: Any, sent: Any, keys: frozenset[str]) -> Any:
    """Return the stored arguments, with the key put back wherever this call has it."""
    if isinstance(approved, dict) and isinstance(sent, dict):
        put_back = {name: v for name, v in sent.items() if fold(name) in keys}
        return {n: as_approved(v, sent.get(n), keys) for n, v in approved.items()} | put_back
    if isinstance(approved, list) and isinstance(sent, list):
        return [as_approved(a, s, keys) for a, s in zip(approved, sent, strict=False)]
    return approved


def _without(secrets: set[str], part: Any, keyword: str = "") -> Any:
    """Remove the secret arguments from a part of a schema, with their defaults and examples."""
    if isinstance(part, dict):
        are_types = keyword in ("$defs", "definitions")  # other parts may refer to these by name
        kept = (name for name in part if are_types or name not in secrets)
        return {name: _without(secrets, part[name], name) for name in kept}
    if not isinstance(part, list):
        return part
    if keyword == "required":
        return [name for name in part if str(name) not in secrets]
    return [_without(secrets, each) for each in part]


def _invalid(lead: str, names: Collection[str], advice: str) -> Refusal:
    named = ", ".join(name[:80] for name in sorted(names)[:20])
    return Refusal("INVALID_ARGUMENTS", f"{lead} {named}, so nothing ran. {advice}")
