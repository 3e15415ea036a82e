"""`authsrv client`: the apps that may connect."""

from typing import TextIO

import click

from authsrv.cli import console
from authsrv.cli.console import db, done, now
from authsrv.domain.connections.models import Connection
from authsrv.domain.operator import actions, directory


@click.group()
def client() -> None:
    """Add, list and block apps."""


@client.command()
@click.option("--name", help="What pages call the app.")
@click.option(
    "--redirect-uri",
    "redirect_uris",
    metavar="URI",
    multiple=True,
    help="Where the app is sent back to. Repeatable.",
)
@click.option("--public", is_flag=True, help="The app cannot keep a secret.")
@click.option(
    "--document", type=console.TEXT_FILE, help="Pin this copy of a client ID metadata document."
)
@console.json_option
def add(
    name: str | None, redirect_uris: tuple[str, ...], public: bool, document: TextIO | None
) -> None:
    """Add an app by hand, or pin the document of one whose host blocks this server."""
    by_hand = bool(name and redirect_uris) and not document
    by_document = bool(document) and not (name or redirect_uris or public)
    if not (by_hand or by_document):
        raise click.UsageError("Give --name and --redirect-uri, or --document alone.")
    if document:
        added, secret = actions.pin_client(db(), console.read_text(document), now()), None
    else:
        added, secret = actions.add_client(db(), name or "", redirect_uris, now(), public=public)
    credentials = {"client_id": added.id, **({"client_secret": secret} if secret else {})}
    console.show(credentials, *(f"{field}: {value}" for field, value in credentials.items()))


@client.command("list")
@click.option(
    "--all", "everything", is_flag=True, help="Also those that registered and were never approved."
)
@console.json_option
def list_clients(everything: bool) -> None:
    """List apps, newest first."""
    records = directory.all_clients(db(), everything=everything)
    console.print_records(records, "No app has been approved or added.")


@client.command()
@click.argument("client_id")
@console.yes_option
def block(client_id: str, yes: bool) -> None:
    """Refuse an app and end its connections."""
    console.ask_before_ending(yes, Connection.client_id == client_id)
    console.end_in_bulk("Blocked.", actions.block_client(db(), client_id, now()))


@client.command()
@click.argument("client_id")
def unblock(client_id: str) -> None:
    """Let an app connect again. Its old connections stay ended."""
    actions.unblock_client(db(), client_id, now())
    done("Unblocked.")


@client.command()
@click.argument("client_id")
def unpin(client_id: str) -> None:
    """Go back to fetching an app's document. Its connections are kept."""
    actions.unpin_client(db(), client_id, now())
    done("Unpinned.")
