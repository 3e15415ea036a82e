"""The tokens with which the operator's own systems call the admin API."""

from datetime import datetime, timedelta
from enum import StrEnum

from sqlalchemy import select, update
from sqlalchemy.orm import Mapped, Session, mapped_column

from authsrv.core.clock import is_recent
from authsrv.core.db.engine import Base, changed, insert_new
from authsrv.core.errors import Forbidden, InvalidToken, NotFound, RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.secrets import digest, new_secret
from authsrv.core.text import one_line, parse_name

LAST_USED_PRECISION = timedelta(hours=1)  # so that reading seldom has to write
_SEND_ONE = "Send a token from `authsrv admin-token add` as the bearer."


class Access(StrEnum):
    READ = "read-only"
    WRITE = "read-write"
    LOGIN = "login"  # signs people in and out, which no other token can, and does nothing else


class AdminToken(Base):
    """A revoked token keeps its row, so that a name in the events always means one token."""

    __tablename__ = "admin_tokens"

    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[bytes] = mapped_column(unique=True)
    access: Mapped[Access]
    created_at: Mapped[datetime]
    last_used_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]


def add_token(db: Session, name: str, access: Access, now: datetime) -> tuple[str, str]:
    """Return the new token's name and its secret."""
    name, secret = parse_name(name, "a name"), new_secret("adm")
    row = {"name": name, "digest": digest(secret), "access": access, "created_at": now}
    if not insert_new(db, AdminToken, **row):
        raise RequestError(f"A token has had the name “{name}” already. Choose another.")
    record(db, EventKind.ADMIN_TOKEN_ADDED, Actor.OPERATOR, now, name=name, access=access)
    return name, secret


def revoke_token(db: Session, name: str, now: datetime) -> None:
    name = one_line(name)
    if db.get(AdminToken, name) is None:
        raise NotFound(f"No admin token is named “{name}”. See `authsrv admin-token list`.")
    if changed(db, update(AdminToken).filter_by(name=name, revoked_at=None).values(revoked_at=now)):
        record(db, EventKind.ADMIN_TOKEN_REVOKED, Actor.OPERATOR, now, name=name)


def list_tokens(db: Session) -> list[dict[str, object]]:
    shown = (column for column in AdminToken.__table__.columns if column.name != "digest")
    return [row._asdict() for row in db.execute(select(*shown).order_by(AdminToken.created_at))]


def use_token(db: Session, secret: str, needed: Access, now: datetime) -> AdminToken:
    """Return the live token with this secret if it has the access, and commit when it was used."""
    token = db.scalar(select(AdminToken).filter_by(digest=digest(secret)))
    if token is None:
        raise InvalidToken(_SEND_ONE, cause="The bearer is missing, or is not an admin token.")
    if token.revoked_at:
        raise InvalidToken(_SEND_ONE, cause=f"The admin token {token.name} was revoked.")
    if token.access is not needed and (token.access, needed) != (Access.WRITE, Access.READ):
        message = f"This call needs a {needed} token, and this is a {token.access} token."
        raise Forbidden(message, code="insufficient_scope")
    if not is_recent(token.last_used_at, now, LAST_USED_PRECISION):
        token.last_used_at = now
        db.commit()
    return token
