"""The limit on calls per connection."""

from contextlib import contextmanager

import anyio
import pytest
from limits.aio.storage import MemoryStorage
from mcp.server.mcpserver import MCPServer

from authsrv.guard import Guard, rate_limits
from tests.support.mcp import Wire, listen, serving, verdict


@contextmanager
def worker(config, **options):
    mcp = MCPServer("Paced", log_level=None)
    guard = Guard(mcp, config, **options)
    mcp.tool("health")(guard.public()(lambda: None))
    listener, origin = listen()
    with serving(guard.app(), listener):
        yield Wire(origin)


def test_a_connection_gets_60_calls_a_minute_over_all_routes(demo):
    busy = demo.connect("key")
    routes = ["/mcp", "/tool"] * 30
    assert {verdict(demo.call(busy.token, "health", route=route)) for route in routes} == {"ok"}
    refused = demo.call(busy.token, "health")
    assert refused.status_code == 429
    assert 1 <= int(refused.headers["Retry-After"]) <= 60
    assert verdict(demo.call(demo.connect("key", agent_of=busy).token, "health")) == "ok"


def test_the_default_store_starts_each_window_anew_and_forgets_idle_callers():
    windows = rate_limits.Windows(60)
    calls = [("idle", 0), ("busy", 1), ("late", 30), ("busy", 59), ("busy", 62), ("late", 63)]
    assert [windows.hit(key, 1, now) for key, now in calls] == [None, None, None, 2, None, 27]
    assert set(windows.open) == {"busy", "late"}


def test_workers_that_share_a_store_share_the_limit(spare):
    options = {"rate_limit": "2/minute", "rate_store": MemoryStorage()}
    with worker(spare, **options) as one, worker(spare, **options) as other:
        calls = [each.call(None, "health", route="/mcp/public") for each in (one, other, one)]
    assert [verdict(response) for response in calls] == ["ok", "ok", 429]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_failing_store_lets_nothing_through(spare, monkeypatch, frozen):
    class Broken(MemoryStorage):
        async def incr(self, *args, **kwargs):
            if frozen:
                await anyio.sleep_forever()
            raise ConnectionError

    monkeypatch.setattr("authsrv.guard.rate_limits._STORE_SECONDS", 0.01)
    with worker(spare, rate_store=Broken()) as wire:
        assert verdict(wire.call(None, "health", route="/tool")) == 503


def test_a_second_limit_is_refused_rather_than_dropped(spare):
    with pytest.raises(ValueError, match="one limit"):
        Guard(MCPServer("Paced", log_level=None), spare, rate_limit="60/minute; 1000/day")
