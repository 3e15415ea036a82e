"""A write is stated truly although messages between the guard and authsrv are lost."""

import json
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import httpx2
import pytest
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from authsrv.guard import Guard, NotRun, Write, caller
from tests.guard.harness import Authority
from tests.support.mcp import listen, serving, verdict
from tests.support.programs import free_port
from tests.support.site import eventually, live_site


def unreliable(issuer, link):
    """A proxy to authsrv. `link.lose[name]` lists what becomes of the next requests to `name`."""

    @asynccontextmanager
    async def lifespan(app):
        async with httpx2.AsyncClient(base_url=issuer, trust_env=False) as http:
            yield {"http": http}

    async def relay(request):
        name, body = request.url.path.rpartition("/")[2], await request.body()
        lost = link.lose[name].pop() if link.lose.get(name) else None
        if name == "start":
            link.starts.append(json.loads(body))
        if lost == "request":
            return Response(status_code=502)
        headers = {name: request.headers[name] for name in ("authorization", "content-type")}
        reply = await request.state.http.request(
            request.method, request.url.path, content=body, headers=headers
        )
        return Response(status_code=502) if lost else Response(reply.content, reply.status_code)

    routes = [Route("/{path:path}", relay, methods=["POST", "PUT"])]
    return Starlette(routes=routes, lifespan=lifespan)


@pytest.fixture(scope="module")
def server(authority):
    link, runs = SimpleNamespace(lose={}, starts=[]), []
    listener, proxy = listen()

    def build(config):
        mcp = MCPServer("Far away", log_level=None)
        guard = Guard(mcp, config.model_copy(update={"internal_url": proxy}))
        guard.add_onboarding_tools()

        @mcp.tool()
        @guard.write(lambda usd: Write("Pay", usd))
        def pay(usd: int, closed: bool = False) -> dict[str, Any]:
            if closed:
                raise NotRun("VENUE_CLOSED", "The venue is closed.")
            runs.append(caller().agent_id)
            return {}

        return guard.app()

    with serving(unreliable(authority.issuer, link), listener), authority.deploy(build) as deployed:
        deployed.link, deployed.runs = link, runs
        yield deployed


def remaining(server, holder):
    return server.use(holder.token, "pay", usd=1000)["remainingUsd"]


def approved(server):
    app = server.connect("app", daily=100)
    asked = server.use(app.token, "pay", usd=60)
    server.approve(asked["approvalUrl"])
    return app, {"usd": 60, "confirmationToken": asked["confirmationToken"]}


def test_an_outcome_is_sent_again_until_it_is_stored(server):
    key = server.connect("key", confirm="never", daily=100)
    server.link.lose = {"outcome": ["request"] * 1000}
    assert server.use(key.token, "pay", usd=100, closed=True)["code"] == "VENUE_CLOSED"
    assert remaining(server, key) == "0.00"
    server.link.lose = {}
    eventually(lambda: remaining(server, key) == "100.00")


def test_an_outcome_is_stored_although_authsrv_restarts_during_the_write(mailbox, tmp_path):
    database_url, port = f"sqlite:///{tmp_path}/authsrv.db", free_port()
    start = partial(live_site, database_url, mailbox, tmp_path, port=port, resource=None)

    def build(config):
        mcp = MCPServer("Unlucky", log_level=None)
        guard = Guard(mcp, config, rate_limit="10000/minute")

        @mcp.tool()
        @guard.write(lambda usd: Write("Pay", usd))
        def pay(usd: int) -> dict[str, Any]:
            first.process.terminate()
            first.process.wait(20)
            raise NotRun("VENUE_CLOSED", "The venue is closed.")

        return guard.app()

    with start() as first, Authority(first).deploy(build) as server:
        key = server.connect("key", confirm="never", daily=100)
        assert server.use(key.token, "pay", usd=100)["code"] == "VENUE_CLOSED"
        with start():
            eventually(lambda: remaining(server, key) == "100.00")


def test_a_write_whose_decision_was_lost_once_runs_once(server):
    app, call = approved(server)
    server.link.lose = {"writes": ["reply"]}
    assert verdict(server.call(app.token, "pay", call)) == "ok"
    assert (server.runs.count(app.agent_id), remaining(server, app)) == (1, "40.00")


def test_a_write_that_was_given_up_on_is_released_and_its_retry_runs_once(server):
    app, call = approved(server)
    server.link.lose = {"writes": ["reply"] * 1000, "undispatched": ["request"] * 1000}
    assert verdict(server.call(app.token, "pay", call)) == 503
    server.link.lose["writes"] = []
    assert verdict(server.call(app.token, "pay", call)) == 503  # and not a false ALREADY_RAN
    assert app.agent_id not in server.runs

    server.link.lose = {}
    assert [verdict(server.call(app.token, "pay", call)) for _ in range(2)] == ["ok", "ALREADY_RAN"]
    assert (server.runs.count(app.agent_id), remaining(server, app)) == (1, "40.00")


def test_a_call_that_repeats_a_recent_write_is_told_how_that_one_ended(server):
    app, call = approved(server)
    assert verdict(server.call(app.token, "pay", call)) == "ok"
    server.use(app.token, "pay", usd=20)
    server.approve(server.use(app.token, "pay", usd=20)["approvalUrl"])
    assert verdict(server.call(app.token, "pay", {"usd": 20})) == "ok"

    again = server.use(app.token, "pay", usd=20)
    assert (again["code"], again["earlier"]["outcome"]) == ("CONFIRMATION_REQUIRED", "succeeded")
    assert "An identical call" in again["message"]
    assert server.runs.count(app.agent_id) == 2


def test_onboarding_tells_authsrv_whose_call_it_is(server):
    arguments = {"email": "far@example.com"}
    headers = {"X-Forwarded-For": "203.0.113.9"}
    started = server.call(None, "startEmailOnboarding", arguments, route="/tool", headers=headers)
    assert verdict(started) == "ok"
    assert server.link.starts == [arguments | {"caller_address": "203.0.113.9"}]
