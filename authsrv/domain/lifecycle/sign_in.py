"""What a proved identity does in a browser: sign in, or join the signed-in account."""

from contextlib import suppress
from datetime import datetime

from sqlalchemy import exists, or_, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.engine import changed, lock
from authsrv.core.errors import Conflict, Forbidden, RequestError, about_field
from authsrv.core.node import Node
from authsrv.core.revocations import lock_revoke_all
from authsrv.core.settings import SignInMethod
from authsrv.domain.accounts import sessions, users
from authsrv.domain.accounts.models import BrowserSession, Identity, Passkey, User
from authsrv.domain.accounts.step_up import Assurance, Change, Need, Title, require
from authsrv.domain.accounts.users import Proof, parse_identity
from authsrv.domain.agents.models import AgentLimits, Ownership
from authsrv.domain.connections.models import Connection
from authsrv.domain.lifecycle.account_lifecycle import close_account, forget_agents
from authsrv.domain.outbox import push
from authsrv.domain.outbox.notify import Reach, notify

_PROVIDERS: tuple[SignInMethod, ...] = ("external", "google")
_OF_ANOTHER_ACCOUNT = (
    "That is not a sign-in method of this account. Use one that is, or sign out to switch accounts."
)


def link_identity(
    node: Node, db: Session, assurance: Assurance, proof: Proof, browser: str
) -> bool:
    """Link the identity and notify the owner. Return False if it was linked already."""
    session = assurance.browser_session
    holder = _lock_with_holder(db, session.user_id, proof.identity)
    sessions.lock_session(db, session)
    if users.user_id_of(db, proof.identity) != session.user_id:
        method = Change("Method", proof.shown_as)
        require(db, session.user_id, assurance, Need.ACCOUNT, Title.LINK, method)
    if holder:
        _close_if_empty(db, holder, proof, node.clock())
    added = users.link(db, session.user_id, proof, node.clock())
    users.update_notice_address(db, proof)
    if added:
        _notify_linked(node, db, session.user_id, proof)
    _remember_browser(db, browser, session.user_id, proof, node.clock())
    return added


def link_for_operator(node: Node, db: Session, user: User, identity: str) -> None:
    """Let an identity reach an account, and tell the owner. An empty account gives it up."""
    with about_field("identity"):
        proof = Proof(parse_identity(identity))
    holder = _lock_with_holder(db, user.id, proof.identity)
    with about_field("user"):
        users.lock_user(db, user.id)
    with about_field("identity"):
        if holder:
            # This refusal is worded for the owner. The operator gets the one below.
            with suppress(RequestError):
                _close_if_empty(db, holder, proof, node.clock())
        if users.user_id_of(db, proof.identity) not in (None, user.id):
            raise Conflict("It belongs to another account, which is in use or disabled.")
        if users.link(db, user.id, proof, node.clock()):
            _notify_linked(node, db, user.id, proof)


def open_session(
    node: Node,
    db: Session,
    proof: Proof,
    browser: str,
    user_agent: str,
    earlier: BrowserSession | None,
    *,
    confirming: bool,
) -> str:
    """Start a session in place of `earlier`, signing up if need be, and return its secret."""
    if earlier and confirming:
        _check_is_recent(node, proof)
    is_new = not users.user_id_of(db, proof.identity)
    would_join = users.user_id_of(db, proof.vouches_for) if is_new and proof.vouches_for else None
    user = users.get_or_create_user(db, proof, node.clock(), sign_up=node.settings.allow_signup)
    if earlier:
        # Without this check, confirming with an unlinked method would switch to a new account.
        if confirming and user.id != earlier.user_id:
            raise Forbidden(_OF_ANOTHER_ACCOUNT)
        sessions.end_session(db, earlier)
    if user.id == would_join:
        if users.user_id_of(db, proof.identity):
            _notify_linked(node, db, user.id, proof)
        else:  # the account has a passkey, so the identity was not linked
            proof = Proof(str(proof.vouches_for))
    secret = sessions.start_session(db, user.id, proof, user_agent, node.clock())
    users.update_notice_address(db, proof)
    push.resume(db, user.id, browser, secret, node.clock())
    _remember_browser(db, browser, user.id, proof, node.clock())
    return secret


