"""`authsrv db`: the database's schema, backups and moves."""

import re
from importlib import import_module
from pathlib import Path

import click
from sqlalchemy import Table

from authsrv.cli import console
from authsrv.core.db.backup import copy_database, mark_trusted, sqlite_file, write_backup
from authsrv.core.db.engine import Base
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.settings import POSTGRES_URL, load_settings, parse_database_url


@click.group()
def db() -> None:
    """Manage the database."""


@db.command()
def upgrade() -> None:
    """Bring the schema up to this release, as `serve` does when it starts."""
    click.echo(f"The database is at revision {console.node(migrate=True).revision}.")


@db.command()
@click.argument("file", type=click.Path(path_type=Path))
def backup(file: Path) -> None:
    """Write a copy of the SQLite database to a new, private file. Nodes can keep running."""
    source = sqlite_file(load_settings().resolve_database_url())
    if source is None:
        raise click.ClickException("This is for SQLite. Back PostgreSQL up with pg_dump.")
    write_backup(source, file)
    click.echo(f"Wrote and checked {file}. The secret key is not in it.")


@db.command()
@click.option("--yes", is_flag=True, help="Do not ask first.")
def trust(yes: bool) -> None:
    """Serve from a restored database as it is. For a planned move, in which nothing was lost."""
    if console.should_ask(yes):
        console.confirm("Whatever was revoked after the backup will work again. Go on?")
    mark_trusted(console.db().connection(), console.now())
    record(console.db(), EventKind.DATABASE_TRUSTED, Actor.OPERATOR, console.now())
    console.done("Trusted. Nodes serve from this database, and nobody was disconnected.")


@db.command()
@click.argument("url")
def copy(url: str) -> None:
    """Copy the SQLite database to an empty PostgreSQL one, and check it. Stop every node first."""
    if not re.fullmatch(POSTGRES_URL, url := url.strip()):
        raise click.UsageError("URL must be postgresql://user:password@host/database.")
    source = load_settings().resolve_database_url()
    if sqlite_file(source) is None:
        raise click.ClickException(
            "AUTHSRV_DATABASE_URL must still be that of the SQLite database."
        )
    with console.progress_bar() as progress:
        task = progress.add_task("Copying", total=None)

        def show(table: str, done: int, total: int) -> None:
            progress.update(task, description=table, completed=done, total=total)

        count = copy_database(source, parse_database_url(url), all_tables(), show)
    click.echo(
        f"Copied and checked {count:,} rows. Now set AUTHSRV_DATABASE_URL to the new database, keep"
        " the secret key, and start authsrv. The old file now counts as a restored backup."
    )


def all_tables() -> list[Table]:
    """Return every table, each after those that it refers to."""
    import_module("authsrv.server.front")  # the server imports every model
    return Base.metadata.sorted_tables
