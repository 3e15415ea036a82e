"""Whether writes are paused. Connections and reads are not affected by a pause."""

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from authsrv.domain.agents.models import Pause
from authsrv.domain.connections.models import Connection
from authsrv.domain.resources.models import is_paused
from authsrv.guard.decisions import Refused

_BY_OWNER = Refused(
    code="WRITES_PAUSED",
    message="Trading is paused for this agent. Nothing ran. Reading still works. Do not try again"
    " until the owner says that they have resumed it.",
)
_BY_OPERATOR = Refused(
    code="WRITES_PAUSED",
    message="The service has paused all writes, for everyone. Nothing ran. Reading still works,"
    " and there is no need to connect again. Tell the owner, and try again later.",
)


def check_pauses(db: Session, connection: Connection) -> Refused | None:
    """Refuse a write that a pause covers. The caller has locked the agent's ownership."""
    owners = exists().where(
        Pause.agent_id == connection.agent_id, Pause.user_id == connection.user_id
    )
    by_owner, by_operator = db.execute(select(owners, is_paused(connection.resource_id))).one()
    if by_owner:
        return _BY_OWNER
    return _BY_OPERATOR if by_operator else None
