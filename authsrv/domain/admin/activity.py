"""Events and writes for the admin API, by the cursor of `event_feed`."""

from datetime import datetime
from typing import Any

from pydantic import Field
from sqlalchemy import ColumnElement, and_, case, select
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.events import Actor, Event, EventKind
from authsrv.domain.activity.event_feed import read_events
from authsrv.domain.admin.directory import Limit, UserFilter, filtered_user_id
from authsrv.domain.admin.records import WriteRecord, write_record
from authsrv.domain.writes.models import WriteRow, WriteState

# A write's state after each kind of event. A release is missing, as it can lead to two states.
_LEAVES = {
    EventKind.WRITE_ASKED: WriteState.PENDING,
    EventKind.WRITE_STARTED: WriteState.RUNNING,
    **{kind: state for kind in EventKind for state in WriteState if kind == f"write.{state}"},
}
_WRITE_AS_LEFT = select(WriteRow.id).where(
    WriteRow.id == Event.detail["write_id"].as_string(),
    WriteRow.state == case(_LEAVES, value=Event.kind, else_=WriteRow.state),
)
# This avoids EXISTS, which PostgreSQL would turn into a join of both whole tables.
_IS_LAST_CHANGE_OF_WRITE = and_(
    Event.kind.in_([*_LEAVES, EventKind.WRITE_RELEASED]),
    _WRITE_AS_LEFT.scalar_subquery().is_not(None),
)


class FeedQuery(UserFilter):
    after: int = Field(0, ge=0, lt=2**63 - 1)
    """The `next` of the call before."""
    limit: Limit = 100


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


class WriteFeed(Feed):
    writes: list[WriteRecord]


def list_events(db: Session, query: FeedQuery) -> EventFeed:
    page = read_events(db, query.after, query.limit, *_of_user(db, query))
    return EventFeed(events=[EventRecord(**event) for event in page.events], next=page.next)


def list_writes(db: Session, query: FeedQuery, now: datetime) -> WriteFeed:
    """List writes in the order of their last change, so that one comes again when it changes."""
    page = read_events(db, query.after, query.limit, _IS_LAST_CHANGE_OF_WRITE, *_of_user(db, query))
    ids = dict.fromkeys(event["detail"]["write_id"] for event in page.events)
    found = {write.id: write for write in db.scalars(select(WriteRow).where(WriteRow.id.in_(ids)))}
    writes = [write_record(found[write_id], now) for write_id in ids if write_id in found]
    return WriteFeed(writes=writes, next=page.next)


def _of_user(db: Session, query: FeedQuery) -> list[ColumnElement[bool]]:
    return [Event.user_id == filtered_user_id(db, query)] if query.user else []
