"""What a gateway spends on listening streams, each in the session of a different connection."""

import json
import resource
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from bench.client import mcp_headers
from bench.report import Target, judged
from bench.timing import settle

TITLE = "Open streams"
MANY = 1000

_HELLO = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}})


def measure(rig):
    cells = []
    for store in rig.stores():
        with rig.part():
            added, busy = _hold(rig.authsrv(store, rig.upstream()))
        cells.append(judged(f"{added:.0f} MB ({busy:.0%} of a core)", added < 100))
    yield Target(f"{MANY:,} open streams add", "under 100 MB", cells)


def _hold(gateway):
    """Return the megabytes that `MANY` streams add, and the share of a core that they keep busy."""
    allow_many_files()
    settle(gateway)
    before = gateway.megabytes("Rss")
    with ExitStack() as stack:
        streams = [_listen(stack, gateway, number) for number in range(MANY)]
        started, used = time.perf_counter(), gateway.cpu_seconds()
        for _ in range(3):  # ten seconds, in which each stream's token is checked several times
            for stream in streams:
                _read_event(stream)
        busy = (gateway.cpu_seconds() - used) / (time.perf_counter() - started)
        return gateway.megabytes("Rss") - before, busy


def allow_many_files():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _listen(stack, gateway, number):
    http = HTTPConnection(gateway.url.removeprefix("http://"), timeout=30)
    stack.enter_context(closing(http))
    headers = mcp_headers(number)
    http.request("POST", "/mcp", _HELLO, headers)
    with http.getresponse() as opened:
        body = opened.read()
        assert opened.status == 200, body
    session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    http.request("GET", "/mcp", headers=headers | session)
    return http.getresponse()


def _read_event(stream):
    if not any(line.startswith(b"data: ") for line in stream):
        raise RuntimeError(f"A listening stream ended early. Its status was {stream.status}.")
