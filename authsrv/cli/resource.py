"""`resource`, `pause` and `resume`: the MCP servers that tokens are for, and their kill switch."""

from datetime import timedelta
from typing import TextIO

import click

from authsrv.cli import console
from authsrv.cli.console import db, done, node, now
from authsrv.core.cluster import current_issuer
from authsrv.core.errors import about_field, refusing_invalid
from authsrv.domain.connections.limits import NO_LIMITS
from authsrv.domain.connections.models import Connection
from authsrv.domain.operator import directory, servers
from authsrv.domain.resources import resources
from authsrv.domain.resources.models import Resource, Scopes
from authsrv.domain.writes.pausing import pause_writes, resume_writes

MAX_OVERLAP_HOURS = 720

_resource_option = click.option("--resource", "url", metavar="URL", help="Only this server.")
_scopes_option = click.option(
    "--scopes",
    type=console.TEXT_FILE,
    help="A JSON list of its own scopes, lowest first: name, label, description, writes.",
)
_key_prefix_option = click.option(
    "--key-prefix", metavar="TEXT", help="How its new keys begin, such as sk-. By default, agent-."
)


@click.group()
def resource() -> None:
    """Register the MCP servers that tokens are for."""


@resource.command()
@click.argument("url")
@click.option("--name", help="What pages call it. By default, its host.")
@_scopes_option
@_key_prefix_option
@console.json_option
def add(url: str, name: str | None, scopes: TextIO | None, key_prefix: str | None) -> None:
    """Register an MCP server and print its credentials, once."""
    own_scopes = _read_scopes(scopes) if scopes else None
    added, secret = resources.add_resource(db(), url, now(), name=name, scopes=own_scopes)
    resources.set_key_prefix(added, key_prefix)
    _print_credentials(added, secret)


@resource.command()
@click.argument("url")
@click.option("--url", "new_url", metavar="URL", help="Where it has moved to.")
@click.option("--name", help="What pages call it.")
@_scopes_option
@_key_prefix_option
def edit(
    url: str, new_url: str | None, name: str | None, scopes: TextIO | None, key_prefix: str | None
) -> None:
    """Change a server's URL, name, scopes or key prefix. Connections are kept, and gain nothing."""
    if (new_url, name, scopes, key_prefix) == (None, None, None, None):
        raise click.UsageError("Give --url, --name, --scopes or --key-prefix.")
    own_scopes = _read_scopes(scopes) if scopes else None
    edited = servers.edit_resource(
        db(), url, now(), new_url=new_url, name=name, scopes=own_scopes, key_prefix=key_prefix
    )
    done("Saved. Connections are kept.")
    if new_url:
        click.echo(f"Now restart the server, or its gateway, with {edited.url} as its resource.")


@resource.command()
@click.argument("url")
@click.option(
    "--overlap", metavar="HOURS", default=0.0, help="Keep the old secret working for this long."
)
@console.json_option
def rotate(url: str, overlap: float) -> None:
    """Replace a server's secret, and keep its connections. By default the old one stops at once."""
    if not 0 <= overlap <= MAX_OVERLAP_HOURS:
        raise click.UsageError(f"--overlap must be from 0 to {MAX_OVERLAP_HOURS} hours.")
    _print_credentials(*servers.rotate_resource(db(), url, timedelta(hours=overlap), now()))


@resource.command("list")
@console.json_option
def list_resources() -> None:
    """List the registered servers."""
    records = directory.all_servers(db())
    console.print_records(records, "No server is registered. Run `authsrv resource add URL`.")


@resource.command()
@click.argument("url")
@click.option("--scope", help="The scope of its keys. By default, the lowest.")
@console.confirm_option
@console.daily_limit_option
@console.monthly_limit_option
@click.option("--off", is_flag=True, help="Turn onboarding off. Keys already made are kept.")
@console.yes_option
def onboarding(url: str, scope: str | None, off: bool, yes: bool, **typed: str | None) -> None:
    """Let agents get a key for this server without a browser."""
    if off:
        servers.disable_onboarding(db(), url, now())
        done("Onboarding is off.")
        return
    limits = NO_LIMITS.updated(console.read_limits(typed))
    found = resources.get_resource(db(), url)
    console.ask_before_ending(yes, servers.bootstrap_tokens_below(found, scope))
    ended = servers.enable_onboarding(db(), url, scope, limits, now())
    summary = f"Onboarding is on, with {found.onboarding_scope}."
    if ended:
        console.print_ended(ended, summary)
    else:
        done(summary)


@resource.command()
@click.argument("url")
@console.yes_option
def remove(url: str, yes: bool) -> None:
    """Remove a server and end its connections."""
    found = resources.get_resource(db(), url)
    console.ask_before_ending(yes, Connection.resource_id == found.id)
    console.end_in_bulk("Removed.", servers.remove_resource(db(), url, now()))


def _read_scopes(file: TextIO) -> Scopes:
    with about_field("--scopes"), refusing_invalid("the list"):
        return Scopes.model_validate_json(console.read_text(file))


def _print_credentials(registered: Resource, secret: str) -> None:
    credentials = {
        "issuer": current_issuer(db(), node().settings, now()),
        "resource": registered.url,
        "client_id": registered.id,
        "client_secret": secret,
    }
    advice = "# Put these in the MCP server's environment. The secret is not shown again."
    variables = (f"AUTHSRV_{name.upper()}={value}" for name, value in credentials.items())
    console.show(credentials, advice, *variables)


@click.command()
@_resource_option
def pause(url: str | None) -> None:
    """Refuse every write, from the next call on. Reads go on, and nobody is disconnected."""
    pause_writes(db(), None if url is None else resources.get_resource(db(), url), now())
    _list_paused("Paused. `authsrv resume` lets writes run again.")


@click.command()
@_resource_option
def resume(url: str | None) -> None:
    """Let writes run again after `authsrv pause`."""
    resume_writes(db(), None if url is None else resources.get_resource(db(), url), now())
    _list_paused("Resumed.")


def _list_paused(summary: str) -> None:
    done(summary, *(f"Writes are paused at {one.url}" for one in resources.paused_resources(db())))
