import click

from authsrv.cli.console import json_option, open_node, print_ended, print_records, transaction
from authsrv.domain.admin import listings, operator


@click.group()
def agent() -> None:
    """List agents and change their owner."""


@agent.command("list")
@click.option("--owner", metavar="IDENTITY", help="Only this user's.")
@json_option
def list_agents(owner: str | None, as_json: bool) -> None:
    """List agents with their owners."""
    with transaction() as (db, _):
        records = listings.agents(db, owner)
    print_records(records, as_json, "There are no agents.")


@agent.command()
@click.argument("agent_id")
@click.option("--to", required=True, metavar="IDENTITY", help="Such as email:ada@example.com.")
def transfer(agent_id: str, to: str) -> None:
    """Give an agent to an existing user, and end the old owner's connections."""
    print_ended(operator.transfer(open_node(), agent_id, to), "Transferred.")
