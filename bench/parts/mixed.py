"""Introspection while two browsers fetch pages and two MCP servers make writes.

Each of the four sends its next request as soon as it has a reply. Their rates are reported too,
with and without introspection, so that starving them would show.
"""

import json
import random
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from bench import data, history, inputs, report
from bench.client import Client, browser
from bench.processes import Cores, placed
from bench.timing import Load, in_turns, settle

TITLE = "Introspection while pages and writes run"
PAGES = ("/connections", "/agents", f"/agents/{history.BUSY_AGENT}", "/activity")
ALONE, TOGETHER, OTHERS = MIXES = ("Introspection alone", "Together", "Pages and writes alone")
SECONDS = 2


class Rates(NamedTuple):
    introspections: float = 0
    p99_ms: float = 0
    pages: float = 0
    writes: float = 0


def measure(rig):
    servers = [rig.authsrv(store) for store in rig.stores()]
    callers = {server: _callers(server) for server in servers}
    for server in servers:  # to warm it up
        settle(server)
        _round(server, Cores.ALL, TOGETHER, callers[server])
    sides = list(product(servers, Cores, MIXES))
    found = in_turns(sides, lambda side: _round(*side, callers[side[0]]), rig.plan.rounds)
    report.table(
        ["Server", "Cores", "Load", "Introspections a second", "Their p99, ms", "Pages", "Writes"],
        [
            [server.name, cores, mix, *(f"{one:,.1f}" if one else "" for one in rates)]
            for (server, cores, mix), rates in found.items()
        ],
    )
    for cores in Cores:
        shares = [
            found[server, cores, TOGETHER].introspections
            / found[server, cores, ALONE].introspections
            for server in servers
        ]
        yield report.at_least(f"{TITLE}, against alone, {cores}", shares, 0.5)


def _round(server, cores, mix, callers):
    rates = Rates()
    with placed(server, cores):
        with _busy([] if mix == ALONE else callers) as done:
            if mix == OTHERS:
                time.sleep(1)
            else:
                figures = Load(server, "introspect", Cores.ALL).run(SECONDS, settling=False)
                rates = Rates(figures.per_second, figures.p99_ms)
        settle(server, 0)
    return rates._replace(pages=sum(done[:2]), writes=sum(done[2:]))


def _callers(server):
    keys = server.store.keys

    def view(client):
        client.send("GET", random.choice(PAGES), expect="Atlas")

    def write(client):
        """Make the two calls that the guard makes for one write."""
        order = {
            "token": data.token_of("at", random.choice(keys)),
            "tool": "place_order",
            "arguments": inputs.document(60),
            "summary": inputs.words(5),
            "amount_usd": f"{random.uniform(0.01, 20):.2f}",
            "attempt_id": secrets.token_hex(16),
        }
        run = json.loads(client.send("POST", "/api/v1/writes", order, expect='"run"'))
        outcome = f"/api/v1/writes/{run['write_id']}/outcome"
        client.send("POST", outcome, {"outcome": "succeeded"}, status=204)

    writers = [Client(server, Authorization=server.authorization) for _ in range(2)]
    return [(view, browser(server)) for _ in range(2)] + [(write, one) for one in writers]


@contextmanager
def _busy(callers):
    """Keep the callers going. Afterwards, the yielded list has the rate of each."""
    stop, rates = threading.Event(), []

    def repeat(call, client):
        count = 0
        while call(client) or not stop.is_set():  # a call that ends too late is not counted
            count += 1
        return count

    with ThreadPoolExecutor(4) as pool:
        started, counts = time.perf_counter(), [pool.submit(repeat, *one) for one in callers]
        try:
            yield rates
        finally:
            stop.set()
        seconds = time.perf_counter() - started
        rates.extend(count.result() / seconds for count in counts)
