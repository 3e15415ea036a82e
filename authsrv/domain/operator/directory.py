"""What the operator looks up: pages and feeds for the admin API, then whole lists for commands.

The admin API routes each `list_` function directly, and publishes its name and docstring.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, TypeVar

from pydantic import Field
from sqlalchemy import ColumnElement, Select, and_, case, select, true, tuple_
from sqlalchemy.orm import Mapped, Session

from authsrv.core.bodies import Body, LookupText
from authsrv.core.errors import NotFound, RequestError, about_field
from authsrv.core.events import Event, EventKind
from authsrv.core.revocations import Revocation
from authsrv.domain.accounts.models import User
from authsrv.domain.accounts.users import find_user
from authsrv.domain.activity.event_feed import NAMED_EVENTS, EventFeed, Feed, read_events
from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.connections.models import Connection, live, unended
from authsrv.domain.operator.records import (
    AgentRecord,
    ConnectionRecord,
    ConnectionStatus,
    PayeeRecord,
    UserRecord,
    WriteRecord,
    agent_record,
    describe_connections,
    describe_users,
    describe_writes,
)
from authsrv.domain.resources.resources import all_resources, paused_resources
from authsrv.domain.writes.models import Payee, WriteRow, WriteState
from authsrv.domain.writes.states import MOVES, Move, is_in_state

Row = TypeVar("Row", Connection, Payee, WriteRow)
_NOUNS = {Connection: "connection", Payee: "payee", WriteRow: "write"}

Limit = Annotated[int, Field(ge=1, le=1000)]


class BadCursor(RequestError):
    message = "after: Send the `next` of the page before, or start again without it."


class UserFilter(Body):
    user: LookupText | None = None
    """Only this user's. Give an id, an identity, or an email or wallet address."""


class PageQuery(UserFilter):
    after: LookupText | None = None
    """The `next` of the page before."""
    limit: Limit = 100


class AgentQuery(PageQuery):
    agent_id: LookupText | None = None


class ConnectionQuery(AgentQuery):
    status: ConnectionStatus | None = None


class CursorPage(Body):
    next: str | None
    """Send it as `after` to get the next page. It is null on the last."""


class ConnectionPage(CursorPage):
    connections: list[ConnectionRecord]


class UserPage(CursorPage):
    users: list[UserRecord]


class AgentPage(CursorPage):
    agents: list[AgentRecord]


class PayeePage(CursorPage):
    payees: list[PayeeRecord]


def _of_user(db: Session, query: UserFilter, column: Mapped[Any]) -> ColumnElement[bool]:
    """Match the rows whose `column` holds the user that the query names. With none, match all."""
    if not query.user:
        return true()
    try:
        with about_field("user"):
            return column == find_user(db, query.user).id
    except NotFound:
        return column == query.user.strip()  # the records of a deleted account keep its id


def get_row(db: Session, model: type[Row], row_id: str, query: UserFilter) -> Row:
    """Return the row with this id, unless the query names a user whose it is not."""
    this = model.id == row_id, _of_user(db, query, model.user_id)
    if (row := db.scalar(select(model).where(*this))) is None:
        raise NotFound(f"{_NOUNS[model]}_id: There is no such {_NOUNS[model]}.")
    return row


def _has_ended(db: Session, now: datetime) -> ColumnElement[bool]:
    """Match ended connections. Unless a bulk revocation is pending, an index finds them all."""
    if db.scalar(select(Revocation.id).limit(1)) is not None:
        return ~live(now)
    has_end = Connection.ended_at.is_not(None) | Connection.expires_at.is_not(None)  # as indexed
    return has_end & ~unended(now)


def list_connections(db: Session, query: ConnectionQuery, now: datetime) -> ConnectionPage:
    """List apps, keys and bootstrap tokens, live and ended, newest first."""
    found = _select(db, Connection, query)
    if query.status:
        found = found.where(live(now) if query.status == "live" else _has_ended(db, now))
    if query.after:
        if (last := db.get(Connection, query.after)) is None:
            raise BadCursor
        place = tuple_(Connection.created_at, Connection.id)
        found = found.where(place < (last.created_at, last.id))
    newest_first = found.order_by(Connection.created_at.desc(), Connection.id.desc())
    page, after = _read_page(db, newest_first, query)
    return ConnectionPage(connections=describe_connections(db, page, now), next=after)


def list_users(db: Session, query: PageQuery) -> UserPage:
    """List users."""
    found = select(User).where(User.deleted_at.is_(None), _of_user(db, query, User.id))
    page, after = _page_by_id(db, found, User, query, r"usr_.*")
    return UserPage(users=describe_users(db, page), next=after)


def list_agents(db: Session, query: AgentQuery) -> AgentPage:
    """List agents with their owners."""
    page, after = _page_by_id(db, _select(db, Ownership, query), Ownership, query, r"[0-9]{1,18}")
    return AgentPage(agents=[agent_record(one) for one in page], next=after)


def list_payees(db: Session, query: AgentQuery) -> PayeePage:
    """List the payees that owners trust. Only an owner can add one."""
    page, after = _page_by_id(db, _select(db, Payee, query), Payee, query, r"pay_.*")
    payees = [PayeeRecord.from_row(one, resource=one.resource.url) for one in page]
    return PayeePage(payees=payees, next=after)


