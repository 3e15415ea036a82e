"""Whether writes are paused. Connections and reads are not affected by a pause."""

from sqlalchemy import case, exists, select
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
_OWNERS = exists().where(Pause.agent_id == Connection.agent_id, Pause.user_id == Connection.user_id)

# Select `PAUSED_BY` with a connection, and look its value up in `REFUSALS`.
PAUSED_BY = case((_OWNERS, "owner"), (is_paused(Connection.resource_id), "operator"))
REFUSALS = {"owner": _BY_OWNER, "operator": _BY_OPERATOR, None: None}


def check_pauses(db: Session, connection: Connection) -> Refused | None:
    """Refuse a write that a pause covers."""
    return REFUSALS[db.scalar(select(PAUSED_BY).where(Connection.id == connection.id))]
