"""The operator's webhooks: managing them, and posting events to each as Standard Webhooks.

The event's own row is what makes a webhook durable. Each webhook has a cursor into the events,
which moves in the transaction that queues them, so recording an event costs nothing more. A
message holds only the event's id, so erasing an account leaves no copy in the outbox.
"""

import base64
import hmac
import json
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session
from standardwebhooks import Webhook as Signer

from authsrv.core.cluster import key_disagreements
from authsrv.core.db import batches
from authsrv.core.db.engine import changed
from authsrv.core.errors import NotFound, RequestError
from authsrv.core.events import Actor, Event, EventKind, record
from authsrv.core.node import Node
from authsrv.core.outbound.fetch import FetchError
from authsrv.core.outbound.resilience import Throttle
from authsrv.core.secrets import digest, matches, new_id
from authsrv.core.text import compact, counted
from authsrv.domain.activity.event_feed import NAMED_EVENTS, last_settled_id
from authsrv.domain.outbox import queue
from authsrv.domain.outbox.models import Message, MessageKind, Webhook
from authsrv.guard.protocol.urls import origin, split_secure_url

MAX_WEBHOOKS = 20
OVERLAP = timedelta(days=1)  # how long a rotated secret goes on signing
TIMEOUT_SECONDS = 15  # the least that Standard Webhooks recommends, and within the outbox's lease
GONE = "The endpoint answered 410 Gone, so nothing more is sent to it."

_FAILED = Message.failures > 0


def add_webhook(node: Node, db: Session, url: str, kinds: Iterable[str]) -> tuple[Webhook, str]:
    """Add a webhook for events from now on, of all kinds if none is given. Return its secret."""
    url, existing = _parse_url(url), db.scalars(select(Webhook.url)).all()
    if url in existing:
        raise RequestError("That URL has a webhook already. To get a new secret, rotate it.")
    if len(existing) >= MAX_WEBHOOKS:
        raise RequestError(f"There can be {MAX_WEBHOOKS} webhooks. Remove one first.")
    webhook = Webhook(id=new_id("whk"), url=url, kinds=_parse_kinds(kinds), created_at=node.clock())
    secret = _new_secret(node, db, webhook)
    _record(node, db, EventKind.WEBHOOK_ADDED, webhook)
    webhook.last_event_id = db.scalar(select(func.max(Event.id))) or 0
    db.add(webhook)
    return webhook, secret


def find_webhook(db: Session, id_or_url: str) -> Webhook:
    name = id_or_url.strip()
    named = Webhook.url == _parse_url(name) if "://" in name else Webhook.id == name
    if (webhook := db.scalar(select(Webhook).where(named))) is None:
        raise NotFound("No webhook has that id or URL. See `authsrv webhook list`.")
    return webhook


def rotate_webhook(node: Node, db: Session, webhook: Webhook) -> str:
    """Return a new secret. The old one signs too for a while, so that no delivery fails.

    That is safe after a leak as well: the endpoint decides which secret it trusts.
    """
    now = node.clock()
    webhook.old_salts = _salts_in_overlap(webhook, now) | {
        webhook.salt: (now + OVERLAP).timestamp()
    }
    secret = _new_secret(node, db, webhook)
    _record(node, db, EventKind.WEBHOOK_ROTATED, webhook)
    return secret


def remove_webhook(node: Node, db: Session, webhook: Webhook) -> int:
    """Remove it and commit. Then drop its undelivered messages, and return how many."""
    db.delete(webhook)
    _record(node, db, EventKind.WEBHOOK_REMOVED, webhook)
    db.commit()
    return sum(batches.delete_in_batches(db, Message, _messages_of(webhook)))


def list_webhooks(db: Session) -> list[dict[str, object]]:
    counts = select(func.count(), func.count().filter(_FAILED))
    return [
        {
            "id": one.id,
            "url": one.url,
            "events": one.kinds,
            "undelivered": left,
            "failures": failed,
            "disabled_at": one.disabled_at,
        }
        for one in db.scalars(select(Webhook).order_by(Webhook.created_at)).all()
        for left, failed in db.execute(counts.where(_messages_of(one)))
    ]


def webhook_faults(db: Session, secret_key: str) -> Iterator[tuple[str, str | None]]:
    """Yield each webhook's id, and why its events are not arriving, if they are not."""
    for webhook in db.scalars(select(Webhook).order_by(Webhook.created_at)).all():
        errors = select(func.count(), func.max(Message.error)).where(_messages_of(webhook), _FAILED)
        count, error = db.execute(errors).one()
        failing = f"{counted(count, 'message')} failed. {error}" if count else None
        yield (
            webhook.id,
            GONE if webhook.disabled_at else _key_fault(secret_key, webhook) or failing,
        )


def list_failures(db: Session, webhook: Webhook | None, limit: int) -> list[dict[str, object]]:
    """Return the newest messages that have failed and have not been delivered since."""
    query = select(Message, Webhook.url).join(Webhook, Webhook.id == Message.lane)
    query = query.where(_messages_of(webhook), _FAILED).order_by(Message.created_at.desc())
    return [
        {
            "id": message.id,
            "url": url,
            **message.payload,
            "tries": message.failures,
            "next_try": message.due_at,
            "error": message.error,
        }
        for message, url in db.execute(query.limit(limit))
    ]


