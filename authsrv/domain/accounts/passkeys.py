"""Reading an account's passkeys. `admin/passkeys.py` adds and removes them."""

from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.domain.accounts.models import Passkey

# For this long after an account's first passkey, any sign-in method can remove its passkeys.
# After that, removing them without one takes this long. The owner is told, and has a day to object.
WAITING_PERIOD = timedelta(hours=24)


def passkeys_of(db: Session, user_id: str) -> list[Passkey]:
    theirs = select(Passkey).where(Passkey.user_id == user_id)
    return list(db.scalars(theirs.order_by(Passkey.created_at, Passkey.id)))


def is_provisional(passkey: Passkey, now: datetime) -> bool:
    """Whether any sign-in method can still remove this passkey."""
    return abs(now - passkey.enrolled_at) < WAITING_PERIOD
