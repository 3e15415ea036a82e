"""Adding messages to the outbox, claiming them, and recording how each try went."""

import threading
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from itertools import product
from typing import Any

from sqlalchemy import ColumnElement, Select, case, delete, event, func, select, update
from sqlalchemy.orm import Session

from authsrv.core.clock import latest_stamp
from authsrv.core.db.engine import changed
from authsrv.core.node import Node
from authsrv.core.secrets import new_id
from authsrv.domain.outbox.models import Message, MessageKind

LEASE = timedelta(seconds=20)  # after this, a message that a killed node had claimed is due again
# The seconds to wait after each failure, about three days in all. Counting the tries, and not
# the hours, means that neither a long downtime nor a wrong clock makes us give up.
RETRY_DELAYS = (5, 15, 60, 300, 900, 1800, *[3600] * 72)
_LONGEST_WAIT = timedelta(seconds=max(RETRY_DELAYS))


class NotDelivered(Exception):
    """A try failed, and another may succeed. The text is for the operator, and holds no secret."""

    def __init__(self, reason: str, wait_seconds: float = 0) -> None:
        super().__init__(reason)
        self.wait_seconds = wait_seconds  # how long the service asked to be left alone


class Undeliverable(NotDelivered):
    """A try failed, and the same message would be refused again."""


Outcome = NotDelivered | datetime | None  # a try failed, or was put off until then, or is done


class Doorbell(threading.Event):
    """Wakes this node's courier when a transaction that added messages has committed."""

    def __init__(self, _node: Node) -> None:
        super().__init__()
        self.lanes: set[str] = set()  # those that this node has added to


def enqueue(
    node: Node,
    db: Session,
    kind: MessageKind,
    lane: str,
    recipient: str,
    payload: dict[str, Any],
    user_id: str | None = None,
) -> None:
    """Add a message to the caller's transaction. It is sent after the commit, or not at all."""
    now, bell = node.clock(), node.shared(Doorbell)
    to = {"lane": lane, "recipient": recipient, "user_id": user_id}
    db.add(Message(id=new_id("msg"), kind=kind, payload=payload, created_at=now, due_at=now, **to))
    bell.lanes.add(lane)
    if Doorbell not in db.info:
        db.info[Doorbell] = bell
        event.listen(db, "after_commit", lambda _: bell.set())


def lanes(db: Session) -> Iterator[str]:
    """Yield each lane that holds messages. Unlike DISTINCT, this does not read a whole backlog."""
    lane: str | None = ""
    while lane := db.scalar(select(func.min(Message.lane)).where(Message.lane > lane)):
        yield lane


def count_due(db: Session, lane: str, now: datetime, limit: int, skip: Collection[str]) -> int:
    """Count a lane's due messages, roughly up to `limit`. Unlike `claim`, this takes no lock."""
    return sum(len(db.scalars(ids.limit(limit)).all()) for ids in _due(lane, now, skip))


def claim(db: Session, lane: str, now: datetime, skip: Collection[str]) -> Message | None:
    """Take the first due message for one try. Pass over any that another node is taking."""
    for ids in _due(lane, now, skip):
        first = ids.limit(1).with_for_update(skip_locked=True).scalar_subquery()
        take = update(Message).filter_by(id=first).values(due_at=now + LEASE).returning(Message)
        if message := db.scalar(take):
            return message
    return None


def _due(lane: str, now: datetime, skip: Collection[str]) -> Iterator[Select[str]]:
    """Select the messages whose time has come, and then those that a wrong clock has put off."""
    waiting = select(Message.id).filter_by(lane=lane).where(Message.id.not_in(skip))
    for is_due in (Message.due_at <= now, Message.due_at > latest_stamp(now) + _LONGEST_WAIT):
        yield waiting.where(is_due).order_by(Message.due_at)


def remove(db: Session, *which: ColumnElement[bool]) -> int:
    return changed(db, delete(Message).where(*which))


def count_messages(db: Session) -> dict[tuple[str, str], int]:
    """Count the messages of each kind that are waiting, being retried, or given up."""
    state = case(
        (Message.due_at.is_(None), "failed"), (Message.failures > 0, "retrying"), else_="waiting"
    ).label("state")
    found = db.execute(select(Message.kind, state, func.count()).group_by(Message.kind, "state"))
    none = dict.fromkeys(product(map(str, MessageKind), ("waiting", "retrying", "failed")), 0)
    return none | {(str(kind), state): count for kind, state, count in found}


def record_try(db: Session, message: Message, outcome: Outcome, now: datetime) -> None:
    """Remove the message, or schedule its next try, or give up if that was the last."""
    this = update(Message).where(Message.id == message.id)
    if outcome is None:
        remove(db, Message.id == message.id)
    elif isinstance(outcome, datetime):
        changed(db, this.values(due_at=outcome))
    else:
        delays = () if isinstance(outcome, Undeliverable) else RETRY_DELAYS[message.failures :]
        due_at = now + timedelta(seconds=max(delays[0], outcome.wait_seconds)) if delays else None
        failed = this.values(due_at=due_at, failures=message.failures + 1, error=str(outcome))
        changed(db, failed.where(Message.failures == message.failures))
