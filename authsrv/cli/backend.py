"""`admin-token`, `webhook` and `events`: what connects the operator's own backend."""

from datetime import UTC, datetime

import click

from authsrv.cli import console
from authsrv.cli.console import db, done, node, now
from authsrv.domain import webhooks
from authsrv.domain.operator import admin_tokens, directory
from authsrv.domain.operator.admin_tokens import Access
from authsrv.domain.outbox.models import Webhook


@click.group("admin-token")
def admin_token() -> None:
    """Let your own backend call the admin API."""


@admin_token.command("add")
@click.argument("name")
@click.option("--read-only", is_flag=True, help="It can look, and change nothing.")
@click.option("--login", is_flag=True, help="It can sign people in and out, and do nothing else.")
@console.json_option
def add_token(name: str, read_only: bool, login: bool) -> None:
    """Make a token. Events record its NAME with each change that it makes."""
    if read_only and login:
        raise click.UsageError("Give --read-only or --login, not both.")
    access = Access.LOGIN if login else Access.READ if read_only else Access.WRITE
    name, secret = admin_tokens.add_token(db(), name, access, now())
    lines = [f"Added the {access} token “{name}”. It is shown only once:", "", secret]
    if access is not Access.READ:
        power = "sign in as any of your users" if login else "make keys that spend users' money"
        lines += ["", f"Whoever holds it can {power}. Keep it on your server."]
    console.show({"name": name, "access": access, "token": secret}, *lines)


@admin_token.command("list")
@console.json_option
def list_tokens() -> None:
    """List tokens, with when each was last used, to the hour."""
    records = admin_tokens.list_tokens(db())
    console.print_records(records, "There are no admin tokens. See `authsrv admin-token add`.")


@admin_token.command()
@click.argument("name")
def revoke(name: str) -> None:
    """End a token, from its next call on. Keys that it made keep working."""
    admin_tokens.revoke_token(db(), name, now())
    done("Revoked. Keys that it made keep working: `authsrv events` shows them.")


@click.group()
def webhook() -> None:
    """Have events posted to your backend."""


@webhook.command("add")
@click.argument("url")
@click.option(
    "--event",
    "kinds",
    multiple=True,
    metavar="KIND",
    help='Such as connection.ended or "write.*". Repeatable. By default, all.',
)
@console.json_option
def add_webhook(url: str, kinds: tuple[str, ...]) -> None:
    """Add an endpoint and print its signing secret, once."""
    _print_secret(*webhooks.add_webhook(node(), db(), url, kinds))


@webhook.command("list")
@console.json_option
def list_webhooks() -> None:
    """List endpoints, with how many messages each has not yet taken."""
    records = webhooks.list_webhooks(db())
    console.print_records(records, "There are no webhooks. Add one with `authsrv webhook add`.")


@webhook.command()
@click.argument("name", metavar="ID_OR_URL")
@console.json_option
def rotate(name: str) -> None:
    """Replace an endpoint's secret. For a day, messages are signed with the old one too."""
    found = webhooks.find_webhook(db(), name)
    _print_secret(found, webhooks.rotate_webhook(node(), db(), found))


@webhook.command()
@click.argument("name", metavar="ID_OR_URL")
def remove(name: str) -> None:
    """Remove an endpoint, and drop the messages that it has not taken."""
    dropped = webhooks.remove_webhook(node(), db(), webhooks.find_webhook(db(), name))
    done(f"Removed. Undelivered messages dropped: {dropped}.")


@webhook.command()
@click.argument("name", metavar="[ID_OR_URL]", required=False)
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    default=100,
    show_default=True,
    help="The most to list.",
)
@console.json_option
def failures(name: str | None, limit: int) -> None:
    """List messages whose last try failed, newest first. With no next try, we have given up."""
    only = None if name is None else webhooks.find_webhook(db(), name)
    records = webhooks.list_failures(db(), only, limit)
    console.print_records(records, "No delivery is failing.")


@webhook.command()
@click.argument("name", metavar="[ID_OR_URL]", required=False)
def resend(name: str | None) -> None:
    """Have the server send failed messages again: all, an endpoint's, or one by its id.

    This also enables an endpoint that answered 410.
    """
    count = webhooks.resend(node(), db(), name)
    done(f"Messages to be sent again: {count}.")


def _print_secret(found: Webhook, secret: str) -> None:
    fields = {"id": found.id, "url": found.url, "events": found.kinds, "secret": secret}
    console.show(fields, f"id: {found.id}", f"secret: {secret}")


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
    for event in directory.all_events(db(), since, identity):
        click.echo(console.to_json(event))
