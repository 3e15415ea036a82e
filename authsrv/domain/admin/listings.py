"""What the operator can list, as records that are ready to print or to send as JSON."""

from collections.abc import Iterator
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.events import Event
from authsrv.domain.accounts.models import Identity, User
from authsrv.domain.accounts.users import find_user
from authsrv.domain.activity.event_feed import NAMED_EVENTS
from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.connections.models import Connection, live
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import all_resources, paused_resources

Record = dict[str, object]


def agents(db: Session, owner: str | None) -> list[Record]:
    columns = Agent.name, Agent.source, Ownership.user_id, Ownership.status.label("standing")
    query = select(Ownership.agent_id, *columns, Agent.archived_at).join_from(Ownership, Agent)
    if owner:
        query = query.where(Ownership.user_id == find_user(db, owner).id)
    return [row._asdict() for row in db.execute(query.order_by(Agent.created_at))]


def clients(db: Session, *, everything: bool) -> list[Record]:
    """Without `everything`, leave out apps that registered and were never approved or blocked."""
    columns = Client.name, Client.kind, Client.approved_at, Client.blocked_at, Client.redirect_uris
    query = select(Client.id.label("client_id"), *columns).order_by(Client.created_at.desc())
    if not everything:
        decided = Client.approved_at.is_not(None) | Client.blocked_at.is_not(None)
        query = query.where(decided | (Client.kind != ClientKind.REGISTERED))
    return [row._asdict() for row in db.execute(query)]


def users(db: Session) -> list[Record]:
    identities: dict[User, list[str]] = {}
    query = select(User, Identity.name).join(Identity).order_by(User.created_at)
    for user, name in db.execute(query):
        identities.setdefault(user, []).append(name)
    return [
        {
            "user_id": user.id,
            "identities": names,
            "created_at": user.created_at,
            "disabled_at": user.disabled_at,
        }
        for user, names in identities.items()
    ]


def connections(db: Session, identity: str, now: datetime) -> list[Record]:
    """Return a user's live apps by site and then their keys, newest first within each."""
    query = (
        select(Connection.id.label("connection_id"), Connection.credential, Connection.label)
        .add_columns(Connection.site, Connection.agent_id, Connection.scope)
        .add_columns(Resource.url.label("resource"), Connection.last_used_at)
        .join_from(Connection, Resource)
        .where(Connection.user_id == find_user(db, identity).id, live(now))
    )
    order = Connection.credential, Connection.site, Connection.created_at.desc(), Connection.id
    return [row._asdict() for row in db.execute(query.order_by(*order))]


def resources(db: Session) -> list[Record]:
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


def events(db: Session, since: datetime | None, identity: str | None) -> Iterator[Record]:
    query = NAMED_EVENTS.execution_options(yield_per=1000)
    if since:
        query = query.where(Event.at >= since)
    if identity:
        query = query.where(Event.user_id == find_user(db, identity).id)
    return (row._asdict() for row in db.execute(query))
