import click
from sqlalchemy import select

from authsrv.cli.console import json_option, open_node, print_ended, print_records, transaction
from authsrv.domain.accounts.users import find_user
from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.connections import notices
from authsrv.domain.ownership import recheck
from authsrv.domain.ownership.transfers import transfer_agent


@click.group()
def agent() -> None:
    """List agents and change their owner."""


@agent.command("list")
@click.option("--owner", metavar="IDENTITY", help="Only this user's.")
@json_option
def list_agents(owner: str | None, as_json: bool) -> None:
    """List agents with their owners."""
    with transaction() as (db, _):
        owned = select(Ownership).join(Agent).order_by(Agent.created_at)
        if owner:
            owned = owned.where(Ownership.user_id == find_user(db, owner).id)
        records = [
            {
                "agent_id": held.agent_id,
                "name": held.agent.name,
                "source": held.agent.source,
                "user_id": held.user_id,
                "standing": held.standing,
                "archived_at": held.agent.archived_at,
            }
            for held in db.scalars(owned)
        ]
    print_records(records, as_json, "There are no agents.")


@agent.command()
@click.argument("agent_id")
@click.option("--to", required=True, metavar="IDENTITY", help="Such as email:ada@example.com.")
def transfer(agent_id: str, to: str) -> None:
    """Give an agent to an existing user, and end the old owner's connections."""
    node = open_node()
    recheck.move_claimed(node, [agent_id])
    with node.session.begin() as db:
        ended = transfer_agent(db, agent_id, find_user(db, to).id, node.clock())
        notices.ownership_ended(node, db, ended)
    print_ended(ended, "Transferred.")
