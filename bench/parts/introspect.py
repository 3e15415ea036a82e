"""Introspection of tokens that are drawn at random, beside oidc-provider."""

from bench.comparison import against
from bench.processes import Cores
from bench.report import Target, judged
from bench.timing import Load

TITLE = "Introspection"
GOALS = {Cores.ONE: (3.8, 2.8), Cores.ALL: (2.7, 2)}


def measure(rig):
    pairs, peer = rig.pairs(rig.authsrv), rig.peer()
    found = yield from against(rig.plan, peer, pairs, "introspect", "Introspections", GOALS, 2)
    bar = found[Load(peer, "introspect")].p99_ms
    p99s = [found[Load(server, "introspect")].p99_ms for server, _ in pairs]
    cells = [judged(f"{p99:.1f} ms", p99 < bar) for p99 in p99s]
    yield Target("Introspection's p99, one core", f"below oidc-provider's {bar:.1f} ms", cells)
