"""The demo's `place_order` against its `get_portfolio`, called with keys that trade unasked."""

from bench import report
from bench.processes import Cores
from bench.timing import Load, compare

TITLE = "An unattended write"
GOAL = 2.5


def measure(rig):
    demo = rig.demo()
    pairs = rig.pairs(lambda store: rig.tools("paper_trading", rig.authsrv(store)))
    ours, large = zip(*pairs, strict=True)
    loads = [_calls(server, name) for server in (demo, *ours) for name in ("read", "write")]
    found = compare(rig.plan, loads + [_calls(server, "write") for server in large], seconds=1)
    for name in ("read", "write"):
        print(f"{name.title()}s:\n")
        report.loads({load: figures for load, figures in found.items() if load.name == name})

    def ms(server, name="write"):
        return found[_calls(server, name)].p50_ms

    in_reads = [ms(demo) / ms(demo, "read")]
    yield report.at_most("An unattended write through `authsrv demo`, in reads", in_reads, GOAL)
    in_reads = [ms(server) / ms(server, "read") for server in ours]
    yield report.at_most("The same, with its MCP server in another process", in_reads, GOAL)
    yield report.cost("A write", pairs, ms)


def _calls(server, name):
    return Load(server, name, Cores.ALL, connections=1, tokens=server.store.keys)
