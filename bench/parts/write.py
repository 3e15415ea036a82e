"""The demo's `place_order` against its `get_portfolio`, called with keys that trade unasked."""

import random
import time

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from bench import data, report
from bench.processes import Cores
from bench.timing import Load, compare, in_turns

TITLE = "An unattended write"
GOAL = 2.5
MEASURE = "An unattended write through `authsrv demo`, in reads"


def measure(rig):
    demo = rig.demo()
    pairs = rig.pairs(lambda store: rig.tools("paper_trading", rig.authsrv(store)))
    ours, large = zip(*pairs, strict=True)
    loads = [_calls(server, name) for server in (demo, *ours) for name in ("read", "write")]
    found = compare(rig.plan, loads + [_calls(server, "write") for server in large], seconds=1)
    for name in ("read", "write"):
        print(f"{name.title()}s:\n")
        report.loads({load: figures for load, figures in found.items() if load.name == name})

    def ms(server, name="write"):
        return found[_calls(server, name)].p50_ms

    in_reads = [ms(demo) / ms(demo, "read")]
    yield report.at_most(f"{MEASURE}, timed by wrk", in_reads, GOAL)
    in_reads = [ms(server) / ms(server, "read") for server in ours]
    yield report.at_most("The same, with its MCP server in another process", in_reads, GOAL)
    in_reads = [_with_official_client(demo, 40 * rig.plan.rounds)]
    yield report.at_most(f"{MEASURE}, timed by the official Python client", in_reads, GOAL)
    yield report.cost("A write", pairs, ms)


def _with_official_client(demo, rounds):
    """Return a write's time in reads as an app sees it, with the client's own time in both."""
    http = httpx2.AsyncClient(trust_env=False)
    client = Client(streamable_http_client(f"{demo.url}/mcp", http_client=http))

    def use_any_key():
        http.headers["Authorization"] = (
            f"Bearer {data.token_of('at', random.choice(demo.store.keys))}"
        )

    async def call(tool):
        use_any_key()
        order = {"symbol": "ETH", "side": "buy", "quantity": f"0.{random.randint(1, 999):06}"}
        started = time.perf_counter()
        result = await client.call_tool(tool, order if tool == "place_order" else {})
        assert "cash_usd" in result.structured_content, result
        return (time.perf_counter() - started) * 1e3

    use_any_key()
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(http),
        portal.wrap_async_context_manager(client),
    ):
        ms = in_turns(
            ("get_portfolio", "place_order"), lambda tool: portal.call(call, tool), rounds
        )
    report.table(["With the official client", "ms"], [[f"`{one}`", f"{ms[one]:.2f}"] for one in ms])
    return ms["place_order"] / ms["get_portfolio"]


def _calls(server, name):
    return Load(server, name, Cores.ALL, connections=1, tokens=server.store.keys)
