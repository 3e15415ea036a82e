"""Whose network address a call is counted against."""

import httpx2
import pytest
from mcp.server.mcpserver import MCPServer

from authsrv.guard import Guard

pytestmark = pytest.mark.anyio


async def statuses(config, peer, forwarded):
    """Call a server that allows one call a minute, once for each `X-Forwarded-For`."""
    mcp = MCPServer("Public", log_level=None)
    guard = Guard(mcp, config, rate_limit="1/minute")
    mcp.tool("health")(guard.public()(lambda: None))
    app = guard.app()
    transport = httpx2.ASGITransport(app, client=(peer, 1234))
    async with app.router.lifespan_context(app), httpx2.AsyncClient(transport=transport) as http:
        url = "https://spare.example/tool/health"
        replies = [await http.post(url, headers={"X-Forwarded-For": hops}) for hops in forwarded]
    return [reply.status_code for reply in replies]


async def test_callers_behind_a_private_proxy_are_told_apart_by_the_address_it_saw(spare):
    forwarded = [
        "192.0.2.1",
        "192.0.2.2:4711",
        "192.0.2.3, 192.0.2.1",
        "2001:db8::1",
        "2001:db8::2",
    ]
    assert await statuses(spare, "10.0.0.7", forwarded) == [200, 200, 429, 200, 429]


async def test_a_public_peer_cannot_name_its_own_address(spare):
    assert await statuses(spare, "93.184.216.34", ["192.0.2.1", "192.0.2.2"]) == [200, 429]


async def test_a_private_peer_that_makes_up_addresses_meets_a_ceiling(spare):
    forwarded = [f"192.0.2.{last}" for last in range(51)]
    assert await statuses(spare, "10.0.0.7", forwarded) == [200] * 50 + [429]
