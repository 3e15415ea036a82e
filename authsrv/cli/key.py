from dataclasses import asdict
from typing import TextIO

import click

from authsrv.cli.console import json_option, open_node, to_json
from authsrv.cli.files import TEXT_FILE, read_text
from authsrv.core.money import parse_amount
from authsrv.domain.keys.import_batches import ImportParams
from authsrv.domain.keys.key_file import MAX_MEGABYTES, read_key_file
from authsrv.domain.keys.key_import import import_keys
from authsrv.domain.resources import resources
from authsrv.domain.resources.models import Confirm


@click.group()
def key() -> None:
    """Import the keys that your agents already use."""


@key.command("import")
@click.argument("file", type=TEXT_FILE)
@click.option("--resource", metavar="URL", help="The server they are for, if there are several.")
@click.option("--scope", help="For rows that give none. By default, the lowest.")
@click.option(
    "--confirm",
    type=click.Choice([*map(str, Confirm)]),
    default="site",
    show_default=True,
    help="How their writes are confirmed.",
)
@click.option(
    "--daily-limit", metavar="USD", help="For each agent. Needed unless --confirm is site."
)
@click.option("--ignore", metavar="COLUMN", multiple=True, help="A column not to read.")
@json_option
def import_file(
    file: TextIO,
    resource: str | None,
    scope: str | None,
    confirm: str,
    daily_limit: str | None,
    ignore: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check every key in a CSV file, then import them all. FILE may be - for standard input.

    \b
    Columns: key or key_sha256, agent_id, owner
    Optional: label, scope, expires_at, agent_name
    """
    text = read_text(file, megabytes=MAX_MEGABYTES)
    node = open_node()
    with node.session() as db:
        servers = (
            [resources.get_resource(db, resource)] if resource else resources.all_resources(db)
        )
    if len(servers) != 1:
        raise click.UsageError("Name a server with --resource. See `authsrv resource list`.")
    scopes = servers[0].scopes
    if scope and scope not in scopes.names:
        raise click.UsageError(f"--scope must be one of {', '.join(scopes.names)}.")
    limit = None if daily_limit is None else parse_amount(daily_limit)

    rows = read_key_file(text, scopes, scope or scopes.lowest.name, ignore)
    counts = asdict(import_keys(node, rows, ImportParams(servers[0].id, Confirm(confirm), limit)))
    lines = (f"{name.replace('_', ' ').capitalize()}: {count:,}" for name, count in counts.items())
    click.echo(to_json(counts, 2) if as_json else "\n".join(lines))
