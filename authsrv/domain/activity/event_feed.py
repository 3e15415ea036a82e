"""Events as the operator's systems see them, and reading them by a cursor that misses none.

The cursor is an event's id. PostgreSQL gives out ids before the commit, so event 8 can be visible
while event 7 is not yet. A reader may pass such a gap only once it is sure to stay empty. SQLite
has one writer at a time, so its ids are in the order of the commits.
"""

import time
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, case, func, select, text
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.events import Actor, Event
from authsrv.domain.connections.models import Connection, Credential
from authsrv.domain.resources.models import Resource

WAIT_SECONDS = 0.25  # for the transactions that may yet fill a gap

_label = func.nullif(Connection.label, "")  # it is blank once its account has been erased
NAMED_EVENTS = (
    select(
        *(column for column in Event.__table__.c if column.name != "step_of"),
        Connection.client_id,
        case((Connection.credential == Credential.APP, _label)).label("app"),
        case((Connection.credential != Credential.APP, _label)).label("key_label"),
        Resource.url.label("resource"),
    )
    .outerjoin(Connection, Connection.id == Event.connection_id)
    .outerjoin(Resource, Resource.id == Connection.resource_id)
    .order_by(Event.id)
)

# An INSERT takes this lock before it takes an id, and keeps it until its commit is visible.
_WRITERS = text(
    "SELECT virtualtransaction FROM pg_locks"
    " WHERE relation = 'events'::regclass AND mode = 'RowExclusiveLock' AND granted"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    " AND pid IS DISTINCT FROM pg_backend_pid()"
)


class EventRecord(Body):
    id: int
    at: datetime
    kind: str
    actor: Actor
    admin_token: str | None
    """The name of the admin token that made the change."""
    user_id: str | None
    agent_id: str | None
    connection_id: str | None
    client_id: str | None
    app: str | None
    key_label: str | None
    resource: str | None
    detail: dict[str, Any]


class Feed(Body):
    next: int
    """Keep it, and send it as `after`. When the list is empty, you have caught up."""


class EventFeed(Feed):
    events: list[EventRecord]


def read_events(db: Session, after: int, limit: int, *which: ColumnElement[bool]) -> EventFeed:
    """Return up to `limit` events that follow the cursor, oldest first."""
    settled = Event.id > after, Event.id <= last_settled_id(db, after, limit, *which), *which
    events = [*map(EventRecord.from_row, db.execute(NAMED_EVENTS.where(*settled).limit(limit)))]
    return EventFeed(events=events, next=events[-1].id if events else after)


def last_settled_id(db: Session, after: int, limit: int, *which: ColumnElement[bool]) -> int:
    """Look at the next `limit` events, and return an id below which no other can still appear."""
    following = select(Event.id).where(Event.id > after, *which).order_by(Event.id)
    ids = db.scalars(following.limit(limit)).all()
    unbroken, visible = after, set(ids)
    while unbroken + 1 in visible:
        unbroken += 1
    if ids and unbroken < ids[-1] and _wait_for_writers(db):
        return ids[-1]
    return unbroken


def _wait_for_writers(db: Session) -> bool:
    """Return True once each transaction that is adding events has ended, or False if one lasts."""
    if db.get_bind().dialect.name == "sqlite":
        return True
    deadline, writers = time.monotonic() + WAIT_SECONDS, set(db.scalars(_WRITERS))
    while writers and time.monotonic() < deadline:
        time.sleep(0.01)
        writers &= set(db.scalars(_WRITERS))
    return not writers
