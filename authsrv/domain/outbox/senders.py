"""Sending a stored mail or push message, and deciding whether a failure is worth another try."""

from datetime import timedelta

from authsrv.core.errors import Refusal, Unavailable
from authsrv.core.node import Node
from authsrv.domain.outbox.models import Message, Subscription
from authsrv.domain.outbox.notify import EVEN_SIGNED_OUT, MAIL_LANE, recipients
from authsrv.domain.outbox.push import send_push
from authsrv.domain.outbox.queue import NotDelivered
from authsrv.guard.sealing import Sealer

ANNOUNCEMENT_LIFETIME = timedelta(days=1)


def send_mail(node: Node, message: Message) -> None:
    assert node.mailer
    address = message.recipient
    if "@" not in address:  # `last_mail` encrypted it
        address = Sealer(node.secret_key).unseal(MAIL_LANE, address)
    if address is None:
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
