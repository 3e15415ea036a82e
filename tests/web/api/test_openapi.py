"""The OpenAPI document, held against the routes and against real replies."""

import json
import re

from jsonschema import Draft202012Validator

from tests.support.chain import Key
from tests.support.keys import (
    complete,
    enable_onboarding,
    keys_api,
    onboard,
    start_by_wallet,
    step,
)
from tests.support.marks import sqlite_only


def operations(document):
    return {
        (method.upper(), path): operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


@sqlite_only
def test_it_describes_every_route_with_sound_schemas(site):
    document = site.http.get("/api/v1/openapi.json").json()
    routes = {
        (method, re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule.removeprefix("/api/v1")))
        for rule in site.flask.url_map.iter_rules()
        if rule.rule.startswith("/api/v1")
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }
    assert set(operations(document)) == routes - {("GET", "/openapi.json")}
    for (_, path), operation in operations(document).items():
        in_path = [one["name"] for one in operation["parameters"] if one["in"] == "path"]
        assert in_path == re.findall(r"{(\w+)}", path)
        assert operation["summary"]
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) == set(schemas)
    assert "status" in schemas["Run"]["required"]


@sqlite_only
def test_real_requests_and_replies_of_every_operation_match_it(site):
    document, replies = site.http.get("/api/v1/openapi.json").json(), []
    site.http.event_hooks["response"].append(replies.append)

    resource = site.resource
    resource.declare_writes()
    enable_onboarding(site, "--scope", "mcp:trade", "--confirm", "chat", "--daily-limit", "15")
    complete(site, start_by_wallet(site, Key())[0])
    step(site, "email/start", email="nobody")
    made = onboard(site)
    key, token = made["agent_api_key"], made["bootstrap_token"]
    keys_api(site, token, "DELETE", "/" + keys_api(site, token, expires_in=60).json()["id"])
    keys_api(site, token, "GET")
    keys_api(site, key, "GET")
    asked = resource.write(key).json()
    confirmed = {"confirmation_token": asked["confirmation_token"]}
    ran = resource.write(key, **confirmed).json()
    resource.api(f"/writes/{ran['write_id']}/outcome", outcome="succeeded", detail="Filled")
    others = [resource.write(key, **confirmed), resource.write(key), resource.write(key, None)]
    assert [one.json()["status"] for one in others] == ["repeat", "refused", "confirm"]
    resource.api("/writes/undispatched", attempt_id="never-sent-with-a-write")
    site.http.get(f"/api/v1/writes/{ran['write_id']}", auth=resource.auth)
    resource.api("/writes/running", token=key)
    resource.api("/writes/cancelled", token=key, call_id="1")
    resource.api("/writes/refused", token=key, tool="pay", code="CLOSED", message="Not today.")
    resource.api(f"/agents/{made['agent_id']}/recheck")
    resource.api("/connections/revoke", token=key)

    def check(described, body):
        schema = described["content"]["application/json"]["schema"]
        Draft202012Validator({**schema, "components": document["components"]}).validate(
            json.loads(body)
        )

    succeeded = set()
    for reply in replies:
        ((name, operation),) = [
            ((method, path), operation)
            for (method, path), operation in operations(document).items()
            if method == reply.request.method
            and re.fullmatch("/api/v1" + re.sub(r"{\w+}", "[^/]+", path), reply.url.path)
        ]
        described = operation["responses"][
            str(reply.status_code) if reply.is_success else "default"
        ]
        if reply.content or "content" in described:
            check(described, reply.content)
        if reply.is_success:
            succeeded.add(name)
            if "requestBody" in operation:
                check(operation["requestBody"], reply.request.content)
    # The admin API's replies are checked by its own driver, in every test that uses it.
    assert succeeded == {one for one in operations(document) if not one[1].startswith("/admin/")}
