"""Queueing events for the operator's webhooks, and sending each as a Standard Webhook.

The event's own row is what makes a webhook durable. Each webhook has a cursor into the events,
which moves in the transaction that queues them, so recording an event costs nothing more. A
message holds only the event's id, so erasing an account leaves no copy in the outbox.
"""

import base64
import hmac
import json
from fnmatch import fnmatchcase

from sqlalchemy import bindparam, func, select, update
from sqlalchemy.orm import Session
from standardwebhooks import Webhook as Signer

from authsrv.core import batches
from authsrv.core.database import changed
from authsrv.core.events import Event
from authsrv.core.fetch import FetchError, post_json
from authsrv.core.node import Node
from authsrv.core.secrets import matches
from authsrv.domain.activity.event_feed import NAMED_EVENTS, last_settled_id
from authsrv.domain.outbox import queue
from authsrv.domain.outbox.models import Message, MessageKind, Webhook
from authsrv.domain.outbox.queue import NotDelivered

TIMEOUT_SECONDS = 10

_WEBHOOK = select(Webhook.__table__).where(Webhook.id == bindparam("id"))
_EVENT = NAMED_EVENTS.where(Event.id == bindparam("id"))


def signing_secret(node: Node, salt: str) -> str:
    mac = hmac.digest(node.secret_key.encode(), f"webhook:{salt}".encode(), "sha256")
    return f"whsec_{base64.b64encode(mac).decode()}"


def queue_events(node: Node) -> bool:
    """Queue a batch of new events for each webhook. Return whether there may be more."""
    newest = select(func.max(Event.id)).scalar_subquery()
    with node.session() as db:
        behind = db.scalars(select(Webhook).where(Webhook.last_event_id < newest)).all()
        return max((_queue_batch(node, db, one) for one in behind), default=0) >= batches.SIZE


def _queue_batch(node: Node, db: Session, webhook: Webhook) -> int:
    """Commit the next batch, and return how far the cursor moved."""
    after = webhook.last_event_id
    if (last := last_settled_id(db, after, batches.SIZE)) == after:
        return 0
    in_batch = select(Event.id, Event.kind).where(Event.id > after, Event.id <= last)
    new = db.execute(in_batch.order_by(Event.id)).all()
    with batches.batch(db):
        unmoved = update(Webhook).filter_by(id=webhook.id, last_event_id=after)
        if changed(db, unmoved.values(last_event_id=last)):  # or else another node was first
            for event_id, kind in new:
                if any(fnmatchcase(kind, pattern) for pattern in webhook.kinds):
                    payload = {"event_id": event_id, "type": kind}
                    queue.enqueue(node, db, MessageKind.WEBHOOK, webhook.id, webhook.id, payload)
    return last - after


def send_webhook(node: Node, message: Message) -> None:
    with node.session() as db:
        webhook = db.execute(_WEBHOOK, {"id": message.recipient}).first()
        event = db.execute(_EVENT, {"id": message.payload["event_id"]}).first()
    if not (webhook and event):  # the webhook was removed, or the event was pruned
        return
    secret = signing_secret(node, webhook.salt)
    if not matches(secret, webhook.secret_digest):
        raise NotDelivered(
            f"AUTHSRV_SECRET_KEY has changed. Run `authsrv webhook rotate {webhook.id}`."
        )
    at, now = event.at.isoformat(timespec="seconds"), node.clock()
    body = json.dumps({"type": event.kind, "timestamp": at, "data": {**event._asdict(), "at": at}})
    headers = {
        "webhook-id": message.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Signer(secret).sign(message.id, now, body),
    }
    try:
        status = post_json(
            webhook.url, body.encode(), headers=headers, seconds=TIMEOUT_SECONDS
        ).status
    except FetchError as error:
        raise NotDelivered(str(error)) from None
    if not 200 <= status < 300:
        raise NotDelivered(f"The endpoint answered {status}.")
