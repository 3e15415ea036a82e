"""Identities, and finding, creating or linking the account of one. Two accounts never merge.

An identity is parsed into one canonical spelling, so that two can be compared as strings.
"""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from email_validator import EmailNotValidError, validate_email
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.batches import insert_rows
from authsrv.core.db.engine import changed, lock, upsert
from authsrv.core.errors import Forbidden, NotFound, RequestError
from authsrv.core.events import Actor, Event, EventKind, event_row
from authsrv.core.revocations import lock_revoke_all
from authsrv.core.secrets import new_id
from authsrv.core.text import one_line
from authsrv.domain.accounts.models import Identity, User
from authsrv.domain.accounts.step_up import has_passkey, hold_of

MAX_IDENTITIES = 20
UNMAILABLE = ""  # the operator's login gave an address that we cannot send mail to
_WALLET = re.compile(r"(?:[1-9][0-9]{0,17}:)?0x[0-9a-f]{40}")
SUBJECT = re.compile(r"[!-~]{1,255}")  # OpenID Connect Core §2


@dataclass(frozen=True)
class Proof:
    """An identity that someone has just shown to be theirs."""

    identity: str
    label: str | None = None
    vouches_for: str | None = None  # an email identity, when the provider is its authority
    passkey_id: str | None = None
    notice_address: str | None = None  # from the operator's login; it may be UNMAILABLE
    age: timedelta | None = timedelta()  # how long ago they authenticated, or None if unknown

    @property
    def shown_as(self) -> str:
        kind, _, value = self.identity.partition(":")
        own = value.rpartition(":")[2] if kind == "wallet" else value
        return self.label or self.notice_address or own


def identities_of(db: Session, user_id: str) -> list[Identity]:
    mine = select(Identity).where(Identity.user_id == user_id)
    return list(db.scalars(mine.order_by(Identity.created_at, Identity.name)))


def identity_names(db: Session, user_id: str) -> list[str]:
    return [identity.name for identity in identities_of(db, user_id)]


def user_id_of(db: Session, identity: str) -> str | None:
    return db.scalar(select(Identity.user_id).where(Identity.name == identity))


def find_user(db: Session, typed: str) -> User:
    """Return the user that an operator names: by id, by identity, or by a bare address."""
    typed = spell_out(typed)
    user_id = typed if is_user_id(typed) else user_id_of(db, parse_identity(typed))
    user = db.get(User, user_id) if user_id else None
    if user is None or user.deleted_at:
        raise NotFound(f"No user is {typed}. An account exists once its owner has signed in.")
    return user


def lock_user(db: Session, user_id: str) -> User:
    """Lock an enabled user, so that nothing is added to an account while it is being disabled."""
    lock_revoke_all(db, shared=True)
    user = lock(db, User, User.id == user_id, User.disabled_at.is_(None))
    if user is None:
        raise Forbidden("This account is disabled. Contact support to have it enabled.")
    return user


def get_or_create_user(db: Session, proof: Proof, now: datetime, *, sign_up: bool) -> User:
    """Find or create the account for a proof, and lock it.

    The loop looks the account up again after each change, since another request may race this one.
    """
    address = proof.vouches_for
    while True:
        if user := _lock_user_of(db, proof.identity):
            return user
        if address and (user := _lock_user_of(db, address)):
            if _has_google(db, user.id):
                address = None  # a second `sub` means that the address has passed to someone else
            elif has_passkey(db, user.id) or hold_of(db, user.id, now):
                return user  # sign in without linking, because a new method takes the passkey
            else:
                _attach(db, user.id, proof, now)
        elif sign_up:
            # Insert the address first, so that racing Google and email sign-ups make one account.
            create_users(db, {new_id("usr"): Proof(address) if address else proof}, now)
        else:
            raise Forbidden("No account uses this sign-in, and new accounts are closed.")


def link(db: Session, user_id: str, proof: Proof, now: datetime) -> bool:
    """Add a sign-in method to an account. Return False if it was linked already."""
    lock_user(db, user_id)
    if user_id_of(db, proof.identity) == user_id:
        return False
    if proof.identity.startswith("google:") and _has_google(db, user_id):
        raise RequestError("This account has a Google sign-in already. Unlink that one first.")
    if proof.vouches_for:
        _attach(db, user_id, Proof(proof.vouches_for), now)  # unless an account has it already
    if not _attach(db, user_id, proof, now):
        raise RequestError(
            "That sign-in belongs to another account. Sign in with it to unlink it there."
        )
    return True