def confirm_in_place(node: Node, db: Session, session: BrowserSession, proof: Proof) -> None:
    """Make a session fresh without replacing it, so that it still ends with its own sign-in."""
    _check_is_recent(node, proof)
    sessions.lock_session(db, session)
    if users.user_id_of(db, proof.identity) != session.user_id:
        raise Forbidden(_OF_ANOTHER_ACCOUNT)
    this = update(BrowserSession).where(BrowserSession.id == session.id)
    changed(db, this.values(confirmed_at=node.clock()))


def namesake_of(node: Node, db: Session, identity: Identity) -> Identity | None:
    """If an email code has reached an empty account, find the one that its owner may have meant.

    That is one whose provider gave the same address without being its authority, so that the code
    could not lead there.
    """
    if identity.kind != "email":
        return None
    offered = [kind for kind in _PROVIDERS if node.settings.offers(kind)]
    alike = select(Identity).where(Identity.label == identity.label)
    others = db.scalars(alike.where(Identity.user_id != identity.user_id).order_by(Identity.name))
    found = next((one for one in others if one.kind in offered), None)
    if not found or len(users.identities_of(db, identity.user_id)) > 1:
        return None
    return None if _holds_something(db, identity.user_id) else found


def _lock_with_holder(db: Session, user_id: str, identity: str) -> User | None:
    """Lock a user and the other account that has the identity, if any, and return the latter.

    The two are locked in order of id, since each might be linking the other's method.
    """
    holder_id = users.user_id_of(db, identity)
    if holder_id is None or holder_id == user_id:
        return None
    lock_revoke_all(db, shared=True)
    locked = {one: lock(db, User, User.id == one) for one in sorted([holder_id, user_id])}
    return locked[holder_id]


def _close_if_empty(db: Session, holder: User, proof: Proof, now: datetime) -> None:
    """Close the account if only this proof reaches it. The caller then links the identity.

    Signing in with a new address makes an account. If its owner meant to reach their usual one,
    they cannot unlink the address afterwards, because it is the new account's only method.
    """
    methods = set(users.identity_names(db, holder.id))
    if proof.identity not in methods or methods - {proof.identity, proof.vouches_for}:
        return
    if holder.disabled_at:
        raise RequestError("That sign-in belongs to another account, which is disabled.")
    if _holds_something(db, holder.id):
        raise RequestError(
            "That sign-in belongs to another account, which is in use and has no other way in."
            " Sign in to that account, then delete it, or link another method and unlink this one."
        )
    forget_agents(db, holder.id)
    close_account(db, holder.id, now)


def _check_is_recent(node: Node, proof: Proof) -> None:
    name = node.settings.service_name
    if proof.age is None:
        raise Forbidden(
            f"{name} did not confirm a new sign-in, because its login does not say when you signed"
            " in. Nothing has changed, and trying again will not help. Ask support to have it send"
            " that time (auth_time), or to link an email address to your account.",
            cause="The operator's login gave no authenticated_at or auth_time when asked.",
        )
    if proof.age >= sessions.FRESH_FOR:
        raise Forbidden(
            f"{name} did not confirm a new sign-in, so nothing has changed."
            " Sign out there and try again, or contact support.",
            cause="The operator's login gave an old authenticated_at or auth_time when asked.",
        )


def _holds_something(db: Session, user_id: str) -> bool:
    """Return whether the account is in use. An outside source's agents follow the identity."""
    held = [
        exists().where(model.user_id == user_id) for model in (Connection, AgentLimits, Passkey)
    ]
    local_agent = exists().where(Ownership.user_id == user_id, Ownership.identity.is_(None))
    had_passkey = exists().where(User.id == user_id, User.held_until.is_not(None))
    return bool(db.scalar(select(or_(local_agent, had_passkey, *held))))


def _notify_linked(node: Node, db: Session, user_id: str, proof: Proof) -> None:
    kind = proof.identity.partition(":")[0]
    notify(node, db, user_id, "linked", Reach.URGENT, kind=kind, label=proof.shown_as)


def _remember_browser(db: Session, browser: str, user_id: str, proof: Proof, now: datetime) -> None:
    kind, _, address = (proof.vouches_for or proof.identity).partition(":")
    if kind == "email":
        sessions.remember_browser(db, browser, user_id, address, now)
