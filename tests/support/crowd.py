"""Many users at once, each with one of the operator's agents and a key to it."""

from sqlalchemy import insert

from authsrv.core.secrets import digest
from authsrv.domain.accounts.models import Identity, User
from authsrv.domain.agents.models import Agent, Ownership, SourceKind
from authsrv.domain.connections.models import Connection, Credential, Token, TokenKind
from authsrv.domain.resources.models import Confirm


def agent_of(number):
    return f"crowd-{number}"


def key_of(number):
    return f"agent-crowd-{number}"


def add_crowd(node, api, resource_id, numbers):
    """Written straight into both databases, as confirmed just now and in this order."""
    now = node.clock()
    rows = [_rows(number, resource_id, now) for number in numbers]
    with node.session.begin() as db:
        for model in rows[0]:
            db.execute(insert(model.__table__), [row[model] for row in rows])
    for row in rows:
        api.put(row[Agent]["id"], row[Identity]["name"])


def _rows(number, resource_id, now):
    user_id, connection_id = f"usr_{number:032x}", f"con_{number:032x}"
    email = f"user{number}@example.com"
    held = {"agent_id": agent_of(number), "user_id": user_id, "identity": f"email:{email}"}
    return {
        User: {"id": user_id, "created_at": now},
        Identity: {"name": held["identity"], "user_id": user_id, "label": email, "created_at": now},
        Agent: {
            "id": held["agent_id"],
            "source": SourceKind.API,
            "name": "Atlas",
            "created_at": now,
        },
        Ownership: {**held, "asked_at": now, "answered_at": now},
        Connection: {
            **held,
            "id": connection_id,
            "credential": Credential.KEY,
            "resource_id": resource_id,
            "label": "Script",
            "scope": "mcp:read",
            "confirm": Confirm.SITE,
            "created_at": now,
        },
        Token: {
            "digest": digest(key_of(number)),
            "kind": TokenKind.KEY,
            "connection_id": connection_id,
            "issued_at": now,
        },
    }
