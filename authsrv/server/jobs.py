"""Each worker's background threads: they save usage, send heartbeats and run due jobs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from authsrv.core.clock import READ_EVERY
from authsrv.core.cluster import BEAT_SECONDS, LEASE, Heartbeat, take_lease
from authsrv.core.db.engine import statement_timeout
from authsrv.core.logs import logging_failure
from authsrv.core.node import Node
from authsrv.domain.connections.introspection import UsageTracker
from authsrv.domain.delivery import courier
from authsrv.domain.ownership.recheck import advice
from authsrv.domain.ownership.sweep import Sweep
from authsrv.domain.upkeep import prune

log = logging.getLogger(__name__)

FLUSH_SECONDS = 1
POLL_SECONDS = 15
STOP_SECONDS = 5  # a job that is cut short is resumed when its lease ends


def _sweep(node: Node, started_at: datetime) -> Iterator[object]:
    yield from (sweep := Sweep(node, started_at))
    for source in sweep.held:
        log.error("%s", advice(source))
    if unknown := sweep.counts[None]:
        log.warning("The sweep could not confirm the owners of %d agents", unknown)


# Three sweeps an hour: an owner stays confirmed even if one of them fails and the next is slow.
JOBS: dict[str, tuple[timedelta, Callable[[Node, datetime], Iterator[object]]]] = {
    "sweep": (timedelta(minutes=20), _sweep),
    "prune": (READ_EVERY, lambda node, _: prune(node)),
}


def run_if_due(node: Node, name: str, stopping: Callable[[], bool] = lambda: False) -> bool:
    """Run a job unless it is not due or another node has it. True if this node took it."""
    node.require_trusted_database()
    every, steps = JOBS[name]
    if (lease := take_lease(node, name, every)) is None:
        return False
    renewed_at = node.clock()
    for _ in steps(node, lease.started_at):
        if stopping():
            return True
        if node.clock() - renewed_at > LEASE / 4:
            if not lease.renew():
                return True
            renewed_at = node.clock()
    lease.finish(every)
    return True


class Scheduler:
    def __init__(self, node: Node, *, run_jobs: bool) -> None:
        self._node = node
        self._stopping = threading.Event()
        self._heartbeat = Heartbeat(node)
        self._threads = [self._thread("usage", node.shared(UsageTracker).commit, FLUSH_SECONDS)]
        if run_jobs:
            self._threads.append(self._thread("presence", self._heartbeat.announce, BEAT_SECONDS))
            for name in JOBS:
                job = partial(run_if_due, node, name, self._stopping.is_set)
                self._threads.append(self._thread(name, job, POLL_SECONDS))

    def start(self) -> None:
        courier(self._node).start()
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        deadline = time.monotonic() + STOP_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        for last in self._node.shared(UsageTracker).commit, self._heartbeat.withdraw:
            with statement_timeout(2), logging_failure("clean-up"):
                last()

    def _thread(self, name: str, work: Callable[[], object], seconds: float) -> threading.Thread:
        def repeat() -> None:
            while not self._stopping.is_set():
                with logging_failure(f"{name} job"):
                    work()
                self._stopping.wait(seconds)

        return threading.Thread(target=repeat, name=name, daemon=True)
