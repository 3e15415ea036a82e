"""Adding and removing passkeys. The rule for when one is needed is in `accounts/step_up.py`.

Removing passkeys without using one pauses trading. Whoever does so must wait a day before they can
spend, and the owner is told and can object. A recovery waits first and removes afterwards. In the
day after an account's first passkey, which may be an intruder's, the removal comes first, and the
account is on hold afterwards. Only the operator can skip the wait.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, select, update
from sqlalchemy.orm import Session

from authsrv.core.clock import is_recent, settled_time
from authsrv.core.db.engine import any_row, changed, insert_new, lock
from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.core.secrets import new_id
from authsrv.core.text import parse_name
from authsrv.domain.accounts import webauthn_ceremonies
from authsrv.domain.accounts.challenges import Binding, commit_challenge
from authsrv.domain.accounts.models import BrowserSession, Method, Passkey, Recovery, User
from authsrv.domain.accounts.sessions import end_sessions, forget_browsers, lock_session
from authsrv.domain.accounts.step_up import (
    Assurance,
    Change,
    Need,
    has_passkey,
    hold_of,
    passkeys_of,
    require,
)
from authsrv.domain.accounts.users import Proof, identities_of
from authsrv.domain.agents.agents import ownerships_of
from authsrv.domain.agents.models import Agent
from authsrv.domain.connections.models import WRITES_WITHOUT_APPROVAL, Connection, can_write, live
from authsrv.domain.outbox.notify import Reach, notify
from authsrv.domain.resources.resources import all_resources
from authsrv.domain.writes.pausing import pause_agent

MAX_PASSKEYS = 20
# How long an owner has to object: to an account's first passkey, or to a removal without one.
WAITING_HOURS = 24  # the recovery page and the refusal to unlink also call it "a day"
WAITING_PERIOD = timedelta(hours=WAITING_HOURS)
REMINDED_FOR = timedelta(days=14)  # of agents that are still paused, once the wait is over


def is_provisional(passkey: Passkey, now: datetime) -> bool:
    """Whether any sign-in method can still remove this passkey."""
    return is_recent(passkey.enrolled_at, now, WAITING_PERIOD)


def begin_adding(node: Node, db: Session, assurance: Assurance, binding: Binding) -> str:
    """Commit the challenge for a new passkey, and return its id.

    The owner confirms first, so that a device never keeps a passkey which the account did not get.
    """
    _check_may_add(db, assurance)
    context = {"confirmed_by": assurance.passkey_id}
    return commit_challenge(db, Method.PASSKEY, binding, node.clock(), context=context).id


def add_passkey(
    node: Node, db: Session, assurance: Assurance, binding: Binding, answer: str, name: str
) -> Passkey:
    session, now = assurance.browser_session, node.clock()
    name = parse_name(name.strip() or session.device, "a name for the passkey")
    challenge, made = webauthn_ceremonies.verify_creation(node, db, binding, answer)
    # What was proved at the beginning still counts, unless the account's passkeys have changed.
    confirmed_by = assurance.passkey_id or challenge.context.get("confirmed_by")
    others = _check_may_add(db, replace(assurance, fresh=True, passkey_id=confirmed_by))
    user_id = session.user_id
    passkey_id = new_id("pky")
    row = {"id": passkey_id, "user_id": user_id, "name": name, "created_at": now, **made}
    # Every passkey gets the first one's time, so the day to object is the same for all of them.
    enrolled_at = others[0].enrolled_at if others else now
    if not insert_new(db, Passkey, enrolled_at=enrolled_at, **row):
        raise RequestError("That passkey has been added already.")
    record(db, EventKind.PASSKEY_ADDED, Actor.USER, now, user_id=user_id, passkey_id=passkey_id)
    facts = {"name": name, "device": session.device, "is_first": not others}
    notify(node, db, user_id, "passkey_added", Reach.URGENT, hours=WAITING_HOURS, **facts)
    return db.get_one(Passkey, passkey_id)


def rename_passkey(db: Session, assurance: Assurance, passkey_id: str, name: str) -> Passkey:
    """Rename a passkey. This needs one, since a misleading name could get the wrong one removed."""
    name = parse_name(name, "a name for the passkey")
    [passkey], _ = _lock_passkeys(db, assurance.browser_session, [passkey_id])
    if name != passkey.name:
        change = Change("Name", name, passkey.name)
        require(db, passkey.user_id, assurance, Need.REPAIR, "Rename a passkey", change)
        passkey.name = name
    return passkey


def remove_passkeys(node: Node, db: Session, assurance: Assurance, ids: list[str]) -> list[Passkey]:
    """Remove passkeys, which takes one of the account's."""
    session = assurance.browser_session
    leaving, staying = _lock_passkeys(db, session, ids)
    changes = [Change("Passkey", passkey.name) for passkey in leaving]
    if not staying:
        changes.append(Change("Trading is protected by", "any sign-in method", "your passkey"))
    require(db, session.user_id, assurance, Need.REPAIR, "Remove a passkey", *changes)
    these = Passkey.id.in_(ids)
    _delete_passkeys(db, session.user_id, Actor.USER, node.clock(), these, but=session.id)
    notify(node, db, session.user_id, "passkey_removed", Reach.URGENT, names=names_of(leaving))
    return leaving


