"""Rounds that are taken in turns, so that a slow minute of the machine's costs every side alike."""

import random
import subprocess
import time
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

from bench import data
from bench.processes import Cores, Server, placed
from bench.rig import HERE
from tests.support.programs import require

WARM_UP_SECONDS = 5  # Node's compiler needs that long


class Figures(NamedTuple):
    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: float  # for one request, with the database's, and with work left until after the round


@dataclass(frozen=True)
class Load:
    """One of load.lua's loads, sent by wrk to one server."""

    server: Server
    name: str
    cores: Cores = Cores.ONE
    connections: int = 16
    tokens: range | None = None  # the numbers to draw from, if not those of all the server's apps

    def run(self, seconds, *, settling=True):
        """Give `settling=False` if the server has other work, whose end is not to be waited for."""
        with placed(self.server, self.cores):
            before = self.server.cpu_seconds()
            requests, lost, microseconds, p50, p99 = self._wrk(seconds)
            if lost or not requests:
                raise RuntimeError(f"{self}: {requests:.0f} replies, and {lost:.0f} socket errors")
            # authsrv writes "last used" once a second. Only beside an introspection is that much.
            if settling:
                settle(self.server, 1 if self.server.store and self.name == "introspect" else 0)
        cpu = self.server.cpu_seconds() - before
        return Figures(requests / microseconds * 1e6, p50 / 1e3, p99 / 1e3, cpu / requests * 1e6)

    def _wrk(self, seconds):
        server, tokens = self.server, self.tokens or range(self.server.tokens)
        credentials = server.authorization
        if self.name == "refresh":  # each round has its own tokens: the last one's are spent
            tokens, credentials = next(server.refresh_tokens), data.APP
        command = [require("wrk"), "-t1", f"-c{self.connections}", f"-d{seconds}s", "--timeout=10s"]
        command += ["-s", HERE / "load.lua", server.url, "--", self.name, random.getrandbits(31)]
        command += [tokens.start, len(tokens), credentials]
        ran = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=60)
        if ran.returncode or ran.stderr:
            raise RuntimeError(f"{self}: {ran.stderr}")
        return map(float, ran.stdout.splitlines()[-1].split())


def compare(plan, loads, seconds):
    """Warm each server up, and return each load's median figures."""
    for load in {(load.server, load.name): load for load in loads}.values():
        warm_up = WARM_UP_SECONDS if load.connections > 1 else 1
        load.run(1 if plan.rounds == 1 else warm_up)
    return in_turns(loads, lambda load: load.run(1 if plan.small else seconds), plan.rounds)


def in_turns(sides, run, rounds):
    """Call `run` on each side in each round, in shuffled order. Return each side's median."""
    results = {side: [] for side in sides}
    for _ in range(rounds):
        for side in random.sample(list(results), len(results)):
            results[side].append(run(side))
    return {side: _median(figures) for side, figures in results.items()}


def by_size(pairs, operations, rounds, warm_up=1):
    """Time each operation on each database's usual and large side, as `report.growth` wants."""
    sides, times = [side for pair in pairs for side in pair], {}
    for name, operation in operations.items():
        for side in sides * warm_up:
            operation(side)
        found = in_turns(sides, partial(milliseconds, operation), rounds)
        times[name] = [(found[few], found[many]) for few, many in pairs]
    return times


def once(pairs, operations):
    """The same, for operations that take seconds or that cannot be repeated."""
    return by_size(pairs, operations, rounds=1, warm_up=0)


def _median(figures):
    if not isinstance(figures[0], tuple):
        return median(figures)
    return type(figures[0])(*map(median, zip(*figures, strict=True)))


def milliseconds(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return (time.perf_counter() - started) * 1e3


def settle(server, seconds=1):
    """Wait until its background work is done, so that none of it falls in another's round."""
    time.sleep(seconds)
    used, deadline = -1, time.monotonic() + 30
    while (now := server.cpu_seconds()) - used > 0.015 and time.monotonic() < deadline:
        used = now
        time.sleep(0.1)
