from typing import TextIO

import click
from sqlalchemy import select

from authsrv.cli.console import json_option, print_records, to_json, transaction
from authsrv.cli.files import TEXT_FILE, read_text
from authsrv.cli.revoking import run_revocation
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.text import parse_name
from authsrv.domain.admin.operator import block_client, unblock_client, unpin_client
from authsrv.domain.clients.client_metadata import parse_metadata
from authsrv.domain.clients.documents import store_document
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.clients.registration import register


@click.group()
def client() -> None:
    """Add, list and block apps."""


@client.command()
@click.option("--name", help="What pages call the app.")
@click.option("--redirect-uri", "redirect_uris", multiple=True, help="May be given several times.")
@click.option("--public", is_flag=True, help="The app cannot keep a secret.")
@click.option("--document", type=TEXT_FILE, help="Pin this copy of a client ID metadata document.")
@json_option
def add(
    name: str | None,
    redirect_uris: tuple[str, ...],
    public: bool,
    document: TextIO | None,
    as_json: bool,
) -> None:
    """Add an app by hand, or pin the document of one whose host blocks this server."""
    by_hand = bool(name and redirect_uris) and not document
    by_document = bool(document) and not (name or redirect_uris or public)
    if not (by_hand or by_document):
        raise click.UsageError("Give --name and --redirect-uri, or --document alone.")
    with transaction() as (db, now):
        if document:
            metadata = parse_metadata(read_text(document).encode())
            added, secret = store_document(db, metadata.client_id or "", metadata, now, None), None
        else:
            method = "none" if public else None
            fields = {
                "client_name": parse_name(name or "", "a name"),
                "redirect_uris": [uri.strip() for uri in redirect_uris],
                "token_endpoint_auth_method": method,
            }
            added, secret = register(
                db, parse_metadata(to_json(fields).encode()), ClientKind.OPERATOR, now
            )
        record(db, EventKind.CLIENT_ADDED, Actor.OPERATOR, now, client_id=added.id)
    credentials = {"client_id": added.id, **({"client_secret": secret} if secret else {})}
    lines = "\n".join(f"{field}: {value}" for field, value in credentials.items())
    click.echo(to_json(credentials, 2) if as_json else lines)


@client.command("list")
@click.option(
    "--all", "everything", is_flag=True, help="Also those that registered and were never approved."
)
@json_option
def list_clients(everything: bool, as_json: bool) -> None:
    """List apps, newest first."""
    wanted = select(Client).order_by(Client.created_at.desc())
    if not everything:
        wanted = wanted.where(
            Client.approved_at.is_not(None)
            | Client.blocked_at.is_not(None)
            | (Client.kind != ClientKind.REGISTERED)
        )
    with transaction() as (db, _):
        records = [
            {
                "client_id": one.id,
                "name": one.name,
                "kind": one.kind,
                "approved_at": one.approved_at,
                "blocked_at": one.blocked_at,
                "redirect_uris": one.redirect_uris,
            }
            for one in db.scalars(wanted)
        ]
    print_records(records, as_json, "No app has been approved or added.")


@client.command()
@click.argument("client_id")
def block(client_id: str) -> None:
    """Refuse an app and end its connections."""
    run_revocation("Blocked.", lambda db, now: block_client(db, client_id, now))


@client.command()
@click.argument("client_id")
def unblock(client_id: str) -> None:
    """Let an app connect again. Its old connections stay ended."""
    with transaction() as (db, now):
        unblock_client(db, client_id, now)
    click.echo("Unblocked.")


@client.command()
@click.argument("client_id")
def unpin(client_id: str) -> None:
    """Go back to fetching an app's document. Its connections are kept."""
    with transaction() as (db, now):
        unpin_client(db, client_id, now)
    click.echo("Unpinned.")
