"""The operator's Python prices a write and reads its outcome, for a server in any language."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from unittest.mock import ANY

import pytest
from starlette.responses import Response

from authsrv import demo
from authsrv.core.errors import RequestError
from authsrv.domain.resources.models import Resource
from tests.gateway.conftest import answer, text
from tests.support.mcp import result_of, verdict
from tests.support.site import eventually
from tests.support.upstream import tool

CODE = """
    import sys
    from decimal import Decimal

    from authsrv.guard import Caller, Outcome, Read, Refusal, Write, caller, read
    from tests.gateway.test_functions import BLOCKED, RELEASE

    async def order(symbol, qty, side):
        price = (await read("price", symbol=symbol, qty=qty))["price"]
        return Write(f"{side} {qty} {symbol} for {caller().agent_name}", qty * price)

    def order_outcome(result):
        if error := result.get("error"):
            return Outcome("not_run" if error == "unknown symbol" else "failed", note=error)
        return Outcome("succeeded", f"Order {result['id']}", result.get("filled_usd"))

    async def trade(action):
        if action == "block":
            BLOCKED.set()
            RELEASE.wait(30)
        if action == "exit":
            sys.exit(1)
        if action == "sneak":
            await read("order", symbol="ETH", qty=1)
        return Read() if action == "quote" else Write("Swap", 5, action="swap")

    def renamed(size=0):
        return Write("Free", size)

    def no_otc(call):
        if call.arguments.get("symbol") == "OTC":
            raise Refusal("VENUE_NOT_AVAILABLE", f"Not {call.arguments['qty']!r}.")
