"""The background jobs, and how often each runs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta

from authsrv.core.node import Node
from authsrv.domain.admin.prune import prune
from authsrv.domain.ownership.recheck import advice
from authsrv.domain.ownership.sweep import SuspectSource, Totals, sweep
from authsrv.server.leases import LEASE, LeaseLost, take_lease

log = logging.getLogger(__name__)


def _sweep(node: Node, started_at: datetime) -> Iterator[object]:
    for step in sweep(node, started_at):
        if isinstance(step, SuspectSource):
            log.error("%s", advice(step.source))
        elif isinstance(step, Totals) and step.unknown:
            log.warning("The sweep could not confirm the owners of %d agents", step.unknown)
        yield step


# Three sweeps an hour: an owner stays confirmed even if one of them fails and the next is slow.
JOBS: dict[str, tuple[timedelta, Callable[[Node, datetime], Iterator[object]]]] = {
    "sweep": (timedelta(minutes=20), _sweep),
    "prune": (timedelta(minutes=10), lambda node, _: prune(node)),
}


def run_if_due(node: Node, name: str, stopping: Callable[[], bool] = lambda: False) -> bool:
    """Run a job unless it is not due or another node has it. True if this node took it."""
    every, steps = JOBS[name]
    if (lease := take_lease(node, name, every)) is None:
        return False
    renewed_at = node.clock()
    with suppress(LeaseLost):
        for _ in steps(node, lease.started_at):
            if stopping():
                lease.release()
                return True
            if node.clock() - renewed_at > LEASE / 4:
                lease.renew()
                renewed_at = node.clock()
        lease.finish(every)
    return True
