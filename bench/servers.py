"""The processes under test share one core with PostgreSQL. wrk and the upstream have another."""

import json
import os
import sys
import tempfile
from base64 import b64encode
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psycopg

from authsrv.core.settings import Settings
from bench import data
from tests.support.postgres import Postgres
from tests.support.programs import free_port, require, running

HERE = Path(__file__).parent
if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
    raise SystemExit("The benchmarks need Linux and two cores.")
SERVER_CORE, *_, CLIENT_CORE = sorted(os.sched_getaffinity(0))

SQLITE, POSTGRESQL = DATABASES = ("SQLite", "PostgreSQL")

_GATEWAY_FILE = """
resource = "{resource}"
upstream = "{upstream}/mcp"
rate_limit = "1000000/minute"
tools.ping.rule = "read"
tools.pay = {{ rule = "write", summary = "Pay" }}
"""


@contextmanager
def on_core(core):
    """A process started within the block stays on that core, with all its threads and children."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@dataclass(frozen=True)
class Store:
    """A filled database of authsrv's, with the resource's id and secret."""

    database: str
    tokens: int
    url: str
    credentials: tuple[str, str]


@dataclass(frozen=True)
class Server:
    name: str
    tokens: int
    url: str
    credentials: tuple[str, str]
    pid: int
    helper_pids: tuple[int, ...]  # PostgreSQL, and any other server that works for this one

    @property
    def authorization(self):
        return "Basic " + b64encode(":".join(self.credentials).encode()).decode()

    def cpu_seconds(self):
        """Used so far by the server, its helpers and their children."""
        ticks = 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):  # the process has ended
                fields = path.read_text().rpartition(")")[2].split()
                pid, parent = int(path.parent.name), int(fields[1])
                if {pid, parent} & {self.pid, *self.helper_pids}:
                    ticks += sum(map(int, fields[11:15]))
        return ticks / os.sysconf("SC_CLK_TCK")

    def megabytes(self, kind):
        lines = Path(f"/proc/{self.pid}/smaps_rollup").read_text().splitlines()
        return (
            next(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) * 1024 / 1e6
        )


class Rig(ExitStack):
    """One durable PostgreSQL for every server, and a folder for SQLite's files and the logs."""

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        with on_core(SERVER_CORE):
            self.postgres = self.enter_context(Postgres(durable=True))
            address = f"postgresql://postgres@127.0.0.1:{self.postgres.port}"
            with psycopg.connect(address, autocommit=True) as db:
                # The defaults are for a very small machine.
                db.execute("ALTER SYSTEM SET shared_buffers = '2GB'")
                db.execute("ALTER SYSTEM SET max_wal_size = '8GB'")
            self.postgres.stop()
            self.postgres.start()
        self._postgres_pid = int(
            (self.postgres.folder / "data/postmaster.pid").read_text().split()[0]
        )
        return self

    def settings(self, url):
        return Settings(database_url=url, data_dir=self.folder)

    def store(self, database, tokens):
        on_disk = f"sqlite:///{self.folder}/{tokens}.db"
        url = on_disk if database == SQLITE else self.postgres.create_database()
        return Store(database, tokens, url, data.fill(self.settings(url), tokens))

    @contextmanager
    def authsrv(self, store, upstream=None):
        """With an `upstream`, it is also that server's gateway."""
        port = free_port()
        command = [sys.executable, "-m", "authsrv", "serve", "--port", port]
        if upstream:
            file = self.folder / f"{port}.toml"
            file.write_text(_GATEWAY_FILE.format(resource=data.RESOURCE, upstream=upstream.url))
            command += ["--gateway", file]
        env = {"AUTHSRV_DATABASE_URL": store.url, "AUTHSRV_DATA_DIR": str(self.folder)}
        with self._run(store.database, store.tokens, store.credentials, command, port, env) as one:
            yield one

    def peer(self, tokens):
        port, credentials = free_port(), ("mcp", "s" * 46)
        options = {
            "port": port,
            "database": self.postgres.create_database().replace("+psycopg", ""),
            "resource": data.RESOURCE,
            "app": data.APP,
            "server": dict(zip(("client_id", "client_secret"), credentials, strict=True)),
            "tokens": tokens,
            "refreshTokens": data.REFRESH_TOKENS,
        }
        command = [require("node"), HERE / "peer.mjs", json.dumps(options)]
        env = {"NODE_ENV": "production"}
        return self._run("oidc-provider", tokens, credentials, command, port, env)

    def upstream(self, tokens):
        port = free_port()
        command = [require("node"), HERE / "upstream.mjs", port]
        return self._run("The upstream alone", tokens, ("", ""), command, port, {}, CLIENT_CORE)

    @contextmanager
    def proxy(self, peer, upstream):
        port = free_port()
        options = {
            "port": port,
            "issuer": peer.url,
            "authorization": peer.authorization,
            "resource": data.RESOURCE,
            "upstream": f"{upstream.url}/mcp",
        }
        command = [require("node"), HERE / "proxy.mjs", json.dumps(options)]
        with self._run("Node proxy", peer.tokens, peer.credentials, command, port, {}) as proxy:
            yield replace(proxy, helper_pids=(peer.pid, *peer.helper_pids))

    def tools(self, factory, authsrv):
        """An MCP server of tools.py, which asks `authsrv` if it is guarded."""
        port = free_port()
        command = [sys.executable, "-m", "uvicorn", f"bench.tools:{factory}", "--factory"]
        command += ["--port", port, "--log-level", "warning", "--app-dir", HERE.parent]
        env = {
            "AUTHSRV_ISSUER": authsrv.url,
            "AUTHSRV_RESOURCE": data.RESOURCE,
            "AUTHSRV_CLIENT_ID": authsrv.credentials[0],
            "AUTHSRV_CLIENT_SECRET": authsrv.credentials[1],
        }
        return self._run(factory, authsrv.tokens, authsrv.credentials, command, port, env)

    @contextmanager
    def _run(self, name, tokens, credentials, command, port, env, core=SERVER_CORE):
        log, url = self.folder / f"{port}.log", f"http://127.0.0.1:{port}"
        with ExitStack() as stack:
            with on_core(core):
                process = stack.enter_context(
                    running(command, port=port, log=log, env=env, cwd=self.folder)
                )
            yield Server(name, tokens, url, credentials, process.pid, (self._postgres_pid,))
