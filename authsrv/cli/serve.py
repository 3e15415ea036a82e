import json
import logging
import os
import tempfile
from contextlib import closing
from pathlib import Path

import click
import uvicorn

from authsrv.app import create_app
from authsrv.cli.gateway import gateway_option
from authsrv.core import logs
from authsrv.core.node import Node
from authsrv.core.settings import load_settings
from authsrv.server.gateways import Gateways
from authsrv.server.http import GATEWAY_FILES, UVICORN, check_port

log = logging.getLogger(__name__)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--workers", default=1, show_default=True, type=click.IntRange(1))
@gateway_option(help="Also guard the MCP server that this file describes. Repeatable.")
@click.pass_context
def serve(
    context: click.Context, host: str, port: int, workers: int, gateways: tuple[Path, ...]
) -> None:
    """Run the server, with its ownership sweep and pruning."""
    # Fail here, once and in one line, rather than in every worker.
    settings = load_settings(port)
    check_port(host, port)
    settings.resolve_secret_key()
    with closing(Node(settings, migrate=True)) as node:
        guarded = Gateways(create_app(node), gateways).all if gateways else []

    os.environ["AUTHSRV_ISSUER"] = settings.issuer
    os.environ[GATEWAY_FILES] = json.dumps([str(file) for file in gateways])
    if settings.metrics_token and workers > 1:
        counts = context.with_resource(tempfile.TemporaryDirectory(prefix="authsrv-metrics-"))
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = counts
    logs.configure()
    log.info("authsrv is at %s, listening on %s:%d", settings.issuer, host, port)
    for gateway in guarded:
        log.info("%s is guarded at %s", gateway.upstream.name, gateway.resource)
    uvicorn.run(
        "authsrv.server.http:create_front",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        **UVICORN,
    )
