"""Unlinking a sign-in method, and securing, disabling or deleting an account."""

from datetime import datetime

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.backup import mark_trusted
from authsrv.core.db.engine import changed, lock
from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.core.revocations import Revocation, lock_revoke_all
from authsrv.core.text import utc
from authsrv.domain.accounts.challenges import address_of
from authsrv.domain.accounts.models import (
    BrowserSession,
    Challenge,
    Erasure,
    Identity,
    Passkey,
    Recovery,
    Step,
    User,
)
from authsrv.domain.accounts.sessions import end_sessions, forget_browsers, lock_session
from authsrv.domain.accounts.step_up import (
    Assurance,
    Change,
    Need,
    Title,
    hold_of,
    passkeys_of,
    require,
)
from authsrv.domain.accounts.users import identities_of, identity_names
from authsrv.domain.agents.agents import lock_ownership, ownerships_of
from authsrv.domain.agents.models import Agent, AgentLimits, Ownership
from authsrv.domain.connections.models import Connection, EndReason
from authsrv.domain.connections.revoke import end_connections, revoke_in_bulk
from authsrv.domain.connections.search import Filter, Search
from authsrv.domain.connections.submissions import erase_personal
from authsrv.domain.outbox.notify import Reach, notify
from authsrv.domain.passkeys import WAITING_PERIOD, is_provisional
from authsrv.domain.upkeep import commit_and_clean_up
from authsrv.domain.writes.models import Payee


def sign_out_browser(db: Session, session: BrowserSession, browser: str, session_id: str) -> None:
    """End one session. We cannot tell which browser had it, so forget all but the caller's."""
    lock_session(db, session)
    if not end_sessions(db, session.user_id, BrowserSession.id == session_id):
        raise NotFound("That browser is not signed in to your account.")
    forget_browsers(db, session.user_id, but=browser)


def unlink(
    node: Node, db: Session, assurance: Assurance, browser: str, identities: list[str]
) -> None:
    """Unlink these sign-in methods, or none of them."""
    session, now = assurance.browser_session, node.clock()
    _forget_challenges(db, identities)
    lock_session(db, session)
    user_id = session.user_id
    leaving, remaining = split_identities(node, db, user_id, identities)
    if reason := why_it_stays(db, session, leaving, remaining, now):
        raise RequestError(reason)
    changes = tuple(Change("Method", _method(node, one)) for one in leaving)
    require(db, user_id, assurance, Need.REPAIR, Title.UNLINK, *changes)
    # This comes first, so that an address which is being unlinked hears of it too.
    notify(node, db, user_id, "unlinked", methods=[change.after for change in changes])

    owned = delete(Ownership).where(Ownership.identity.in_(identities))
    through_it = Connection.agent_id.in_(db.scalars(owned.returning(Ownership.agent_id)).all())
    end_connections(db, EndReason.IDENTITY_UNLINKED, now, Connection.user_id == user_id, through_it)

    # The identities are now free for another account, so nothing of this one may still name them.
    end_sessions(db, user_id, BrowserSession.id != session.id)
    for model in (BrowserSession, Connection):
        naming_it = update(model).where(model.user_id == user_id, model.identity.in_(identities))
        changed(db, naming_it.values(identity=remaining[0].name))
    changed(db, delete(Identity).where(Identity.name.in_(identities)))
    forget_browsers(db, user_id, but=browser)
    for one in leaving:
        record(db, EventKind.IDENTITY_UNLINKED, Actor.USER, now, user_id=user_id, identity=one.name)


def split_identities(
    node: Node, db: Session, user_id: str, names: list[str]
) -> tuple[list[Identity], list[Identity]]:
    """Return the user's identities of these names, and the others that can still sign them in."""
    linked = identities_of(db, user_id)
    named = [one for one in linked if one.name in names]
    if len(named) < len(set(names)):
        raise NotFound("Your account has no such sign-in method.")
    return named, [one for one in linked if one not in named and _signs_in(node, one)]


def _signs_in(node: Node, identity: Identity) -> bool:
    return node.offers_email if identity.kind == "email" else node.settings.offers(identity.kind)


