"""The databases, each filled once for the whole run, and the servers that a part starts on them."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import click
import psycopg

from bench import data, history
from bench.data import DATABASES, SQLITE, Store
from bench.processes import Server
from tests.support.postgres import Postgres
from tests.support.programs import free_port, require, running

HERE = Path(__file__).parent
AUTHSRV = (sys.executable, "-m", "authsrv")

_GATEWAY_FILE = """
resource = "{resource}"
upstream = "{upstream}/mcp"
rate_limit = "1000000/minute"
tools.ping.rule = "read"
tools.pay = {{ rule = "write", summary = "Pay" }}
tools.tip = {{ rule = "write", summary = "Tip", amount = "usd" }}
"""


@dataclass(frozen=True)
class Plan:
    seed: int
    rounds: int
    small: bool

    @property
    def size(self):
        """The usual number of tokens, from which the other sizes follow."""
        return 2_000 if self.small else 100_000


class Rig(ExitStack):
    """One durable PostgreSQL for every server, and a folder for SQLite's files and the logs."""

    def __init__(self, plan):
        super().__init__()
        self.plan, self._stores, self._part = plan, {}, None

    def __enter__(self):
        compileall.compile_dir(HERE.parent / "authsrv", quiet=1)  # as installing it does
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory("-bench")))
            self._filling = stack.enter_context(ThreadPoolExecutor(1))
            self.postgres = stack.enter_context(Postgres(durable=True))
            address = f"postgresql://postgres@127.0.0.1:{self.postgres.port}"
            with psycopg.connect(address, autocommit=True) as db:
                # The defaults are for a very small machine.
                db.execute("ALTER SYSTEM SET shared_buffers = '2GB'")
                db.execute("ALTER SYSTEM SET max_wal_size = '8GB'")
            self.postgres.stop()
            self.postgres.start()
            pid_file = self.postgres.folder / "data/postmaster.pid"
            self._postgres_pid = int(pid_file.read_text().split()[0])
            self.push(stack.pop_all())
        return self

    @contextmanager
    def part(self):
        """Servers that are started within the block are stopped at its end."""
        outer = self._part
        try:
            with ExitStack() as self._part:
                yield
        finally:
            self._part = outer

    def pairs(self, start):
        """For each database, call `start` on the usual store and on the one ten times as large."""
        return [
            tuple(map(start, pair)) for pair in zip(self.stores(), self.stores(10), strict=True)
        ]

    def stores(self, times=1):
        """The run's SQLite and PostgreSQL databases, at the usual size or a multiple of it."""
        if times not in self._stores:
            self._stores[times] = self.new_stores(self.plan.size * times)
        return self._stores[times]

    def new_stores(self, size):
        started = time.monotonic()
        sqlite, postgresql = (self.empty_store(database, size) for database in DATABASES)
        filling = self._filling.submit(self._fill, postgresql)
        stores = [self._fill(sqlite), filling.result()]
        click.echo(f"({size:,} tokens filled in {time.monotonic() - started:.0f} s)\n", err=True)
        return stores

    def empty_pairs(self, size):
        """For each database, a store that is meant for `size` rows, and one for ten times that."""
        return [[self.empty_store(one, size * times) for times in (1, 10)] for one in DATABASES]

    def empty_store(self, database, size=0, folder=None, resource=data.RESOURCE):
        """Call it from one thread only, because Alembic has global state."""
        folder = folder or Path(tempfile.mkdtemp(dir=self.folder))
        on_disk = f"sqlite:///{folder}/authsrv.db"
        url = on_disk if database == SQLITE else self.postgres.create_database()
        return data.create(Store(database, size, url, folder, resource))

    def _fill(self, store):
        data.fill(store)
        history.fill(store, self.plan.seed)
        data.tidy(store)
        return store

    def authsrv(self, store, upstream=None, reads=(), port=None, **settings):
        """With an `upstream`, it is also that server's gateway. `reads` names further tools."""
        port = port or free_port()
        command = [*AUTHSRV, "serve", "--port", port]
        if upstream:
            file = self.folder / f"{port}.toml"
            rules = _GATEWAY_FILE.format(resource=store.resource, upstream=upstream.url)
            file.write_text(rules + "".join(f'tools.{name}.rule = "read"\n' for name in reads))
            command += ["--gateway", file]
        server = self._run(f"authsrv, {store.database}", command, port, store.env(**settings))
        return _using(store, server, upstream_pids=upstream.upstream_pids if upstream else ())

    def command(self, store, *words, expect="", **settings):
        """Run an `authsrv` command to its end, and return its output."""
        env = os.environ | store.env(**settings)
        command = [*AUTHSRV, *map(str, words)]
        ran = subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True)
        if ran.returncode or expect not in ran.stdout:
            raise RuntimeError(f"{words}: wanted {expect!r}: {ran.stdout[-600:]}{ran.stderr}")
        return ran.stdout

    def demo(self):
        """`authsrv demo`, which has authsrv, its MCP server and SQLite in one process."""
        port, parent = free_port(), Path(tempfile.mkdtemp(dir=self.folder))
        (parent / "authsrv-demo").mkdir()
        store = self._fill(
            self.empty_store(SQLITE, min(self.plan.size, 10_000), parent / "authsrv-demo")
        )
        env = {"AUTHSRV_DATA_DIR": str(parent)}
        return _using(
            store, self._run("authsrv demo", [*AUTHSRV, "demo", "--port", port], port, env)
        )

    def tools(self, factory, authsrv=None):
        """An MCP server of tools.py, which asks `authsrv` if it is guarded."""
        port = free_port()
        command = [sys.executable, "-m", "uvicorn", f"bench.tools:{factory}", "--factory"]
        command += ["--port", port, "--log-level", "warning", "--app-dir", HERE.parent]
        if not authsrv:
            return replace(self._run("no guard", command, port), tokens=1)
        env = {
            "AUTHSRV_ISSUER": authsrv.url,
            "AUTHSRV_RESOURCE": data.RESOURCE,
            "AUTHSRV_CLIENT_ID": authsrv.credentials[0],
            "AUTHSRV_CLIENT_SECRET": authsrv.credentials[1],
        }
        server = self._run(f"guarded, {authsrv.store.database}", command, port, env)
        return _using(authsrv.store, server, pids=server.pids + authsrv.pids)

    def peer(self):
        port, credentials, size = free_port(), ("mcp", "s" * 46), self.plan.size
        options = {
            "port": port,
            "database": self.postgres.create_database().replace("+psycopg", ""),
            "resource": data.RESOURCE,
            "app": data.APP,
            "server": dict(zip(("client_id", "client_secret"), credentials, strict=True)),
            "tokens": size,
            "refreshTokens": min(size, data.REFRESH_TOKENS),
        }
        server = self._node("oidc-provider", "peer.mjs", options)
        spare = data.refresh_tokens(size)
        return replace(server, tokens=size, credentials=credentials, refresh_tokens=spare)

    def upstream(self, tools=(), results=None):
        """It also lists `tools`, and answers a call of each name in `results` with that result."""
        port = free_port()
        file = self.folder / f"{port}.json"
        file.write_text(json.dumps({"tools": tools, "results": results or {}}))
        server = self._node("the upstream", "upstream.mjs", {"port": port, "file": str(file)})
        return replace(server, tokens=1, pids=(), upstream_pids=server.pids[:1])

    def proxy(self, peer, upstream):
        options = {
            "port": free_port(),
            "issuer": peer.url,
            "authorization": peer.authorization,
            "resource": data.RESOURCE,
            "upstream": f"{upstream.url}/mcp",
        }
        server = self._node("the Node proxy", "proxy.mjs", options)
        pids = {"pids": server.pids + peer.pids, "upstream_pids": upstream.upstream_pids}
        return replace(server, tokens=peer.tokens, **pids)

    def _node(self, name, script, options):
        command = [require("node"), HERE / script, json.dumps(options)]
        return self._run(name, command, options["port"], {"NODE_ENV": "production"})

    def _run(self, name, command, port, env=None):
        log = self.folder / f"{port}.log"
        process = self._part.enter_context(
            running(command, port=port, log=log, env=env, cwd=self.folder)
        )
        return Server(name, f"http://127.0.0.1:{port}", (process.pid, self._postgres_pid))


def _using(store, server, **more):
    held = {"tokens": store.tokens, "credentials": store.credentials}
    return replace(server, store=store, refresh_tokens=store.refresh_tokens, **held, **more)
