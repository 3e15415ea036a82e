"""Time and peak memory of `authsrv sweep` against the example backend on loopback.

Every agent has its own user, an email identity and a live key. One in a hundred has been sold.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass

from sqlalchemy import text

from authsrv.core.node import Node
from authsrv.core.settings import Settings
from authsrv.domain.resources.resources import add_resource
from tests.support.backend import ExampleBackend
from tests.support.crowd import add_crowd, agent_of
from tests.support.postgres import Postgres

SIZES = (10_000, 100_000)

# A child's peak memory starts from its parent's, so a small process stands between.
_METER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
report = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, check=True).stdout
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(json.dumps([json.loads(report), seconds, used.ru_utime + used.ru_stime, peak]))
"""


@dataclass(frozen=True)
class Result:
    database: str
    agents: int
    seconds: float
    cpu_seconds: float  # of the command alone: not the backend's, nor PostgreSQL's
    peak_mib: float


def measure(sizes=SIZES):
    """Yield a `Result` for each database and size."""
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            yield Result("SQLite", size, *_sweep(f"sqlite:///{folder}/authsrv.db", folder, size))
    with Postgres(durable=True) as postgres:
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                yield Result("PostgreSQL", size, *_sweep(postgres.create_database(), folder, size))


def main(sizes=SIZES):
    """Print a Markdown table."""
    print("| Database | Agents | Seconds | CPU seconds | Peak memory, MiB |\n|---|---|---|---|---|")
    for one in measure(sizes):
        figures = f"{one.seconds:.1f} | {one.cpu_seconds:.1f} | {one.peak_mib:.0f}"
        print(f"| {one.database} | {one.agents:,} | {figures} |", flush=True)


def _sweep(database_url, folder, size):
    with ExampleBackend() as api:
        settings = {
            "database_url": database_url,
            "data_dir": folder,
            "agents_url": api.url,
            "agents_token": api.token,
        }
        _fill(Settings(**settings), api, size)
        sold = {agent_of(number) for number in range(0, size, 100)}
        for agent_id in sold:
            api.put(agent_id, "email:buyer@example.com")
        environment = {
            **{name: value for name, value in os.environ.items() if "AUTHSRV_" not in name},
            **{f"AUTHSRV_{name.upper()}": value for name, value in settings.items()},
        }
        command = [sys.executable, "-c", _METER, sys.executable, "-m", "authsrv", "sweep", "--json"]
        ran = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    report, *figures = json.loads(ran.stdout)
    assert report["confirmed"] == size - len(sold)
    assert {ended["agent_id"] for ended in report["ended"]} == sold
    return figures


def _fill(settings, api, size):
    with closing(Node(settings)) as node:
        with node.session.begin() as db:
            resource, _ = add_resource(db, "https://mcp.example.com/mcp", node.clock())
        for start in range(0, size, 5000):
            add_crowd(node, api, resource.id, range(start, min(start + 5000, size)))
        if node.engine.dialect.name == "postgresql":
            with node.session.begin() as db:
                db.execute(text("ANALYZE"))  # as autovacuum would have, on a table that grew


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
