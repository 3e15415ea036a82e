"""Refuses a write that the upstream would refuse for its arguments, before the owner is asked."""

from contextlib import suppress
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from authsrv.guard.exact_json import Json, encode, with_floats
from authsrv.guard.refusals import Refusal

_MAX_BYTES = 64 * 1024  # authsrv stores no more of a write

# These are left to the upstream. They can take very long, or are judged differently in Python.
_SKIPPED = ("pattern", "patternProperties", "uniqueItems", "multipleOf")
# Skipping a keyword can turn the answer of one of these around, so their faults do not count.
_UNSURE = {"oneOf", "not", "then", "else", "maxContains", "unevaluatedProperties"}


def check_arguments(arguments: Json, schema: Json) -> None:
    if len(encode(arguments)) > _MAX_BYTES:
        raise Refusal("INVALID_REQUEST", "A write's arguments may take 64 KiB.")
    if faults := _faults(with_floats(arguments), with_floats(schema)):
        lines = (f"{'.'.join(map(str, f.path)) or 'arguments'}: {f.message[-200:]}" for f in faults)
        raise Refusal("INVALID_ARGUMENTS", "; ".join(lines))


def _faults(arguments: Json, schema: Json) -> list[ValidationError]:
    with suppress(Exception):  # the schema is the upstream's, and may be faulty in any way
        dialect = validators.validator_for(schema, Draft202012Validator)
        schema.pop("$schema", None)  # or a `$ref` to the root would bring the skipped keywords back
        found = _lenient(dialect)(schema, registry=Registry()).iter_errors(arguments)  # no fetching
        return [fault for fault in found if not _UNSURE & set(fault.schema_path)][:5]
    return []


@cache  # making the class takes longer than the rest of a call
def _lenient(dialect: Any) -> Any:
    return validators.extend(dialect, dict.fromkeys(_SKIPPED, lambda *_: ()))  # type: ignore[no-untyped-call]
