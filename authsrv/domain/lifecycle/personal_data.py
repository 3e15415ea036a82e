"""Everything that is stored about one person, as a JSON document that holds no secret.

The long lists are read in batches, each in a session of its own, so no transaction is open while
the reader is slow. What changes during a download may or may not be in it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_json
from sqlalchemy import Select, select, tuple_
from sqlalchemy.orm import InstrumentedAttribute, Session

from authsrv.core.db import batches
from authsrv.core.events import Event
from authsrv.core.node import Node
from authsrv.domain.accounts.models import BrowserSession, Identity, Passkey, Recovery, User
from authsrv.domain.activity.event_feed import NAMED_EVENTS
from authsrv.domain.agents.agents import ownerships_of
from authsrv.domain.agents.models import AgentLimits, Pause
from authsrv.domain.connections.models import Connection
from authsrv.domain.operator.records import agent_record, describe_connections, describe_writes
from authsrv.domain.outbox.models import Subscription
from authsrv.domain.writes.models import Payee, WriteRow

# Columns are named one by one, so that a secret which is added to a table stays out.
_SHORT_LISTS: dict[str, tuple[Any, str]] = {
    "identities": (Identity, "name label notice_address created_at"),
    "passkeys": (Passkey, "id name created_at last_used_at"),
    "recoveries": (Recovery, "device due_at"),
    "sessions": (BrowserSession, "id identity device signed_in_at expires_at"),
    "notification_subscriptions": (Subscription, "id session_id renewed_at notified_at"),
    "daily_limits": (AgentLimits, "agent_id amount monthly_amount"),
    "pauses": (Pause, "agent_id at"),
    "payees": (Payee, "id agent_id resource_id payee name created_at"),
}


def export_user(node: Node, user_id: str) -> Iterator[bytes]:
    """Yield the document in pieces. It uses no session of the caller's."""
    now = node.clock()
    with node.session() as db:
        head = {"exported_at": now, **_short_lists(db, user_id)}
    yield to_json(head, indent=1).removesuffix(b"\n}")

    def connections(db: Session, found: Sequence[Connection]) -> list[object]:
        pairs = zip(describe_connections(db, found, now), found, strict=True)
        return [{**record.model_dump(), "device": one.device} for record, one in pairs]

    writes = partial(describe_writes, now=now)
    for name, model, query, order, describe in (
        ("connections", Connection, select(Connection), [Connection.created_at], connections),
        ("writes", WriteRow, select(WriteRow), [WriteRow.expires_at], writes),
        ("events", Event, NAMED_EVENTS, [], lambda _, rows: [row._asdict() for row in rows]),
    ):
        yield b',\n "%s": [' % name.encode()
        theirs = query.where(model.user_id == user_id)
        yield from _items(node, theirs, [*order, model.id], describe)
        yield b"\n ]"
    yield b"\n}\n"


def _short_lists(db: Session, user_id: str) -> dict[str, object]:
    user = select(User.id, User.created_at, User.disabled_at, User.held_until).filter_by(id=user_id)
    lists: dict[str, object] = {"user": db.execute(user).one()._asdict()}
    for name, (model, columns) in _SHORT_LISTS.items():
        query = select(*(getattr(model, column) for column in columns.split()))
        lists[name] = [row._asdict() for row in db.execute(query.filter_by(user_id=user_id))]
    return lists | {"agents": [agent_record(one) for one in ownerships_of(db, user_id)]}


def _items(
    node: Node,
    query: Select[*tuple[Any, ...]],
    order: Sequence[InstrumentedAttribute[Any]],
    describe: Callable[[Session, list[Any]], Sequence[object]],
) -> Iterator[bytes]:
    """Yield the items of a JSON array, one on each line. An index must give their order."""
    rest = query = query.order_by(None).order_by(*order).limit(batches.SIZE)
    separator = b"\n  "
    while True:
        with node.session() as db:
            if not (rows := [row[0] if len(row) == 1 else row for row in db.execute(rest)]):
                return
            chunk = separator + b",\n  ".join(map(to_json, describe(db, rows)))
            rest = query.where(tuple_(*order) > tuple(getattr(rows[-1], one.key) for one in order))
        separator = b",\n  "
        yield chunk
