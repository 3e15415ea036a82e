"""Tool calls through the gateway to an upstream that costs almost nothing, beside a Node proxy."""

from itertools import chain

from bench.comparison import against
from bench.processes import Cores
from bench.report import Target, judged
from bench.timing import Load, in_turns

TITLE = "The gateway"


def measure(rig):
    upstream = rig.upstream()
    proxy = rig.proxy(rig.peer(), upstream)
    pairs = rig.pairs(lambda store: rig.authsrv(store, upstream))
    yield from against(rig.plan, proxy, pairs, "call", "Gateway calls", dict.fromkeys(Cores, (2,)))
    yield from _delays(rig, upstream, proxy, [server for server, _ in pairs])


def _delays(rig, upstream, proxy, ours):
    loads = {
        cores: [Load(server, "call", cores, connections=1) for server in (upstream, proxy, *ours)]
        for cores in Cores
    }
    found = in_turns(chain(*loads.values()), lambda load: load.run(1), rig.plan.rounds)
    for cores, (direct, *others) in loads.items():
        bar, *added = (found[load].p50_ms - found[direct].p50_ms for load in others)
        cells = [judged(f"{ms:.2f} ms", ms <= bar) for ms in added]
        goal = f"at most the proxy's {bar:.2f} ms"
        yield Target(f"The gateway adds to a tool call, {cores}", goal, cells)
