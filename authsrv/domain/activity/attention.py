"""What an owner should see before anything else."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Row, func, select, true
from sqlalchemy.orm import Session

from authsrv.core.events import Actor, Event, EventKind
from authsrv.domain.accounts.models import BrowserSession, User
from authsrv.domain.agents.models import Ownership, OwnershipStatus
from authsrv.domain.connections.models import Connection, EndReason, live
from authsrv.domain.writes.approvals import count_waiting

ENDED_SHOWN_FOR = timedelta(days=14)

_LOST = (EndReason.OWNER_CHANGED, EndReason.AGENT_GONE)
_STOLEN = (EndReason.CODE_REPLAYED, EndReason.REFRESH_REPLAYED)
_ANNOUNCED = (
    *(EventKind.CONNECTION_OPENED, EventKind.CONNECTION_RAISED, EventKind.CONNECTION_LIMITED),
    *(EventKind.AGENT_RESUMED, EventKind.IDENTITY_LINKED),
)


@dataclass(frozen=True)
class Attention:
    waiting: int
    ended: list[Row[*tuple[Any, ...]]]  # by a sale or a suspected theft: a row per agent and reason
    in_doubt: list[Ownership]  # their source no longer names the user as the owner
    paused: list[Ownership]


def needing_attention(
    db: Session, user_id: str, owned: list[Ownership], now: datetime
) -> Attention:
    active = [one for one in owned if not one.agent.archived_at]
    ended = select(
        Connection.agent_id,
        func.max(Connection.agent_name).label("name"),
        Connection.end_reason.label("reason"),
        latest := func.max(Connection.ended_at).label("at"),
        func.count().label("connections"),
    ).where(
        Connection.user_id == user_id,
        Connection.ended_at > now - ENDED_SHOWN_FOR,
        Connection.end_reason.in_(_LOST + _STOLEN),
    )
    rows = db.execute(
        ended.group_by(Connection.agent_id, Connection.end_reason).order_by(latest.desc())
    )
    regained = {(one.agent_id, reason) for one in owned for reason in _LOST}
    return Attention(
        waiting=count_waiting(db, user_id, now),
        ended=[row for row in rows if (row.agent_id, row.reason) not in regained],
        in_doubt=[one for one in active if one.status is not OwnershipStatus.OWNER],
        paused=[one for one in active if one.paused_at],
    )


def changes_by_operator(
    db: Session, session: BrowserSession, now: datetime, limit: int
) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return the newest changes that the operator made to what can sign in or spend.

    They are those of the last two weeks, or since the sign-in before this one if that is earlier.
    A change to a connection that has ended is left out, and so is the account's first method.
    """
    theirs = Event.user_id == session.user_id, Event.step_of.is_(None)
    sign_ins = Event.kind == EventKind.USER_SIGNED_IN, Event.at < session.signed_in_at
    last_visit = db.scalar(select(func.max(Event.at)).where(*theirs, *sign_ins))
    recent = Event.at > min(last_visit, now - ENDED_SHOWN_FOR) if last_visit else true()
    signed_up = select(User.created_at).where(User.id == session.user_id).scalar_subquery()
    changes = (
        select(Event.kind, Event.at, Event.agent_id, Event.connection_id)
        .add_columns(Connection.label, Connection.credential)
        .outerjoin(Connection, Connection.id == Event.connection_id)
        .where(*theirs, Event.kind.in_(_ANNOUNCED), Event.actor == Actor.OPERATOR, recent)
        .where(Event.connection_id.is_(None) | live(now))
        .where((Event.kind != EventKind.IDENTITY_LINKED) | (Event.at > signed_up))
    )
    # Ordering by id alone would make SQLite read all of the user's events, trades included.
    return db.execute(changes.order_by(Event.at.desc(), Event.id.desc()).limit(limit)).all()
