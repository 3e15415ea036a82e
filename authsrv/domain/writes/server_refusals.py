"""Writes that an MCP server refused by itself. They go in the owner's history."""

from datetime import datetime

from pydantic import Field
from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.database import lock
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.money import amount_text
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.validation import (
    find_bearer,
)
from authsrv.domain.writes.approvals import note_refusal
from authsrv.domain.writes.limit_checks import beyond_access
from authsrv.domain.writes.models import Write
from authsrv.domain.writes.replies import for_owner
from authsrv.domain.writes.write_request import Amount, Line, Name
from authsrv.guard.decisions import Refused


class RefusedWrite(Body):
    token: str = Field(repr=False)
    """The credential that the call came with."""
    tool: Name
    action: Name | None = None
    summary: Line | None = None
    amount_usd: Amount | None = None
    code: Line
    message: Line
    """Why it was refused. The owner reads this."""
    write_id: Name | None = None
    """The request that the call had waited for, whose page then shows the refusal."""


def record_refusal(db: Session, resource_id: str, refused: RefusedWrite, now: datetime) -> None:
    """Add the refusal to its connection's history, unless the token is no good at this resource."""
    if context := find_bearer(db, refused.token, resource_id, now):
        refusal = Refused(code=refused.code, message=refused.message)
        connection = lock(db, Connection, Connection.id == context.connection_id)
        if connection and refused.code == "INSUFFICIENT_SCOPE":
            refusal = beyond_access(connection.access)
        request_id = note_refusal(db, context.connection_id, refusal, now, _requests_of(refused))
        record(
            db,
            EventKind.WRITE_REFUSED,
            Actor.APP,
            now,
            user_id=context.user_id,
            agent_id=context.agent_id,
            connection_id=context.connection_id,
            step_of=request_id,
            tool=refused.tool,
            summary=refused.summary or refused.action or refused.tool,
            amount_usd=amount_text(refused.amount_usd),
            code=refused.code,
            reason=for_owner(refusal),
        )


def _requests_of(refused: RefusedWrite) -> ColumnElement[bool]:
    """Match the requests that a report is about. It has no arguments to find them by."""
    if refused.write_id:
        return Write.id == refused.write_id
    same_tool = Write.tool == (refused.action or refused.tool)
    if refused.code == "INSUFFICIENT_SCOPE":  # refused before it was described
        return same_tool
    return same_tool & (Write.summary == refused.summary)
