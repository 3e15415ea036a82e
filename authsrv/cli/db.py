import click

from authsrv.cli.console import open_node


@click.group()
def db() -> None:
    """Manage the database."""


@db.command()
def upgrade() -> None:
    """Bring the schema up to this release, as `serve` does when it starts."""
    click.echo(f"The database is at revision {open_node(migrate=True).revision}.")