def redeem_passkey(node: Node, db: Session, binding: Binding, answer: str) -> Proof:
    """Check a passkey's answer. A passkey has no identity, so it proves its account's first."""
    passkey = webauthn_ceremonies.verify_assertion(node, db, binding, answer)
    return Proof(identities_of(db, passkey.user_id)[0].name, passkey_id=passkey.id)


def has_granted_trading(db: Session, user_id: str) -> bool:
    return any_row(db, Connection.user_id == user_id, can_write(all_resources(db)))


def has_unapproved_trading(db: Session, user_id: str, now: datetime) -> bool:
    """Whether a live connection can write without the approval that a passkey guards."""
    trading = can_write(all_resources(db)), live(now)
    return any_row(db, Connection.user_id == user_id, WRITES_WITHOUT_APPROVAL, *trading)


def names_of(passkeys: list[Passkey]) -> str:
    return ", ".join(f"“{passkey.name}”" for passkey in passkeys)


def remove_lost(node: Node, db: Session, assurance: Assurance, ids: list[str]) -> list[Passkey]:
    """Remove passkeys that someone else may hold, and return them, or else start a recovery."""
    lost, others = _lock_passkeys(db, assurance.browser_session, ids)
    if others:
        proof = replace(assurance, passkey_id=None) if assurance.passkey_id in ids else assurance
        return remove_passkeys(node, db, proof, ids)
    if is_provisional(lost[0], node.clock()):
        return remove_early(node, db, assurance, ids)
    start_recovery(node, db, assurance)
    return []


def remove_early(node: Node, db: Session, assurance: Assurance, ids: list[str]) -> list[Passkey]:
    """Remove passkeys and put the account on hold. After their first day, this needs one."""
    session, now = assurance.browser_session, node.clock()
    user_id = session.user_id
    leaving, _ = _lock_passkeys(db, session, ids)
    if not is_provisional(leaving[0], now):
        return remove_passkeys(node, db, assurance, ids)
    changes = [Change("Passkey", passkey.name) for passkey in leaving]
    changes.append(Change("Trading", f"paused for at least {WAITING_HOURS} hours"))
    require(db, user_id, assurance, Need.FRESH, "Remove a passkey without using one", *changes)
    _delete_passkeys(db, user_id, Actor.USER, now, Passkey.id.in_(ids), but=session.id)
    until = now + WAITING_PERIOD
    _pause_trading(db, user_id, Actor.USER, now, held_until=until)
    facts = {"device": session.device, "names": names_of(leaving), "until": until}
    notify(node, db, user_id, "passkey_removed_early", Reach.URGENT, **facts)
    return leaving


def start_recovery(node: Node, db: Session, assurance: Assurance) -> None:
    """Start the wait and announce it. Asking again does not move its end."""
    session, now = assurance.browser_session, node.clock()
    lock_session(db, session)
    user_id = session.user_id
    if not has_passkey(db, user_id):
        raise RequestError("This account has no passkey, so there is nothing to recover.")
    if db.get(Recovery, user_id):
        return
    change = Change("Passkeys", f"all removed in {WAITING_HOURS} hours, and trading paused")
    require(db, user_id, assurance, Need.FRESH, "Start recovery", change)
    recovery = Recovery(user_id=user_id, device=session.device, due_at=now + WAITING_PERIOD)
    db.add(recovery)
    record(db, EventKind.RECOVERY_STARTED, Actor.USER, now, user_id=user_id, device=session.device)
    notify(node, db, user_id, "recovery_started", Reach.URGENT, recovery=recovery)


def cancel_recovery(node: Node, db: Session, assurance: Assurance) -> None:
    session = assurance.browser_session
    lock_session(db, session)
    user_id = session.user_id
    if not changed(db, delete(Recovery).where(Recovery.user_id == user_id)):
        raise RequestError("No recovery is under way.")
    change = Change("Passkeys", "kept", "about to be removed")
    require(db, user_id, assurance, Need.REPAIR, "Cancel the recovery", change)
    record(db, EventKind.RECOVERY_CANCELLED, Actor.USER, node.clock(), user_id=user_id)
    notify(node, db, user_id, "recovery_cancelled", Reach.URGENT)


