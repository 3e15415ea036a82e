"""A call's arguments: whom they may name, which go to the tool, and what an approval covers."""

from collections.abc import Mapping
from typing import Any

from authsrv.guard.callers import Caller
from authsrv.guard.exact_json import Json, Number, as_object, fold
from authsrv.guard.refusals import Refusal
from authsrv.guard.rules import KEY_ARGUMENTS

_KEYS = frozenset(map(fold, KEY_ARGUMENTS))
_KEYS_AND_AGENTS = _KEYS | frozenset(map(fold, ("agentId", "agent_id")))
# With any of these, a schema may take arguments that its `properties` do not name.
_OPENERS = ("patternProperties", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "$ref")


def check_identity(who: Caller, arguments: object) -> None:
    """Refuse arguments that name another key or agent, at any depth."""
    objects = _objects_in(arguments) if who.credential != "none" else []
    # Many objects may have the same few keys, so each key is looked at once.
    naming = {name for name in set().union(*objects) if fold(name) in _KEYS_AND_AGENTS}
    for each in objects if naming else ():
        for name in sorted(naming.intersection(each)):
            own = who.token if fold(name) in _KEYS else who.agent_id
            if each[name] is not None and str(each[name]) not in ("", own):
                raise Refusal(
                    "AGENT_IDENTITY_MISMATCH",
                    f"This connection acts for one agent only, and {name} names another.",
                )


def declared_only(arguments: Json, schema: Json) -> Json:
    """Drop what the tool does not take, such as an id that the client's host adds to each try."""
    return {name: value for name, value in arguments.items() if _takes(schema, name)}


def filled_in(arguments: Json, schema: Json | None, fills: Mapping[str, str], who: Caller) -> Json:
    """Set the hidden arguments from the caller. With no schema, set them all."""
    if not fills:
        return arguments
    hidden = set(map(fold, fills))
    return {name: value for name, value in arguments.items() if fold(name) not in hidden} | {
        name: getattr(who, source)
        for name, source in fills.items()
        if not schema or name in as_object(schema.get("properties"))
    }


def for_approval(value: Any) -> Any:
    """Return arguments as authsrv stores and shows them: with no key, and with every digit."""
    if isinstance(value, dict):
        return {name: for_approval(v) for name, v in value.items() if fold(name) not in _KEYS}
    if isinstance(value, Number):  # authsrv compares numbers as doubles, which hold 15 digits
        short = len(value.text) <= 16 and "e" not in value.text.lower()
        return float(value.text) if short or repr(float(value.text)) == value.text else value.text
    return list(map(for_approval, value)) if isinstance(value, list) else value


def _objects_in(value: object) -> list[Json]:
    values, objects = [value], []
    for each in values:  # it grows as it is read
        if isinstance(each, dict):
            objects.append(each)
            values += each.values()
        elif isinstance(each, list):
            values += each
    return objects


def _takes(schema: Json, name: str) -> bool:
    if not isinstance(declared := schema.get("properties"), dict) or name in declared:
        return True
    others = schema.get("additionalProperties", False)
    return others is not False or any(keyword in schema for keyword in _OPENERS)
