"""Refreshes, each of which rotates its token, beside oidc-provider."""

from bench.comparison import against
from bench.processes import Cores

TITLE = "Refresh"
GOALS = dict.fromkeys(Cores, (0.9, 0.7))


def measure(rig):
    yield from against(rig.plan, rig.peer(), rig.pairs(rig.authsrv), "refresh", "Refreshes", GOALS)
