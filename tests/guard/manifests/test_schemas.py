import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from authsrv.guard.manifests import InvalidParams, schemas

SCHEMA = "actions/0/inputSchema"
X = f"{SCHEMA}/properties/x"
ITSELF = {"$ref": "#/properties/x"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.fixture
def validate(load, tides):
    """Check a value for the parameter `x`, whose schema is given."""

    def validate(schema, value, edits=None):
        action = load(tides, {X: schema} | (edits or {})).action("get_tide")
        action.validate({"port": "Brest", "x": value})

    return validate


@pytest.mark.parametrize(
    ("schema", "rule", "path"),
    [
        ({"type": "text"}, "schema", "type"),
        ({"patternProperties": {"a": {}}}, "schema", "patternProperties"),
        ({"$dynamicRef": "#x"}, "schema", "$dynamicRef"),
        ({"pattern": "("}, "schema-pattern", "pattern"),
        ({"pattern": "^(?!a"}, "schema-pattern", "pattern"),
        ({"pattern": "a(?!b)"}, "schema-pattern", "pattern"),
        ({"pattern": r"(a)\1"}, "schema-pattern", "pattern"),
        ({"items": {"pattern": "(a?){60000}b"}}, "schema-pattern", "items.pattern"),
        ({"$ref": "#/$defs/missing"}, "schema-ref", "$ref"),
        ({"$ref": "#/required/x"}, "schema-ref", "$ref"),
        ({"$ref": "#/properties/x/const", "const": {"pattern": "("}}, "schema-ref", "$ref"),
    ],
)
def test_a_schema_that_cannot_run_safely_is_a_finding(findings, tides, schema, rule, path):
    assert findings(tides, {X: schema}) == [(rule, f"actions[0].inputSchema.properties.x.{path}")]


def test_a_reference_is_never_fetched(findings, tides):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            found = findings(tides, {f"{SCHEMA}/$ref": f"http://127.0.0.1:{server.server_port}/s"})
        finally:
            server.shutdown()
    assert found == [("schema-ref", "actions[0].inputSchema.$ref")]
    assert asked == []


def test_keywords_are_ordinary_names_for_parameters_and_inside_constants(validate):
    schema = {"properties": {"$ref": {"const": {"pattern": "("}}, "pattern": {"type": "integer"}}}
    validate(schema, {"$ref": {"pattern": "("}, "pattern": 1})
    with pytest.raises(InvalidParams, match=r"params\.x\.pattern"):
        validate(schema, {"pattern": "1"})


def test_a_recursive_schema_works_until_the_value_is_too_deep(validate):
    tree = {"type": "array", "items": {"$ref": "#/properties/x"}}
    validate(tree, [[], [[]]])
    with pytest.raises(InvalidParams, match="too much work"):
        validate(tree, json.loads("[" * 600 + "]" * 600))


@pytest.mark.parametrize("schema", [{"not": ITSELF}, {"unevaluatedProperties": False, **ITSELF}])
def test_a_reference_to_itself_refuses_the_call_however_deep_the_stack_is(load, tides, schema):
    action = load(tides, {X: schema}).action("get_tide")

    def under(frames):
        return under(frames - 1) if frames else action.validate({"port": "Brest", "x": {}})

    for frames in range(16):
        with pytest.raises(InvalidParams, match="too much work"):
            under(frames)


def test_references_that_multiply_under_unevaluated_properties_end(validate):
    steps = {
        f"d{n}": {"dependentSchemas": {name: {"$ref": f"#/$defs/d{n + 1}"} for name in "ab"}}
        for n in range(40)
    }
    schema = {"unevaluatedProperties": False, "$ref": "#/$defs/d0"}
    with pytest.raises(InvalidParams, match="too much work"):
        validate(schema, {"a": 1, "b": 1}, {f"{SCHEMA}/$defs": steps | {"d40": {}}})


def test_a_pattern_may_begin_with_lookaheads(validate):
    schema = {"$id": "Amount", "$schema": DRAFT_7, "pattern": r"^(?!(0|[.)])+$)(?=.*\.)[\d.]+$"}
    validate(schema, "0.5")
    for text in ("0.0", "5", "0.5x"):
        with pytest.raises(InvalidParams, match="does not match"):
            validate(schema, text)


def test_a_backtracking_pattern_ends_even_when_reached_through_the_root(validate):
    edits = {f"{SCHEMA}/$schema": DRAFT_7, f"{SCHEMA}/properties/port/pattern": r"^(\w+)+$"}
    with pytest.raises(InvalidParams, match="does not match"):
        validate({"$ref": "#"}, {"port": "a" * 200 + "!"}, edits)


@pytest.mark.parametrize("text", ["12\n", "١٢"])
def test_patterns_mean_what_json_schema_says(validate, text):
    validate({"pattern": r"^[\d.]+$"}, "1.2")
    with pytest.raises(InvalidParams, match="does not match"):
        validate({"pattern": r"^[\d.]+$"}, text)


def test_references_that_multiply_are_cut_off(load, tides, monkeypatch):
    levels = {f"l{n}": {"allOf": [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(40)}
    edits = {f"{SCHEMA}/$defs": levels | {"l40": {}}, X: {"$ref": "#/$defs/l0"}}
    action = load(tides, edits).action("get_tide")
    monkeypatch.setattr(schemas, "CPU_SECONDS", 0.02)
    with pytest.raises(InvalidParams, match="too much work"):
        action.validate({"port": "Brest", "x": 1})


def test_the_schema_itself_is_checked_by_the_bounded_validator(load, tides, monkeypatch):
    [repeated] = load(tides, {X: {"required": ["a", "a"]}}).findings
    assert "must all differ" in repeated.message  # ours: the library's compares every pair
    monkeypatch.setattr(schemas, "CPU_SECONDS", -1)
    assert "too much work" in load(tides).findings[0].message


def test_unique_items_handles_thousands_of_objects(validate):
    validate({"uniqueItems": True}, [True, 1, *({"n": n} for n in range(5000))])
    with pytest.raises(InvalidParams, match="must all differ"):
        validate({"uniqueItems": True}, [{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}])


@pytest.mark.parametrize(
    ("schema", "value", "reason"),
    [
        ({}, "x" * 70_000, "at most 65,536 bytes"),
        ({"pattern": "x"}, "x" * 5000, "4,096 characters"),
        ({"maximum": 1}, float("nan"), "finite"),
        ({}, "\ud800", "valid text"),
    ],
    ids=["large", "long", "nan", "surrogate"],
)
def test_values_past_a_limit_are_refused_with_the_reason(validate, schema, value, reason):
    with pytest.raises(InvalidParams, match=reason):
        validate(schema, value)