"""
BLOCKED, RELEASE = threading.Event(), threading.Event()
TOOLS = {
    "price": {"rule": "read"},
    "order": {"rule": "write", "describe": "order", "outcome": "order_outcome"},
    "trade": {"rule": "depends", "describe": "trade", "actions": ["swap"]},
    "close": {"rule": "write", "describe": "renamed"},
    "cancel": {"rule": "write", "amount": 0},
    "subscribe": {"rule": "write", "amount": 9.99},
}
ORDER = {"symbol": "ETH", "qty": 2}


@pytest.fixture
def start(start_gateway, upstream):
    order = tool("order", "symbol", "qty", "account")
    order["inputSchema"]["properties"]["side"] = {"default": "Buy"}
    others = tool("trade", "action"), tool("close", "qty"), tool("cancel"), tool("subscribe")
    upstream.offers(tool("price", "symbol", "qty", "account"), order, *others)
    upstream.replies["price"] = text('{"price": 20.00}')
    upstream.replies["order"] = text({"id": 7})
    usual = {"tools": TOOLS, "check": "no_otc", "arguments": {"account": "agent_id"}}
    return lambda **settings: start_gateway(CODE, **usual | settings)


@pytest.fixture
def broker(start):
    broker = start()
    broker.key = broker.connect("key", confirm="never", daily=100)
    return broker


def test_a_function_prices_a_write_from_a_live_price_with_every_digit(broker, upstream):
    exact = '"structuredContent": {"price": 100000000.000000000001}'
    upstream.replies["price"] = lambda message: Response(
        f'{{"id": "{message["id"]}", "result": {{{exact}}}}}', media_type="application/json"
    )
    app = broker.connect("app")
    asked = broker.use(app.token, "order", symbol="ETH", qty=0.1)
    assert (asked["summary"], asked["amountUsd"]) == ("Buy 0.1 ETH for Atlas", "10000000.000001")
    assert upstream.arguments("price") == [{"symbol": "ETH", "qty": 0.1, "account": app.agent_id}]
    assert upstream.calls("price")[0].headers["authsrv-agent-id"] == app.agent_id


def test_the_daily_limit_holds_at_the_live_price(broker, upstream):
    calls = [verdict(broker.call(broker.key.token, "order", ORDER)) for _ in range(3)]
    assert (calls, len(upstream.calls("order"))) == (["ok", "ok", "POLICY_DAILY_LIMIT"], 2)


@pytest.mark.parametrize(
    ("result", "recorded"),
    [
        (text({"id": 7}), ("succeeded", 40, "Order 7")),
        (text({"id": 7, "filled_usd": 12.5}), ("succeeded", Decimal("12.5"), "Order 7")),
        (text({"id": 7, "filled_usd": "41"}), ("succeeded", 41, "Order 7")),
        (text({"error": "unknown symbol"}), ("not_run", 0, "unknown symbol")),
        (text({"error": "unknown symbol"}, isError=True), ("not_run", 0, "unknown symbol")),
        (text({"error": "timed\nout"}), ("failed", 40, "timed out")),
        (text({"id": 7, "filled_usd": 0}, isError=True), ("failed", 40, ANY)),
        (text("Oops", isError=True), ("failed", 40, "Oops")),
        (text("Not JSON, so the function crashes"), ("unknown", 40, None)),
        (text({"id": 7, "filled_usd": -1}), ("unknown", 40, None)),
    ],
)
def test_the_ledger_follows_the_outcome_and_the_app_gets_the_result(
    broker, upstream, result, recorded
):
    upstream.replies["order"] = result
    assert result_of(broker.call(broker.key.token, "order", ORDER)) == result
    eventually(lambda: broker.writes(broker.key) == [recorded])


@pytest.mark.parametrize("reply", [text("No such symbol", isError=True), text({"cost": 1})])
def test_a_write_that_cannot_be_priced_does_not_run(broker, upstream, reply):
    upstream.replies["price"] = reply
    expected = "QUOTE_FAILED" if reply.get("isError") else "CHECK_FAILED"
    assert verdict(broker.call(broker.key.token, "order", ORDER)) == expected
    assert upstream.calls("order") == []


def test_a_function_whose_argument_was_renamed_prices_nothing(broker, upstream):
    assert verdict(broker.call(broker.key.token, "close", {"qty": 500})) == "CHECK_FAILED"
    assert upstream.calls("close") == []


def test_a_constant_amount_lets_a_key_cancel_at_its_limit(broker):
    key = broker.connect("key", confirm="never", daily="9.99")
    calls = [verdict(broker.call(key.token, name)) for name in ("subscribe", "subscribe", "cancel")]
    assert calls == ["ok", "POLICY_DAILY_LIMIT", "ok"]


def test_a_rule_may_depend_on_the_arguments_and_a_check_may_refuse(broker):
    reader = broker.connect("key", "mcp:read").token
    assert verdict(broker.call(reader, "trade", {"action": "quote"})) == "ok"
    assert verdict(broker.call(reader, "trade", {"action": "swap"})) == 403
    assert "swap" in broker.declared()
    refused = broker.use(reader, "price", symbol="OTC", qty=0.5)
    assert refused == {"code": "VENUE_NOT_AVAILABLE", "message": "Not Decimal('0.5')."}


def test_a_function_can_neither_write_nor_stop_the_worker(broker, upstream):
    for action in "sneak", "exit":
        assert verdict(broker.call(broker.key.token, "trade", {"action": action})) == "CHECK_FAILED"
    assert upstream.calls("order") == []
    assert verdict(broker.call(broker.key.token, "cancel")) == "ok"


def test_a_coroutine_that_blocks_holds_up_no_other_call_and_is_given_up(start, upstream):
    broker = start(timeout=2)
    token = broker.connect("key", confirm="never", daily=100).token
    with ThreadPoolExecutor() as threads:
        blocked = threads.submit(broker.call, token, "trade", {"action": "block"})
        assert BLOCKED.wait(20)
        assert verdict(broker.call(token, "trade", {"action": "quote"})) == "ok"
        assert verdict(blocked.result()) == "CHECK_FAILED"
    RELEASE.set()
    assert upstream.arguments("trade") == [{"action": "quote"}]


def test_an_outcomes_failed_read_does_not_release_a_write_that_ran(start_gateway, upstream):
    code = """
        from authsrv.guard import Outcome, read

        async def filled(result):
            return Outcome("succeeded", amount_usd=await read("look"))
    """
    tip = {"rule": "write", "amount": "usd", "outcome": "filled"}
    gateway = start_gateway(code, tools={"look": {"rule": "read"}, "tip": tip})
    key = gateway.connect("key", confirm="never", daily=100)
    for reply in lambda m: answer(m, text("3")), lambda m: Response(status_code=401):
        upstream.replies["look"] = reply
        assert verdict(gateway.call(key.token, "tip", {"usd": 10})) == "ok"
    eventually(lambda: gateway.writes(key) == [("succeeded", 3, None), ("unknown", 10, None)])


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("x = 1\nimport missing_module", {}, "code: .*line 2: ModuleNotFoundError"),
        ("def f(:", {}, "code: .*SyntaxError.*line 1"),
        ("import os", {"check": "os.system"}, "check: .* has no function named os.system"),
        ("x = 1", {"verify": "eval"}, "verify: .* has no function named eval"),
        ("def f(a, b): ...", {"check": "f"}, "check: f must take exactly 1 argument"),
    ],
)
def test_a_fault_in_the_code_stops_start_up(start_gateway, code, settings, message):
    with pytest.raises(RequestError, match=message):
        start_gateway(code, **settings)


def test_a_value_that_is_sent_as_text_cannot_mislead_a_function(start_gateway, upstream):
    code = """
        from authsrv.guard import Read, Write

        def send(chain, dry_run, options):
            if dry_run or (options or {}).get("simulate"):
                return Read()
            return Write("Send", 500 if chain == 1 else 0)
    """
    flag = {"type": "boolean"}
    options = {"type": "object", "properties": {"simulate": flag}}
    taken = {"chain": {"type": "integer"}, "dry_run": flag, "options": options}
    upstream.offers({"name": "send", "inputSchema": {"properties": taken}})
    gateway = start_gateway(code, tools={"send": {"rule": "depends", "describe": "send"}})
    token = gateway.connect("key", confirm="never", daily=100).token
    sent = (
        {"chain": "1"},
        {"chain": 1, "dry_run": "false"},
        {"chain": 1, "options": {"simulate": "false"}},
        {"chain": "1", "dry_run": "true"},
    )
    calls = [verdict(gateway.call(token, "send", each)) for each in sent]
    assert calls == ["POLICY_DAILY_LIMIT", "POLICY_DAILY_LIMIT", "INVALID_ARGUMENTS", "ok"]
    assert upstream.arguments("send") == [{"chain": "1", "dry_run": True}]


@pytest.mark.parametrize(
    ("qty", "schema"),
    [
        *((qty, {"type": "number"}) for qty in ("500_0e-6", "1_0", "١", "nan")),
        ("500_0e-6", {"oneOf": [{"type": "number"}, {"type": "null"}]}),
    ],
)
def test_a_number_that_the_upstream_might_read_otherwise_is_never_priced(
    start, upstream, qty, schema
):
    order = tool("order", "symbol", "side")
    order["inputSchema"]["properties"]["qty"] = schema
    upstream.offers(tool("price", "symbol", "qty"), order)
    broker = start()
    key = broker.connect("key", confirm="never", daily=100)
    assert verdict(broker.call(key.token, "order", ORDER | {"qty": qty})) == "INVALID_ARGUMENTS"
    assert verdict(broker.call(key.token, "order", ORDER | {"qty": "0.5"})) == "ok"
    assert len(upstream.calls("order")) == 1


def test_a_word_that_the_schema_allows_for_a_number_reaches_the_function(start, upstream):
    trade = tool("trade")
    trade["inputSchema"]["properties"] = {
        "action": {"anyOf": [{"type": "number"}, {"const": "quote"}]},
        "limit": {"type": "number", "default": ""},
    }
    upstream.offers(trade)
    broker = start()
    assert verdict(broker.call(broker.connect("key").token, "trade", {"action": "quote"})) == "ok"


def test_the_actions_of_a_tool_that_has_no_price_are_named_as_unpriced(start_gateway):
    manifest = Path(demo.__file__).parent / "manifests/vault.json"
    gateway = start_gateway(tools={"act": {"rule": "actions", "manifests": [str(manifest)]}})
    with gateway.site.node.session() as db:
        resource = db.get(Resource, gateway.config.client_id)
    assert resource.unpriced_tools == resource.write_tools != []


def test_a_server_that_declares_its_own_writes_has_none_unpriced(start_gateway):
    gateway = start_gateway(tools={"close": {"rule": "write"}})
    auth = gateway.config.client_id, gateway.config.client_secret
    gateway.http.put("/api/v1/writes/declaration", json={"tools": ["close"]}, auth=auth)
    with gateway.site.node.session() as db:
        assert not db.get(Resource, gateway.config.client_id).unpriced_tools
