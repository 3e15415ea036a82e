"""A write that asks the client a question is one write, and may ask only if its rule says so."""

from typing import Annotated, Any

import pytest
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp_types import ElicitResult, InputRequiredResult
from pydantic import BaseModel

from authsrv.guard import Guard, Write, caller
from tests.support.mcp import LEGACY, MODERN, result_of, sdk_client, verdict


class Memo(BaseModel):
    text: str


def ask_for_memo() -> Elicit[Memo]:
    return Elicit("What is it for?", Memo)


@pytest.fixture(scope="module")
def server(authority):
    runs = []

    def build(config):
        mcp = MCPServer("Curious", log_level=None)
        guard = Guard(mcp, config)

        def add(name, **options):
            @mcp.tool(name)
            @guard.write(lambda usd: Write("Pay", usd), **options)
            def pay(usd: int, memo: Annotated[Memo, Resolve(ask_for_memo)]) -> dict[str, Any]:
                runs.append(caller().agent_id)
                return {"memo": memo.text}

        add("pay", may_ask=True)
        add("pay_unannounced")

        @mcp.tool()
        @guard.write(lambda usd: Write("Pay", usd), may_ask=True)
        def in_steps(usd: int, ctx: Context) -> dict[str, Any] | InputRequiredResult:
            if ctx.request_state != "step step ":
                return InputRequiredResult(request_state=(ctx.request_state or "") + "step ")
            runs.append(caller().agent_id)
            return {}

        @mcp.tool()
        @guard.write(lambda usd: Write("Pay", usd))
        def surprise(usd: int):
            return InputRequiredResult(request_state="more")

        return guard.app()

    with authority.deploy(build) as deployed:
        deployed.runs = runs
        yield deployed


def remaining(server, holder):
    return result_of(server.call(holder.token, "in_steps", {"usd": 1000}, version=MODERN))[
        "structuredContent"
    ]["remainingUsd"]


@pytest.mark.anyio
async def test_a_write_that_asks_is_confirmed_run_and_counted_once(server):
    app, shown = server.connect("app", confirm="chat", daily=100), []

    async def person(context, question):
        shown.append(question.message.split("\n")[0])
        content = {"confirm": True} if shown[-1] == "Pay" else {"text": "Rent"}
        return ElicitResult(action="accept", content=content)

    async with sdk_client(f"{server.origin}/mcp", app.token, elicitation_callback=person) as client:
        result = await client.call_tool("pay", {"usd": 30})
    assert (result.structured_content, shown) == ({"memo": "Rent"}, ["Pay", "What is it for?"])
    assert (server.runs.count(app.agent_id), remaining(server, app)) == (1, "70.00")


@pytest.mark.anyio
@pytest.mark.parametrize("action", ["decline", "cancel"])
async def test_a_question_that_is_not_answered_counts_nothing(server, action):
    key = server.connect("key", confirm="never", daily=100)

    async def person(context, question):
        return ElicitResult(action=action)

    async with sdk_client(f"{server.origin}/mcp", key.token, elicitation_callback=person) as client:
        assert (await client.call_tool("pay", {"usd": 30})).is_error
    assert (server.runs.count(key.agent_id), remaining(server, key)) == (0, "100.00")


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_client_that_cannot_answer_counts_nothing(server, version):
    key = server.connect("key", confirm="never", daily=100)
    refused = server.call(key.token, "pay", {"usd": 30}, version=version)
    assert (remaining(server, key), verdict(refused)) == ("100.00", "INPUT_UNAVAILABLE")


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


def test_a_tool_that_is_known_to_ask_without_leave_is_refused_before_the_owner_is_asked(server):
    app = server.connect("app", daily=100)
    refused = server.call(app.token, "pay_unannounced", {"usd": 30}, version=MODERN)
    assert verdict(refused) == "INPUT_NOT_ALLOWED"


def test_a_write_that_asks_without_leave_counts_nothing(server):
    key = server.connect("key", confirm="never", daily=100)
    refused = server.call(key.token, "surprise", {"usd": 30}, version=MODERN)
    assert (verdict(refused), remaining(server, key)) == ("INPUT_NOT_ALLOWED", "100.00")
