"""What a load balancer and Prometheus ask: /healthz, /readyz and /metrics."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from flask import Flask, Response, current_app, request
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.multiprocess import MultiProcessCollector
from sqlalchemy import select

from authsrv.core.cluster import disagreements
from authsrv.core.db.engine import OUTAGES
from authsrv.core.db.storage import free_bytes, probe_write
from authsrv.core.errors import InvalidToken
from authsrv.core.secrets import digest, matches
from authsrv.core.settings import Settings
from authsrv.domain.outbox.queue import count_messages
from authsrv.domain.ownership.statuses import ownership_health
from authsrv.domain.writes.queries import recent_outcomes, unknown_writes
from authsrv.guard.protocol.oauth import bearer_token
from authsrv.web.context import MachineBlueprint, db, node, now

MOST_CODES = 100

_probes = MachineBlueprint("health", __name__)
_metrics = MachineBlueprint("metrics", __name__)


class Counts:
    """What this worker has counted."""

    def __init__(self) -> None:
        self.registry = ours = CollectorRegistry()
        seconds = Histogram(
            "authsrv_request_seconds",
            "Time to answer a request",
            ("route", "status"),
            buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10),
            registry=ours,
        )
        self.timer = cache(seconds.labels)
        counter = partial(Counter, registry=ours)
        about = "Calls to which a gateway's server gave no usable reply"
        self.upstream_failures = counter("authsrv_upstream_failures", about, ("resource",))
        about = "Requests and tool calls that were refused"
        self._refusals = counter("authsrv_refusals", about, ("code",))
        self._codes: set[str] = set()

    def refused(self, code: str) -> None:
        """Count a refusal. An operator's code can make up any number of codes, so cap them."""
        if len(self._codes) < MOST_CODES and re.fullmatch(r"\w{1,40}", code, re.ASCII):
            self._codes.add(code)
        self._refusals.labels(code if code in self._codes else "other").inc()


def install(app: Flask, settings: Settings) -> None:
    app.register_blueprint(_probes)
    if settings.metrics_token:
        app.extensions["metrics"] = Counts()
        app.register_blueprint(_metrics)


@_probes.get("/healthz")
def alive() -> dict[str, str]:
    return {"status": "ok"}


@_probes.get("/readyz")
def ready() -> dict[str, str]:
    db().execute(select(1))
    return {"status": "ok"}


@_metrics.get("/metrics")
def scrape() -> Response:
    sent = bearer_token(request.headers.get("Authorization", ""))
    if not matches(sent, digest(str(node().settings.metrics_token))):
        raise InvalidToken("Send AUTHSRV_METRICS_TOKEN as the bearer token.")
    registry = CollectorRegistry()
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # each worker counts in a file there
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    else:
        registry.register(current_app.extensions["metrics"].registry)
    registry.register(_DatabaseCollector())
    return Response(generate_latest(registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)


class _DatabaseCollector:
    """Collect the gauges that are read from the database at each scrape."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        up = True
        try:
            yield from _database_gauges()
        except OUTAGES:
            up = False
        yield _gauge("database_up", "Whether the database answered", up)
        with suppress(*OUTAGES):
            db().close()  # the write takes a connection of its own
        is_writable = up and not probe_write(node().engine)
        yield _gauge("database_writable", "Whether the database took a write", is_writable)
        if (free := free_bytes(node().engine)) is not None:
            yield _gauge("disk_free_bytes", "Space left on SQLite's disk", free)


def _database_gauges() -> Iterator[GaugeMetricFamily]:
    about = "Writes in the last 5 minutes, on all nodes"
    outcomes = {(outcome,): count for outcome, count in recent_outcomes(db(), now()).items()}
    yield _gauges("recent_writes", about, outcomes, "outcome")
    about = "Writes of the last 24 hours that may or may not have moved money"
    yield _gauge("unknown_writes", about, len(unknown_writes(db(), now())))

    oldest, paused = ownership_health(db(), now())
    age = (now() - oldest).total_seconds() if oldest else 0
    about = "Longest time since a source answered for a connected agent; at 3600, calls wait on it"
    yield _gauge("oldest_unconfirmed_ownership_seconds", about, age)
    about = "Connected agents that their source disowns, or says are gone"
    yield _gauge("paused_ownerships", about, paused)

    about = "Differences in secret key or issuer between this node and the others"
    yield _gauge("node_disagreements", about, len(disagreements(db(), node().settings, now())))
    about = "Mails, push messages and webhooks that have not been delivered"
    yield _gauges("outbox_messages", about, count_messages(db()), "kind", "state")


def _gauge(name: str, about: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"authsrv_{name}", about, value)


def _gauges(name: str, about: str, counts: dict[Any, int], *labels: str) -> GaugeMetricFamily:
    """`counts` has a count for each tuple of the labels' values."""
    gauges = GaugeMetricFamily(f"authsrv_{name}", about, labels=labels)
    for values, count in counts.items():
        gauges.add_metric(values, count)
    return gauges
