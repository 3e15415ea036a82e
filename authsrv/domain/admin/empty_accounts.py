"""Freeing a sign-in method from an account that was made by mistake.

Signing in with a new address makes an account. If its owner meant to reach their usual one, they
cannot unlink the address afterwards, because it is the new account's only method.
"""

from datetime import datetime

from sqlalchemy import exists, or_, select
from sqlalchemy.orm import Session

from authsrv.core.database import lock
from authsrv.core.errors import Refusal
from authsrv.core.events import Actor
from authsrv.core.revocations import lock_revoke_all
from authsrv.domain.accounts.models import Passkey, User
from authsrv.domain.accounts.users import Proof, identities_of, user_id_of
from authsrv.domain.admin.account_lifecycle import close_account, forget_agents
from authsrv.domain.agents.models import DailyLimit, Ownership
from authsrv.domain.connections.models import Connection


def lock_with_holder(db: Session, user_id: str, identity: str) -> User | None:
    """Lock a user and the other account that has the identity, if any, and return the latter.

    The two are locked in order of id, since each might be linking the other's method.
    """
    holder_id = user_id_of(db, identity)
    if holder_id is None or holder_id == user_id:
        return None
    lock_revoke_all(db, shared=True)
    locked = {one: lock(db, User, User.id == one) for one in sorted([holder_id, user_id])}
    return locked[holder_id]


def close_if_empty(db: Session, holder: User, proof: Proof, actor: Actor, now: datetime) -> None:
    """Close the account if only this proof reaches it. Link the identity before the commit."""
    methods = {identity.name for identity in identities_of(db, holder.id)}
    if proof.identity not in methods or methods - {proof.identity, proof.vouches_for}:
        return
    if holder.disabled_at:
        raise Refusal("That sign-in belongs to another account, which is disabled.")
    if _holds_something(db, holder.id):
        raise Refusal(
            "That sign-in belongs to another account, which is in use and has no other way in."
            " Sign in to that account, then delete it, or link another method and unlink this one."
        )
    forget_agents(db, holder.id)
    close_account(db, holder.id, actor, now)


def _holds_something(db: Session, user_id: str) -> bool:
    """An agent from an outside source does not count, since it follows the identity."""
    held = [exists().where(model.user_id == user_id) for model in (Connection, DailyLimit, Passkey)]
    local_agent = exists().where(Ownership.user_id == user_id, Ownership.identity.is_(None))
    return bool(db.scalar(select(or_(local_agent, *held))))
