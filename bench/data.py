"""Numbered app connections, each with one access token. Five share an agent.

One token in five has not been used yet, so its first introspection leads to a write.
"""

import hashlib
from contextlib import closing
from datetime import timedelta

import sqlalchemy as sa

from authsrv.core.database import UtcDateTime, statement_timeout
from authsrv.core.node import Node
from authsrv.core.secrets import digest
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.connections.exchange import ACCESS_LIFETIME, REFRESH_LIFETIME
from authsrv.domain.resources.resources import add_resource

RESOURCE = "https://mcp.example.com/mcp"
APP = "app_bench"
# The first connections have one as well. Their generations differ, so that one refresh in ten
# costs the rate limit's write from the start.
REFRESH_TOKENS = 5000

_ROWS = (
    "users (id, created_at) SELECT {user}, :now FROM numbers WHERE n % :per_user = 0",
    """identities (name, user_id, label, created_at)
    SELECT {identity}, {user}, 'Ada', :now FROM numbers WHERE n % :per_user = 0""",
    """agents (id, source, name, created_at)
    SELECT {agent}, 'database', 'Atlas', :now FROM numbers WHERE n % 5 = 0""",
    """ownerships (agent_id, user_id, standing, block)
    SELECT {agent}, {user}, 'owner', 0 FROM numbers WHERE n % 5 = 0""",
    """connections (id, credential, user_id, identity, agent_id, resource_id, client_id, label,
        site, scope, confirm, created_at, last_used_at, used_generation)
    SELECT {connection}, 'app', {user}, {identity}, {agent}, (SELECT id FROM resources), :app,
        'App', 'app.example.com', 'mcp:read', 'site', :now,
        CASE WHEN n % 5 > 0 THEN :now END, CASE WHEN n % 5 > 0 THEN 1 ELSE 0 END FROM numbers""",
    """tokens (digest, kind, connection_id, generation, issued_at, expires_at)
    SELECT digest('at', n), 'access', {connection}, 1, :now, :access_ends FROM numbers""",
    """tokens (digest, kind, connection_id, generation, issued_at, expires_at)
    SELECT digest('rt', n), 'refresh', {connection}, 1 + n % 10, :now, :refresh_ends FROM numbers
    WHERE n < :refresh_tokens""",
)
# Hashed, so that neighbours in an index are strangers, as with real ids.
_IDS = {
    "user": "'usr_' || md5(CAST(n - n % :per_user AS text))",
    "identity": "'email:user' || (n - n % :per_user) || '@example.com'",
    "agent": "'agt_' || md5(CAST(n / 5 AS text))",
    "connection": "'con_' || md5(CAST(n AS text))",
}
_NUMBERS = """WITH RECURSIVE numbers (n) AS (
    SELECT CAST(:first AS integer) UNION ALL SELECT n + 1 FROM numbers WHERE n < :last)"""
_DIGEST = """CREATE OR REPLACE FUNCTION digest(prefix text, n integer) RETURNS bytea
    RETURN sha256(CAST(prefix || '-' || lpad(CAST(n AS text), 43, '0') AS bytea))"""


def token_of(prefix, number):
    """As load.lua and peer.mjs spell it."""
    return f"{prefix}-{number:043}"


def fill(settings, size):
    """Return the id and secret that the resource introspects with."""
    with closing(Node(settings)) as node:
        with node.session.begin() as db:
            now = node.clock()
            resource, secret = add_resource(db, RESOURCE, now)
            app = {"name": "App", "redirect_uris": [], "created_at": now, "approved_at": now}
            db.add(Client(id=APP, kind=ClientKind.REGISTERED, public=True, **app))
        add_connections(node, range(size), per_user=5)
        with node.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
            if db.dialect.name == "postgresql":  # as autovacuum would have, on tables that grew
                db.exec_driver_sql("VACUUM ANALYZE")
                db.exec_driver_sql("CHECKPOINT")
    return resource.id, secret


def add_connections(node, numbers, per_user):
    """A user's identity is email:userN@example.com, where N numbers their first connection."""
    now = node.clock()
    times = {
        "now": timedelta(),
        "access_ends": ACCESS_LIFETIME,
        "refresh_ends": REFRESH_LIFETIME,
    }
    values = {"first": numbers[0], "last": numbers[-1], "per_user": per_user}
    values |= {"app": APP, "refresh_tokens": REFRESH_TOKENS}
    with statement_timeout(None), node.engine.begin() as db:
        _prepare(db)
        for rows in _ROWS:
            insert = sa.text(f"{_NUMBERS} INSERT INTO {rows.format(**_IDS)}").bindparams(
                *(
                    sa.bindparam(name, now + span, UtcDateTime)
                    for name, span in times.items()
                    if f":{name}" in rows
                )
            )
            db.execute(insert, values)


def _prepare(db):
    """Give both databases the same functions, and let them load quickly."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql(_DIGEST)
        db.exec_driver_sql("SET LOCAL session_replication_role = replica")  # skips foreign keys
    else:
        sqlite = db.connection.driver_connection
        sqlite.create_function("md5", 1, lambda text: hashlib.md5(text.encode()).hexdigest())
        sqlite.create_function("digest", 2, lambda *parts: digest(token_of(*parts)))
        sqlite.execute("PRAGMA cache_size = -1000000")
