from datetime import datetime
from typing import TextIO

import click
from pydantic import ValidationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.cli.console import json_option, print_records, to_json, transaction
from authsrv.cli.files import TEXT_FILE, read_text
from authsrv.cli.revoking import run_revocation
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.heartbeat import SILENCE, Worker
from authsrv.core.money import amount_text, parse_amount
from authsrv.core.settings import Settings, load_settings
from authsrv.domain.admin.operator import disable_onboarding, remove_resource, rotate_resource
from authsrv.domain.keys.onboarding import offer_onboarding
from authsrv.domain.resources import resources
from authsrv.domain.resources.models import Confirm, Resource
from authsrv.domain.resources.scopes import Scopes


@click.group()
def resource() -> None:
    """Register the MCP servers that tokens are for."""


@resource.command()
@click.argument("url")
@click.option("--name", help="What pages call it. By default, its host.")
@click.option(
    "--scopes",
    type=TEXT_FILE,
    help="A JSON list of its own scopes, lowest first: name, label, description, writes.",
)
@json_option
def add(url: str, name: str | None, scopes: TextIO | None, as_json: bool) -> None:
    """Register an MCP server and print its credentials, once."""
    own_scopes = _read_scopes(scopes) if scopes else None
    with transaction() as (db, now):
        added, secret = resources.add_resource(db, url, now, name=name, scopes=own_scopes)
        issuer = _issuer(db, now)
    _print_credentials(issuer, added, secret, as_json)


@resource.command()
@click.argument("url")
@json_option
def rotate(url: str, as_json: bool) -> None:
    """Replace a server's secret. The old one stops at once; connections are kept."""
    with transaction() as (db, now):
        found = resources.get_resource(db, url)
        secret = rotate_resource(db, found, now)
        issuer = _issuer(db, now)
    _print_credentials(issuer, found, secret, as_json)


@resource.command("list")
@json_option
def list_resources(as_json: bool) -> None:
    """List the registered servers."""
    with transaction() as (db, _):
        records = [
            {
                "resource": one.url,
                "name": one.name,
                "client_id": one.id,
                "scopes": one.scopes.names,
                "confirms_writes": one.confirms_writes,
                "onboarding_scope": one.onboarding_scope,
            }
            for one in resources.all_resources(db)
        ]
    print_records(records, as_json, "No server is registered. Run `authsrv resource add URL`.")


@resource.command()
@click.argument("url")
@click.option("--scope", help="The scope of its keys. By default, the lowest.")
@click.option(
    "--confirm", type=click.Choice([*map(str, Confirm)]), default="site", show_default=True
)
@click.option(
    "--daily-limit", metavar="USD", help="For each new agent. Needed unless --confirm is site."
)
@click.option("--off", is_flag=True, help="Turn onboarding off. Keys already made are kept.")
def onboarding(
    url: str, scope: str | None, confirm: str, daily_limit: str | None, off: bool
) -> None:
    """Let agents get a key for this server without a browser."""
    with transaction() as (db, now):
        found = resources.get_resource(db, url)
        if off:
            disable_onboarding(db, found, now)
        else:
            limit = parse_amount(daily_limit) if daily_limit else None
            offer_onboarding(db, found, scope, Confirm(confirm), limit, now)
            record(
                db,
                EventKind.RESOURCE_ONBOARDING_ENABLED,
                Actor.OPERATOR,
                now,
                resource=found.url,
                scope=found.onboarding_scope,
                confirm=confirm,
                daily_limit_usd=amount_text(limit),
            )
    click.echo("Onboarding is off." if off else f"Onboarding is on, with {found.onboarding_scope}.")


@resource.command()
@click.argument("url")
def remove(url: str) -> None:
    """Remove a server and end its connections."""
    run_revocation(
        "Removed.", lambda db, now: remove_resource(db, resources.get_resource(db, url), now)
    )


def _read_scopes(file: TextIO) -> Scopes:
    try:
        return Scopes.model_validate_json(read_text(file))
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"{part}: " for part in fault["loc"])
        raise click.ClickException(f"{file.name}: {place}{fault['msg']}") from None


def _issuer(db: Session, now: datetime) -> str:
    """The default issuer follows `serve --port`, which only a running node knows."""
    issuer = load_settings().issuer
    if issuer != Settings.model_fields["issuer"].default:
        return issuer
    return db.scalar(select(Worker.issuer).where(Worker.seen_at > now - SILENCE)) or issuer


def _print_credentials(issuer: str, registered: Resource, secret: str, as_json: bool) -> None:
    credentials = {
        "issuer": issuer,
        "resource": registered.url,
        "client_id": registered.id,
        "client_secret": secret,
    }
    if as_json:
        click.echo(to_json(credentials, 2))
        return
    click.echo("# Put these in the MCP server's environment. The secret is not shown again.")
    for name, value in credentials.items():
        click.echo(f"AUTHSRV_{name.upper()}={value}")
