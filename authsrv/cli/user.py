"""`user` and `agent`: people's accounts, and who owns what."""

import click

from authsrv.cli import console
from authsrv.cli.console import db, done, node, now
from authsrv.core.text import counted
from authsrv.domain import passkeys
from authsrv.domain.accounts import external
from authsrv.domain.accounts.users import find_user
from authsrv.domain.connections import manage
from authsrv.domain.connections.models import Connection
from authsrv.domain.lifecycle.account_lifecycle import (
    delete_user,
    disable_user,
    enable_user,
    revoke_everyone,
    revoke_user,
)
from authsrv.domain.lifecycle.sign_in import link_for_operator
from authsrv.domain.operator import actions, directory
from authsrv.domain.operator.admin_tokens import list_tokens


@click.group()
def user() -> None:
    """See and end users' access.

    Name a user by id, by identity (email:ada@example.com, external:42), or by a bare email or
    ordinary wallet address.
    """


@user.command("list")
@console.json_option
def list_users() -> None:
    """List users with their identities."""
    found = directory.all_users(db())
    rows = console.columns(found, "user_id", "identities", "created_at", "disabled_at")
    console.print_records(rows, "Nobody has signed in yet.")


@user.command()
@click.argument("identity")
@console.json_option
def connections(identity: str) -> None:
    """List a user's live connections."""
    found = directory.live_connections(db(), find_user(db(), identity).id, now())
    names = "credential", "label", "site", "agent_id", "scope", "resource", "last_used_at"
    rows = console.columns(found, "connection_id", *names)
    console.print_records(rows, "This user has no live connection.")


@user.command()
@click.argument("identity")
@click.option("--connection", "connection_id", metavar="ID", help="Only this connection.")
@console.yes_option
def revoke(identity: str, connection_id: str | None, yes: bool) -> None:
    """End a user's connections."""
    found = find_user(db(), identity)
    theirs = Connection.user_id == found.id
    if connection_id is None:
        console.ask_before_ending(yes, theirs)
        console.end_in_bulk("Revoked.", revoke_user(db(), found, now()))
    else:
        this = Connection.id == manage.get_connection(db(), found.id, connection_id).id
        console.ask_before_ending(yes, this)
        console.print_ended(manage.revoke(db(), found.id, now(), this), "Revoked.")


@user.command("revoke-all")
@console.yes_option
def revoke_all(yes: bool) -> None:
    """End everyone's apps, keys and sessions, as after a restore. Owners are told by mail."""
    if not yes:  # even a script is asked
        also = "signs everyone out, and removes every trusted payee."
        also += " Keys end too, and cannot be imported again"
        console.confirm_ending(console.count_connections(), also)
    names = [str(token["name"]) for token in list_tokens(db()) if not token["revoked_at"]]
    summary = "Signed everyone out, and removed every trusted payee."
    console.end_in_bulk(summary, revoke_everyone(db(), now()))
    if names:
        click.echo(f"These admin tokens still work: {', '.join(names)}. Revoke any that must not.")


@user.command()
@click.argument("identity")
@console.yes_option
def disable(identity: str, yes: bool) -> None:
    """Stop a user from signing in, and end their sessions and connections."""
    found = find_user(db(), identity)
    console.ask_before_ending(yes, Connection.user_id == found.id)
    console.end_in_bulk("Disabled.", disable_user(db(), found, now()))


@user.command()
@click.argument("identity")
def enable(identity: str) -> None:
    """Let a user sign in again. Their old connections stay ended."""
    enable_user(db(), find_user(db(), identity), now())
    done("Enabled.")


@user.command("reset-passkeys")
@click.argument("identity")
def reset_passkeys(identity: str) -> None:
    """Remove a user's passkeys and hold, sign them out and pause trading. Check who is asking."""
    count = passkeys.reset_passkeys(node(), db(), find_user(db(), identity).id)
    removed = f"Removed {counted(count, 'passkey')}."
    done(f"{removed} The user is signed out everywhere, and trading is paused.")


@user.command()
@click.argument("identity")
@click.argument("new_identity")
def link(identity: str, new_identity: str) -> None:
    """Let NEW_IDENTITY, such as external:<subject>, sign in to a user's account. They are told."""
    link_for_operator(node(), db(), find_user(db(), identity), new_identity)
    done("Linked.")


@user.command("trust-provider")
@click.option("--yes", is_flag=True, help="Do not ask first.")
def trust_provider(yes: bool) -> None:
    """After changing your login's provider, say that each subject is still the same person."""
    conflict = external.provider_conflict(db(), node().settings)
    if conflict and not yes:
        console.confirm(f"{conflict} Is each subject the same person at both?")
    external.trust_provider(db(), node().settings, now())
    done("Trusted. authsrv now starts with these settings.")


@user.command()
@click.argument("identity")
@console.yes_option
def delete(identity: str, yes: bool) -> None:
    """Delete an account. Its agents are archived, and can still be transferred."""
    found = find_user(db(), identity)
    theirs = Connection.user_id == found.id
    if not yes:  # even a script is asked
        also = "deletes the account and its history"
        console.confirm_ending(console.count_connections(theirs), also)
    ended = console.count_connections(theirs)
    delete_user(node(), db(), found)
    console.print_ended(ended, "Deleted.")


@click.group()
def agent() -> None:
    """List agents and change their owner."""


@agent.command("list")
@click.option("--owner", metavar="IDENTITY", help="Only this user's.")
@console.json_option
def list_agents(owner: str | None) -> None:
    """List agents with their owners."""
    found = directory.all_agents(db(), owner and find_user(db(), owner).id)
    rows = console.columns(
        found, "agent_id", "name", "source", "user_id", "standing", "archived_at"
    )
    console.print_records(rows, "There are no agents.")


@agent.command()
@click.argument("agent_id")
@click.option("--to", required=True, metavar="IDENTITY", help="Such as email:ada@example.com.")
@console.yes_option
def transfer(agent_id: str, to: str, yes: bool) -> None:
    """Give an agent to an existing user, and end the old owner's connections."""
    buyer = find_user(db(), to).id
    console.ask_before_ending(yes, Connection.agent_id == agent_id, Connection.user_id != buyer)
    console.print_ended(actions.transfer(node(), db(), agent_id, buyer), "Transferred.")
