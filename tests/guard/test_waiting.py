"""A call waits for the owner's answer. The gateway is on another node than the owner's page."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import anyio
import pytest
from mcp.server.mcpserver import Context, MCPServer
from mcp_types import ElicitResult

from authsrv.core.errors import Unavailable
from authsrv.domain import resource_calls
from authsrv.domain.writes.models import WriteRow
from authsrv.guard import Write
from tests.guard.hosts import HOSTS, as_upstream
from tests.support.mcp import LEGACY, MODERN, Wire, listen, result_of, sdk_client, serving, verdict
from tests.support.outbox import Device, push_service
from tests.support.site import eventually
from tests.support.waiting import waiting_calls

ASK = "CONFIRMATION_REQUIRED"
ORDER = {"symbol": "ETH"}
USUAL = {"Prefer": ""}  # as apps call; the tests' drivers ask not to wait


class Market:
    def __init__(self):
        self.mcp, self.price, self.runs = MCPServer("Market", log_level=None), 10, 0
        self.before_quoting = lambda: None

        @self.mcp.tool()
        def quote(symbol: str) -> dict[str, str | int]:
            self.before_quoting()
            return {"summary": f"Buy {symbol}", "amount_usd": self.price}

        @self.mcp.tool()
        async def buy(symbol: str, ctx: Context) -> dict[str, Any]:
            self.runs += 1
            await ctx.report_progress(0, 1, "Buying")
            return {"filled": True}

        self.declare = lambda _, guard: guard.write(lambda symbol: Write(*quote(symbol).values()))(
            buy
        )


@pytest.fixture(scope="module", params=HOSTS)
def _served(request, authority):
    market, tools = Market(), {"quote": {"rule": "read"}}
    if request.param == "gateway":
        tools["buy"] = {"rule": "write", "quote": "quote"}
    rules = {"rate_limit": "1000/minute", "tools": tools}
    with authority.host(request.param, market.mcp, rules, extend=market.declare) as server:
        server.market = market
        yield server


@pytest.fixture
def server(_served):
    vars(_served.market).update(price=10, runs=0, before_quoting=lambda: None)
    with waiting_calls() as _served.waiting:
        yield _served


@contextmanager
def waiting(server, holder, count=1, **options):
    """Yield a request's link, and the futures of `count` calls that are waiting for it."""
    url = server.use(holder.token, "buy", **ORDER)["approvalUrl"]
    options = {"headers": USUAL} | options
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(server.call, holder.token, "buy", ORDER, **options) for _ in range(count)
        ]
        eventually(lambda: len(server.waiting) == count)
        yield url, *calls


@contextmanager
def streaming(server, holder):
    """Start a call that asks for progress, and yield the messages of its stream."""
    params = {"name": "buy", "arguments": ORDER, "_meta": {"progressToken": "p"}}
    body = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params}
    headers = {"X-API-KEY": holder.token, "Accept": "application/json, text/event-stream", **USUAL}
    with (
        Wire(server.origin).http as http,
        http.stream("POST", "/mcp", json=body, headers=headers) as s,
    ):
        yield (json.loads(line[5:]) for line in s.iter_lines() if line.startswith("data: {"))


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_one_of_the_waiting_calls_runs_on_approval(server, version):
    with waiting(server, server.connect("app"), 3, version=version) as (url, *calls):
        server.approve(url)
    assert sorted(verdict(call.result()) for call in calls) == ["ALREADY_RAN"] * 2 + ["ok"]
    assert server.market.runs == 1


def test_a_first_call_returns_the_link_and_says_to_call_again_at_once(server):
    asked = result_of(server.call(server.connect("app").token, "buy", ORDER, headers=USUAL))
    assert "at once" in asked["content"][0]["text"]
    assert server.waiting.ever == 0


def test_a_first_call_waits_if_the_owner_is_notified(server, tmp_path):
    app = server.connect("app")
    browser = server.site.sign_in(server.owner.email)
    with push_service(tmp_path) as service, ThreadPoolExecutor() as pool:
        Device(service).subscribe(browser)
        try:
            call = pool.submit(server.call, app.token, "buy", ORDER, headers=USUAL)
            [write_id] = eventually(lambda: server.waiting)
            server.approve(f"/approvals/{write_id}")
            assert verdict(call.result()) == "ok"
            # The same call may be a retry after a lost reply, and must hear of the first at once.
            again = result_of(server.call(app.token, "buy", ORDER, headers=USUAL))
            assert "An identical call" in again["content"][0]["text"]
            assert server.waiting.ever == 1
        finally:
            browser.post("/logout")


