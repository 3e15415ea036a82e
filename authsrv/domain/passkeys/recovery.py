"""Removing an account's passkeys without one: by waiting a day, or by the operator's decision."""

from collections.abc import Iterator
from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv.core.database import changed, lock
from authsrv.core.errors import RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.domain.accounts.models import Recovery, User
from authsrv.domain.accounts.sessions import end_sessions, forget_browsers, lock_session
from authsrv.domain.accounts.step_up import Assurance, Change, Need, has_passkey, require
from authsrv.domain.accounts.users import find_user
from authsrv.domain.agents.agents import ownerships_of
from authsrv.domain.passkeys.enrolment import WAITING_PERIOD, delete_passkeys, tell_owner
from authsrv.domain.writes.pausing import pause_agent


def start_recovery(node: Node, db: Session, assurance: Assurance) -> None:
    """Start the wait and announce it. Asking again does not move its end."""
    session, now = assurance.browser_session, node.clock()
    lock_session(db, session)
    user_id = session.user_id
    if not has_passkey(db, user_id):
        raise RequestError("This account has no passkey, so there is nothing to recover.")
    if db.get(Recovery, user_id):
        return
    change = Change("Passkeys", "all removed in 24 hours, and trading paused")
    require(db, user_id, assurance, Need.FRESH, "Start recovery", change)
    recovery = Recovery(user_id=user_id, device=session.device, due_at=now + WAITING_PERIOD)
    db.add(recovery)
    record(db, EventKind.RECOVERY_STARTED, Actor.USER, now, user_id=user_id, device=session.device)
    text = (
        f"{recovery.device} asked to remove your passkeys without using one. That happens at"
        f" {recovery.due_at:%Y-%m-%d %H:%M} UTC, unless you cancel it with a passkey."
    )
    tell_owner(node, db, user_id, "Your passkeys will be removed", text)


def cancel_recovery(node: Node, db: Session, assurance: Assurance) -> None:
    session = assurance.browser_session
    lock_session(db, session)
    user_id = session.user_id
    if not changed(db, delete(Recovery).where(Recovery.user_id == user_id)):
        raise RequestError("No recovery is under way.")
    change = Change("Passkeys", "kept", "about to be removed")
    require(db, user_id, assurance, Need.ACCOUNT, "Cancel the recovery", change)
    record(db, EventKind.RECOVERY_CANCELLED, Actor.USER, node.clock(), user_id=user_id)
    text = "The recovery was cancelled with a passkey, so your passkeys stay."
    tell_owner(node, db, user_id, "A recovery was cancelled", text)


def finish_recovery(node: Node, db: Session, user_id: str, now: datetime) -> None:
    """Remove the passkeys if the wait is over and nobody has cancelled it."""
    lock(db, User, User.id == user_id)
    if changed(db, delete(Recovery).where(Recovery.user_id == user_id, Recovery.due_at <= now)):
        _reset(node, db, user_id, Actor.SYSTEM)


def finish_due_recoveries(node: Node, db: Session, now: datetime) -> Iterator[int]:
    for user_id in db.scalars(select(Recovery.user_id).where(Recovery.due_at <= now)).all():
        finish_recovery(node, db, user_id, now)
        db.commit()
        yield 1


def reset_passkeys(node: Node, identity: str) -> int:
    """Remove a user's passkeys for the operator, sign them out everywhere, and commit."""
    with node.session.begin() as db:
        user_id = find_user(db, identity).id
        lock(db, User, User.id == user_id)
        if not has_passkey(db, user_id):
            raise RequestError("This user has no passkey. Nothing was changed.")
        end_sessions(db, user_id)
        forget_browsers(db, user_id)
        return _reset(node, db, user_id, Actor.OPERATOR)


def _reset(node: Node, db: Session, user_id: str, actor: Actor) -> int:
    now = node.clock()
    count = delete_passkeys(db, user_id, actor, now)
    for agent_id in sorted(owned.agent_id for owned in ownerships_of(db, user_id)):
        pause_agent(db, user_id, agent_id, actor, now)
    record(db, EventKind.PASSKEYS_RESET, actor, now, user_id=user_id)
    cause = "Our support has removed" if actor is Actor.OPERATOR else "A recovery has removed"
    text = f"{cause} your passkeys and paused trading. Add a passkey, then turn trading on again."
    tell_owner(node, db, user_id, "Your passkeys were removed", text)
    return count
