from bench import report
from bench.processes import Cores
from bench.report import Target, judged
from bench.timing import Load, compare

TITLE = "Introspection"
GOALS = {Cores.ONE: (3.8, 2.8), Cores.ALL: (2.7, 2)}


def measure(rig):
    found, peer, ours = yield from against_peer(rig, "introspect", "Introspections", GOALS, 2)
    bar, *p99s = (found[Load(server, "introspect")].p99_ms for server in (peer, *ours))
    cells = [judged(f"{p99:.1f} ms", p99 < bar) for p99 in p99s]
    yield Target("Introspection's p99, one core", f"below oidc-provider's {bar:.1f} ms", cells)


def against_peer(rig, name, things, goals, seconds):
    """Yield the targets of a load that oidc-provider also takes, and return the figures."""
    ours, large = ([rig.authsrv(store) for store in rig.stores(times)] for times in (1, 10))
    peer = rig.peer()
    loads = [Load(server, name, cores) for cores in Cores for server in (peer, *ours)]
    found = compare(rig.plan, loads + [Load(server, name) for server in large], seconds)
    report.loads(found)

    def rate(server, cores=Cores.ONE):
        return found[Load(server, name, cores)].per_second

    for cores, pair in goals.items():
        ratios = [rate(server, cores) / rate(peer, cores) for server in ours]
        yield report.at_least(f"{things} a second, against oidc-provider, {cores}", ratios, *pair)
    costs = [rate(few) / rate(many) for few, many in zip(ours, large, strict=True)]
    yield report.at_most(f"{things}: cost at ten times the size", costs, report.REQUEST_GROWTH)
    return found, peer, ours
