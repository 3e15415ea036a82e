"""Trusting, naming and removing a payee.

Each change locks the ownership, as a write's decision does, so a removal holds on the next call.
"""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor, EventKind, ids_of, record
from authsrv.core.node import Node
from authsrv.core.secrets import new_id
from authsrv.core.text import compact, one_line, parse_name
from authsrv.domain.accounts.step_up import Assurance, Change, Need, require
from authsrv.domain.agents.agents import id_in_path, lock_ownership
from authsrv.domain.agents.models import Ownership
from authsrv.domain.outbox.notify import notify
from authsrv.domain.resources.models import Resource
from authsrv.domain.writes import approvals
from authsrv.domain.writes.models import Payee, WriteRow
from authsrv.domain.writes.payees import Named, payees_of, recognise, trusted_by
from authsrv.guard.protocol.write_fields import HEX_ADDRESS, key_of, parse_payees

MAX_TRUSTED = 200  # for one agent


def approve_and_trust(
    node: Node, db: Session, write: WriteRow, assurance: Assurance, but: Collection[str]
) -> None:
    """Approve a request and trust its new payees.

    `but` numbers those that the page showed as trusted, which the tick was not about.
    """
    ownership = lock_ownership(db, write.user_id, write.agent_id)
    numbered = enumerate(payees_of(db, write))
    if new := [one for number, one in numbered if not (one.trusted or str(number) in but)]:
        resource, request = write.connection.resource, approvals.as_changes(write)
        _trust(node, db, ownership, resource, new, assurance, "Approve this, and trust", request)
    approvals.approve(db, write, node.clock(), assurance)


def add_payee(
    node: Node,
    db: Session,
    agent_id: str,
    resource: Resource,
    typed: str,
    name: str,
    assurance: Assurance,
) -> Named:
    """Trust a payee that the owner typed or pasted. If it is trusted already, only name it."""
    ownership = lock_ownership(db, assurance.browser_session.user_id, agent_id)
    is_address = HEX_ADDRESS.fullmatch(joined := compact(typed))  # a mail may have wrapped it
    try:
        payees = parse_payees(joined if is_address else one_line(typed))
    except ValueError as error:
        raise RequestError(f"{error}.") from None
    [named], label = recognise(db, ownership, resource.id, payees), _parse_name(name)
    payee = named.trusted or _trust(node, db, ownership, resource, [named], assurance, "Trust")[0]
    payee.name = label or payee.name
    return named


def _trust(
    node: Node,
    db: Session,
    ownership: Ownership,
    resource: Resource,
    new: Sequence[Named],
    assurance: Assurance,
    verb: str,
    also: Sequence[Change] = (),
) -> list[Payee]:
    user_id, agent, now = ownership.user_id, ownership.agent, node.clock()
    if len(db.scalars(trusted_by(ownership)).all()) + len(new) > MAX_TRUSTED:
        raise RequestError(f"An agent can have {MAX_TRUSTED} trusted payees. Remove some first.")
    title = f"{verb} {'a payee' if len(new) == 1 else f'{len(new)} payees'}"
    where = Change("Agent", agent.name), Change("Server", resource.name)
    changes = *also, *where, *(Change("New payee", one.in_words) for one in new)
    require(db, user_id, assurance, Need.TRADING, title, *changes)

    whose = {"user_id": user_id, "agent_id": agent.id, "resource": resource, "created_at": now}
    payees = [Payee(id=new_id("pay"), payee=n.payee, key=key_of(n.payee), **whose) for n in new]
    db.add_all(payees)
    for payee in payees:
        _record(db, EventKind.PAYEE_TRUSTED, payee, now, **assurance.event_detail)
    facts = {"agent": agent.name, "server": resource.name, "agent_path": id_in_path(agent.id)}
    notify(node, db, user_id, "payee_trusted", payees=[one.in_words for one in new], **facts)
    return payees


def rename_payee(db: Session, user_id: str, agent_id: str, payee_id: str, name: str) -> None:
    if (payee := _lock(db, user_id, agent_id, payee_id)) is None:
        raise NotFound("That payee has been removed.")
    payee.name = _parse_name(name)


def remove_payee(db: Session, user_id: str, agent_id: str, payee_id: str, now: datetime) -> None:
    """Stop trusting a payee. Removing it again changes nothing.

    Approvals that have not been used are cancelled, since the owner gave them while trusting it.
    """
    if (payee := _lock(db, user_id, agent_id, payee_id)) is None:
        return
    db.delete(payee)
    _record(db, EventKind.PAYEE_REMOVED, payee, now)

    def pays_it(write: WriteRow) -> bool:
        names_it = payee.key in map(key_of, write.payees or ())
        is_there = write.connection.resource_id == payee.resource_id
        return names_it and is_there and write.approved_at is not None

    approvals.cancel_open_requests(db, now, pays_it, user_id=user_id, agent_id=agent_id)


def _lock(db: Session, user_id: str, agent_id: str, payee_id: str) -> Payee | None:
    lock_ownership(db, user_id, agent_id)
    return db.scalar(select(Payee).filter_by(id=payee_id, user_id=user_id, agent_id=agent_id))


def _parse_name(text: str) -> str | None:
    return parse_name(text, "the payee's name") if one_line(text) else None


def _record(db: Session, kind: EventKind, payee: Payee, now: datetime, **detail: str) -> None:
    about = {"payee_id": payee.id, "payee": payee.payee, "resource": payee.resource.url}
    record(db, kind, Actor.USER, now, **ids_of(payee), **about, **detail)