def resend(node: Node, db: Session, name: str | None) -> int:
    """Start the retries anew for one failed message, a webhook's or all. Commit, and count them.

    Their webhooks are enabled again, and so get the events that they missed.
    """
    if name and name.strip().startswith("msg_"):
        which: ColumnElement[bool] = _messages_of(None) & (Message.id == name.strip())
        if (webhook_id := db.scalar(select(Message.lane).where(which))) is None:
            raise NotFound("No undelivered message has that id. See `authsrv webhook failures`.")
    else:
        webhook = None if name is None else find_webhook(db, name)
        which, webhook_id = _messages_of(webhook), webhook.id if webhook else None
    with batches.batch(db):
        enable = update(Webhook).values(disabled_at=None)
        changed(db, enable.filter_by(id=webhook_id) if webhook_id else enable)
    count = 0
    for ids in batches.chunks(db.scalars(select(Message.id).where(which, _FAILED)).all()):
        anew = update(Message).values(due_at=node.clock(), failures=0, error=None)
        with batches.batch(db):
            count += changed(db, anew.where(Message.id.in_(ids)))
    return count


def queue_events(node: Node) -> bool:
    """Queue a batch of new events for each webhook. Return whether there may be more."""
    newest = select(func.max(Event.id)).scalar_subquery()
    with node.session() as db:
        enabled = select(Webhook).where(Webhook.disabled_at.is_(None))
        behind = db.scalars(enabled.where(Webhook.last_event_id < newest)).all()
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


def send_webhook(node: Node, message: Message) -> datetime | None:
    with node.session() as db:
        webhook = db.get(Webhook, message.recipient)
        event = db.execute(NAMED_EVENTS.where(Event.id == message.payload["event_id"])).first()
    if not (webhook and event):  # the webhook was removed, or the event was pruned
        return None
    if webhook.disabled_at:
        raise queue.Undeliverable(GONE)
    if fault := _key_fault(node.secret_key, webhook):
        raise queue.NotDelivered(fault)
    endpoint = node.shared(_throttles).setdefault(webhook.id, Throttle(node.clock))
    if seconds := endpoint.seconds_left():
        return node.clock() + timedelta(seconds=seconds)

    at = event.at.isoformat(timespec="seconds")
    body = json.dumps({"type": event.kind, "timestamp": at, "data": {**event._asdict(), "at": at}})
    headers = _signed_headers(node, webhook, message.id, body)
    try:
        reply = endpoint.post_json(
            webhook.url, body.encode(), headers=headers, seconds=TIMEOUT_SECONDS
        )
    except FetchError as error:
        raise queue.NotDelivered(str(error)) from None
    if reply.status == 410:
        with node.session.begin() as db:
            changed(db, update(Webhook).filter_by(id=webhook.id).values(disabled_at=node.clock()))
        raise queue.Undeliverable(GONE)
    if not 200 <= reply.status < 300:
        raise queue.NotDelivered(f"The endpoint answered {reply.status}.", endpoint.seconds_left())
    return None


def _signed_headers(node: Node, webhook: Webhook, message_id: str, body: str) -> dict[str, str]:
    now = node.clock()
    salts = [webhook.salt, *_salts_in_overlap(webhook, now)]
    signers = [Signer(_signing_secret(node.secret_key, salt)) for salt in salts]
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(one.sign(message_id, now, body) for one in signers),
    }


def _throttles(_node: Node) -> dict[str, Throttle]:
    """One for each webhook, so that a 429 or `Retry-After` holds back all of its messages."""
    return {}


def _signing_secret(secret_key: str, salt: str) -> str:
    mac = hmac.digest(secret_key.encode(), f"webhook:{salt}".encode(), "sha256")
    return f"whsec_{base64.b64encode(mac).decode()}"


def _key_fault(secret_key: str, webhook: Webhook) -> str | None:
    """Say so if this key does not give the secret that the endpoint was told."""
    if matches(_signing_secret(secret_key, webhook.salt), webhook.secret_digest):
        return None
    return f"AUTHSRV_SECRET_KEY has changed. Run `authsrv webhook rotate {webhook.id}`."


def _salts_in_overlap(webhook: Webhook, now: datetime) -> dict[str, float]:
    return {salt: end for salt, end in (webhook.old_salts or {}).items() if now.timestamp() < end}


def _new_secret(node: Node, db: Session, webhook: Webhook) -> str:
    # Servers with another key could not derive the secret that we would print.
    if faults := key_disagreements(db, node.settings, node.clock()):
        raise RequestError(f"{faults[0]}. Run this with the server's settings.")
    webhook.salt = new_id("salt")
    secret = _signing_secret(node.secret_key, webhook.salt)
    webhook.secret_digest = digest(secret)
    return secret


def _messages_of(webhook: Webhook | None) -> ColumnElement[bool]:
    return Message.lane == webhook.id if webhook else Message.kind == MessageKind.WEBHOOK


def _record(node: Node, db: Session, kind: EventKind, webhook: Webhook) -> None:
    host = urlsplit(webhook.url).hostname  # the rest of the URL may hold a key
    record(db, kind, Actor.OPERATOR, node.clock(), webhook_id=webhook.id, host=host)


def _parse_url(typed: str) -> str:
    try:
        parts = split_secure_url(typed.strip())
    except ValueError as error:
        raise RequestError(f"The URL {error}.") from None
    return origin(parts) + (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


def _parse_kinds(typed: Iterable[str]) -> list[str]:
    patterns = [compact(word).lower() for text in typed for word in text.split(",")]
    for pattern in patterns:
        if not any(fnmatchcase(kind, pattern) for kind in EventKind):
            raise RequestError(
                f'No kind of event matches "{pattern}". Give a kind, such as connection.ended, or'
                ' a pattern, such as "write.*".'
            )
    return sorted(set(patterns)) or ["*"]