def why_it_stays(
    db: Session,
    session: BrowserSession,
    leaving: list[Identity],
    remaining: list[Identity],
    now: datetime,
) -> str | None:
    """Say why these methods cannot be unlinked now, if they cannot. Lists have the oldest first.

    The owner gets a day to remove an intruder's method, before it can replace their own.
    With a passkey that is over a day old, nobody but the owner can unlink, so there is no wait.
    """
    if not remaining:
        return "This is your only way to sign in. Link another one first."
    until = hold_of(db, session.user_id, now)
    if until and not all(_is_newer(one, session) for one in leaving):
        return (
            f"This account is on hold until {utc(until)}. To unlink a method before then, sign in"
            " with one that was linked earlier."
        )
    settled_at = remaining[0].created_at + WAITING_PERIOD
    if remaining[0].created_at <= leaving[0].created_at or settled_at <= now:
        return None
    if not all(is_provisional(passkey, now) for passkey in passkeys_of(db, session.user_id)):
        return None
    return (
        "Your other sign-in was linked less than a day ago. So that nobody can lock you out,"
        f" this one can be unlinked only after {utc(settled_at)}."
    )


def _is_newer(identity: Identity, session: BrowserSession) -> bool:
    """Whether a method was linked after the one that signed in, and so may be an intruder's.

    Unlinking one's own would start a new account, with the same outside agents and no hold. A
    Google account and its address share a label, and count as one. A passkey proves no method.
    """
    own = session.method
    is_another = session.passkey_id is None and identity.label != own.label
    return is_another and identity.created_at >= own.created_at


def rejoins_by(db: Session, identity: Identity) -> Identity | None:
    """Return the linked address by which an unlinked Google account could join again."""
    same = select(Identity).filter_by(name=f"email:{identity.label}", user_id=identity.user_id)
    return db.scalar(same) if identity.kind == "google" else None


def _method(node: Node, identity: Identity) -> str:
    own = f"{node.settings.service_name} account"
    return f"{own if identity.kind == 'external' else identity.kind.capitalize()}: {identity.label}"


def secure_account(node: Node, db: Session, session: BrowserSession, browser: str) -> None:
    """End everything but the caller's own session, and commit."""
    user_id, now = session.user_id, node.clock()
    lock_session(db, session)
    end_sessions(db, user_id, BrowserSession.id != session.id)
    forget_browsers(db, user_id, but=browser)
    changed(db, delete(Payee).filter_by(user_id=user_id))  # an intruder may have trusted one
    revoke_in_bulk(db, EndReason.ACCOUNT_SECURED, now, user_id=user_id)
    record(db, EventKind.USER_SECURED, Actor.USER, now, user_id=user_id)
    notify(node, db, user_id, "secured", device=session.device)
    commit_and_clean_up(node, db, user_id)


def revoke_own_connections(node: Node, db: Session, session: BrowserSession) -> int:
    """End all of the signed-in user's connections, commit, and return how many were live."""
    user_id, now = session.user_id, node.clock()
    lock_session(db, session)
    count = Search(db, user_id, now).total(Filter())
    revoke_in_bulk(db, EndReason.REVOKED, now, user_id=user_id)
    commit_and_clean_up(node, db, user_id)
    return count


def revoke_user(db: Session, user: User, now: datetime) -> Revocation:
    lock(db, User, User.id == user.id)
    record(db, EventKind.USER_REVOKED, Actor.OPERATOR, now, user_id=user.id)
    return revoke_in_bulk(db, EndReason.REVOKED_BY_OPERATOR, now, user_id=user.id)


def disable_user(db: Session, user: User, now: datetime) -> Revocation:
    revocation = _disable(db, user.id, EndReason.ACCOUNT_DISABLED, now)
    record(db, EventKind.USER_DISABLED, Actor.OPERATOR, now, user_id=user.id)
    return revocation


def enable_user(db: Session, user: User, now: datetime) -> None:
    undeleted = update(User).where(User.id == user.id, User.deleted_at.is_(None))
    changed(db, undeleted.values(disabled_at=None))
    record(db, EventKind.USER_ENABLED, Actor.OPERATOR, now, user_id=user.id)


