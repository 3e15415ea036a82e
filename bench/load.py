"""Rounds of wrk, taken in turns so that a slow minute of the machine's costs every server alike."""

import random
import subprocess
import time
from statistics import median
from typing import NamedTuple

from bench import data
from bench.servers import CLIENT_CORE, HERE, on_core
from tests.support.programs import require


class Figures(NamedTuple):
    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: float  # for one request, with the database's, and with work left until after the round


def compare(servers, load, rounds, seconds, connections=16, quiet=True):
    """Each server's medians. Round 0, which is longer, warms it up and is not counted.

    Give `quiet=False` if the servers have other work, whose end is not to be waited for.
    """
    results = {server: [] for server in servers}
    for number in range(rounds + 1):
        for server in random.sample(servers, len(servers)):
            if load == "refresh":  # each round has its own: the last one's are spent
                count = data.REFRESH_TOKENS // (rounds + 1)
                arguments = [number * count, count, data.APP]
            else:
                arguments = [0, server.tokens, server.authorization]
            arguments = [load, random.getrandbits(31), *arguments]
            length = seconds if number else 3 * seconds
            results[server].append(_round(server, length, connections, arguments, quiet))
    return {
        server: Figures(*map(median, zip(*figures[1:], strict=True)))
        for server, figures in results.items()
    }


def settle(server):
    """Wait until its background work is done, so that none of it falls in another's round."""
    used, deadline = server.cpu_seconds(), time.monotonic() + 30
    time.sleep(1)  # "last used" is written once a second
    while (now := server.cpu_seconds()) - used > 0.015 and time.monotonic() < deadline:
        used = now
        time.sleep(0.15)
    return now


def _round(server, seconds, connections, arguments, quiet):
    command = [require("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s"]
    command += ["-s", HERE / "load.lua", server.url, "--", *map(str, arguments)]
    before = server.cpu_seconds()
    with on_core(CLIENT_CORE):
        ran = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 30)
    if ran.returncode or ran.stderr:
        raise SystemExit(f"{server.name}: {ran.stderr}")
    requests, lost, microseconds, p50, p99 = map(float, ran.stdout.splitlines()[-1].split())
    if lost or not requests:
        raise SystemExit(f"{server.name}: {requests:.0f} replies, and {lost:.0f} socket errors")
    cpu = (settle(server) if quiet else server.cpu_seconds()) - before
    return Figures(requests / microseconds * 1e6, p50 / 1e3, p99 / 1e3, cpu / requests * 1e6)
