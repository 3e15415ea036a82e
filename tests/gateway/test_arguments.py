"""The gateway changes no call's meaning, and refuses none that its server would run."""

import json

import pytest
from sqlalchemy import select
from starlette.responses import Response

from authsrv.domain.writes.models import WriteRow
from tests.gateway.conftest import answer
from tests.support.actors import words
from tests.support.mcp import result_of, verdict
from tests.support.upstream import tool


def offer_tip(upstream, properties, **more):
    schema = {"type": "object", "properties": {"usd": {}} | properties, **more}
    upstream.offers({"name": "tip", "inputSchema": schema})


def test_arguments_that_the_tool_does_not_declare_are_refused_by_name(gateway, upstream, key):
    offer_tip(upstream, {"type": {}, "limit_price": {}})
    refused = gateway.use(key.token, "tip", usd=5, order_type="limit", limitPrice=1)
    assert refused["code"] == "INVALID_ARGUMENTS"
    assert "not take limitPrice, order_type" in refused["message"]
    assert "takes usd, type, limit_price" in refused["message"]
    assert upstream.calls("tip") == []


def test_a_schema_may_invite_others_but_no_other_case_of_its_own(gateway, upstream, key):
    offer_tip(upstream, {"qty": {}}, additionalProperties=True)
    assert gateway.use(key.token, "tip", usd=1, QTY=9)["code"] == "INVALID_ARGUMENTS"
    gateway.call(key.token, "tip", {"usd": 1, "memo": "a", "toolCallId": "call-1"})
    assert upstream.arguments("tip") == [{"usd": 1, "memo": "a"}]


def test_a_text_is_not_parsed_for_a_pattern_that_its_name_does_not_match(gateway, upstream, key):
    flags = {"^flag_": {"type": "boolean"}}
    offer_tip(upstream, {}, additionalProperties=True, patternProperties=flags)
    gateway.call(key.token, "tip", {"usd": 1, "memo": "true"})
    assert upstream.arguments("tip") == [{"usd": 1, "memo": "true"}]


@pytest.mark.parametrize(
    ("declared", "sent"),
    [
        ({"type": "number"}, "12.50"),
        ({"type": "integer", "enum": [1, 2]}, "2"),
        ({"type": "string"}, 12),
        ({"type": "string"}, '["a"]'),
        ({"type": ["boolean", "string"]}, "true"),
        ({"type": "string", "enum": ["day"]}, None),
        ({"type": "number", "nullable": True}, None),
        ({"anyOf": [{"properties": {"stop": {"type": "number"}}}]}, {"stop": None}),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5),
        ({"required": ["tif"], "properties": {"tif": {"default": "day"}}}, {}),
    ],
)
def test_what_a_lenient_server_would_run_goes_on_unchanged(gateway, upstream, key, declared, sent):
    offer_tip(upstream, {"to": declared})
    assert verdict(gateway.call(key.token, "tip", {"usd": 1, "to": sent})) == "ok"
    assert upstream.arguments("tip") == [{"usd": 1, "to": sent}]


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        ('{"agentId": "another"}', "AGENT_IDENTITY_MISMATCH"),
        (' {"apiKey": "mine"}', "INVALID_ARGUMENTS"),
        ('{"agentId": "", "agentId": "another"}', "INVALID_ARGUMENTS"),
        ('{"limit": 0.10}', "ok"),
    ],
)
def test_an_object_that_is_sent_as_text_is_judged_as_an_object(gateway, upstream, key, sent, code):
    """The Python SDK's servers parse such a text."""
    either = {"anyOf": [{"$ref": "#/$defs/Filter"}, {"type": "null"}]}
    schema = {"properties": {"n": either, "usd": {}}, "$defs": {"Filter": {"type": "object"}}}
    upstream.offers({"name": "tip", "inputSchema": schema})
    assert verdict(gateway.call(key.token, "tip", {"usd": 1, "n": sent})) == code
    assert upstream.arguments("tip") == [{"usd": 1, "n": {"limit": 0.1}}] * (code == "ok")


@pytest.mark.parametrize("own", ["order-1", 7, "注文" * 200])
def test_a_tools_own_idempotency_key_reaches_it_and_serves_authsrv(gateway, upstream, key, own):
    offer_tip(upstream, {"idempotencyKey": {"title": "Own"}}, required=["idempotencyKey"])
    [listed] = result_of(gateway.rpc(key.token, "tools/list"))["tools"]
    assert listed["inputSchema"]["properties"]["idempotencyKey"] == {"title": "Own"}
    sent = {"usd": 1, "idempotencyKey": own}
    calls = [verdict(gateway.call(key.token, "tip", sent)) for _ in range(2)]
    assert (calls, upstream.arguments("tip")) == (["ok", "ALREADY_RAN"], [sent])


