"""What monitoring reads about the ownership of connected agents."""

from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.domain.agents.models import Ownership, OwnershipStatus
from authsrv.domain.ownership.statuses import in_use


def ownership_health(db: Session, now: datetime) -> tuple[datetime | None, int]:
    """Return when the least recently checked agent was checked, and how many are paused."""
    counts = select(
        func.min(Ownership.answered_at).filter(Ownership.identity.is_not(None)),
        func.count().filter(Ownership.standing != OwnershipStatus.OWNER),
    )
    oldest, paused = db.execute(counts.where(in_use(now))).one()
    return oldest, paused
