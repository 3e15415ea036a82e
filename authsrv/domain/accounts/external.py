"""The operator's own login, which gives the identity `external:<subject>`.

In a hand-off, the browser takes a challenge's id to the operator. Their backend accepts it for a
subject and gets a secret, which the browser brings back. Only a browser that both began the
challenge and has the secret is signed in, so sending someone else a challenge gains nothing.
"""

from datetime import datetime, timedelta

from sqlalchemy import update
from sqlalchemy.orm import Session

from authsrv.core.database import changed
from authsrv.core.errors import Conflict, NotFound, RequestError
from authsrv.core.secrets import digest, matches, new_secret
from authsrv.domain.accounts.challenges import Challenge, InvalidChallenge, Method
from authsrv.domain.accounts.identities import SUBJECT
from authsrv.domain.accounts.users import Proof

LEEWAY = timedelta(minutes=2)  # how far the clock of the operator's login may be ahead of ours


def external_proof(
    subject: str, address: str | None, authenticated_at: datetime | None, now: datetime
) -> Proof:
    """Return what the operator says of a person. The address is for notices, and joins nothing."""
    if not SUBJECT.fullmatch(subject):
        raise RequestError("subject: It must be 1 to 255 ASCII characters, without spaces.")
    if authenticated_at and authenticated_at > now + LEEWAY:
        raise RequestError(
            "authenticated_at: It is in the future. Check the clock and the time zone."
        )
    age = max(now - authenticated_at, timedelta()) if authenticated_at else None
    return Proof(f"external:{subject}", notice_address=address, age=age)


def accept_login(
    db: Session,
    challenge_id: str,
    subject: str,
    address: str | None,
    authenticated_at: datetime | None,
    now: datetime,
) -> str:
    """Record who has signed in at the operator's, and return the secret for their browser."""
    external_proof(subject, address, authenticated_at, now)
    challenge = db.get(Challenge, challenge_id)
    if not challenge or challenge.method is not Method.EXTERNAL or challenge.expires_at <= now:
        raise NotFound("challenge: It is unknown, or over 10 minutes old. Start again.")
    secret = new_secret("lv")
    accepted = [subject, address, authenticated_at and authenticated_at.isoformat()]
    unaccepted = update(Challenge).where(Challenge.id == challenge.id, Challenge.expected == "")
    values = {
        "address": subject.rpartition(":")[2],  # by which unlinking finds an identity's challenges
        "expected": digest(secret).hex(),
        "context": {**challenge.context, "accepted": accepted},
    }
    if not changed(db, unaccepted.values(values)):
        message = "challenge: It was accepted earlier, and works once. Start again."
        raise Conflict(message, code="invalid_challenge")
    return secret


def redeem_login(challenge: Challenge, secret: str, now: datetime) -> Proof:
    if challenge.spent_at or not matches(secret, bytes.fromhex(challenge.expected)):
        raise InvalidChallenge("The login is spent, was not accepted, or has another secret.")
    subject, address, authenticated_at = challenge.context["accepted"]
    moment = datetime.fromisoformat(authenticated_at) if authenticated_at else None
    return external_proof(subject, address, moment, now)
