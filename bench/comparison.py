"""One load on authsrv and on its peer: pinned, unpinned, and at ten times the size."""

from bench import report
from bench.processes import Cores
from bench.timing import Load, compare


def against(plan, peer, pairs, name, things, goals, seconds=1):
    """Yield the targets, and return the figures. `goals` has those of each `Cores`."""
    ours, large = zip(*pairs, strict=True)
    loads = [Load(server, name, cores) for cores in Cores for server in (peer, *ours)]
    found = compare(plan, loads + [Load(server, name) for server in large], seconds)
    report.loads(found)

    def rate(server, cores=Cores.ONE):
        return found[Load(server, name, cores)].per_second

    for cores in Cores:
        ratios = [rate(server, cores) / rate(peer, cores) for server in ours]
        measure = f"{things} a second, against {peer.name}, {cores}"
        yield report.at_least(measure, ratios, *goals[cores])
    yield report.cost(f"The cost of {things.lower()}", pairs, lambda server: 1 / rate(server))
    return found
