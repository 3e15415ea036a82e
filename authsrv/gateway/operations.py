"""The operations of /api/v1 that a resource may do, done with no HTTP request."""

from pydantic import BaseModel
from sqlalchemy.orm import Session

from authsrv.core.errors import Refusal
from authsrv.core.node import Node
from authsrv.core.rate_limits import relayed
from authsrv.domain.admin import resource_calls
from authsrv.domain.keys import onboarding_steps as steps
from authsrv.domain.resources.models import Resource
from authsrv.domain.writes import outcomes
from authsrv.domain.writes.cancellations import record_cancellation
from authsrv.domain.writes.running import Holder, running_writes
from authsrv.domain.writes.server_refusals import RefusedWrite, record_refusal
from authsrv.domain.writes.write_request import CancelledCall, Report, WriteRequest
from authsrv.guard.exact_json import Json, encode

_MAX_BYTES = 64 * 1024  # as over HTTP: a write's arguments are stored


def perform(node: Node, resource_id: str, operation: str, body: Json) -> BaseModel | None:
    """Do one operation, named by its path, and commit it."""
    if len(encode(body)) > _MAX_BYTES:
        raise Refusal("The request is too large. The limit is 64 KiB.")
    reply: BaseModel | None = None
    with node.session() as db:
        match operation.split("/"):
            case ["writes"]:
                reply = resource_calls.ask_to_write(node, db, resource_id, WriteRequest(**body))
            case ["writes", "undispatched"]:
                outcomes.report_undispatched(db, resource_id, body["attempt_id"], node.clock())
            case ["writes", "cancelled"]:
                record_cancellation(db, resource_id, CancelledCall(**body), node.clock())
            case ["writes", "running"]:
                reply = running_writes(db, resource_id, Holder(**body), node.clock())
            case ["writes", "refused"]:
                record_refusal(db, resource_id, RefusedWrite(**body), node.clock())
            case ["writes", write_id, "outcome"]:
                ended = (report := Report(**body)).outcome, report.detail
                outcomes.report_outcome(db, resource_id, write_id, *ended, node.clock())
            case ["connections", "revoke"]:
                resource_calls.revoke_token(db, resource_id, body["token"], node.clock())
            case _:
                reply = _onboard(node, db, db.get_one(Resource, resource_id), operation, body)
        db.commit()
    return reply


def _onboard(node: Node, db: Session, resource: Resource, operation: str, body: Json) -> BaseModel:
    payer = relayed(body.get("caller_address", ""), resource.id)
    match operation:
        case "onboarding/email/start":
            return steps.start_by_email(node, db, resource, steps.EmailStart(**body), payer)
        case "onboarding/email/complete":
            return steps.complete_by_email(node, db, steps.EmailAnswer(**body))
        case "onboarding/wallet/start":
            return steps.start_by_wallet(node, db, resource, steps.WalletStart(**body), payer)
        case "onboarding/wallet/complete":
            return steps.complete_by_wallet(node, db, steps.WalletAnswer(**body))
    raise NotImplementedError(operation)
