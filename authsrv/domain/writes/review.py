"""What an owner needs to know in order to answer a request, or to see what became of it."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from sqlalchemy.orm import Session

from authsrv.domain.agents.agents import find_ownership
from authsrv.domain.writes import queries
from authsrv.domain.writes.limit_checks import forecast_refusal, left_today
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.states import OPEN, state_of


@dataclass(frozen=True)
class Review:
    write: WriteRow
    state: WriteState
    renewal: WriteRow | None = None  # the open request that took this one's place
    # The rest are given only while the request is open.
    daily_limit: Decimal | None = None
    left: Decimal | None = None  # of the daily limit, before this write
    obstacle: str | None = None  # why it would be refused if the app called now
    earlier: WriteRow | None = None  # the same call, which has just run
    rejected_at: datetime | None = None  # when the owner rejected the same call, a moment ago


def review(db: Session, write: WriteRow, now: datetime) -> Review:
    state = state_of(write, now)
    if state in (WriteState.SUPERSEDED, WriteState.EXPIRED):
        others = queries.open_requests(db, write.connection_id, now)
        renewals = (other for other in others if other.origin_id == write.origin_id)
        return Review(write, state, next(renewals, None))
    ownership = find_ownership(db, write.user_id, write.agent_id)
    if state not in OPEN or ownership is None:
        return Review(write, state)
    left = left_today(db, ownership, now)
    earlier = queries.recent_twin(db, write, now)
    return Review(
        write,
        state,
        daily_limit=ownership.daily_limit,
        left=left,
        obstacle=forecast_refusal(db, write, left),
        earlier=earlier if earlier and earlier.state is not WriteState.NOT_RUN else None,
        rejected_at=queries.last_rejection(db, write, now),
    )
