"""A real PostgreSQL server in a temporary folder."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from tests.support.programs import free_port, require, running


class Postgres:
    """A context manager. Unless `durable`, commits do not wait for the disk."""

    def __init__(self, *, durable=False):
        versions = Path("/usr/lib/postgresql").glob("*/bin")
        newest_first = sorted(versions, key=lambda path: float(path.parent.name), reverse=True)
        self.bin = Path(require("initdb", *newest_first)).resolve().parent
        self.durable = durable
        self.port = free_port()
        self._numbers = itertools.count(1)
        self._server = ExitStack()
        # PostgreSQL refuses to run as root.
        self.user = {"user": "nobody"} if os.geteuid() == 0 else {}

    def __enter__(self):
        with ExitStack() as cleanup:
            # Not under pytest's tmp_path, which another user cannot enter.
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory("-postgres")))
            if self.user:
                shutil.chown(self.folder, **self.user)
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
            subprocess.run(
                [self.bin / "initdb", "--no-sync", *options, "data"],
                check=True,
                stdout=subprocess.DEVNULL,
                cwd=self.folder,
                **self.user,
            )
            self.start()
            cleanup.callback(self.stop)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def start(self):
        """Start, or start again on the same port with the same data."""
        command = [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", self.port]
        command += ["--unix_socket_directories=", "--max_connections=200"]
        if not self.durable:
            command += ["--fsync=off", "--full_page_writes=off"]
        self._server.enter_context(
            running(
                command,
                port=self.port,
                log=self.folder / "log",
                ready=self._accepts_queries,
                stop=signal.SIGINT,  # "fast" shutdown; SIGTERM waits for every client to leave
                cwd=self.folder,
                **self.user,
            )
        )

    def stop(self):
        """Shut down, cutting every open connection."""
        self._server.close()

    def create_database(self, template=None):
        """The SQLAlchemy URL, as text, of a new database.

        `template` is the URL of a database to copy; nobody may be connected to it.
        """
        name = f"test_{next(self._numbers)}"
        source = make_url(template).database if template else "template1"
        # Copying files is quicker. Before PostgreSQL 15 it was the only way, and had no option.
        version = float((self.folder / "data" / "PG_VERSION").read_text())
        strategy = "STRATEGY FILE_COPY" if version >= 15 else ""
        self._execute(f'CREATE DATABASE "{name}" TEMPLATE "{source}" {strategy}')
        return f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/{name}"

    def drop_database(self, url):
        self._execute(f'DROP DATABASE "{make_url(url).database}" WITH (FORCE)')

    def _execute(self, statement):
        address = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        with psycopg.connect(address, autocommit=True) as connection:
            connection.execute(statement)

    def _accepts_queries(self):
        try:
            self._execute("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True