def _select(
    db: Session, model: type[Connection | Ownership | Payee], query: AgentQuery
) -> Select[Any]:
    found = select(model).where(_of_user(db, query, model.user_id))
    return found.filter_by(agent_id=query.agent_id) if query.agent_id else found


def _read_page(db: Session, found: Select[Any], query: PageQuery) -> tuple[list[Any], str | None]:
    """Return a page of rows and, if there are more, the id of its last."""
    rows = list(db.scalars(found.limit(query.limit + 1)))
    page = rows[: query.limit]
    return page, str(page[-1].id) if len(rows) > len(page) else None


def _page_by_id(
    db: Session, found: Select[Any], model: Any, query: PageQuery, id_pattern: str
) -> tuple[list[Any], str | None]:
    if query.after:
        if not re.fullmatch(id_pattern, query.after):
            raise BadCursor
        found = found.where(model.id > model.id.type.python_type(query.after))
    return _read_page(db, found.order_by(model.id), query)


# A write's state after each kind of event. A release or a settlement can lead to several.
_OPEN_ENDED = (Move.RELEASED, Move.SETTLED)
_LEAVES = {f"write.{how}": state for how, (_, state) in MOVES.items() if how not in _OPEN_ENDED}
_LEAVES[EventKind.WRITE_ASKED] = WriteState.PENDING
_WRITE_AS_LEFT = select(WriteRow.id).where(
    WriteRow.id == Event.detail["write_id"].as_string(),
    WriteRow.state == case(_LEAVES, value=Event.kind, else_=WriteRow.state),
)
_CHANGES_A_WRITE = Event.kind.in_([*_LEAVES, EventKind.WRITE_RELEASED, EventKind.WRITE_SETTLED])


class FeedQuery(UserFilter):
    after: int = Field(0, ge=0, lt=2**63 - 1)
    """The `next` of the call before."""
    limit: Limit = 100


class WriteQuery(FeedQuery):
    state: WriteState | None = None
    """Only those in this state now. Time alone can change it, so do not keep `next` for later."""


class WriteFeed(Feed):
    writes: list[WriteRecord]


def list_events(db: Session, query: FeedQuery) -> EventFeed:
    """Read events, oldest first, by a cursor that misses none."""
    return read_events(db, query.after, query.limit, _of_user(db, query, Event.user_id))


def list_writes(db: Session, query: WriteQuery, now: datetime) -> WriteFeed:
    """Read writes by a cursor that misses none. A write comes again whenever it is moved on."""
    as_left = _WRITE_AS_LEFT.where(is_in_state(query.state, now)) if query.state else _WRITE_AS_LEFT
    # This avoids EXISTS, which PostgreSQL would turn into a join of both whole tables.
    is_last_change = and_(_CHANGES_A_WRITE, as_left.scalar_subquery().is_not(None))
    theirs = _of_user(db, query, Event.user_id)
    page = read_events(db, query.after, query.limit, is_last_change, theirs)
    ids = dict.fromkeys(event.detail["write_id"] for event in page.events)
    found = {write.id: write for write in db.scalars(select(WriteRow).where(WriteRow.id.in_(ids)))}
    writes = [found[write_id] for write_id in ids if write_id in found]
    return WriteFeed(writes=describe_writes(db, writes, now), next=page.next)


def all_agents(db: Session, user_id: str | None) -> list[AgentRecord]:
    query = select(Ownership).join(Agent).order_by(Agent.created_at)
    if user_id:
        query = query.where(Ownership.user_id == user_id)
    return [agent_record(one) for one in db.scalars(query)]


def all_clients(db: Session, *, everything: bool) -> list[dict[str, object]]:
    """Without `everything`, leave out apps that registered and were never approved or blocked."""
    columns = Client.name, Client.kind, Client.approved_at, Client.blocked_at, Client.redirect_uris
    query = select(Client.id.label("client_id"), *columns).order_by(Client.created_at.desc())
    if not everything:
        decided = Client.approved_at.is_not(None) | Client.blocked_at.is_not(None)
        query = query.where(decided | (Client.kind != ClientKind.REGISTERED))
    return [row._asdict() for row in db.execute(query)]


def all_users(db: Session) -> list[UserRecord]:
    query = select(User).where(User.deleted_at.is_(None)).order_by(User.created_at)
    return describe_users(db, db.scalars(query).all())


def live_connections(db: Session, user_id: str, now: datetime) -> list[ConnectionRecord]:
    """Return a user's live apps by site and then their keys, newest first within each."""
    query = select(Connection).where(Connection.user_id == user_id, live(now))
    order = Connection.credential, Connection.site, Connection.created_at.desc(), Connection.id
    return describe_connections(db, db.scalars(query.order_by(*order)).all(), now)


def all_servers(db: Session) -> list[dict[str, object]]:
    paused = paused_resources(db)
    return [
        {
            "resource": one.url,
            "name": one.name,
            "client_id": one.id,
            "scopes": one.scopes.names,
            "confirms_writes": one.confirms_writes,
            "onboarding_scope": one.onboarding_scope,
            "paused": one in paused,
        }
        for one in all_resources(db)
    ]


def all_events(
    db: Session, since: datetime | None, identity: str | None
) -> Iterator[dict[str, object]]:
    query = NAMED_EVENTS.execution_options(yield_per=1000)
    if since:
        query = query.where(Event.at >= since)
    if identity:
        query = query.where(Event.user_id == find_user(db, identity).id)
    return (row._asdict() for row in db.execute(query))