@pytest.mark.parametrize(("status", "told"), [(201, True), (403, False), (410, False)])
def test_a_first_call_returns_the_link_if_no_notification_got_through(
    server, tmp_path, status, told
):
    app, browser = server.connect("app"), server.site.sign_in(server.owner.email)
    with push_service(tmp_path) as service, ThreadPoolExecutor() as pool:
        Device(service).subscribe(browser)
        service.status = status
        server.site.clock.advance(minutes=1)  # so that earlier tests' requests make no flood
        try:
            call = pool.submit(server.call, app.token, "buy", ORDER, headers=USUAL)
            [write_id] = eventually(lambda: server.waiting)
            if told:
                eventually(lambda: service.received and not is_unannounced(server, write_id))
            server.site.clock.advance(seconds=3)
            if not told:
                assert write_id in call.result(10).text
                eventually(lambda: not server.waiting)
                call = pool.submit(server.call, app.token, "buy", ORDER, headers=USUAL)
            eventually(lambda: "app is waiting" in server.owner.get(f"/approvals/{write_id}").text)
            server.approve(f"/approvals/{write_id}")
            assert verdict(call.result()) == "ok"
        finally:
            browser.post("/logout")


def is_unannounced(server, write_id):
    with server.site.node.session() as db:
        return db.get(WriteRow, write_id).notify_by is not None


def test_a_rejection_or_a_revoke_ends_the_wait(server):
    with waiting(server, server.connect("app")) as (url, rejected):
        server.owner.post(url, decision="deny")
    with waiting(server, app := server.connect("app")) as (_, revoked):
        quotes = []
        server.market.before_quoting = lambda: quotes.append("as a revoked agent")
        server.revoke(app)
    assert [verdict(rejected.result()), verdict(revoked.result())] == ["CONFIRMATION_REJECTED", 401]
    assert (server.market.runs, quotes) == (0, [])


@pytest.mark.parametrize(
    ("price", "code"), [(11, ASK), (101, "POLICY_DAILY_LIMIT"), (10**10, None)]
)
def test_the_write_is_priced_and_checked_again_after_the_wait(server, price, code):
    with waiting(server, server.connect("app", daily=100)) as (url, call):
        server.market.price = price
        server.approve(url)
    codes = [code] if code else ["INVALID_AMOUNT", "QUOTE_FAILED"]  # the host's own refusal
    assert (verdict(call.result()) in codes, server.market.runs) == (True, 0)
    heading = "A newer request replaced this" if code == ASK else "Refused"
    eventually(lambda: f"<h1>{heading}</h1>" in server.owner.get(url).text, 5)


@pytest.mark.parametrize(("credential", "route"), [("key", "/mcp"), ("app", "/tool")])
def test_keys_and_plain_calls_wait_only_when_they_ask_to(server, credential, route):
    holder = server.connect(credential)
    for _ in range(2):
        reply = server.call(holder.token, "buy", ORDER, route=route, headers=USUAL)
    assert (verdict(reply), "at once" in reply.text, server.waiting.ever) == (ASK, False, 0)
    with waiting(server, holder, route=route, headers={"Prefer": "wait=30"}) as (url, call):
        server.approve(url)
    assert verdict(call.result()) == "ok"


def test_a_wait_that_runs_out_gives_the_same_request_again(server):
    app = server.connect("app")
    with waiting(server, app, headers={"Prefer": "wait=1"}) as (url, call):
        assert verdict(call.result()) == ASK
    assert url in call.result().text
    assert "not answered yet" in call.result().text
    eventually(lambda: "app is not waiting" in server.owner.get(url).text, 5)
    eventually(lambda: not server.waiting)


def test_progress_gives_the_link_and_keeps_rising_once_the_tool_runs(server):
    app = server.connect("app")
    url = server.use(app.token, "buy", **ORDER)["approvalUrl"]
    with streaming(server, app) as messages:
        first = next(messages)
        assert url in first["params"]["message"]
        server.approve(url)
        *reports, last = [first, *messages]
    assert [report["params"]["progress"] for report in reports] == [*range(len(reports))]
    assert reports[-1]["params"]["message"] == "Buying"
    assert last["result"]["structuredContent"] == {"filled": True}