def finish_recovery(node: Node, db: Session, user_id: str, now: datetime) -> None:
    """Remove the passkeys if the wait is over and nobody has cancelled it."""
    lock(db, User, User.id == user_id)
    if changed(db, delete(Recovery).where(Recovery.user_id == user_id, Recovery.due_at <= now)):
        _reset(node, db, user_id, Actor.SYSTEM)


def recovery_and_hold(
    node: Node, db: Session, user_id: str
) -> tuple[Recovery | None, datetime | None]:
    """Return a recovery that is under way, and the end of the last hold. Finish one that is due."""
    mine = (
        select(Recovery, User.held_until).outerjoin_from(User, Recovery).where(User.id == user_id)
    )
    recovery, held_until = db.execute(mine).one()
    if recovery and recovery.due_at <= node.clock():
        finish_recovery(node, db, user_id, settled_time(db, node.clock()))
        db.commit()
        recovery, held_until = db.execute(mine).one()
    return recovery, held_until


def finish_due_recoveries(node: Node, db: Session, now: datetime) -> Iterator[int]:
    for user_id in db.scalars(select(Recovery.user_id).where(Recovery.due_at <= now)).all():
        finish_recovery(node, db, user_id, now)
        db.commit()
        yield 1


def reset_passkeys(node: Node, db: Session, user_id: str) -> int:
    """Remove a user's passkeys and hold for the operator, and sign them out everywhere."""
    lock(db, User, User.id == user_id)
    if not (has_passkey(db, user_id) or hold_of(db, user_id, node.clock())):
        raise RequestError("This user has no passkey. Nothing was changed.")
    end_sessions(db, user_id)
    forget_browsers(db, user_id)
    return _reset(node, db, user_id, Actor.OPERATOR)


def still_paused(db: Session, user_id: str, held_until: datetime, now: datetime) -> list[Agent]:
    """Return the agents that a recent removal of passkeys left paused."""
    owned = ownerships_of(db, user_id) if now < held_until + REMINDED_FOR else []
    paused = (one.agent for one in owned if one.paused_at and one.paused_at <= held_until)
    return [agent for agent in paused if not agent.archived_at]


def _reset(node: Node, db: Session, user_id: str, actor: Actor) -> int:
    now, by_operator = node.clock(), actor is Actor.OPERATOR
    count = _delete_passkeys(db, user_id, actor, now)
    hold = None if by_operator else hold_of(db, user_id, now)
    _pause_trading(db, user_id, actor, now, held_until=hold or now)
    record(db, EventKind.PASSKEYS_RESET, actor, now, user_id=user_id)
    notify(node, db, user_id, "passkeys_reset", Reach.URGENT, by_operator=by_operator)
    return count


def _pause_trading(
    db: Session, user_id: str, actor: Actor, now: datetime, *, held_until: datetime
) -> None:
    changed(db, update(User).where(User.id == user_id).values(held_until=held_until))
    for agent_id in sorted(owned.agent_id for owned in ownerships_of(db, user_id)):
        pause_agent(db, user_id, agent_id, actor, now)


def _delete_passkeys(
    db: Session,
    user_id: str,
    actor: Actor,
    now: datetime,
    *where: ColumnElement[bool],
    but: str = "",
) -> int:
    """Delete passkeys and the sessions that they began, except session `but`.

    The caller has locked the user.
    """
    theirs = delete(Passkey).where(Passkey.user_id == user_id, *where)
    ids = db.scalars(theirs.returning(Passkey.id)).all()
    end_sessions(db, user_id, BrowserSession.passkey_id.in_(ids), BrowserSession.id != but)
    if not has_passkey(db, user_id):
        changed(db, delete(Recovery).where(Recovery.user_id == user_id))
    for one in ids:
        record(db, EventKind.PASSKEY_REMOVED, actor, now, user_id=user_id, passkey_id=one)
    return len(ids)


def _lock_passkeys(
    db: Session, session: BrowserSession, ids: list[str]
) -> tuple[list[Passkey], list[Passkey]]:
    """Lock the account, and return these passkeys and its others."""
    lock_session(db, session)
    passkeys = passkeys_of(db, session.user_id)
    named = [passkey for passkey in passkeys if passkey.id in ids]
    if len(named) < len(set(ids)):
        raise NotFound("Your account has no such passkey.")
    return named, [passkey for passkey in passkeys if passkey.id not in ids]


def _check_may_add(db: Session, assurance: Assurance) -> list[Passkey]:
    """Lock the account, and return the passkeys that it has."""
    session = assurance.browser_session
    _, others = _lock_passkeys(db, session, [])
    if len(others) >= MAX_PASSKEYS:
        raise RequestError(f"An account can have {MAX_PASSKEYS} passkeys. Remove one first.")
    require(db, session.user_id, assurance, Need.REPAIR, "Add a passkey")
    return others
