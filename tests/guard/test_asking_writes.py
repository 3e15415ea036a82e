"""A write that asks the client a question is one write, and may ask only if its rule says so."""

from functools import partial
from typing import Annotated, Any

import pytest
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp_types import ElicitResult, InputRequiredResult
from pydantic import BaseModel

from authsrv.guard import caller
from tests.guard.hosts import HOSTS
from tests.guard.shop import PAY
from tests.support.mcp import LEGACY, MODERN, result_of, sdk_client, verdict


class Memo(BaseModel):
    text: str


def ask_for_memo() -> Elicit[Memo]:
    return Elicit("What is it for?", Memo)


RULES = {
    "tools": dict.fromkeys(["pay", "in_steps"], PAY | {"may_ask": True})
    | dict.fromkeys(["pay_unannounced", "surprise"], PAY)
}


@pytest.fixture(scope="module", params=HOSTS)
def server(authority, request):
    mcp, runs = MCPServer("Curious", log_level=None), []

    for name in "pay", "pay_unannounced":

        @mcp.tool(name)
        def pay(usd: int, memo: Annotated[Memo, Resolve(ask_for_memo)]) -> dict[str, Any]:
            runs.append(caller().agent_id)
            return {"memo": memo.text}

    @mcp.tool()
    def in_steps(usd: int, ctx: Context) -> dict[str, Any] | InputRequiredResult:
        if ctx.request_state != "step step ":
            return InputRequiredResult(request_state=(ctx.request_state or "") + "step ")
        runs.append(caller().agent_id)
        return {}

    @mcp.tool()
    def surprise(usd: int):
        return InputRequiredResult(request_state="more")

    with authority.host(request.param, mcp, RULES) as deployed:
        deployed.runs, deployed.host = runs, request.param
        yield deployed


def left_after_a_failed_question(server):
    """Only the Python guard can see that the tool never began. An upstream has to say so."""
    return {"guard": "100.00", "gateway": "70.00"}[server.host]


def remaining(server, holder):
    return result_of(server.call(holder.token, "in_steps", {"usd": 1000}, version=MODERN))[
        "structuredContent"
    ]["remainingUsd"]


@pytest.mark.anyio
async def test_a_write_that_asks_is_confirmed_run_and_counted_once(server):
    app, shown = server.connect("app", confirm="chat", daily=100), []

    async def person(context, question):
        shown.append(question.message.split("\n")[0])
        content = {"confirm": True} if shown[-1] == "Pay $30" else {"text": "Rent"}
        return ElicitResult(action="accept", content=content)

    async with sdk_client(f"{server.origin}/mcp", app.token, elicitation_callback=person) as client:
        result = await client.call_tool("pay", {"usd": 30})
    assert (result.structured_content, shown) == ({"memo": "Rent"}, ["Pay $30", "What is it for?"])
    assert (server.runs.count(app.agent_id), remaining(server, app)) == (1, "70.00")


@pytest.mark.anyio
@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_a_write_whose_question_is_not_answered_does_not_run(server, action):
    key = server.connect("key", confirm="never", daily=100)

    async def person(context, question):
        return ElicitResult(action=action)

    async with sdk_client(f"{server.origin}/mcp", key.token, elicitation_callback=person) as client:
        assert (await client.call_tool("pay", {"usd": 30})).is_error
    assert key.agent_id not in server.runs
    assert remaining(server, key) == left_after_a_failed_question(server)


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_write_does_not_run_for_a_client_that_cannot_answer(server, version):
    key = server.connect("key", confirm="never", daily=100)
    refused = server.call(key.token, "pay", {"usd": 30}, version=version)
    assert key.agent_id not in server.runs
    assert remaining(server, key) == left_after_a_failed_question(server)
    if server.host == "guard":
        assert verdict(refused) == "INPUT_UNAVAILABLE"
    else:
        assert "error" in refused.json()  # the upstream's own


def test_a_continuation_works_once_and_only_for_its_own_connection(server):
    key = server.connect("key", confirm="never", daily=100)
    sibling = server.connect("key", confirm="never", daily=100, agent_of=key)

    def call(holder, **more):
        params = {"name": "in_steps", "arguments": {"usd": 30}, **more}
        return server.rpc(holder.token, "tools/call", params, version=MODERN)

    first = result_of(call(key))["requestState"]
    assert verdict(call(sibling, requestState=first)) == "CONFIRMATION_INVALID"
    second = result_of(call(key, requestState=first))["requestState"]
    assert verdict(call(key, requestState=first)) in ("ALREADY_RAN", "CONFIRMATION_INVALID")
    assert verdict(call(key, requestState=second)) == "ok"
    assert verdict(call(key, requestState=second)) in ("ALREADY_RAN", "CONFIRMATION_INVALID")
    assert (server.runs.count(key.agent_id), remaining(server, key)) == (1, "70.00")


def test_a_tool_that_asks_without_leave_is_refused_as_soon_as_that_is_known(server):
    app = server.connect("app", daily=100)
    can = {"elicitation": {"form": {}}}
    call = partial(server.call, app.token, "pay_unannounced", {"usd": 30}, version=MODERN, can=can)
    if server.host == "gateway":  # no list of tools says which of them ask
        server.approve(result_of(call())["structuredContent"]["approvalUrl"])
    assert (verdict(call()), remaining(server, app)) == ("INPUT_NOT_ALLOWED", "100.00")


def test_a_write_that_asks_without_leave_counts_nothing(server):
    key = server.connect("key", confirm="never", daily=100)
    refused = server.call(key.token, "surprise", {"usd": 30}, version=MODERN)
    assert (verdict(refused), remaining(server, key)) == ("INPUT_NOT_ALLOWED", "100.00")
