"""Tool calls through the gateway to an upstream that costs almost nothing, beside a Node proxy."""

from itertools import chain

from bench import report
from bench.processes import Cores
from bench.report import Target, judged
from bench.timing import Load, compare, in_turns

TITLE = "The gateway"


def measure(rig):
    upstream = rig.upstream()
    proxy = rig.proxy(rig.peer(), upstream)
    ours, large = (
        [rig.authsrv(store, upstream) for store in rig.stores(times)] for times in (1, 10)
    )
    yield from _rates(rig, proxy, ours, large)
    yield from _delays(rig, upstream, proxy, ours)


def _rates(rig, proxy, ours, large):
    loads = [Load(server, "call", cores) for cores in Cores for server in (proxy, *ours)]
    found = compare(rig.plan, loads + [Load(server, "call") for server in large], seconds=2)
    report.loads(found)

    def rate(server, cores=Cores.ONE):
        return found[Load(server, "call", cores)].per_second

    for cores in Cores:
        ratios = [rate(server, cores) / rate(proxy, cores) for server in ours]
        yield report.at_least(f"Gateway calls a second, against the proxy, {cores}", ratios, 2)
    costs = [rate(few) / rate(many) for few, many in zip(ours, large, strict=True)]
    yield report.at_most("Gateway calls: cost at ten times the size", costs, report.REQUEST_GROWTH)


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