@pytest.mark.parametrize("when", ["while waiting", "while pricing"])
def test_a_caller_that_has_gone_runs_nothing_and_its_approval_stays_good(server, when):
    app = server.connect("app", daily=10)
    url = server.use(app.token, "buy", **ORDER)["approvalUrl"]
    pricing, gone = threading.Event(), threading.Event()
    with streaming(server, app):
        eventually(lambda: server.waiting)
        if when == "while pricing":
            server.market.before_quoting = lambda: (pricing.set(), gone.wait(10))
            server.approve(url)
            assert pricing.wait(10)
    eventually(lambda: not server.waiting)
    server.rpc(app.token, "ping")  # by its reply, the server has seen the hang-up
    gone.set()
    server.approve(url)
    server.market.before_quoting = lambda: None
    eventually(lambda: verdict(server.call(app.token, "buy", ORDER, headers=USUAL)) == "ok", 5)
    assert server.market.runs == 1


def test_a_call_that_is_cancelled_but_left_open_runs_nothing(server):
    app = server.connect("app")
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    with waiting(server, app) as (url, call):
        server.http.post("/mcp", json=cancel, headers={"X-API-KEY": app.token})
        server.approve(url)
    assert (verdict(call.result()), server.market.runs) == ("CALL_CANCELLED", 0)
    assert verdict(server.call(app.token, "buy", ORDER)) == "ok"

    server.site.clock.advance(minutes=11)  # a later call with the same id is another call
    with waiting(server, app) as (url, call):
        server.approve(url)
    assert verdict(call.result()) == "ok"


def test_a_decision_that_is_asked_for_again_tells_how_long_the_call_has_waited_by_then(
    server, monkeypatch
):
    app, decide, waited = server.connect("app"), resource_calls.decide, []

    def fail_once(node, db, resource_id, call, *more):
        if call.waited:
            waited.append(call.waited.seconds)
            if len(waited) == 1:
                raise Unavailable("The database is busy.")
        return decide(node, db, resource_id, call, *more)

    monkeypatch.setattr(resource_calls, "decide", fail_once)
    with waiting(server, app) as (url, call):
        server.approve(url)
    assert verdict(call.result()) == "ok"
    first, second = waited
    assert second > first


def test_a_link_that_the_app_did_not_open_goes_to_the_model_without_a_wait(server):
    """Claude Code offers to open links, and dismisses each one when it runs with no terminal."""
    app, params = server.connect("app"), {"name": "buy", "arguments": ORDER}
    options = {"version": MODERN, "can": {"elicitation": {"url": {}}}}
    options["headers"] = {"Prefer": "wait=1"}
    [key] = result_of(server.rpc(app.token, "tools/call", params, **options))["inputRequests"]
    params["inputResponses"] = {key: {"action": "cancel"}}

    told = result_of(server.rpc(app.token, "tools/call", params, **options))["structuredContent"]
    assert (told["code"], server.waiting.ever) == (ASK, 0)
    assert "Show the person the approvalUrl" in told["message"]

    server.approve(told["approvalUrl"])  # as the person may have done before closing the prompt
    assert verdict(server.rpc(app.token, "tools/call", params, **options)) == "ok"


@pytest.mark.anyio
async def test_the_official_client_opens_the_link_and_gets_the_result_of_its_one_call(server):
    app = server.connect("app")

    def approve(url):
        eventually(lambda: server.waiting)
        server.approve(url)

    async def person(context, question):
        tasks.start_soon(anyio.to_thread.run_sync, approve, question.url)
        return ElicitResult(action="accept")

    connecting = sdk_client(
        f"{server.origin}/mcp", app.token, waits=True, elicitation_callback=person
    )
    async with connecting as client, anyio.create_task_group() as tasks:
        assert (await client.call_tool("buy", ORDER)).structured_content == {"filled": True}


@pytest.mark.parametrize("waits", [True, False])
def test_the_page_says_that_the_upstream_is_down(authority, waits):
    market, (listener, origin) = Market(), listen()
    tools = {"quote": {"rule": "read"}, "buy": {"rule": "write", "quote": "quote"}}
    with ExitStack() as upstream, waiting_calls() as write_ids, ThreadPoolExecutor() as pool:
        upstream.enter_context(serving(as_upstream(market.mcp, {}), listener))
        with authority.gateway({"upstream": f"{origin}/mcp", "tools": tools}) as server:
            token = server.connect("app").token
            url = server.use(token, "buy", **ORDER)["approvalUrl"]
            if waits:
                call = pool.submit(server.call, token, "buy", ORDER, headers=USUAL)
                eventually(lambda: write_ids)
            upstream.close()
            server.approve(url)
            assert verdict(call.result() if waits else server.call(token, "buy", ORDER)) == 503
            eventually(lambda: "could not be reached" in server.owner.get(url).text, 5)