def test_a_tools_own_confirmation_token_reaches_it_and_ours_is_renamed(gateway, upstream):
    offer_tip(upstream, {"confirmationToken": {}})
    app, sent = gateway.connect("app", confirm="chat", daily=10), {"confirmationToken": "theirs"}
    assert "authsrvConfirmationToken" in gateway.rpc(app.token, "tools/list").text
    asked = gateway.use(app.token, "tip", usd=1, **sent)
    assert "the authsrvConfirmationToken." in asked["message"]
    ours = {"authsrvConfirmationToken": asked["authsrvConfirmationToken"]}
    assert verdict(gateway.call(app.token, "tip", {"usd": 1} | sent | ours)) == "ok"
    assert upstream.arguments("tip") == [{"usd": 1} | sent]


@pytest.mark.parametrize("marked", [{}, {"authsrv/notRun": "false"}, {"authsrv/notRun": 1}])
def test_only_the_servers_own_true_releases_an_amount(gateway, upstream, key, marked):
    upstream.replies["tip"] = lambda message: answer(
        message, {"content": [], "_meta": message["params"]["_meta"] | marked}
    )
    meta = {"authsrv/notRun": True, "Authsrv/other": 1, "trace": "kept"}
    params = {"name": "tip", "arguments": {"usd": 100}, "_meta": meta}
    calls = [verdict(gateway.rpc(key.token, "tools/call", params)) for _ in range(2)]
    assert calls == ["ok", "POLICY_DAILY_LIMIT"]
    assert upstream.calls("tip")[0].message["params"]["_meta"] == {"trace": "kept"}


def test_only_true_releases_a_write_that_asked_a_forbidden_question(gateway, upstream, key):
    def ask_and_fail(message):
        result = {"content": [], "isError": True, "_meta": {"authsrv/notRun": "false"}}
        said = {"id": 1, "method": "elicitation/create"}, {"id": message["id"], "result": result}
        events = "".join(f"data: {json.dumps(each)}\n\n" for each in said)
        return Response(events, media_type="text/event-stream")

    upstream.replies["tip"] = ask_and_fail
    calls = [verdict(gateway.call(key.token, "tip", {"usd": 100})) for _ in range(2)]
    assert calls == ["INPUT_NOT_ALLOWED", "POLICY_DAILY_LIMIT"]


def test_identity_arguments_replaces_the_names_that_must_be_the_callers(start_gateway, upstream):
    upstream.offers(tool("look", "agentId", "accountId"))
    gateway = start_gateway(tools={"look": {"rule": "read"}}, identity_arguments=["accountId"])
    key = gateway.connect("key")
    sent = {"agentId": 8004, "accountId": key.agent_id}
    assert verdict(gateway.call(key.token, "look", sent)) == "ok"
    assert gateway.use(key.token, "look", accountId="other")["code"] == "AGENT_IDENTITY_MISMATCH"
    assert upstream.arguments("look") == [sent]


def test_a_pinned_argument_cannot_be_chosen(start_gateway, upstream):
    upstream.offers(tool("look", "network"))
    pinned = {"network": {"value": "bsc"}}
    gateway = start_gateway(tools={"look": {"rule": "read"}}, arguments=pinned)
    token = gateway.connect("key").token
    assert "network" not in gateway.rpc(token, "tools/list").text
    sent = {}, {"network": "bsc"}, {"network": "ethereum"}
    calls = [verdict(gateway.call(token, "look", each)) for each in sent]
    assert calls == ["ok", "ok", "INVALID_ARGUMENTS"]
    assert upstream.arguments("look") == [{"network": "bsc"}] * 2


def test_the_page_tells_what_the_gateway_added_from_what_the_app_sent(gateway):
    key = gateway.connect("key")
    page = words(gateway.owner.get(gateway.use(key.token, "tip", usd=1, to="Bo")["approvalUrl"]))
    assert f"Usd 1 To Bo Added by the server's settings Account {key.agent_id}" in page


def test_a_key_under_the_operators_own_name_is_not_stored(start_gateway, upstream):
    offer_tip(upstream, {"agentKey": {}, "legs": {}})
    tools = {"tip": {"rule": "write", "amount": "usd"}}
    gateway = start_gateway(tools=tools, identity_arguments=["agentKey"])
    key = gateway.connect("key", confirm="never", daily=100)
    legs = [{"agentKey": key.token}]
    sent = {"usd": 1, "agentKey": key.token, "legs": legs}
    assert verdict(gateway.call(key.token, "tip", sent)) == "ok"
    assert upstream.arguments("tip") == [sent]
    with gateway.site.node.session() as db:
        stored = db.scalars(select(WriteRow.arguments).filter_by(connection_id=key.connection_id))
        assert list(map(json.loads, stored)) == [{"usd": 1, "legs": [{}]}]


def test_the_summary_and_the_amount_go_by_the_tools_defaults(gateway, upstream):
    offer_tip(upstream, {"to": {"default": "Bob"}, "usd": {"default": 3}})
    asked = gateway.use(gateway.connect("key").token, "tip")
    assert (asked["summary"], asked["amountUsd"]) == ("Tip Bob 3 dollars", "3.00")
