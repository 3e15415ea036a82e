"""Telling an owner about changes to their passkeys, so that they can object in time."""

from sqlalchemy.orm import Session

from authsrv.core.node import Node
from authsrv.domain.accounts.models import Passkey, Recovery
from authsrv.domain.outbox.notify import announce


def added(node: Node, db: Session, passkey: Passkey, device: str, *, is_first: bool) -> None:
    text = f'The passkey "{passkey.name}" was added to your account from {device}.'
    if is_first:
        text += " If this was not you, remove it: for 24 hours, any sign-in method can."
    _tell(node, db, passkey.user_id, "A passkey was added", text)


def removed(node: Node, db: Session, passkey: Passkey) -> None:
    text = f'The passkey "{passkey.name}" was removed from your account.'
    _tell(node, db, passkey.user_id, "A passkey was removed", text)


def recovery_started(node: Node, db: Session, recovery: Recovery) -> None:
    text = (
        f"{recovery.device} asked to remove your passkeys without using one. That happens at"
        f" {recovery.due_at:%Y-%m-%d %H:%M} UTC, unless you cancel it with a passkey."
    )
    _tell(node, db, recovery.user_id, "Your passkeys will be removed", text)


def recovery_cancelled(node: Node, db: Session, user_id: str) -> None:
    text = "The recovery was cancelled with a passkey, so your passkeys stay."
    _tell(node, db, user_id, "A recovery was cancelled", text)


def reset(node: Node, db: Session, user_id: str, *, by_operator: bool) -> None:
    cause = "Our support has removed" if by_operator else "A recovery has removed"
    text = f"{cause} your passkeys and paused trading. Add a passkey, then turn trading on again."
    _tell(node, db, user_id, "Your passkeys were removed", text)


def _tell(node: Node, db: Session, user_id: str, subject: str, text: str) -> None:
    announce(node, db, user_id, subject, f"{text}\n\nSee your passkeys:\n{node.url('/account')}\n")
