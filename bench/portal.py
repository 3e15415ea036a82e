"""/connections for a user with many connections, through Flask in this process."""

import time
from contextlib import closing
from statistics import median

from sqlalchemy import event

from authsrv.app import create_app
from authsrv.core.node import Node
from authsrv.domain.accounts.models import Identity
from authsrv.domain.accounts.sessions import start_session
from authsrv.domain.accounts.users import Proof
from bench.data import add_connections

MANY = 1000


def measure(settings, first):
    """Milliseconds and queries for a user with `MANY` connections; queries for one with five."""
    with closing(Node(settings)) as node:
        add_connections(node, range(first, first + MANY), per_user=MANY)
        app = create_app(node)
        return *_view(app, node, first), _view(app, node, 0)[1]


def _view(app, node, number):
    with node.session.begin() as db:
        identity = db.get(Identity, f"email:user{number}@example.com")
        secret = start_session(db, identity.user_id, Proof(identity.name), "", node.clock())
    browser = app.test_client()
    with browser.session_transaction() as cookie:
        cookie["_user_id"] = secret
    queries, seconds = [], []
    event.listen(node.engine, "before_cursor_execute", lambda *_: queries.append(1))
    for _ in range(21):
        queries.clear()
        started = time.perf_counter()
        page = browser.get("/connections")
        seconds.append(time.perf_counter() - started)
        assert page.status_code == 200
        assert "app.example.com" in page.text
    return median(seconds) * 1e3, len(queries)
