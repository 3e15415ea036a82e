"""Forms that have created something, so that sending one again creates nothing more.

A request claims its form before it takes any other lock. Usually the claim and the new row are
committed together. If the request has to commit earlier, to call an agent's source, others see an
unfinished claim, which lapses if that request dies.
"""

from datetime import datetime, timedelta

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.engine import changed, insert_or_update
from authsrv.core.errors import Unavailable
from authsrv.core.secrets import digest
from authsrv.domain.accounts import sessions
from authsrv.domain.connections.models import Submission

CLAIM_LIFETIME = timedelta(minutes=1)
ERASED = "erased"


class InProgress(Unavailable):
    message = "This form is still being handled. Reload in a moment."


def claim(db: Session, key: str, attempt_id: str, now: datetime) -> bool:
    """Claim the form for this request. Return False if another request already has the claim."""
    values = {"attempt_id": attempt_id, "created_id": None, "expires_at": now + CLAIM_LIFETIME}
    lapsed = Submission.created_id.is_(None) & (Submission.expires_at <= now)
    return insert_or_update(db, Submission, lapsed, digest=digest(key), **values)


def created_by(db: Session, key: str) -> str | None:
    return db.scalar(select(Submission.created_id).where(Submission.digest == digest(key)))


def finish(db: Session, key: str, attempt_id: str, created_id: str, now: datetime) -> None:
    """Store the id that the form created, for as long as the sender's session can last."""
    claimed = update(Submission).filter_by(digest=digest(key), attempt_id=attempt_id)
    if not changed(db, claimed.values(created_id=created_id, expires_at=now + sessions.LIFETIME)):
        raise InProgress(cause="the claim on the form lapsed, and a repeat took it")


def release(db: Session, key: str, attempt_id: str) -> None:
    changed(db, delete(Submission).filter_by(digest=digest(key), attempt_id=attempt_id))


def mark_personal(db: Session, key: str, user_id: str) -> None:
    changed(db, update(Submission).filter_by(digest=digest(key)).values(user_id=user_id))


def erase_personal(db: Session, user_id: str) -> None:
    """Keep the claims, so that a late repeat cannot make the deleted account again."""
    changed(db, update(Submission).filter_by(user_id=user_id).values(created_id=ERASED))
