import click

from authsrv.cli.console import (
    ask_before_ending,
    json_option,
    open_node,
    print_ended,
    print_records,
    transaction,
    yes_option,
)


@click.group()
def agent() -> None:
    """List agents and change their owner."""


@agent.command("list")
@click.option("--owner", metavar="IDENTITY", help="Only this user's.")
@json_option
def list_agents(owner: str | None, as_json: bool) -> None:
    """List agents with their owners."""
    from authsrv.domain.admin import listings

    with transaction() as (db, _):
        records = listings.agents(db, owner)
    print_records(records, as_json, "There are no agents.")


@agent.command()
@click.argument("agent_id")
@click.option("--to", required=True, metavar="IDENTITY", help="Such as email:ada@example.com.")
@yes_option
def transfer(agent_id: str, to: str, yes: bool) -> None:
    """Give an agent to an existing user, and end the old owner's connections."""
    from authsrv.domain.accounts.users import find_user
    from authsrv.domain.admin import operator
    from authsrv.domain.ownership.transfers import transfer_agent

    node = open_node()
    ask_before_ending(
        node, lambda db, now: len(transfer_agent(db, agent_id, find_user(db, to).id, now)), yes
    )
    print_ended(operator.transfer(node, agent_id, to), "Transferred.")
