"""Correcting the limits of the keys that the operator imported or adopted."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.batches import among, batch
from authsrv.core.errors import NotFound
from authsrv.core.node import Node
from authsrv.domain.admin.access import AccessFields, change_access
from authsrv.domain.agents.models import DailyLimit
from authsrv.domain.connections.limit_fields import InvalidLimits, LimitFields
from authsrv.domain.connections.limits import check_limits, limits_of
from authsrv.domain.connections.models import Connection, ImportedKey, Token, live


def find_imported(db: Session, now: datetime, **only: str | None) -> Sequence[str]:
    """Return the ids of the live imported keys that have these values. None matches any."""
    imported = select(Token.connection_id).join(ImportedKey, ImportedKey.digest == Token.digest)
    keys = select(Connection.id).where(Connection.id.in_(imported), live(now))
    given = {column: value for column, value in only.items() if value is not None}
    if not (ids := db.scalars(keys.filter_by(**given)).all()):
        raise NotFound("No live imported key matches.")
    return ids


def plan_corrections(
    db: Session, ids: Sequence[str], fields: LimitFields, now: datetime
) -> list[str]:
    """Return the keys that `fields` would change. If one of them cannot be changed, refuse all."""
    its_agents = (DailyLimit.agent_id == Connection.agent_id) & (
        DailyLimit.user_id == Connection.user_id
    )
    keys = select(Connection, DailyLimit.amount).outerjoin(DailyLimit, its_agents)
    planned = []
    for key, daily in among(db, keys, Connection.id, ids):
        current = limits_of(key, daily)
        try:
            check_limits(wanted := fields.over(current), now)
        except InvalidLimits as error:
            about = f"Agent {key.agent_id} cannot be changed, so none was."
            raise InvalidLimits({n: f"{about} {why}" for n, why in error.errors.items()}) from None
        if wanted != current:
            planned.append(key.id)
    return planned


def correct_keys(
    node: Node, db: Session, ids: Sequence[str], fields: AccessFields
) -> Iterator[bool]:
    """Change and commit each key in turn. Yield whether it was still live."""
    for key_id in ids:
        with batch(db):
            key = db.scalar(select(Connection).where(Connection.id == key_id, live(node.clock())))
            if key:
                change_access(node, db, key, fields)
        yield key is not None
