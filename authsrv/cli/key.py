"""`authsrv key`: keys that were issued before authsrv."""

import signal
from contextlib import suppress
from typing import TextIO

import click

from authsrv.cli import console
from authsrv.cli.console import db, node, now
from authsrv.core.errors import about_field
from authsrv.domain.accounts.users import find_user
from authsrv.domain.connections.limits import NO_LIMITS
from authsrv.domain.connections.operator_edits import correct_keys, plan_corrections
from authsrv.domain.keys.key_file import MAX_MEGABYTES, read_key_file
from authsrv.domain.keys.key_import import import_keys
from authsrv.domain.resources.resources import get_resource, named_or_only_resource


@click.group()
def key() -> None:
    """Import your agents' existing keys, and correct their limits."""


@key.command("import")
@click.argument("file", type=console.TEXT_FILE)
@click.option("--resource", metavar="URL", help="The server they are for, if there are several.")
@click.option("--scope", help="For rows that give none. By default, the lowest.")
@console.confirm_option
@console.daily_limit_option
@console.monthly_limit_option
@click.option("--ignore", metavar="COLUMN", multiple=True, help="A column not to read. Repeatable.")
@console.json_option
def import_file(
    file: TextIO,
    resource: str | None,
    scope: str | None,
    ignore: tuple[str, ...],
    **typed: str | None,
) -> None:
    """Check every key in a CSV file, then import them all. FILE may be - for standard input.

    \b
    Columns: key or key_sha256, agent_id, owner
    Optional: label, scope, expires_at, agent_name
    """
    text = console.read_text(file, megabytes=MAX_MEGABYTES)
    server = named_or_only_resource(db(), resource)
    if server is None:
        raise click.UsageError("Name a server with --resource. See `authsrv resource list`.")
    with about_field("--scope"):
        default_scope = server.scopes.named_or_lowest(scope)
    limits = console.read_limits(typed)

    rows = read_key_file(text, server.scopes, default_scope, ignore)
    db().close()  # the import has sessions of its own, and may take minutes
    with suppress(ValueError):  # only the main thread can handle a signal
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # to say how far it got
    _print_counts(import_keys(node(), rows, server.id, NO_LIMITS.updated(limits)))


@key.command()
@click.option("--confirm", type=console.CONFIRM_MODES, help="How writes are confirmed.")
@click.option("--daily-limit", metavar="USD", help="For each agent, shared by its connections.")
@click.option("--monthly-limit", metavar="USD", help="The same, for 30 days.")
@click.option("--write-limit", metavar="USD", help="The most for one write.")
@click.option("--ask-above", metavar="USD", help="Writes up to this run unasked.")
@click.option("--resource", metavar="URL", help="Only this server's keys.")
@click.option("--owner", metavar="IDENTITY", help="Only this user's keys.")
@click.option("--agent", metavar="ID", help="Only this agent's keys.")
@console.json_option
def edit(resource: str | None, owner: str | None, agent: str | None, **typed: str | None) -> None:
    """Change the limits of imported keys. Owners are told of any that is loosened."""
    given = {name: text for name, text in typed.items() if text is not None}
    limits = console.read_limits(given)
    if not given:
        raise click.UsageError(
            "Give --confirm, --daily-limit, --monthly-limit, --write-limit or --ask-above."
        )
    only = {
        "resource_id": resource and get_resource(db(), resource).id,
        "user_id": owner and find_user(db(), owner).id,
    }
    planned, found = plan_corrections(db(), limits, now(), agent_id=agent, **only)
    with console.progress_bar() as progress:
        steps = correct_keys(node(), db(), planned, limits)
        changed = sum(progress.track(steps, len(planned), description="Changing keys"))
    _print_counts({"changed": changed, "unchanged": found - changed})


def _print_counts(counts: dict[str, int]) -> None:
    lines = (f"{name.replace('_', ' ').capitalize()}: {count:,}" for name, count in counts.items())
    console.show(counts, *lines)
