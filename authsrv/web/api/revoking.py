"""What an MCP server can do to end access."""

from authsrv.core.bodies import Body
from authsrv.domain.admin import resource_calls
from authsrv.domain.resources.models import Resource
from authsrv.web.api.endpoint import Auth, endpoint
from authsrv.web.context import db, node, now


class Presented(Body):
    token: str


class Rechecked(Body):
    ended: int
    """How many connections this ended."""


@endpoint("POST", "/connections/revoke", Auth.RESOURCE)
def revoke_connection(caller: Resource, body: Presented) -> None:
    """End the connection of a token that was presented to this resource."""
    resource_calls.revoke_token(db(), caller.id, body.token, now())


@endpoint("POST", "/agents/<anything:agent_id>/recheck", Auth.RESOURCE)
def recheck_agent(caller: Resource, agent_id: str) -> Rechecked:
    """Ask the agent's source who owns it now, so that a sale takes effect at once."""
    db().commit()  # hold no transaction while the source answers
    return Rechecked(ended=resource_calls.recheck_agent(node(), caller, agent_id))
