from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING

import click

from authsrv.cli.console import open_node

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from authsrv.domain.resources.models import Resource

_resource_option = click.option("--resource", "url", metavar="URL", help="Only this server.")


@click.command()
@_resource_option
def pause(url: str | None) -> None:
    """Refuse every write, from the next call on. Reads go on, and nobody is disconnected."""
    from authsrv.domain.writes.pausing import pause_writes

    _switch(pause_writes, url, "Paused. `authsrv resume` lets writes run again.")


@click.command()
@_resource_option
def resume(url: str | None) -> None:
    """Let writes run again after `authsrv pause`."""
    from authsrv.domain.writes.pausing import resume_writes

    _switch(resume_writes, url, "Resumed.")


def _switch(
    change: Callable[[Session, Resource | None, datetime], None], url: str | None, summary: str
) -> None:
    from authsrv.domain.resources.resources import get_resource, paused_resources

    node = open_node()
    with node.session() as db:
        change(db, None if url is None else get_resource(db, url), node.clock())
        db.commit()
        click.echo(summary)
        for resource in paused_resources(db):
            click.echo(f"Writes are paused at {resource.url}")
