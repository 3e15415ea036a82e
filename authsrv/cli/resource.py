from typing import TextIO

import click
from pydantic import ValidationError

from authsrv.cli import console
from authsrv.core.heartbeat import current_issuer
from authsrv.core.settings import load_settings
from authsrv.domain.admin import listings, operator
from authsrv.domain.connections.limit_fields import Limits, parse_limits
from authsrv.domain.keys.onboarding import offer_onboarding
from authsrv.domain.resources import resources
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.scopes import Scopes


@click.group()
def resource() -> None:
    """Register the MCP servers that tokens are for."""


@resource.command()
@click.argument("url")
@click.option("--name", help="What pages call it. By default, its host.")
@click.option(
    "--scopes",
    type=console.TEXT_FILE,
    help="A JSON list of its own scopes, lowest first: name, label, description, writes.",
)
@console.json_option
def add(url: str, name: str | None, scopes: TextIO | None, as_json: bool) -> None:
    """Register an MCP server and print its credentials, once."""
    own_scopes = _read_scopes(scopes) if scopes else None
    with console.transaction() as (db, now):
        added, secret = resources.add_resource(db, url, now, name=name, scopes=own_scopes)
        issuer = current_issuer(db, load_settings(), now)
    _print_credentials(issuer, added, secret, as_json)


@resource.command()
@click.argument("url")
@console.json_option
def rotate(url: str, as_json: bool) -> None:
    """Replace a server's secret. The old one stops at once; connections are kept."""
    with console.transaction() as (db, now):
        found, secret = operator.rotate_resource(db, url, now)
        issuer = current_issuer(db, load_settings(), now)
    _print_credentials(issuer, found, secret, as_json)


@resource.command("list")
@console.json_option
def list_resources(as_json: bool) -> None:
    """List the registered servers."""
    with console.transaction() as (db, _):
        records = listings.resources(db)
    console.print_records(
        records, as_json, "No server is registered. Run `authsrv resource add URL`."
    )


@resource.command()
@click.argument("url")
@click.option("--scope", help="The scope of its keys. By default, the lowest.")
@console.confirm_option
@console.daily_limit_option
@click.option("--off", is_flag=True, help="Turn onboarding off. Keys already made are kept.")
def onboarding(
    url: str, scope: str | None, confirm: str, daily_limit: str | None, off: bool
) -> None:
    """Let agents get a key for this server without a browser."""
    with console.transaction() as (db, now):
        if off:
            operator.disable_onboarding(db, url, now)
        else:
            limits = parse_limits({"confirm": confirm, "daily_limit": daily_limit}).over(Limits())
            scope = offer_onboarding(db, url, scope, limits, now).onboarding_scope
    click.echo("Onboarding is off." if off else f"Onboarding is on, with {scope}.")


@resource.command()
@click.argument("url")
def remove(url: str) -> None:
    """Remove a server and end its connections."""
    console.run_revocation("Removed.", lambda db, now: operator.remove_resource(db, url, now))


def _read_scopes(file: TextIO) -> Scopes:
    try:
        return Scopes.model_validate_json(console.read_text(file))
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"{part}: " for part in fault["loc"])
        raise click.ClickException(f"{file.name}: {place}{fault['msg']}") from None


def _print_credentials(issuer: str, registered: Resource, secret: str, as_json: bool) -> None:
    credentials = {
        "issuer": issuer,
        "resource": registered.url,
        "client_id": registered.id,
        "client_secret": secret,
    }
    if as_json:
        click.echo(console.to_json(credentials, 2))
        return
    click.echo("# Put these in the MCP server's environment. The secret is not shown again.")
    for name, value in credentials.items():
        click.echo(f"AUTHSRV_{name.upper()}={value}")
