"""Sending a stored mail or push message, and deciding whether a failure is worth another try."""

from collections.abc import Mapping
from datetime import timedelta

from sqlalchemy import delete

from authsrv.core.database import changed
from authsrv.core.errors import Refusal, Unavailable
from authsrv.core.fetch import FetchError
from authsrv.core.node import Node
from authsrv.domain.outbox import push
from authsrv.domain.outbox.courier import NotDelivered
from authsrv.domain.outbox.models import Message, Subscription
from authsrv.domain.outbox.notify import EVEN_SIGNED_OUT, address_of, recipients

ANNOUNCEMENT_LIFETIME = timedelta(days=1)


def send_mail(node: Node, message: Message) -> None:
    assert node.mailer
    if (address := address_of(node, message)) is None:
        raise NotDelivered("its address was encrypted under another AUTHSRV_SECRET_KEY")
    try:
        node.mailer.deliver(address, **message.payload, message_id=message.id)
    except Unavailable as error:
        raise NotDelivered(error.cause) from None
    except Refusal:
        pass  # the mailer has logged that there is no such mailbox


def send_announcement(node: Node, message: Message) -> None:
    with node.session() as db:
        found = recipients(db, node.clock(), message.payload, Subscription.id == message.recipient)
    if found:
        content = {key: text for key, text in message.payload.items() if key != EVEN_SIGNED_OUT}
        send_push(node, found[0], content, ANNOUNCEMENT_LIFETIME)


def send_push(
    node: Node,
    subscription: Subscription,
    content: Mapping[str, str],
    lifetime: timedelta,
    topic: str | None = None,
) -> None:
    try:
        status = push.post(node, subscription, content, lifetime, topic).status
    except FetchError as error:
        raise NotDelivered(str(error)) from None
    if status in (404, 410):  # RFC 8030 §7.3: the browser has dropped the subscription
        with node.session.begin() as db:
            changed(db, delete(Subscription).where(Subscription.id == subscription.id))
    elif not 200 <= status < 300:
        raise NotDelivered(f"{push.lane_of(subscription)} answered {status}")
