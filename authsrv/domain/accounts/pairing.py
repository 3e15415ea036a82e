"""Proving a wallet that is in another browser, such as a wallet app's own.

The browser that wants to sign in begins a pairing and shows a link to it. The wallet's browser
opens the link, signs, and is shown a code. Typing that code into the first browser proves the
wallet there. Someone who sends their own link to a victim therefore gains nothing from the
signature alone, and the wallet's browser gets no session.
"""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, and_, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.engine import changed
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.domain.accounts import challenges, verification
from authsrv.domain.accounts.challenges import Binding, Purpose
from authsrv.domain.accounts.models import Challenge, Method
from authsrv.domain.accounts.sessions import in_sentence
from authsrv.domain.accounts.users import Proof
from authsrv.domain.accounts.verification import ChallengeRequest

CODE_LIFETIME = timedelta(minutes=5)
_UNSIGNED = ""  # a pairing's address, until a wallet has signed


class PairingOver(RequestError):
    status = 410
    message = (
        "This link has expired or was already used. Start again in the browser where you want to"
        " sign in."
    )


def begin(db: Session, binding: Binding, device: str, now: datetime) -> Challenge:
    """Commit a pairing for the browser that `binding` names and `device` describes."""
    context = {"device": device, "linking": binding.purpose is Purpose.LINK}
    return challenges.commit_challenge(db, Method.PAIRING, binding, now, context=context)


def find_unsigned(db: Session, pairing_id: str, now: datetime) -> Challenge:
    if pairing := db.scalar(select(Challenge).where(_awaits_signature(pairing_id, now))):
        return pairing
    raise PairingOver


def message_request(db: Session, pairing_id: str, browser: str, now: datetime) -> ChallengeRequest:
    """Return what the wallet in `browser` is asked to sign."""
    context = find_unsigned(db, pairing_id, now).context
    action = "Link this wallet to the account in" if context["linking"] else "Sign in to"
    device = in_sentence(context["device"])
    statement = (
        f"{action} another browser: {device}. Sign only if you began this there"
        " yourself. You will get a code to type there. Never share the code with anyone."
    )
    return ChallengeRequest(message_binding(pairing_id, browser), "", statement)


def message_binding(pairing_id: str, browser: str) -> Binding:
    """Bind a signature to this pairing only, so that it cannot be redeemed for a session."""
    return Binding(Purpose.PAIR, f"{pairing_id} {browser}")


def issue_code(node: Node, db: Session, pairing_id: str, proof: Proof) -> str:
    """Record the wallet that signed, and return its code. Only the first signature counts."""
    code, now = verification.new_code(), node.clock()
    signed = {
        "address": challenges.address_of(proof.identity),
        "expected": verification.seal_code(node.secret_key, proof.identity, code),
        "context": {"identity": proof.identity},
        "expires_at": now + CODE_LIFETIME,
    }
    if not changed(db, update(Challenge).where(_awaits_signature(pairing_id, now)).values(signed)):
        raise PairingOver
    return code


def redeem_code(node: Node, db: Session, pairing_id: str, binding: Binding, typed: str) -> Proof:
    """Check a code and mark it used, for the caller to commit. A wrong try is committed here."""
    pairing = challenges.find_challenge(db, pairing_id, Method.PAIRING, binding, node.clock())
    if pairing.address == _UNSIGNED:
        raise RequestError("Sign the message in your wallet first. It then shows you the code.")
    identity = pairing.context["identity"]
    verification.spend_code(node, db, Challenge.id == pairing.id, identity, typed, "your wallet")
    return Proof(identity)


def _awaits_signature(pairing_id: str, now: datetime) -> ColumnElement[bool]:
    return and_(
        Challenge.id == pairing_id,
        Challenge.method == Method.PAIRING,
        Challenge.address == _UNSIGNED,
        Challenge.expires_at > now,
    )