def create_users(db: Session, proofs: Mapping[str, Proof], now: datetime) -> bool:
    """Create an account for each new user id. Return False if an identity was taken meanwhile."""
    insert_rows(db, User, [{"id": user_id, "created_at": now} for user_id in proofs])
    if lost := proofs.keys() - _store_identities(db, proofs, now).keys():
        changed(db, delete(User).where(User.id.in_(lost)))
    return not lost


def update_notice_address(db: Session, proof: Proof) -> None:
    """Keep the address that the operator's login gave last. An earlier one may be another's now."""
    if proof.notice_address is not None:
        this = update(Identity).where(Identity.name == proof.identity)
        changed(db, this.values(notice_address=proof.notice_address or None, label=proof.shown_as))


def _lock_user_of(db: Session, identity: str) -> User | None:
    while user_id := user_id_of(db, identity):
        user = lock_user(db, user_id)
        if user_id_of(db, identity) == user_id:  # it may have been unlinked while we waited
            return user
    return None


def _attach(db: Session, user_id: str, proof: Proof, now: datetime) -> bool:
    if not _store_identities(db, {user_id: proof}, now):
        return False
    if len(identities_of(db, user_id)) > MAX_IDENTITIES:
        raise RequestError(
            f"An account can have {MAX_IDENTITIES} sign-in methods. Unlink one first."
        )
    return True


def _store_identities(db: Session, proofs: Mapping[str, Proof], now: datetime) -> dict[str, str]:
    """Give each user their identity, unless an account has it. Return those stored, by user id."""
    rows = [
        {"name": proof.identity, "user_id": user_id, "label": proof.shown_as, "created_at": now}
        for user_id, proof in proofs.items()
    ]
    insert = upsert(db, Identity).on_conflict_do_nothing()
    stored = dict(db.execute(insert.returning(Identity.user_id, Identity.name), rows).all())
    linked = partial(event_row, EventKind.IDENTITY_LINKED, Actor.USER, now)
    insert_rows(db, Event, [linked(user_id=user, identity=name) for user, name in stored.items()])
    return stored


def _has_google(db: Session, user_id: str) -> bool:
    return any(identity.kind == "google" for identity in identities_of(db, user_id))


def parse_email(text: str) -> str:
    """Return a typed address in canonical form. `Ada <a@example.com>` and `mailto:` work too."""
    typed = one_line(unicodedata.normalize("NFKC", text[:1000])).rstrip(".,;")
    if wrapped := re.fullmatch(r'[^<>]*<([^<>]*)>|"([^"]*)"', typed):
        typed = (wrapped[1] or wrapped[2] or "").strip()
    typed = re.sub(r"(?i)^mailto:", "", typed)
    if "=?" in typed:  # mail software decodes an RFC 2047 word, and would deliver elsewhere
        raise RequestError("Check the email address. It cannot contain “=?”.")
    try:
        address = validate_email(
            typed,
            check_deliverability=False,
            allow_smtputf8=False,
            test_environment=True,  # admits `.test`, for the demo or a local mail catcher
        )
    except EmailNotValidError as error:
        raise RequestError(f"Check the email address. {error}") from None
    assert address.ascii_email
    return address.ascii_email.lower()


def parse_notice_address(text: str | None) -> str | None:
    """Read an address from the operator's login. A bad one must not keep its owner out."""
    try:
        return parse_email(text) if text else None
    except RequestError:
        return UNMAILABLE


def is_user_id(text: str) -> bool:
    return text.startswith("usr_") and "@" not in text


def wallet_identities(address: str, chain_id: int | None) -> frozenset[str]:
    """Return who an address is on a chain. On another, it can be a contract with other signers."""
    return frozenset({f"wallet:{address}", f"wallet:{chain_id}:{address}"})


def spell_out(typed: str) -> str:
    """Write a bare email or wallet address as an identity. A user's id or an identity stays."""
    typed = typed.strip()
    if is_user_id(typed) or re.match(r"(?i)(email|google|wallet|external):", typed):
        return typed
    return f"email:{typed}" if "@" in typed else f"wallet:{typed}"


def parse_identity(text: str) -> str:
    """Normalize an identity of any kind. A smart wallet's is `wallet:<chain id>:0x…`."""
    kind, _, value = text.strip().partition(":")
    match kind.lower():
        case "email":
            return f"email:{parse_email(value)}"
        case "google" | "external" if SUBJECT.fullmatch(value):
            return f"{kind.lower()}:{value}"
        case "wallet" if _WALLET.fullmatch(value.lower()):
            return f"wallet:{value.lower()}"
    raise RequestError(
        "Write an identity as email:ada@example.com, google:<sub>, wallet:0x… or"
        " external:<subject>."
    )
