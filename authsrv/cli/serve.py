"""`serve`, `check` and `demo`: running the server."""

import logging
import os
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import click

from authsrv.app import create_app
from authsrv.cli import console
from authsrv.core import logs
from authsrv.core.errors import RequestError, about_field
from authsrv.core.node import Node
from authsrv.core.settings import DEFAULT_PORT, load_settings
from authsrv.guard.protocol.pinned import pinning
from authsrv.server.checks import run_checks
from authsrv.server.gateways import Gateways
from authsrv.server.http import check_port
from authsrv.server.workers import Launch, grace_seconds, run

log = logging.getLogger(__name__)

_OPEN_TO_ALL = (
    "%s has neither [agents] nor multi_tenant, so anyone who signs in can spend its server's money."
    " It runs on loopback only"
)
_ONE_WORKER = (
    "It has a command, so it needs one worker: each would start its own copy of the server, and the"
    " copies would not share their state. Leave out --workers, and serve this file on one node."
)


port_option = click.option(
    "--port",
    default=DEFAULT_PORT,
    show_default=True,
    type=click.IntRange(1, 65535),
    envvar="PORT",
    help="The port to listen on. Hosts that assign one set it in PORT.",
)
gateway_option = partial(
    click.option,
    "--gateway",
    "gateways",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@port_option
@click.option(
    "--workers",
    default=1,
    show_default=True,
    type=click.IntRange(1),
    help="Worker processes. Use one for each core.",
)
@gateway_option(help="Also guard the MCP server that this file describes. Repeatable.")
@click.pass_context
def serve(
    context: click.Context, host: str, port: int, workers: int, gateways: tuple[Path, ...]
) -> None:
    """Run the server, with its ownership sweep and pruning."""
    # Fail here, once and in one line, rather than in every worker.
    settings = load_settings(port)
    check_port(host, port)
    settings = settings.model_copy(update={"secret_key": settings.resolve_secret_key()})
    with closing(Node(settings, migrate=True)) as node, pinning({}) as files:
        app = create_app(node)
        guarded = Gateways(app, gateways).all if gateways else []
    for gateway in guarded:
        with about_field(str(gateway.path)):
            gateway.check_reachable_at(host)
            if gateway.file.command and workers > 1:
                raise RequestError(_ONE_WORKER)

    if settings.metrics_token and workers > 1:
        counts = context.with_resource(tempfile.TemporaryDirectory(prefix="authsrv-metrics-"))
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = counts
    logs.configure()
    log.info("authsrv is at %s, listening on %s:%d", settings.issuer, host, port)
    for gateway in guarded:
        for backend in gateway.backends.values():
            log.info("%s is guarded at %s", backend.name, gateway.resource)
        if gateway.file.is_open_to_all:
            log.warning(_OPEN_TO_ALL, gateway.path)
    if guarded:
        log.info("Add that URL to an app, or make a key at %s", node.url("/keys/new"))
    if node.prints_codes:
        log.info("No mail server is set, so sign-in codes are printed here")
    grace = grace_seconds(gateway.file.timeout for gateway in guarded)
    run(Launch(settings, gateways, files), host, port, workers, grace)


@click.command()
@gateway_option(help="Also try this gateway file against its upstream. Repeatable.")
@console.json_option
def check(gateways: tuple[Path, ...]) -> None:
    """Try the settings and every service they name. Exits 1 if any fails."""
    results = []
    for name, detail, fix in run_checks(gateways):
        results.append({"check": name, "ok": not fix, "detail": detail, "fix": fix})
        if not console.wants_json():
            mark = click.style("FAIL", "red") if fix else click.style("ok  ", "green")
            click.echo(f"{mark}  {name}: {detail}" + (f"\n      {fix}" if fix else ""))
    if console.wants_json():
        click.echo(console.to_json(results, 2))
    if not all(result["ok"] for result in results):
        raise SystemExit(1)


@click.command()
@port_option
@click.option("--public-url", metavar="URL", help="The address of an HTTPS tunnel to that port.")
@click.option("--try", "with_tour", is_flag=True, help="Also sign in, read, trade and revoke.")
def demo(port: int, public_url: str | None, with_tour: bool) -> None:
    """Run authsrv and a paper-trading MCP server on one port."""
    try:
        from authsrv.demo.host import run
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"The demo needs the mcp extra ({error.name} is missing)."
            ' In a clone of authsrv, run: pip install ".[mcp]"'
        ) from None
    run(port, public_url, with_tour=with_tour)
