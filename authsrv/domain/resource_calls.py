"""What an MCP server asks of authsrv about its callers: one table, for both ways of asking.

The JSON API routes each operation as a POST under /api/v1, and the gateway calls it directly.
Whichever does so commits. A function's name, types and docstring go into the OpenAPI document.
"""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from sqlalchemy.orm import Session

from authsrv.core.node import Node
from authsrv.domain.connections.exchange import revoke_token
from authsrv.domain.connections.validation import BEARERS, Unconfirmed, find_token
from authsrv.domain.keys import onboarding
from authsrv.domain.ownership.recheck import rechecked
from authsrv.domain.writes import outcomes
from authsrv.domain.writes.attempts import report_cancelled
from authsrv.domain.writes.decide import CONFIRMED_WITHIN, RECHECK_AFTER, decide
from authsrv.domain.writes.queries import list_running
from authsrv.domain.writes.write_request import Holder, WriteRequest
from authsrv.guard.protocol.decisions import Decision


def ask_to_write(node: Node, db: Session, resource_id: str, body: WriteRequest) -> Decision:
    """Decide one write. Commit before passing on a `run`."""
    try:
        return decide(node, db, resource_id, body, RECHECK_AFTER)
    except Unconfirmed:  # nothing is written yet, and the recheck commits, which frees the locks
        rechecked(node, db, find_token(db, body.token), RECHECK_AFTER, resource_id)
    return decide(node, db, resource_id, body, CONFIRMED_WITHIN)


def revoke_connection(db: Session, resource_id: str, body: Holder, now: datetime) -> None:
    """End the connection of a token that was presented to this resource."""
    context = find_token(db, body.token)
    if context and context.kind in BEARERS and context.resource_id == resource_id:
        revoke_token(db, context, now)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "/writes": ask_to_write,
    "/writes/running": list_running,
    "/writes/cancelled": report_cancelled,
    "/writes/<write_id>/outcome": outcomes.report_outcome,
    "/writes/undispatched": outcomes.report_undispatched,
    "/writes/refused": outcomes.report_refused,
    "/connections/revoke": revoke_connection,
    "/onboarding/email/start": onboarding.start_email_onboarding,
    "/onboarding/email/complete": onboarding.complete_email_onboarding,
    "/onboarding/wallet/start": onboarding.start_wallet_onboarding,
    "/onboarding/wallet/complete": onboarding.complete_wallet_onboarding,
}


def call_with(function: Callable[..., Any], available: Mapping[str, object]) -> Any:
    """Call an operation with those of the available values that its parameters name."""
    names = function.__annotations__.keys() - {"return"}
    return function(**{name: available[name] for name in names})
