"""The operator's own login, which gives the identity `external:<subject>`.

In a hand-off, the browser takes a challenge's id to the operator. Their backend accepts it for a
subject and gets a secret, which the browser brings back. Only a browser that both began the
challenge and has the secret is signed in, so sending someone else a challenge gains nothing.
"""

import logging
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.core.db.engine import any_row, changed, insert_or_update, lock
from authsrv.core.environment import SettingsError
from authsrv.core.errors import Conflict, NotFound, RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.core.secrets import derived_secret, digest, matches
from authsrv.core.settings import Settings
from authsrv.domain.accounts.challenges import MINUTES, InvalidChallenge, address_of
from authsrv.domain.accounts.models import Challenge, Identity, LoginProvider, Method, User
from authsrv.domain.accounts.sessions import end_sessions
from authsrv.domain.accounts.users import SUBJECT, Proof, user_id_of

LEEWAY = timedelta(minutes=2)  # how far the clock of the operator's login may be ahead of ours

log = logging.getLogger(__name__)
REMEDY = (
    "If each subject is the same person at both, run `authsrv user trust-provider`. If not, set"
    " the earlier one again."
)
_STORED_PROVIDER = select(LoginProvider.name)


def external_proof(
    subject: str, address: str | None, authenticated_at: datetime | None, now: datetime
) -> Proof:
    """Return what the operator says of a person. The address is for notices, and joins nothing."""
    identity = _identity(subject)
    if authenticated_at and authenticated_at > now + LEEWAY:
        raise RequestError(
            "authenticated_at: It is in the future. Check the clock and the time zone."
        )
    age = max(now - authenticated_at, timedelta()) if authenticated_at else None
    return Proof(identity, notice_address=address, age=age)


def accept_login(
    node: Node,
    db: Session,
    challenge_id: str,
    subject: str,
    address: str | None,
    authenticated_at: datetime | None,
) -> str:
    """Record who has signed in at the operator's, and return the secret for their browser.

    A repeat for the same subject, as after a double click or Back, gets the same secret.
    """
    now = node.clock()
    external_proof(subject, address, authenticated_at, now)
    challenge = lock(db, Challenge, Challenge.id == challenge_id)
    if not challenge or challenge.method is not Method.EXTERNAL or challenge.expires_at <= now:
        raise NotFound(f"challenge: It is unknown, or over {MINUTES} minutes old. Start again.")
    secret = derived_secret("lv", node.secret_key.encode(), f"{challenge.id} {subject}")
    if challenge.expected not in ("", digest(secret).hex()):
        message = "challenge: It was accepted for another subject. Start again."
        raise Conflict(message, code="invalid_challenge")
    if not challenge.spent_at:
        accepted = [subject, address, authenticated_at and authenticated_at.isoformat()]
        challenge.address = address_of(subject)
        challenge.expected = digest(secret).hex()
        challenge.context = {**challenge.context, "accepted": accepted}
    return secret


def redeem_login(challenge: Challenge, secret: str, now: datetime) -> Proof:
    if challenge.spent_at or not matches(secret, bytes.fromhex(challenge.expected)):
        raise InvalidChallenge("The login is spent, was not accepted, or has another secret.")
    subject, address, authenticated_at = challenge.context["accepted"]
    moment = datetime.fromisoformat(authenticated_at) if authenticated_at else None
    return external_proof(subject, address, moment, now)


def sign_out(db: Session, subject: str) -> int:
    """End a person's sessions, and the logins that they have yet to finish. Count the sessions."""
    identity = _identity(subject)
    theirs = Challenge.method == Method.EXTERNAL, Challenge.address == address_of(subject)
    changed(db, delete(Challenge).where(*theirs, Challenge.spent_at.is_(None)))
    if (user_id := user_id_of(db, identity)) is None:
        return 0
    lock(db, User, User.id == user_id)
    return end_sessions(db, user_id)


def _identity(subject: str) -> str:
    if not SUBJECT.fullmatch(subject):
        raise RequestError("subject: It must be 1 to 255 ASCII characters, without spaces.")
    return f"external:{subject}"


def configured_provider(settings: Settings) -> str | None:
    if settings.oidc_issuer:
        return f"the `{settings.oidc_subject_claim}` claim of {settings.oidc_issuer}"
    # The operator's own backend names the subjects, wherever its page moves to.
    return "a hand-off" if settings.login_url else None


def provider_conflict(db: Session, settings: Settings) -> str | None:
    """Say so if accounts have subjects of another provider than the one in the settings.

    A subject is unique only at one provider (OpenID Connect Core §5.7). If another took its place
    unnoticed, its subject `42` would get the account of the first one's.
    """
    stored, configured = db.scalar(_STORED_PROVIDER), configured_provider(settings)
    if not (stored and configured) or stored == configured:
        return None
    if not any_row(db, Identity.name.startswith("external:")):
        return None
    setting = "AUTHSRV_OIDC_ISSUER" if settings.oidc_issuer else "AUTHSRV_LOGIN_URL"
    return f"{setting}: accounts here sign in by {stored}, and would pass to {configured}."


def check_provider(node: Node) -> None:
    """At start-up: refuse a provider that conflicts, and commit any other as the present one."""
    if (configured := configured_provider(node.settings)) is None:
        return
    with node.session.begin() as db:
        if conflict := provider_conflict(db, node.settings):
            raise SettingsError(f"{conflict} {REMEDY}")
        if db.scalar(_STORED_PROVIDER) != configured:
            log.info("External identities are now taken to come from %s", configured)
            insert_or_update(db, LoginProvider, id=1, name=configured)


def trust_provider(db: Session, settings: Settings, now: datetime) -> None:
    if (configured := configured_provider(settings)) is None:
        raise RequestError("Set AUTHSRV_OIDC_ISSUER or AUTHSRV_LOGIN_URL to the new one first.")
    record(db, EventKind.PROVIDER_TRUSTED, Actor.OPERATOR, now, provider=configured)
    insert_or_update(db, LoginProvider, id=1, name=configured)
