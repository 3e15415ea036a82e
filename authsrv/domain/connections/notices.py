"""The notices that several features send: about a connection, a sign-in method or a sale."""

from collections.abc import Iterable

from sqlalchemy.orm import Session

from authsrv.core.events import operator_is_acting
from authsrv.core.node import Node
from authsrv.domain.accounts.users import Proof
from authsrv.domain.connections.limit_fields import Limits, limit_changes
from authsrv.domain.connections.limits import stored_limits
from authsrv.domain.connections.models import Connection, EndReason
from authsrv.domain.connections.revoke import EndedConnection
from authsrv.domain.outbox.notify import Reach, notify


def about(
    node: Node,
    db: Session,
    connection: Connection,
    template: str,
    before: Limits | None = None,
    **facts: object,
) -> None:
    """Describe a connection to its owner, with the limits that differ from `before`."""
    changes = []
    if before:
        changes = limit_changes(before, stored_limits(db, connection), connection.resource)
    facts |= {"connection": connection, "changes": changes}
    # A change that the operator made is pushed too, because the owner is not expecting it.
    reach = Reach.PUSH if operator_is_acting() else Reach.MAIL
    notify(node, db, connection.user_id, template, reach, f"/connections/{connection.id}", **facts)


def linked(node: Node, db: Session, user_id: str, proof: Proof) -> None:
    kind = proof.identity.partition(":")[0]
    notify(node, db, user_id, "linked", Reach.URGENT, kind=kind, label=proof.shown_as)


def ownership_ended(node: Node, db: Session, ended: Iterable[EndedConnection]) -> None:
    for one in {(one.user_id, one.agent_id): one for one in ended}.values():
        is_gone = one.end_reason is EndReason.AGENT_GONE
        notify(node, db, one.user_id, "ownership_ended", agent=one.agent_name, is_gone=is_gone)
