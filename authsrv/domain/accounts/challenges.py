"""A challenge is an email code or a message to sign. It works once, for one purpose and browser."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from sqlalchemy import ColumnElement, and_, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.engine import changed
from authsrv.core.errors import RequestError
from authsrv.core.secrets import digest
from authsrv.domain.accounts.models import MAX_TRIES, Challenge, Method

MINUTES = 10
LIFETIME = timedelta(minutes=MINUTES)
_RELOAD = {"populate_existing": True}

_UNANSWERABLE = "The challenge is spent, expired or out of tries."


class Purpose(StrEnum):
    SIGN_IN = "sign_in"
    LINK = "link"
    ONBOARD = "onboard"
    CONFIRM = "confirm"
    ENROL = "enrol"
    PAIR = "pair"  # a wallet signs for another browser


@dataclass(frozen=True)
class Binding:
    """What a challenge is for, and who may answer it."""

    purpose: Purpose
    holder: str = ""  # a browser's secret; onboarding has none, only the challenge's id

    @property
    def digest(self) -> bytes:
        return digest(f"{self.purpose}/{self.holder}")


class InvalidChallenge(RequestError):
    code = "invalid_challenge"
    message = (
        "This request has expired, was already used, had too many wrong tries, or was begun"
        " somewhere else. Start again."
    )

    def __init__(self, cause: str = _UNANSWERABLE, lapsed: Challenge | None = None) -> None:
        super().__init__(cause=cause)
        self.lapsed = lapsed  # set if it is the caller's own, but can no longer be answered


def commit_challenge(
    db: Session, method: Method, binding: Binding, now: datetime, **columns: object
) -> Challenge:
    challenge = Challenge(method=method, binding=binding.digest, **columns)
    challenge.expires_at = now + LIFETIME
    db.add(challenge)
    db.commit()
    return challenge


def address_of(identity: str) -> str:
    """Return the address under which an identity's challenges are stored."""
    return identity.rpartition(":")[2]


def find_challenge(
    db: Session, challenge_id: str, method: Method, binding: Binding, now: datetime
) -> Challenge:
    this = select(Challenge, _answerable(now)).where(Challenge.id == challenge_id)
    challenge, answerable = db.execute(this, execution_options=_RELOAD).first() or (None, False)
    if challenge is None:
        raise InvalidChallenge("The challenge is unknown, or expired long ago.")
    if (challenge.method, challenge.binding) != (method, binding.digest):
        raise InvalidChallenge(
            "The challenge was begun in another browser, or for another purpose."
        )
    if not answerable:
        raise InvalidChallenge(lapsed=challenge)
    return challenge


def count_try(db: Session, which: ColumnElement[bool], now: datetime) -> Sequence[Challenge]:
    """Count a try, and return the challenges that it counts for. Commit even if it is wrong."""
    counted = update(Challenge).where(which, _answerable(now)).values(tries=Challenge.tries + 1)
    if tried := db.scalars(counted.returning(Challenge), execution_options=_RELOAD).all():
        return tried
    raise InvalidChallenge


def spend(db: Session, which: ColumnElement[bool], now: datetime) -> None:
    unspent = update(Challenge).where(which, Challenge.spent_at.is_(None))
    if not changed(db, unspent.values(spent_at=now)):
        raise InvalidChallenge


def unspend(db: Session, challenge_id: str) -> None:
    """Undo `spend` and refund the try, so that a user who met an outage can send it again."""
    spent = update(Challenge).where(Challenge.id == challenge_id)
    changed(db, spent.values(spent_at=None, tries=Challenge.tries - 1))


def _answerable(now: datetime) -> ColumnElement[bool]:
    return and_(
        Challenge.spent_at.is_(None), Challenge.expires_at > now, Challenge.tries < MAX_TRIES
    )
