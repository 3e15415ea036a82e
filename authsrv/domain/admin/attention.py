"""What an owner should see before anything else."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.domain.agents.models import Ownership, OwnershipStatus
from authsrv.domain.connections.models import Connection, EndReason
from authsrv.domain.writes.approvals import count_waiting

ENDINGS_SHOWN_FOR = timedelta(days=14)

_LOST = (EndReason.OWNER_CHANGED, EndReason.AGENT_GONE)
_STOLEN = (EndReason.CODE_REPLAYED, EndReason.REFRESH_REPLAYED)


class Ending(NamedTuple):
    """The connections to one agent that ended for one reason."""

    agent_id: str
    name: str
    reason: EndReason
    at: datetime
    connections: int


@dataclass(frozen=True)
class Attention:
    waiting: int
    endings: list[Ending]  # by a sale or a suspected theft, newest first
    in_doubt: list[Ownership]  # their source no longer names the user as the owner
    paused: list[Ownership]


def needing_attention(
    db: Session, user_id: str, owned: list[Ownership], now: datetime
) -> Attention:
    active = [one for one in owned if not one.agent.archived_at]
    ended = select(
        Connection.agent_id,
        func.max(Connection.agent_name),
        Connection.ending,
        latest := func.max(Connection.ended_at),
        func.count(),
    ).where(
        Connection.user_id == user_id,
        Connection.ended_at > now - ENDINGS_SHOWN_FOR,
        Connection.ending.in_(_LOST + _STOLEN),
    )
    rows = db.execute(
        ended.group_by(Connection.agent_id, Connection.ending).order_by(latest.desc())
    )
    regained = {(one.agent_id, reason) for one in owned for reason in _LOST}
    return Attention(
        waiting=count_waiting(db, user_id, now),
        endings=[Ending._make(row) for row in rows if (row.agent_id, row.ending) not in regained],
        in_doubt=[one for one in active if one.standing is not OwnershipStatus.OWNER],
        paused=[one for one in active if one.paused_at],
    )
