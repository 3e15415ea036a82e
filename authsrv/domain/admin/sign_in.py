"""What a proved identity does in a browser: sign in, or join the signed-in account."""

from datetime import datetime

from sqlalchemy.orm import Session

from authsrv.core.errors import Forbidden
from authsrv.core.events import Actor
from authsrv.core.node import Node
from authsrv.domain.accounts import sessions, users
from authsrv.domain.accounts.models import BrowserSession
from authsrv.domain.accounts.step_up import Action, Assurance, Change, Need, require
from authsrv.domain.accounts.users import Proof
from authsrv.domain.admin.empty_accounts import close_if_empty, lock_with_holder
from authsrv.domain.connections import notices
from authsrv.domain.outbox import subscriptions


def link_identity(
    node: Node, db: Session, assurance: Assurance, proof: Proof, browser: str
) -> bool:
    """Link the identity and notify the owner. Return False if it was linked already."""
    session = assurance.browser_session
    holder = lock_with_holder(db, session.user_id, proof.identity)
    sessions.lock_session(db, session)
    if users.user_id_of(db, proof.identity) != session.user_id:
        method = Change("Method", proof.shown_as)
        action = Action("Link a sign-in method", (method,))
        require(db, session.user_id, assurance, Need.ACCOUNT, action)
    if holder:
        close_if_empty(db, holder, proof, Actor.USER, node.clock())
    added = users.link(db, session.user_id, proof, node.clock())
    users.update_notice_address(db, proof)
    if added:
        notices.linked(node, db, session.user_id, proof)
    _remember_browser(db, browser, session.user_id, proof, node.clock())
    return added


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
    if earlier and confirming and (proof.age is None or proof.age >= sessions.FRESH_FOR):
        raise Forbidden(
            f"{node.settings.service_name} did not confirm a new sign-in, so nothing has changed."
            " Sign out there and try again, or contact support.",
            cause="The operator's login gave no recent authenticated_at or auth_time when asked.",
        )
    is_new = not users.user_id_of(db, proof.identity)
    would_join = users.user_id_of(db, proof.vouches_for) if is_new and proof.vouches_for else None
    user = users.get_or_create_user(db, proof, node.clock(), sign_up=node.settings.allow_signup)
    if earlier:
        # Without this check, confirming with an unlinked method would switch to a new account.
        if confirming and user.id != earlier.user_id:
            raise Forbidden(
                "That is not a sign-in method of this account. Use one that is, or sign out to"
                " switch accounts."
            )
        sessions.end_sessions(db, earlier.user_id, BrowserSession.id == earlier.id)
    if user.id == would_join:
        if users.user_id_of(db, proof.identity):
            notices.linked(node, db, user.id, proof)
        else:  # the account has a passkey, so the identity was not linked
            proof = Proof(str(proof.vouches_for))
    secret = sessions.start_session(db, user.id, proof, user_agent, node.clock())
    users.update_notice_address(db, proof)
    subscriptions.resume(db, user.id, browser, secret, node.clock())
    _remember_browser(db, browser, user.id, proof, node.clock())
    return secret


def _remember_browser(db: Session, browser: str, user_id: str, proof: Proof, now: datetime) -> None:
    kind, _, address = (proof.vouches_for or proof.identity).partition(":")
    if kind == "email":
        sessions.remember_browser(db, browser, user_id, address, now)
