"""The guard and the gateway while the operator moves a server or pauses it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from mcp.server.mcpserver import MCPServer

from tests.guard.hosts import HOSTS
from tests.support.mcp import verdict
from tests.support.site import eventually
from tests.support.waiting import waiting_calls

RULES = {"tools": {"look": {"rule": "read"}, "buy": {"rule": "write", "summary": "Buy"}}}


@pytest.fixture(params=HOSTS)
def server(request, authority):
    mcp = MCPServer("Market", log_level=None)

    @mcp.tool()
    def look() -> str:
        return "seen"

    @mcp.tool()
    def buy() -> str:
        return "bought"

    with authority.host(request.param, mcp, RULES) as served:
        yield served


def test_a_pause_ends_a_waiting_call_and_lets_reads_go_on(server):
    app = server.connect("app")
    assert verdict(server.call(app.token, "buy", {})) == "CONFIRMATION_REQUIRED"
    with waiting_calls() as waiting, ThreadPoolExecutor() as pool:
        call = pool.submit(server.call, app.token, "buy", {}, headers={"Prefer": ""})
        eventually(lambda: waiting)
        server.site.cli("pause", "--resource", server.config.resource)
        assert verdict(call.result(timeout=20)) == "WRITES_PAUSED"
    assert verdict(server.call(app.token, "look", {})) == "ok"


def test_a_server_that_still_has_its_former_url_goes_on_working(server, authority):
    app, old = server.connect("app"), server.config.resource
    assert server.site.cli("resource", "edit", old, "--url", f"{old}/v2").exit_code == 0
    assert verdict(server.call(app.token, "look", {})) == "ok"

    # A gateway that starts with the former URL must not register it as another server.
    with authority.gateway({"upstream": old}, resource=server.config):
        assert old not in [one["resource"] for one in server.site.records("resource", "list")]
