from bench.parts.introspect import against_peer
from bench.processes import Cores

TITLE = "Refresh"


def measure(rig):
    yield from against_peer(rig, "refresh", "Refreshes", dict.fromkeys(Cores, (0.9, 0.7)), 1)
