from dataclasses import asdict
from typing import TextIO

import click

from authsrv.cli import console
from authsrv.domain.connections.limit_fields import parse_limits
from authsrv.domain.keys.import_batches import ImportParams
from authsrv.domain.keys.key_file import MAX_MEGABYTES, read_key_file
from authsrv.domain.keys.key_import import import_keys
from authsrv.domain.resources.resources import named_or_only_resource


@click.group()
def key() -> None:
    """Import the keys that your agents already use."""


@key.command("import")
@click.argument("file", type=console.TEXT_FILE)
@click.option("--resource", metavar="URL", help="The server they are for, if there are several.")
@click.option("--scope", help="For rows that give none. By default, the lowest.")
@console.confirm_option
@console.daily_limit_option
@click.option("--ignore", metavar="COLUMN", multiple=True, help="A column not to read.")
@console.json_option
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
    text = console.read_text(file, megabytes=MAX_MEGABYTES)
    node = console.open_node()
    with node.session() as db:
        server = named_or_only_resource(db, resource)
    if server is None:
        raise click.UsageError("Name a server with --resource. See `authsrv resource list`.")
    scopes = server.scopes
    if scope and scope not in scopes.names:
        raise click.UsageError(f"--scope must be one of {', '.join(scopes.names)}.")
    limits = parse_limits({"confirm": confirm, "daily_limit": daily_limit})
    if daily_limit is not None and limits.daily is None:
        raise click.UsageError("--daily-limit is blank. Give an amount, such as 250.")

    rows = read_key_file(text, scopes, scope or scopes.lowest.name, ignore)
    counts = asdict(import_keys(node, rows, ImportParams(server.id, limits.confirm, limits.daily)))
    lines = (f"{name.replace('_', ' ').capitalize()}: {count:,}" for name, count in counts.items())
    click.echo(console.to_json(counts, 2) if as_json else "\n".join(lines))
