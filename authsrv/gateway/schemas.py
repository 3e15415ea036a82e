"""Reading a call's arguments as the upstream will, by the tool's schema.

Servers are more lenient than their schemas. Many parse a value that came as text, so a rule that
saw only the text would take `"false"` for true. And a write is refused here, before its owner is
asked, only if no server would run it.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from authsrv.guard.http.guarded_server import MAX_VALUES
from authsrv.guard.policy.arguments import declared_in
from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.protocol.exact_json import (
    Json,
    as_object,
    count_values,
    encode,
    parse_strictly,
    with_floats,
)
from authsrv.guard.protocol.meaning import NUMBER_AS_TEXT, Shape
from authsrv.guard.protocol.write_fields import MAX_REQUEST_BYTES, too_large

_WORDS = {"true": "boolean", "false": "boolean", "null": "null"}
_BRACKETS = {"{": "object", "[": "array"}

Keyword = Callable[[Any, Any, Any, Json], Iterator[ValidationError]]


# These are left to the upstream. They can take very long, are judged differently in Python, or, as
# the last two, mean something else in OpenAPI's dialect.
_SKIPPED = (
    *("pattern", "patternProperties", "uniqueItems", "multipleOf"),
    *("exclusiveMinimum", "exclusiveMaximum"),
)
# Leniency can turn the answer of one of these around, so their faults do not count.
_UNSURE = {"oneOf", "not", "then", "else", "maxContains", "unevaluatedProperties"}


def decoded(schema: Json, sent: Json) -> Json:
    """Parse each text that stands for an object, a list, a boolean or null, for the server too."""
    texts = {}
    for name, value in sent.items():
        if isinstance(value, str):
            kind = _WORDS.get(value) or _BRACKETS.get(value.lstrip()[:1])
            if kind and _must_be(schema, name, kind):
                texts[name] = value.encode()
    if not texts:
        return sent
    try:
        count_values(b",".join(texts.values()), MAX_VALUES)
        return sent | {name: parse_strictly(text) for name, text in texts.items()}
    except ValueError as error:
        message = f"Send {', '.join(texts)} as JSON, not as text that cannot be read: {error}."
        raise Refusal("INVALID_ARGUMENTS", message) from None


def number_in_text(text: str) -> int | Decimal | None:
    if NUMBER_AS_TEXT.fullmatch(text):
        with suppress(InvalidOperation, ValueError):  # it may be enormous
            return int(text) if text.isdecimal() else Decimal(text)
    return None


def with_numbers(schema: Json, sent: Json) -> Json:
    """Parse each text that stands for a number. This is for functions: the server gets the text."""
    numbers = {}
    for name, value in sent.items():
        if isinstance(value, str) and _must_be(schema, name, "number", "integer"):
            if (number := number_in_text(value)) is not None:
                numbers[name] = number
            elif any(map(str.isdecimal, value)):  # a word, such as "max", may be allowed too
                raise Refusal("INVALID_ARGUMENTS", f"Send {name} as a number.")
    return sent | numbers


def _must_be(schema: Json, name: str, *types: str) -> bool:
    """Return whether an argument may have one of these types, and may not be a text."""
    allowed = Shape(schema, [as_object(declared_in(schema).get(name))]).types
    return "string" not in allowed and not allowed.isdisjoint(types)


def check_arguments(arguments: Json, schema: Json) -> None:
    if len(encode(arguments)) > MAX_REQUEST_BYTES:
        raise Refusal("INVALID_REQUEST", too_large())
    if faults := _faults(with_floats(arguments), with_floats(schema)):
        lines = (f"{'.'.join(map(str, f.path)) or 'arguments'}: {f.message[-200:]}" for f in faults)
        raise Refusal("INVALID_ARGUMENTS", "; ".join(lines))


def _faults(arguments: Json, schema: Json) -> list[ValidationError]:
    with suppress(Exception):  # the schema is the upstream's, and may be faulty in any way
        dialect = validators.validator_for(schema, Draft202012Validator)
        schema.pop("$schema", None)  # or a `$ref` to the root would bring the skipped keywords back
        schema.pop("additionalProperties", None)  # the policy has judged those, and filled some in
        found = _lenient(dialect)(schema, registry=Registry()).iter_errors(arguments)  # no fetching
        return [fault for fault in found if not _UNSURE & set(fault.schema_path)][:5]
    return []


@cache  # making the class takes longer than the rest of a call
def _lenient(dialect: Any) -> Any:
    strict = dialect.VALIDATORS
    keywords: dict[str, Any] = dict.fromkeys(_SKIPPED, lambda *_: ())
    keywords |= {k: _in_any_spelling(strict[k]) for k in ("type", "enum", "const") if k in strict}

    def needed(validator: Any, _names: Any, value: Any, schema: Json) -> Any:
        return strict["required"](validator, sorted(needed_by(schema)), value, schema)

    keywords["required"] = needed
    return validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]


def _in_any_spelling(keyword: Keyword) -> Keyword:
    """Accept null, which may stand for no value, and `"12.50"` for `12.50` or the reverse."""

    def check(validator: Any, wanted: Any, value: Any, schema: Json) -> Iterator[ValidationError]:
        other = json.dumps(value) if isinstance(value, int | float) else value
        if isinstance(value, str) and (number := number_in_text(value)) is not None:
            other = number if isinstance(number, int) else float(number)
        if value is not None and any(keyword(validator, wanted, other, schema)):
            yield from keyword(validator, wanted, value, schema)

    return check


def needed_by(schema: Json) -> set[str]:
    """Return the arguments that are required and have no default."""
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return {n for n in map(str, required) if "default" not in as_object(declared_in(schema).get(n))}
