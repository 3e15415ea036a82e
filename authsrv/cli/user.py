import click
from sqlalchemy import select

from authsrv.cli.console import json_option, print_ended, print_records, transaction
from authsrv.cli.revoking import run_revocation
from authsrv.domain.accounts.models import Identity, User
from authsrv.domain.accounts.users import find_user
from authsrv.domain.admin.users import disable_user, enable_user, revoke_everyone, revoke_user
from authsrv.domain.connections.manage import get_connection, live_connections
from authsrv.domain.connections.models import Connection, EndReason
from authsrv.domain.connections.revoke import end_connections


@click.group()
def user() -> None:
    """See and end users' access. Name one by identity (email:ada@example.com) or id."""


@user.command("list")
@json_option
def list_users(as_json: bool) -> None:
    """List users with their identities."""
    with transaction() as (db, _):
        identities: dict[User, list[str]] = {}
        for one, name in db.execute(
            select(User, Identity.name).join(Identity).order_by(User.created_at)
        ):
            identities.setdefault(one, []).append(name)
    records = [
        {
            "user_id": one.id,
            "identities": names,
            "created_at": one.created_at,
            "disabled_at": one.disabled_at,
        }
        for one, names in identities.items()
    ]
    print_records(records, as_json, "Nobody has signed in yet.")


@user.command()
@click.argument("identity")
@json_option
def connections(identity: str, as_json: bool) -> None:
    """List a user's live connections."""
    with transaction() as (db, now):
        records = [
            {
                "connection_id": one.id,
                "credential": one.credential,
                "label": one.label,
                "site": one.site,
                "agent_id": one.agent_id,
                "scope": one.scope,
                "resource": one.resource.url,
                "last_used_at": one.last_used_at,
            }
            for one in live_connections(db, find_user(db, identity).id, now)
        ]
    print_records(records, as_json, "This user has no live connection.")


@user.command()
@click.argument("identity")
@click.option("--connection", "connection_id", help="Only this one.")
def revoke(identity: str, connection_id: str | None) -> None:
    """End a user's connections."""
    if connection_id is None:
        run_revocation("Revoked.", lambda db, now: revoke_user(db, find_user(db, identity), now))
        return
    with transaction() as (db, now):
        connection = get_connection(db, find_user(db, identity).id, connection_id)
        ended = end_connections(
            db, EndReason.REVOKED_BY_OPERATOR, now, Connection.id == connection.id
        )
    print_ended(ended, "Revoked.")


@user.command("revoke-all")
@click.confirmation_option(prompt="End every connection and browser session of every user?")
def revoke_all() -> None:
    """End everyone's connections and sessions, as after a restore from backup."""
    run_revocation("Signed everyone out.", revoke_everyone)


@user.command()
@click.argument("identity")
def disable(identity: str) -> None:
    """Stop a user from signing in, and end their sessions and connections."""
    run_revocation("Disabled.", lambda db, now: disable_user(db, find_user(db, identity), now))


@user.command()
@click.argument("identity")
def enable(identity: str) -> None:
    """Let a user sign in again. Their old connections stay ended."""
    with transaction() as (db, now):
        enable_user(db, find_user(db, identity), now)
    click.echo("Enabled.")
