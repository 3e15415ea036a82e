"""Whether writes are paused. Connections and reads are not affected by a pause."""

from sqlalchemy.orm import Session

from authsrv.domain.agents.models import Pause
from authsrv.domain.connections.models import Connection
from authsrv.guard.decisions import Refused

_BY_OWNER = Refused(
    code="WRITES_PAUSED",
    message="Trading is paused for this agent. Nothing ran. Reading still works. Do not try again"
    " until the owner says that they have resumed it.",
)


def check_pauses(db: Session, connection: Connection) -> Refused | None:
    """Refuse a write that a pause covers. The caller has locked the agent's ownership."""
    if db.get(Pause, (connection.agent_id, connection.user_id)):
        return _BY_OWNER
    return None
