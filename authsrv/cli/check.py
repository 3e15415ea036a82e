from dataclasses import asdict
from pathlib import Path

import click

from authsrv.cli.console import json_option, to_json
from authsrv.cli.gateway import gateway_option


@click.command()
@gateway_option(help="Also try this gateway file against its upstream. Repeatable.")
@json_option
def check(gateways: tuple[Path, ...], as_json: bool) -> None:
    """Try the settings and every service they name. Exits 1 if any fails."""
    from authsrv.server.checks import run_checks

    results = []
    for result in run_checks(gateways):
        results.append(result)
        if not as_json:
            mark = click.style("ok  ", "green") if result.ok else click.style("FAIL", "red")
            click.echo(f"{mark}  {result.check}: {result.detail}")
            if result.fix:
                click.echo(f"      {result.fix}")
    if as_json:
        click.echo(to_json([asdict(result) for result in results], 2))
    if not all(result.ok for result in results):
        raise SystemExit(1)
