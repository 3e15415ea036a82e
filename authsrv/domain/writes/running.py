"""The writes that a caller has started, and whose outcome is still awaited."""

from datetime import datetime

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.errors import NotFound
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.validation import (
    find_bearer,
)
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.states import LIFETIME


class Holder(Body):
    token: str = Field(repr=False)
    """The credential that the listening stream was opened with."""


class RunningWrites(Body):
    tools: list[str]
    """The name of each one's tool, or of its action."""


def running_writes(db: Session, resource_id: str, holder: Holder, now: datetime) -> RunningWrites:
    """Return the tools that the caller has running.

    An app keeps its MCP session when it steps up, so all its connections to the agent count.
    """
    if (context := find_bearer(db, holder.token, resource_id, now)) is None:
        raise NotFound("token: It is not active at this resource.")
    theirs = Connection.id == context.connection_id
    if context.client_id:
        theirs = Connection.client_id == context.client_id
    running = select(WriteRow.tool).where(
        WriteRow.user_id == context.user_id,
        WriteRow.agent_id == context.agent_id,
        WriteRow.state == WriteState.RUNNING,
        WriteRow.started_at > now - LIFETIME,
        WriteRow.connection.has(theirs & (Connection.resource_id == resource_id)),
    )
    return RunningWrites(tools=sorted(db.scalars(running.distinct())))
