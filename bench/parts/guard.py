"""A read tool that does nothing, called over one connection, with and without the Python guard."""

from bench import report
from bench.processes import Cores
from bench.timing import Load, compare

TITLE = "The guard"


def measure(rig):
    bare = rig.tools("bare")
    ours, large = (
        [rig.tools("guarded", rig.authsrv(store)) for store in rig.stores(times)]
        for times in (1, 10)
    )
    loads = [_calls(server, cores) for cores in Cores for server in (bare, *ours)]
    found = compare(rig.plan, [*loads, *map(_calls, large)], seconds=1)
    report.loads(found)

    def ms(server, cores=Cores.ONE):
        return found[_calls(server, cores)].p50_ms

    for cores in Cores:
        added = [ms(server, cores) / ms(bare, cores) - 1 for server in ours]
        yield report.at_most(f"What the guard adds, in unguarded calls, {cores}", added, 1.5, 2)
    costs = [ms(many) / ms(few) for few, many in zip(ours, large, strict=True)]
    yield report.at_most("A guarded call at ten times the size", costs, report.REQUEST_GROWTH)


def _calls(server, cores=Cores.ONE):
    return Load(server, "call", cores, connections=1)
