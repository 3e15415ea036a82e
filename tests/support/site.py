"""A running authsrv with one registered resource, in this process or as a real one."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta
from unittest import mock

import httpx2
import uvicorn
from click.testing import CliRunner

from authsrv.app import create_app
from authsrv.cli import main
from authsrv.core.node import Node
from authsrv.core.settings import load_settings
from authsrv.domain.operator.servers import list_agents
from authsrv.domain.resources.resources import add_resource, all_resources, get_resource
from authsrv.server import http
from authsrv.server.front import Front
from authsrv.server.http import UVICORN
from tests.support.actors import App, Person, Resource
from tests.support.programs import free_port, running

http.LINGER_SECONDS = 0  # for servers in this process, which no proxy is in front of

RESOURCE = "https://mcp.example.com/mcp"
START = datetime(2026, 3, 10, 12, 0, 30, tzinfo=UTC)  # so that no test depends on when it runs


class MovedClock:
    """Starts at a fixed time, and runs on from wherever a test has moved it."""

    def __init__(self, start=START):
        self.start, self.offset = start, timedelta()
        self._made_at = time.monotonic()

    def __call__(self):
        return self.start + self.offset + timedelta(seconds=time.monotonic() - self._made_at)

    def advance(self, **span):
        self.offset += timedelta(**span)


class Site:
    """`node` shares the server's database. `url` is where it listens; `issuer`, what it says."""

    def __init__(self, node, mailbox, environment, url, transport, resource):
        self.node, self.clock, self.mailbox = node, node.clock, mailbox
        self.environment, self.issuer, self.url = environment, node.settings.issuer, url
        self._transport, self._clients = transport, ExitStack()
        self.http = self.new_http()
        with node.session() as db:
            first = resource and not all_resources(db)
        self.resource = self.add_resource(resource) if first else None

    def new_http(self, **options):
        client = httpx2.Client(
            base_url=self.url, transport=self._transport(), trust_env=False, timeout=30, **options
        )
        return self._clients.enter_context(client)

    def close(self):
        self._clients.close()

    def add_resource(self, url, **options):
        with self.node.session.begin() as db:
            resource, secret = add_resource(db, url, self.clock(), **options)
        return Resource(self, resource.url, resource.id, secret)

    def list_agents(self, owners):
        with self.node.session.begin() as db:
            return list_agents(db, get_resource(db, self.resource.url), owners, self.clock())

    def person(self):
        return Person(self)

    def sign_in(self, email):
        person = self.person()
        person.sign_in(email)
        return person

    def register(self, **metadata):
        return App.register(self, **metadata)

    def cli(self, *arguments, input=None):
        """Run a command in this process, on the site's database and clock."""
        words = [*map(str, arguments)]
        return CliRunner().invoke(main, words, input, self.environment, False, obj=self.clock)

    def records(self, *arguments):
        result = self.cli(*arguments, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)


def _environment(database_url, mailbox, folder, settings):
    given = {
        "database_url": database_url,
        "data_dir": folder / "data",
        "smtp_url": mailbox.url,
        "mail_from": "authsrv <no-reply@example.com>",
        **settings,
    }
    return {
        f"AUTHSRV_{name.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
        for name, value in given.items()
        if value is not None
    }


def _node(environment, clock):
    with mock.patch.dict("os.environ", environment):
        return Node(load_settings(), clock, migrate=True)


@contextmanager
def local_site(
    database_url,
    mailbox,
    folder,
    *,
    listen=False,
    port=None,
    clock=None,
    resource=RESOURCE,
    gateways=(),
    **settings,
):
    """Flask alone, called through WSGI; with `listen`, the ASGI front on a port. No job runs."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    environment = _environment(database_url, mailbox, folder, {"issuer": url, **settings})
    with ExitStack() as stack:
        node = stack.enter_context(closing(_node(environment, clock or MovedClock())))
        if listen:
            front = Front(node, run_jobs=False, gateways=gateways)
            flask = front.app
            stack.enter_context(serving(front, port))
        else:
            flask, url = create_app(node), node.settings.issuer

        def transport():
            return httpx2.HTTPTransport(verify=False) if listen else httpx2.WSGITransport(flask)

        site = stack.enter_context(
            closing(Site(node, mailbox, environment, url, transport, resource))
        )
        site.flask = flask
        yield site


@contextmanager
def live_site(
    database_url,
    mailbox,
    folder,
    *,
    port=None,
    workers=1,
    resource=RESOURCE,
    gateways=(),
    **settings,
):
    """`authsrv serve` in its own process, as `site.process`, with its output in `site.log`."""
    port = port or free_port()
    url, log = f"http://127.0.0.1:{port}", folder / f"authsrv-{port}.log"
    environment = _environment(database_url, mailbox, folder, {"issuer": url, **settings})
    command = [sys.executable, "-m", "authsrv", "serve", "--port", port, "--workers", workers]
    command += [f"--gateway={file}" for file in gateways]
    with (
        running(command, port=port, log=log, env=environment) as process,
        closing(_node(environment, lambda: datetime.now(UTC))) as node,
        closing(
            Site(
                node,
                mailbox,
                environment,
                url,
                lambda: httpx2.HTTPTransport(verify=False),
                resource,
            )
        ) as site,
    ):
        site.process, site.log = process, log
        yield site


@contextmanager
def serving(asgi_app, port):
    """Serve an ASGI app from a thread of this process."""
    server = uvicorn.Server(uvicorn.Config(asgi_app, port=port, **UVICORN))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    eventually(lambda: server.started)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def eventually(condition, seconds=20):
    """Wait for something that another thread or process brings about, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def in_parallel(*calls):
    """Start the calls at the same instant, each on its own thread, and return their results."""
    start = threading.Barrier(len(calls))

    def run(call):
        start.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))
