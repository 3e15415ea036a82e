from dataclasses import asdict

import click

from authsrv.cli.console import json_option, to_json
from authsrv.server.checks import Finding, run_checks


@click.command()
@json_option
def check(as_json: bool) -> None:
    """Try the settings and every service they name. Exits 1 if any fails."""
    findings = []
    for finding in run_checks():
        findings.append(finding)
        if not as_json:
            _print(finding)
    if as_json:
        click.echo(to_json([asdict(finding) for finding in findings], 2))
    if not all(finding.ok for finding in findings):
        raise SystemExit(1)


def _print(finding: Finding) -> None:
    mark = click.style("ok  ", "green") if finding.ok else click.style("FAIL", "red")
    click.echo(f"{mark}  {finding.check}: {finding.detail}")
    if finding.fix:
        click.echo(f"      {finding.fix}")