def revoke_everyone(db: Session, now: datetime) -> Revocation:
    changed(db, delete(Challenge))  # they last minutes, so there are few
    lock_revoke_all(db, shared=False)
    mark_trusted(db.connection(), now)  # this is what an operator runs after a restore
    changed(db, delete(Payee))  # a restore brings back those that were removed since the backup
    record(db, EventKind.EVERYONE_REVOKED, Actor.OPERATOR, now)
    return revoke_in_bulk(db, EndReason.REVOKED_BY_OPERATOR, now)


def delete_account(node: Node, db: Session, assurance: Assurance) -> None:
    """Close the account, commit, and erase its history."""
    session = assurance.browser_session
    user_id = session.user_id
    _forget_challenges(db, identity_names(db, user_id))
    lock_session(db, session)
    forget_agents(db, user_id)
    change = Change("Sign-in methods, connections and history", "removed for good")
    require(db, user_id, assurance, Need.ACCOUNT, Title.DELETE, change)
    _finish_deletion(node, db, user_id)


def delete_user(node: Node, db: Session, user: User) -> None:
    """Close the account, commit, and erase its history.

    Its local agents are archived, and can still be transferred, since they may hold funds.
    """
    now = node.clock()
    _forget_challenges(db, identity_names(db, user.id))
    if not lock(db, User, User.id == user.id, User.deleted_at.is_(None)):
        return
    forget_agents(db, user.id, archive_at=now)
    _finish_deletion(node, db, user.id)


def _finish_deletion(node: Node, db: Session, user_id: str) -> None:
    """Mail the owner while the account still has addresses. Then close it, commit and erase it."""
    notify(node, db, user_id, "deleted", Reach.LAST_MAIL)
    close_account(db, user_id, node.clock())
    commit_and_clean_up(node, db, user_id)


def close_account(db: Session, user_id: str, now: datetime) -> None:
    """End all access and schedule the erasure. Call `forget_agents` first.

    Bare ids are kept, so that the operator can still hand on an agent that holds funds.
    """
    _disable(db, user_id, EndReason.ACCOUNT_DELETED, now)
    for model in (AgentLimits, Identity, Passkey, Payee, Recovery, Step):
        changed(db, delete(model).where(model.user_id == user_id))
    erase_personal(db, user_id)
    changed(db, update(User).where(User.id == user_id).values(deleted_at=now))
    record(db, EventKind.USER_DELETED, Actor.USER, now, user_id=user_id)
    db.add(Erasure(user_id=user_id))


def forget_agents(db: Session, user_id: str, archive_at: datetime | None = None) -> None:
    """Erase the agents' names. A local agent must be archived, unless `archive_at` does that."""
    connected = select(Connection.agent_id).where(Connection.user_id == user_id)
    used = set(db.scalars(connected.distinct()))
    for ownership in ownerships_of(db, user_id):
        agent = lock_ownership(db, user_id, ownership.agent_id).agent
        if not agent.is_local:
            used.add(agent.id)
            db.delete(ownership)
        elif archived_at := agent.archived_at or archive_at:
            agent.name, agent.archived_at = "Archived agent", archived_at
        else:
            raise RequestError(f"Archive “{agent.name}” first, after moving any funds out of it.")
    # An outside source tells us the name again if the agent comes back with another owner.
    unowned = ~exists().where(Ownership.agent_id == Agent.id)
    changed(db, update(Agent).where(Agent.id.in_(used), unowned).values(name=Agent.id))


def _forget_challenges(db: Session, identities: list[str]) -> None:
    """Delete these identities' challenges. Do it before locking the user, as a sign-in does."""
    changed(db, delete(Challenge).where(Challenge.address.in_([*map(address_of, identities)])))


def _disable(db: Session, user_id: str, reason: EndReason, now: datetime) -> Revocation:
    if user := lock(db, User, User.id == user_id):
        user.disabled_at = user.disabled_at or now
    end_sessions(db, user_id)
    forget_browsers(db, user_id)
    return revoke_in_bulk(db, reason, now, user_id=user_id)
