"""What an MCP server can do to end access."""

from authsrv.domain.admin.resource_calls import revoke_token
from authsrv.domain.ownership.recheck import report_sale
from authsrv.domain.resources.models import Resource
from authsrv.web.api.endpoint import Body, Caller, endpoint
from authsrv.web.context import db, node, now


class Presented(Body):
    token: str


class Rechecked(Body):
    ended: int
    """How many connections this ended."""


@endpoint("POST", "/connections/revoke", Caller.RESOURCE)
def revoke_connection(caller: Resource, body: Presented) -> None:
    """End the connection of a token that was presented to this resource."""
    revoke_token(db(), caller.id, body.token, now())


@endpoint("POST", "/agents/<anything:agent_id>/recheck", Caller.RESOURCE)
def recheck_agent(caller: Resource, agent_id: str) -> Rechecked:
    """Ask the agent's source who owns it now, so that a sale takes effect at once."""
    db().commit()
    # A registry's ids are stored in lower case; its contract is often written in mixed case.
    agent_id = agent_id.lower() if agent_id.startswith("eip155:") else agent_id
    with node().source_calls:
        return Rechecked(ended=len(report_sale(node(), agent_id, caller.url)))
