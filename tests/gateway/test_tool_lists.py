"""How long a list of tools is kept, and for whom. A stale schema could change an order."""

import json

import anyio
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from authsrv.gateway import tool_lists
from tests.gateway.conftest import Script, answer, text
from tests.gateway.test_rulebook import failing
from tests.support.mcp import listen, serving, verdict

TOOLS = {"look": {"rule": "read"}, "tip": {"rule": "write", "amount": "usd"}}
CHANGED = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
VAULT = "def header(caller): return f'Bearer vault-of-{caller.agent_id}'"


def taking(*names):
    schema = {"type": "object", "properties": {name: {} for name in ("usd", *names)}}
    return [{"name": name, "inputSchema": schema} for name in TOOLS]


def trader(gateway):
    return gateway.connect("key", confirm="never", daily=100)


def tip(gateway, key, **arguments):
    return verdict(gateway.call(key.token, "tip", {"usd": 1, **arguments}))


def test_writes_share_a_list_for_a_minute(gateway, upstream, key, monkeypatch):
    upstream.offers(*taking("fee"))
    assert [tip(gateway, key, fee=n, idempotencyKey=f"k{n}") for n in range(3)] == ["ok"] * 3
    assert len(upstream.calls("tools/list")) == 1
    upstream.offers(*taking("max_fee"))
    monkeypatch.setattr(tool_lists, "LIST_SECONDS", 0)
    assert tip(gateway, key, fee=1) == "INVALID_ARGUMENTS"


def says_so(gateway, upstream, key):
    def reply(message):
        events = CHANGED, {"jsonrpc": "2.0", "id": message["id"], "result": text("done")}
        stream = "".join(f"data: {json.dumps(each)}\n\n" for each in events)
        return Response(stream, media_type="text/event-stream")

    upstream.replies["look"] = reply
    gateway.call(trader(gateway).token, "look")


def is_down_behind_a_proxy(gateway, upstream, key):
    upstream.replies["look"] = lambda message: JSONResponse({}, 502)
    gateway.call(trader(gateway).token, "look")


def shows_the_app_its_new_list(gateway, upstream, key):
    gateway.rpc(key.token, "tools/list")


@pytest.mark.parametrize("sign", [says_so, is_down_behind_a_proxy, shows_the_app_its_new_list])
def test_a_list_is_dropped_at_a_sign_that_the_server_has_changed(gateway, upstream, key, sign):
    upstream.offers(*taking("fee"))
    assert tip(gateway, key, fee=1) == "ok"
    upstream.offers(*taking("max_fee"))
    sign(gateway, upstream, key)
    assert tip(gateway, key, fee=2) == "INVALID_ARGUMENTS"


def closes_its_connection(message):
    reply = answer(message, text("done"))
    reply.headers["Connection"] = "close"
    return reply


def leaves_its_stream_open(message):
    async def events():
        yield f"data: {answer(message, text('done')).body.decode()}\n\n"
        await anyio.sleep_forever()

    return StreamingResponse(events(), media_type="text/event-stream")


@pytest.mark.parametrize("reply", [text("done"), closes_its_connection, leaves_its_stream_open])
def test_a_list_is_dropped_when_the_server_restarts_between_two_calls(start_gateway, reply):
    script, (listener, origin) = Script(), listen()
    script.replies["look"] = script.replies["tip"] = reply
    gateway = start_gateway(upstream=f"{origin}/mcp", tools=TOOLS)
    key, port = trader(gateway), listener.getsockname()[1]
    script.offers(*taking("fee"))
    with serving(script.app, listener):
        assert [verdict(gateway.call(key.token, "look")) for _ in range(2)] == ["ok"] * 2
        assert len(script.calls("tools/list")) == 1
        assert tip(gateway, key, fee=1) == "ok"
    script.offers(*taking("max_fee"))
    with serving(script.app, listen(port)[0]):
        assert tip(gateway, key, fee=2) == "INVALID_ARGUMENTS"


def test_a_write_does_not_go_by_an_old_schema_when_the_tools_cannot_be_listed(
    gateway, upstream, key, monkeypatch
):
    assert tip(gateway, key) == "ok"
    upstream.replies["tools/list"] = failing(-32603)
    monkeypatch.setattr(tool_lists, "LIST_SECONDS", 0)
    assert tip(gateway, key, to="Bob") == 503
    assert len(upstream.calls("tip")) == 1
    assert verdict(gateway.call(key.token, "look")) == "ok"


def test_agents_that_are_listed_different_tools_each_go_by_their_own(start_gateway, upstream):
    gateway = start_gateway(tools=TOOLS, multi_tenant=True)
    ada, bob, eve = (trader(gateway) for _ in range(3))
    own = {ada.agent_id: "fee", bob.agent_id: "memo", eve.agent_id: "page"}
    upstream.replies["tools/list"] = lambda message: answer(
        message, {"tools": taking(own[upstream.got[-1].headers["authsrv-agent-id"]])}
    )
    verdicts = [tip(gateway, ada, fee=1), tip(gateway, bob, fee=1), tip(gateway, ada, fee=2)]
    assert verdicts == ["ok", "INVALID_ARGUMENTS", "ok"]
    assert verdict(gateway.call(eve.token, "look", {"page": 2})) == "ok"
    assert len(upstream.calls("tools/list")) == 3


@pytest.mark.parametrize(("differ", "lists"), [(False, 3), (True, 4)])
def test_the_oldest_list_goes_when_those_that_differ_take_too_much_memory(
    start_gateway, upstream, monkeypatch, differ, lists
):
    def reply(message):
        own = upstream.got[-1].headers["authsrv-agent-id"] if differ else ""
        return answer(message, {"tools": taking(own, "x" * 2000)})

    monkeypatch.setattr(tool_lists, "MOST_BYTES", 10_000)
    gateway, upstream.replies["tools/list"] = start_gateway(tools=TOOLS, multi_tenant=True), reply
    ada, bob, eve = (trader(gateway) for _ in range(3))
    assert [tip(gateway, key) for key in (ada, bob, eve, bob, ada)] == ["ok"] * 5
    assert len(upstream.calls("tools/list")) == lists


@pytest.mark.parametrize(("credential", "lists"), [("the same", 1), ({"code": "header"}, 2)])
def test_reads_share_a_list_only_if_they_share_a_credential(
    start_gateway, upstream, credential, lists
):
    headers = {"Authorization": credential}
    gateway = start_gateway(VAULT, tools=TOOLS, multi_tenant=True, headers=headers)
    for key in [trader(gateway), trader(gateway)] * 2:
        assert verdict(gateway.call(key.token, "look")) == "ok"
    assert len(upstream.calls("tools/list")) == lists


def test_a_tool_that_an_earlier_caller_was_not_shown_gets_only_its_own_arguments(
    authority, scripted, upstream
):
    with authority.gateway(scripted.settings) as gateway:
        listed = [{"name": name, "inputSchema": {"type": "object"}} for name in ("health", "look")]
        upstream.replies["tools/list"] = {"tools": listed[:1]}
        gateway.call(None, "health", route="/mcp/public")
        upstream.replies["tools/list"] = {"tools": listed}
        gateway.call(gateway.connect("key").token, "look")
    assert upstream.calls("look")[0].message["params"]["arguments"] == {}
