"""What MCP servers and agents call: `resource_calls`, what only HTTP needs, and an agent's keys.

A view never waits for `Prefer: wait=N`, because it would hold a thread. It replies, and says what
that reply could wait for. The ASGI front then holds the reply back, and runs the view again if the
owner answers in time. A plain WSGI server, which could not tell whether the caller is still there,
sends the reply at once, as RFC 7240 allows.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from typing import Literal

from flask import request
from pydantic import Field
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.domain import resource_calls
from authsrv.domain.agents.agents import is_registry_id
from authsrv.domain.keys import bootstrap
from authsrv.domain.operator.records import Ended
from authsrv.domain.ownership.recheck import report_sale
from authsrv.domain.ownership.sources import calling_source, registry_listing
from authsrv.domain.resources.models import Resource
from authsrv.domain.writes import outcomes
from authsrv.domain.writes.models import WriteState
from authsrv.domain.writes.outcomes import RefusedWrite, get_write
from authsrv.domain.writes.states import state_of
from authsrv.domain.writes.waiting import owner_was_not_told
from authsrv.domain.writes.write_request import Name, WriteRequest
from authsrv.guard.http.waiting import preferred_wait
from authsrv.guard.protocol.decisions import ConfirmationRequired, Decision, Refused
from authsrv.guard.protocol.exact_json import Number
from authsrv.web import access_log
from authsrv.web.api.endpoint import Auth, endpoint

WAIT = "authsrv.wait"  # the key of the request's `Wait` in the WSGI environment


@dataclass
class Wait:
    write_id: str = ""
    seconds: int = 0
    confirmation_token: str | None = None  # of the request, for the view's second run


class Declaration(Body):
    tools: list[Name] = Field(max_length=2000)
    """The tools and actions that write. Owners choose among them."""


class Status(Body):
    state: WriteState
    wait: Literal[False] | None = None
    """False if the owner could not be notified. Stop waiting, and ask again to get the link."""


@endpoint("PUT", "/writes/declaration", Auth.RESOURCE)
def declare_writes(db: Session, resource_id: str, body: Declaration) -> None:
    """Declare that this server asks before every write. Only then do pages offer limits."""
    db.get_one(Resource, resource_id).declare_writes(sorted(set(body.tools)))


@endpoint("POST", "/writes", Auth.RESOURCE, headers=("Prefer",))
def ask_to_write(node: Node, db: Session, resource_id: str, body: WriteRequest) -> Decision:
    """Decide one write. Run it only if `status` is `run`. `Prefer: wait=N` waits for the owner."""
    # Read again, because pydantic rounds, and an approval must cover every digit.
    body.arguments = json.loads(request.get_data(), parse_float=Number)["arguments"]
    body.confirmation_token = _wait().confirmation_token or body.confirmation_token
    if _seconds_to_wait():
        body.can_wait = body.can_wait or "always"
    decision = resource_calls.ask_to_write(node, db, resource_id, body)
    if isinstance(decision, ConfirmationRequired) and decision.wait:
        _offer_to_wait(decision.write_id, decision.confirmation_token)
    elif isinstance(decision, Refused):
        access_log.line().refusal = RequestError("The write was refused.", code=decision.code)
    return decision


@endpoint("GET", "/writes/<write_id>", Auth.RESOURCE, headers=("Prefer",))
def read_write(db: Session, resource_id: str, write_id: str, now: datetime) -> Status:
    """Give a write's state, and run nothing. `Prefer: wait=N` waits while it is `pending`."""
    write = get_write(db, resource_id, write_id)
    state = state_of(write, now)
    if state is WriteState.PENDING and owner_was_not_told(write, now):
        return Status(state=state, wait=False)
    if state is WriteState.PENDING:
        _offer_to_wait(write_id)
    return Status(state=state)


@endpoint("POST", "/writes/refused", Auth.RESOURCE)
@wraps(outcomes.report_refused)
def report_refused(db: Session, resource_id: str, body: RefusedWrite, now: datetime) -> None:
    outcomes.report_refused(db, resource_id, body, now)
    access_log.line().refusal = RequestError("The server refused a write.", code=body.code)


@endpoint("POST", "/agents/<anything:agent_id>/recheck", Auth.RESOURCE)
def recheck_agent(node: Node, db: Session, resource_id: str, agent_id: str) -> Ended:
    """Ask the agent's source who owns it now, so that a sale takes effect at once."""
    url = db.get_one(Resource, resource_id).url
    if is_registry_id(agent_id):
        with suppress(RequestError):  # it may be from a registry that is no longer set up
            agent_id = registry_listing(node, agent_id).id
    with calling_source(node, db):
        return Ended(ended=len(report_sale(node, agent_id, url)))


endpoint("POST", "/keys", Auth.BOOTSTRAP, 201)(bootstrap.create_key)
endpoint("GET", "/keys", Auth.BOOTSTRAP)(bootstrap.list_keys)
endpoint("DELETE", "/keys/<key_id>", Auth.BOOTSTRAP)(bootstrap.revoke_key)

for path, operation in resource_calls.OPERATIONS.items():
    if path not in ("/writes", "/writes/refused"):  # those are wrapped above
        auth = Auth.ANYONE if path.startswith("/onboarding/") else Auth.RESOURCE
        endpoint("POST", path, auth)(operation)


def _wait() -> Wait:
    wait: Wait = request.environ.setdefault(WAIT, Wait())
    return wait


def _seconds_to_wait() -> int:
    return preferred_wait(request.headers.get("Prefer", "")) or 0


def _offer_to_wait(write_id: str, confirmation_token: str | None = None) -> None:
    wait = _wait()
    wait.write_id, wait.confirmation_token = write_id, confirmation_token
    wait.seconds = _seconds_to_wait()
