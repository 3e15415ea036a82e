"""Run a stranger's JSON Schema without fetching anything and without hanging.

Patterns run on pydantic's linear-time engine, references stay inside the schema, and every
keyword first looks at a deadline, because a few nested references can multiply into years of work.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from authsrv.guard.manifests.findings import (
    Fault,
    Faults,
    InvalidParams,
    Place,
    brief,
    quote,
    spell,
)

MAX_PARAMS_BYTES = 64 * 1024
MAX_MATCHED_CHARACTERS = 4096
CPU_SECONDS = 1.0
MAX_NESTED_KEYWORDS = 120  # hitting Python's own limit inside a `$ref` panics in Rust

Schema = dict[str, Any]

_UNSUPPORTED = {
    "patternProperties": "Use propertyNames with additionalProperties.",  # would backtrack
    "$dynamicRef": "Use $ref.",
}
_PARENTHESES = re.compile(r"\\.|\[(?:\\.|[^]\\])*]|[()]")  # also matches escapes and classes
# JSON Schema's classes are ASCII; the engine's would let any script's digits into an amount.
_ASCII = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}

_deadline: ContextVar[float] = ContextVar("deadline")
_depth: ContextVar[int] = ContextVar("depth")


def check_params(schema: Schema, params: Any) -> None:
    """Refuse parameters that do not satisfy `schema`, which `schema_faults` has passed."""
    if not isinstance(params, dict):
        raise InvalidParams("params must be an object.")
    try:
        text = json.dumps(params, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        if len(text.encode()) > MAX_PARAMS_BYTES:
            raise InvalidParams(f"params must be at most {MAX_PARAMS_BYTES:,} bytes of JSON.")
        error = best_match(_errors(_bare(schema), params, Registry()))
    except (TimeoutError, RecursionError, ArithmeticError):
        raise InvalidParams("params take too much work to check against the schema.") from None
    except (TypeError, ValueError):
        raise InvalidParams("params must be JSON, with finite numbers and valid text.") from None
    if error:
        place = spell(tuple(error.absolute_path), "params")
        raise InvalidParams(f"{place}: {brief(error.message)}.")


def schema_faults(schema: Schema) -> Faults:
    try:
        errors = _errors(_METASCHEMA, schema, _METASCHEMAS)
    except (TimeoutError, RecursionError, InvalidParams):
        yield Fault((), "schema", "The schema takes too much work to check.", "Simplify it.")
        return
    problems = {tuple(error.absolute_path): brief(error.message) for error in errors}
    for place, problem in problems.items():
        yield Fault(place, "schema", f"{problem}.", "Write valid JSON Schema 2020-12.")
    if errors:
        return
    nodes = dict(_subschemas(_bare(schema), ()))
    yield from _reference_faults(nodes)
    for place, node in nodes.items():
        for keyword in sorted(node.keys() & _UNSUPPORTED):
            fix = _UNSUPPORTED[keyword]
            yield Fault((*place, keyword), "schema", f"{keyword} is not supported here.", fix)
        if "pattern" in node and _matchers(node["pattern"]) is None:
            yield Fault(
                (*place, "pattern"),
                "schema-pattern",
                f"{quote(node['pattern'])} is not a pattern that runs in linear time.",
                "Check its syntax. Use no backreference or huge count; look ahead only after ^.",
            )


def _reference_faults(nodes: dict[Place, Schema]) -> Faults:
    root = DRAFT202012.create_resource(nodes[()])
    resolver = Registry().with_resource("", root).crawl().resolver()
    schemas = {id(node) for node in nodes.values()}
    for place, node in nodes.items():
        if (ref := node.get("$ref")) is None:
            continue
        try:
            target = resolver.lookup(ref).contents if ref.startswith("#") else None
        except (Unresolvable, TypeError, ValueError):
            target = None
        if id(target) not in schemas and not isinstance(target, bool):
            yield Fault(
                (*place, "$ref"),
                "schema-ref",
                f"{quote(ref)} names no schema inside this one, and nothing is fetched.",
                "Copy the schema into $defs and refer to #/$defs/<name>.",
            )


def _subschemas(node: Schema, place: Place) -> Iterator[tuple[Place, Schema]]:
    yield place, node
    children = {id(child) for child in DRAFT202012.subresources_of(node) if isinstance(child, dict)}
    for keyword, value in node.items():
        if id(value) in children:
            yield from _subschemas(value, (*place, keyword))
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if id(item) in children:
                    yield from _subschemas(item, (*place, keyword, key))


def _bare(schema: Any) -> Any:
    """Strip `$schema` and `$id`. With `$schema`, jsonschema would run without our limits."""
    if isinstance(schema, list):
        return [_bare(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _bare(value)
        for key, value in schema.items()
        if not (key in ("$schema", "$id") and isinstance(value, str))
    }


def _errors(schema: Schema, value: Any, registry: Registry[Any]) -> list[ValidationError]:
    _deadline.set(time.thread_time() + CPU_SECONDS)
    _depth.set(0)
    return list(_Validator(schema, registry=registry).iter_errors(value))


def _check_deadline() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError


def _timed(keyword: Callable[..., Any]) -> Callable[..., Iterator[ValidationError]]:
    def run(*args: Any) -> Iterator[ValidationError]:
        _check_deadline()
        if (depth := _depth.get()) > MAX_NESTED_KEYWORDS:
            raise RecursionError
        _depth.set(depth + 1)
        try:
            for error in keyword(*args) or ():
                _check_deadline()
                yield error
        finally:
            _depth.set(_depth.get() - 1)

    return run


@lru_cache(maxsize=512)
def _matchers(pattern: str) -> list[tuple[SchemaValidator, bool]] | None:
    """Return (matcher, must match) pairs. The engine lacks lookahead, so each is split off."""
    pattern = re.sub(r"\\.", lambda escape: _ASCII.get(escape[0], escape[0]), pattern)
    parts, start, depth = [], 1, 0
    for token in _PARENTHESES.finditer(pattern):
        if not (pattern.startswith("^") and pattern.startswith(("(?=", "(?!"), start)):
            break
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            parts.append((f"^(?:{pattern[start + 3 : token.end()]}", pattern[start + 2] == "="))
            start = token.end()
    parts.append((pattern[:1] + pattern[start:], True))
    try:
        for part, _ in parts:
            # Matching grows with the compiled size too, and the engine's cap allows many seconds.
            SchemaValidator(core_schema.str_schema(pattern=f"(?:{part}){{8}}"))
        return [(SchemaValidator(core_schema.str_schema(pattern=p)), must) for p, must in parts]
    except (SchemaError, UnicodeError):
        return None


def _pattern(_: Any, pattern: str, value: Any, __: Schema) -> Iterator[ValidationError]:
    if not isinstance(value, str):
        return
    if len(value) > MAX_MATCHED_CHARACTERS:
        raise InvalidParams(f"Text with a pattern may have {MAX_MATCHED_CHARACTERS:,} characters.")
    matchers = _matchers(pattern)
    assert matchers  # or else the schema had a finding
    for matcher, must_match in matchers:
        _check_deadline()
        if matcher.isinstance_python(value) != must_match:
            yield ValidationError(f"{value!r} does not match {pattern!r}")


def _unique_items(_: Any, wanted: bool, value: Any, __: Schema) -> Iterator[ValidationError]:
    """Check `uniqueItems` in linear time. jsonschema compares every pair of objects."""
    if wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("the items must all differ")


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _is_boolean(_: Any, value: Any) -> bool:
    """Test the type, and also the deadline: `unevaluatedProperties` calls nothing else of ours."""
    _check_deadline()
    return isinstance(value, bool)


_KEYWORDS = {**Draft202012Validator.VALIDATORS, "pattern": _pattern, "uniqueItems": _unique_items}
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {name: _timed(keyword) for name, keyword in _KEYWORDS.items()},
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("boolean", _is_boolean),
)
_METASCHEMA = {"$ref": "https://json-schema.org/draft/2020-12/schema"}
_METASCHEMAS = (
    Registry[Any]()
    .with_resources(
        (uri, DRAFT202012.create_resource(_bare(REGISTRY.contents(uri)) | {"$id": uri}))
        for uri in REGISTRY
        if "/2020-12/" in uri
    )
    .crawl()
)
