"""The operator changing a connection, or many imported keys. The owner's own rules apply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import AwareDatetime, Field, Strict, StrictFloat, StrictInt
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.db import batches
from authsrv.core.errors import NotFound, RequestError, about_field
from authsrv.core.node import Node
from authsrv.domain.accounts.step_up import OPERATOR
from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.connections.limit_fields import InvalidLimits, LimitFields, parse_limits
from authsrv.domain.connections.limits import check_limits, find_agent_limits, limits_of
from authsrv.domain.connections.manage import Edit, change_connection, lock_for_edit
from authsrv.domain.connections.models import ITS_OWNERSHIP, Connection, ImportedKey, Token, live
from authsrv.domain.resources.models import Confirm, Resource

CORRECTIONS_AT_ONCE = 50  # each may take milliseconds, as its owner may have to be told

Dollars = Annotated[str, Field(pattern=r"\d")] | StrictInt | StrictFloat
ExpiresIn = Annotated[int, Field(gt=0, le=10**9)]  # seconds


class AccessFields(Body):
    """A limit that is left out is not set. One that is null is lifted."""

    scope: str | None = None
    confirm: Confirm = Confirm.SITE
    ask_above: Dollars | None = None
    write_limit: Dollars | None = None
    daily_limit: Dollars | None = None
    """The agent's, shared by all its connections."""
    monthly_limit: Dollars | None = None
    """The agent's too, for any 30 days."""
    tools: list[str] | None = Field(None, min_length=1)
    """The only tools and actions that may write."""
    expires_at: AwareDatetime | None = Field(None, lt=datetime(9000, 1, 1, tzinfo=UTC))
    expires_in: Annotated[ExpiresIn, Strict()] | None = None
    """Seconds from now, in place of `expires_at`."""


@contextmanager
def naming_limits() -> Iterator[None]:
    try:
        yield
    except InvalidLimits as error:
        field, message = next(iter(error.errors.items()))
        error.message = f"{'expires_at' if field == 'end_date' else field}: {message}"
        raise


def read_scope(fields: AccessFields, resource: Resource) -> str | None:
    if "scope" not in fields.model_fields_set:
        return None
    with about_field("scope"):
        return resource.scopes.highest_of({fields.scope})


def read_limits(fields: AccessFields, resource: Resource, now: datetime) -> LimitFields:
    with naming_limits():
        values = dict(parse_limits(fields.model_dump(exclude_unset=True), resource))
    if unknown := set(fields.tools or ()) - set(resource.write_tools or ()):
        raise RequestError(f"tools: The server has declared no write named “{min(unknown)[:60]}”.")
    if fields.expires_in and fields.expires_at:
        raise RequestError("expires_in: Give this or expires_at, not both.")
    if fields.expires_at and fields.expires_at <= now:
        raise RequestError("expires_at: It is in the past.")
    if fields.expires_in:
        values["expires_at"] = now + timedelta(seconds=fields.expires_in)
    elif {"expires_at", "expires_in"} & fields.model_fields_set:
        values["expires_at"] = fields.expires_at and fields.expires_at.astimezone(UTC)
    return values


def change_access(node: Node, db: Session, connection: Connection, fields: AccessFields) -> None:
    """Change what `fields` names. The owner is told if the connection can now do more."""
    resource, now = connection.resource, node.clock()
    edit = Edit(read_scope(fields, resource), limits=read_limits(fields, resource, now))
    with about_field("connection_id"):
        ownership = lock_for_edit(db, connection, now)
    with naming_limits():
        change_connection(node, db, connection, ownership, edit, OPERATOR)


def plan_corrections(
    db: Session, fields: LimitFields, now: datetime, **only: str | None
) -> tuple[list[str], int]:
    """Return the imported keys that `fields` would change, and the number that were considered.

    Those are the live ones that have the values in `only`, where None matches any. If one of them
    cannot be changed, all are refused.
    """
    imported = select(Token.connection_id).join(ImportedKey, ImportedKey.digest == Token.digest)
    given = {column: value for column, value in only.items() if value is not None}
    keys = select(Connection).where(Connection.id.in_(imported), live(now)).filter_by(**given)
    if not (agent_ids := db.scalars(keys.with_only_columns(Connection.agent_id)).all()):
        raise NotFound("No live imported key matches.")
    of_agents = find_agent_limits(db, set(agent_ids))
    planned = []
    for key in db.scalars(keys.execution_options(yield_per=batches.SIZE)):
        current = limits_of(key, of_agents[key.agent_id, key.user_id])
        try:
            check_limits(wanted := current.updated(fields), now)
        except InvalidLimits as error:
            about = f"Agent {key.agent_id} cannot be changed, so none was."
            raise InvalidLimits({n: f"{about} {why}" for n, why in error.errors.items()}) from None
        if wanted != current:
            planned.append(key.id)
    return planned, len(agent_ids)


def correct_keys(
    node: Node, db: Session, ids: Sequence[str], limits: LimitFields
) -> Iterator[bool]:
    """Change and commit the keys in batches. Yield for each whether it was still live."""
    for these in batches.chunks(ids, CORRECTIONS_AT_ONCE):
        with batches.batch(db):
            keys = _lock_live(db, these, node.clock())
            for key, ownership in keys:
                change_connection(node, db, key, ownership, Edit(limits=limits), OPERATOR)
        live_ids = {key.id for key, _ in keys}
        yield from (key_id in live_ids for key_id in these)


def _lock_live(
    db: Session, ids: Sequence[str], now: datetime
) -> Sequence[tuple[Connection, Ownership]]:
    agent_ids = set(db.scalars(select(Connection.agent_id).where(Connection.id.in_(ids))))
    batches.lock_rows(db, Agent.id, agent_ids)
    batches.lock_rows(db, Ownership.agent_id, agent_ids)
    batches.lock_rows(db, Connection.id, ids)
    owned = select(Connection, Ownership).join(Ownership, ITS_OWNERSHIP)
    keys = owned.where(Connection.id.in_(ids), live(now))
    return db.execute(keys.execution_options(populate_existing=True)).all()
