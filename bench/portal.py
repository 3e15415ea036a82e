"""The portal's pages for one owner with a long history, and for one with a tenth of it.

Pages are fetched through Flask in this process. The two sizes take turns, so that a change in the
machine's speed affects both.
"""

import time
from contextlib import ExitStack, closing
from datetime import timedelta
from decimal import Decimal
from statistics import median

import sqlalchemy as sa
from flask import has_request_context

from authsrv.app import create_app
from authsrv.core.database import Money, statement_timeout
from authsrv.core.events import Event
from authsrv.core.node import Node
from authsrv.domain.accounts.sessions import start_session
from authsrv.domain.accounts.users import Proof
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.models import Connection
from authsrv.domain.resources.models import Resource
from authsrv.domain.writes.models import Write
from bench import data

SIZES = (1_000, 10_000)  # connections, each of which stands for 100 events
AGENTS, DAYS, VIEWS = 20, 250, 21
STEPS = ("asked", "approved", "started", "succeeded")
IDENTITY = "email:user0@example.com"
PAGES = (
    *("/connections", "/connections?q=iphone", "/connections?status=ended", "/connections/revoke"),
    *("/connections/con_1", "/agents", "/agents/{agent}", "/activity", "/activity?agent={agent}"),
    *("/activity?connection=con_1", "/activity?state=refused", "/activity?state=done"),
)


def measure(rig, database):
    """For each page, return its milliseconds and queries at each size."""
    with ExitStack() as stack:
        owners = []
        for size in SIZES:
            # The number of tokens also names the database, so the two differ by one user.
            store = rig.store(database, 5 * len(owners) + 5)
            node = stack.enter_context(closing(Node(rig.settings(store.url))))
            owners.append(_Owner(node, *_fill(node, size)))
        return {page: _compare(owners, page) for page in PAGES}


class _Owner:
    def __init__(self, node, user_id, agent_id):
        with node.session.begin() as db:
            secret = start_session(db, user_id, Proof(IDENTITY, "Ada"), "", node.clock())
        self._browser, self._agent_id = create_app(node).test_client(), agent_id
        with self._browser.session_transaction() as cookie:
            cookie["_user_id"] = secret
        self.queries = []
        sa.event.listen(node.engine, "before_cursor_execute", self._count)

    def _count(self, *_):
        if has_request_context():  # and so not the outbox's own threads
            self.queries.append(1)

    def view(self, page):
        self.queries.clear()
        started = time.perf_counter()
        assert self._browser.get(page.format(agent=self._agent_id)).status_code == 200, page
        return (time.perf_counter() - started) * 1e3


def _compare(owners, page):
    rounds = [[owner.view(page) for owner in owners] for _ in range(VIEWS)]
    times = map(median, zip(*rounds, strict=True))
    return [(ms, len(owner.queries)) for ms, owner in zip(times, owners, strict=True)]


def _fill(node, size):
    """Give the first user agents, connections and trades. Return their id and the busy agent's."""
    now = node.clock()
    data.add_connections(node, range(1000, 1000 + 5 * AGENTS), per_user=1000)
    with statement_timeout(None), node.engine.begin() as db:
        table = Connection.__table__
        first = db.execute(sa.select(table).filter_by(identity=IDENTITY)).mappings().first()
        db.execute(sa.update(Ownership).values(user_id=first["user_id"]))
        db.execute(sa.update(Resource).values(write_tools=["place_order"]))
        agents = db.scalars(sa.select(Ownership.agent_id)).all()
        db.execute(sa.insert(table), [_connection(first, n, agents, now) for n in range(size)])
        whose = {"user_id": first["user_id"], "agent_id": agents[1], "connection_id": "con_1"}
        each_day = size * 100 // len(STEPS) // DAYS
        for day in range(DAYS):
            at = now - timedelta(days=DAYS - day - 1, hours=1)
            _add_trades(db, whose, range(day * each_day, (day + 1) * each_day), at)
    with node.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        if db.dialect.name == "postgresql":  # as autovacuum would have
            db.exec_driver_sql("VACUUM ANALYZE")
    return first["user_id"], agents[1]


def _connection(like, number, agents, now):
    """One in three can trade, and one in ten has ended."""
    made, ended = now - timedelta(minutes=30 * number), number % 10 == 9
    return {
        **like,
        "id": f"con_{number}",
        "agent_id": agents[number % len(agents)],
        "scope": "mcp:trade" if number % 3 == 1 else "mcp:read",
        "device": "Safari on iPhone" if number % 7 == 0 else "Chrome on Mac",
        "created_at": made,
        "ended_at": made if ended else None,
        "ending": "revoked" if ended else None,
    }


def _add_trades(db, whose, numbers, at):
    """Insert a dollar's trade for each number, with an event for each of its steps."""
    start = sa.select(sa.cast(numbers[0], sa.BigInteger).label("n")).cte("numbers", recursive=True)
    n = start.union_all(sa.select(start.c.n + 1).where(start.c.n < numbers[-1])).c.n
    write_id = "wrt_" + sa.cast(n, sa.Text)
    trade = {"tool": "place_order", "summary": "Buy ETH"}
    _insert(
        db,
        Write,
        **whose | trade | dict.fromkeys(("created_at", "expires_at", "started_at"), at),
        id=write_id,
        origin_id=write_id,
        arguments="{}",
        fingerprint=b"",
        amount=Decimal(1),
        confirm="site",
        over_limit=False,
        state="succeeded",
        running_total=sa.type_coerce((n + 1) * 10**6, Money),
    )
    detail = {**trade, "amount_usd": "1.00", "confirm": "site"}
    for step in STEPS:
        kind = f"write.{step}"
        _insert(db, Event, **whose, at=at, kind=kind, actor="app", step_of=write_id, detail=detail)


def _insert(db, model, **values):
    columns = [
        value
        if isinstance(value, sa.ColumnElement)
        else sa.literal(value, model.__table__.c[name].type)
        for name, value in values.items()
    ]
    db.execute(sa.insert(model).from_select([*values], sa.select(*columns)))
