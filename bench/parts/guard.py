"""A read tool that does nothing, called over one connection, with and without the Python guard."""

from bench import report
from bench.processes import Cores
from bench.timing import Load, compare

TITLE = "The guard"


def measure(rig):
    bare = rig.tools("bare")
    pairs = rig.pairs(lambda store: rig.tools("guarded", rig.authsrv(store)))
    ours, large = zip(*pairs, strict=True)
    loads = [_calls(server, cores) for cores in Cores for server in (bare, *ours)]
    found = compare(rig.plan, [*loads, *map(_calls, large)], seconds=1)
    report.loads(found)

    def ms(server, cores=Cores.ONE):
        return found[_calls(server, cores)].p50_ms

    for cores in Cores:
        added = [ms(server, cores) / ms(bare, cores) - 1 for server in ours]
        yield report.at_most(f"What the guard adds, in unguarded calls, {cores}", added, 1.5, 2)
    yield report.cost("A guarded call", pairs, ms)


def _calls(server, cores=Cores.ONE):
    return Load(server, "call", cores, connections=1)
