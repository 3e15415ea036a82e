"""Browser sessions. The cookie holds only a secret, so deleting the row signs the browser out."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from authsrv.core.db.engine import any_row, changed, upsert
from authsrv.core.errors import Forbidden
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.revocations import survives_revoke_all
from authsrv.core.secrets import digest, new_id, new_secret
from authsrv.domain.accounts.models import BrowserSession, KnownBrowser
from authsrv.domain.accounts.users import Proof, identity_names, lock_user

LIFETIME = timedelta(days=14)
FRESH_FOR = timedelta(minutes=10)
BROWSER_MEMORY = timedelta(days=400)

# The order matters: most browsers' User-Agent also names the browsers listed after them.
_BROWSERS = {
    "Edg": "Edge",
    "OPR": "Opera",
    "Firefox": "Firefox",
    "FxiOS": "Firefox",
    "CriOS": "Chrome",
    "Chrome": "Chrome",
    "Safari": "Safari",
}
_SYSTEMS = ("iPhone", "iPad", "Android", "Windows", "Mac", "Linux")


def describe_device(user_agent: str) -> str:
    """Name a browser for its owner, in our own words and never in those of its User-Agent."""
    browser = next((name for mark, name in _BROWSERS.items() if mark in user_agent), "A browser")
    system = next((name for name in _SYSTEMS if name in user_agent), None)
    return f"{browser} on {system}" if system else browser


def in_sentence(device: str) -> str:
    """Return a browser's stored description as it is written in the middle of a sentence."""
    return device.replace("A browser", "a browser")


def start_session(db: Session, user_id: str, proof: Proof, user_agent: str, now: datetime) -> str:
    secret = new_secret("bs")
    about = {"user_id": user_id, "identity": proof.identity, "device": describe_device(user_agent)}
    if proof.passkey_id:
        about["passkey_id"] = proof.passkey_id
    times = {
        "signed_in_at": now,
        "authenticated_at": None if proof.age is None else now - min(proof.age, LIFETIME),
        "expires_at": now + LIFETIME,
    }
    db.add(BrowserSession(id=new_id("ses"), digest=digest(secret), **about, **times))
    record(db, EventKind.USER_SIGNED_IN, Actor.USER, now, **about)
    return secret


def is_signed_in(now: datetime) -> ColumnElement[bool]:
    return (BrowserSession.expires_at > now) & survives_revoke_all(BrowserSession)


def find_session(db: Session, secret: str, now: datetime) -> BrowserSession | None:
    this = select(BrowserSession).filter_by(digest=digest(secret))
    if session := db.scalar(this.where(is_signed_in(now))):
        db.expunge(session)  # otherwise a rollback would reload a row that may be gone
    return session


def sessions_of(db: Session, user_id: str, now: datetime) -> list[BrowserSession]:
    mine = select(BrowserSession).filter_by(user_id=user_id).where(is_signed_in(now))
    return list(db.scalars(mine.order_by(BrowserSession.signed_in_at.desc())))


def login_gives_no_time(db: Session, now: datetime) -> bool:
    """Return whether people are signed in by the operator's login, and it gave a time for none."""
    counts = select(func.count(), func.count(BrowserSession.authenticated_at)).where(
        BrowserSession.identity.startswith("external:"),
        BrowserSession.passkey_id.is_(None),
        is_signed_in(now),
    )
    sessions, with_time = db.execute(counts).one()
    return bool(sessions and not with_time)


def lock_session(db: Session, session: BrowserSession) -> None:
    """Check that the session is still signed in, and block its sign-out until the commit."""
    lock_user(db, session.user_id)
    this = select(BrowserSession.identity).filter_by(id=session.id)
    identity = db.scalar(this.where(survives_revoke_all(BrowserSession)))
    if identity is None:
        raise Forbidden("This browser was signed out. Sign in and try again.")
    session.identity = identity  # another tab may have unlinked the one that it had


def end_sessions(db: Session, user_id: str, *where: ColumnElement[bool]) -> int:
    return changed(db, delete(BrowserSession).where(BrowserSession.user_id == user_id, *where))


def end_session(db: Session, session: BrowserSession) -> None:
    end_sessions(db, session.user_id, BrowserSession.id == session.id)


def remember_browser(db: Session, browser: str, user_id: str, address: str, now: datetime) -> None:
    values = {"user_id": user_id, "expires_at": now + BROWSER_MEMORY}
    known = upsert(db, KnownBrowser).values(key=_browser_key(browser, address), **values)
    renewed = {**values, "made_after_revocation": known.excluded.made_after_revocation}
    db.execute(known.on_conflict_do_update(index_elements=[KnownBrowser.key], set_=renewed))


def knows_browser(db: Session, browser: str, address: str) -> bool:
    this = KnownBrowser.key == _browser_key(browser, address)
    return any_row(db, this, survives_revoke_all(KnownBrowser))


def forget_browsers(db: Session, user_id: str, *, but: str | None = None) -> None:
    """Forget the user's known browsers, except `but` for the addresses that are still linked."""
    addresses = [name.partition(":")[2] for name in identity_names(db, user_id)]
    kept = KnownBrowser.key.in_([_browser_key(but, address) for address in addresses if but])
    changed(db, delete(KnownBrowser).where(KnownBrowser.user_id == user_id, ~kept))


def _browser_key(browser: str, address: str) -> bytes:
    return digest(f"{browser}/{address}")
