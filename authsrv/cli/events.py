from datetime import UTC, datetime

import click

from authsrv.cli.console import to_json, transaction


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter("write it like 2030-12-31 or 2030-12-31T09:00+01:00.") from None


@click.command()
@click.option("--since", type=_moment, metavar="TIME", help="ISO 8601; UTC unless it has a zone.")
@click.option("--user", "identity", metavar="IDENTITY", help="Only this user's.")
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def events(since: datetime | None, identity: str | None) -> None:
    """Print the record of who did what as JSON Lines, oldest first."""
    from authsrv.domain.admin import listings

    with transaction() as (db, _):
        for event in listings.events(db, since, identity):
            click.echo(to_json(event))
