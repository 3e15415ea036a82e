"""Sending a challenge and checking its answer, by email code or by wallet."""

import hmac
from dataclasses import dataclass, field
from datetime import datetime
from ipaddress import ip_network
from typing import Any

from sqlalchemy.orm import Session

from authsrv.core.errors import Forbidden, Refusal, Unavailable
from authsrv.core.node import Node
from authsrv.core.rate_limits import Payer, RateLimit, subject_of
from authsrv.domain.accounts import challenges, email_codes, wallet_signatures
from authsrv.domain.accounts.challenges import LIFETIME, Binding, Challenge, Method, Purpose
from authsrv.domain.accounts.identities import parse_email
from authsrv.domain.accounts.sessions import knows_browser
from authsrv.domain.accounts.users import Proof


@dataclass(frozen=True)
class ChallengeRequest:
    """The purpose of a new challenge, and the text that explains it to the user."""

    binding: Binding
    subject: str
    statement: str  # a wallet message takes one line of ASCII, with no double quotes
    context: dict[str, Any] = field(default_factory=dict)


def send_code(
    node: Node,
    db: Session,
    request: ChallengeRequest,
    typed: str,
    rate_limit: RateLimit,
    payer: Payer,
    browser: str | None = None,
) -> Challenge:
    """Commit a challenge and mail its code. `rate_limit` caps all the codes for one `payer`."""
    if not node.offers_email:
        raise Forbidden("Email is not set up here. Use another method.")
    address, code, now = parse_email(typed), email_codes.new_code(), node.clock()
    context = request.context
    charges: list[tuple[RateLimit, Payer]]
    if browser and knows_browser(db, browser, address):
        # A known browser has its own limits, so a stranger on its network cannot use them up.
        charges = [(one, f"{address} {browser}") for one in email_codes.RATE_LIMITS]
    else:
        # Onboarding has counters of its own, since a relay may hide who is asking.
        whose = f"onboard {address}" if request.binding.purpose is Purpose.ONBOARD else address
        share = f"{whose} {_site_of(subject_of(payer))}"
        context = {**context, "share": share}
        charges = [(rate_limit, payer)]
        charges += [(one, share) for one in email_codes.SHARES]
        charges += [(one, whose) for one in email_codes.RATE_LIMITS]
    for one, charged in charges:
        one.spend(db, charged, now)
    sealed = email_codes.seal(node.secret_key, address, code)
    challenge = Challenge(method=Method.EMAIL, address=address, expected=sealed, context=context)
    _commit_challenge(db, challenge, request.binding, now)

    subject = f"{node.settings.service_name}: {request.subject}"
    if node.mailer is None:
        print(f"\n{subject}, for {address}: {code}\n", flush=True)
        return challenge
    body = (
        f"Your code is {code}\n\n{request.statement}\n\n"
        f"The code works once, for 10 minutes, at {node.settings.issuer}\n"
        "If you did not ask for it, ignore this email and give the code to nobody.\n"
    )
    try:
        node.mailer.send(address, subject, body)
    except Refusal as refusal:
        db.delete(challenge)
        for one, charged in charges:
            # A refused recipient still costs its caller, who could otherwise try them without end.
            if one is not rate_limit or isinstance(refusal, Unavailable):
                one.refund(db, charged)
        db.commit()
        raise
    return challenge


def _site_of(network: str) -> str:
    """Widen an IPv6 /64 to its /48, since one home or office can have thousands of them."""
    return str(ip_network(network).supernet(new_prefix=48)) if "/" in network else network


def redeem_code(
    node: Node, db: Session, challenge_id: str, binding: Binding, typed: str
) -> tuple[Proof, Challenge]:
    """Check a code and mark it used, for the caller to commit. A wrong try is committed here."""
    now = node.clock()
    challenge = challenges.find_challenge(db, challenge_id, Method.EMAIL, binding, now)
    sealed = email_codes.seal(node.secret_key, challenge.address, email_codes.parse_code(typed))
    which = Challenge.id == challenge.id
    if binding.holder:  # after "send again" either code works, and a try counts for both
        which = (Challenge.binding == binding.digest) & (Challenge.address == challenge.address)
    expected = challenges.count_try(db, which, now)
    if not any(hmac.compare_digest(sealed, one) for one in expected):
        db.commit()
        raise Refusal("That code is not right. Check the email and try again.", code="invalid_code")
    challenges.spend(db, which, now)
    if share := challenge.context.get("share"):  # the address's owner asked, so refund them
        for rate_limit in email_codes.SHARES:
            rate_limit.refund(db, share)
        challenge.context = {**challenge.context, "share": None}
    return Proof(f"email:{challenge.address}"), challenge


def write_message(
    node: Node, db: Session, request: ChallengeRequest, address: str, chain_id: int
) -> Challenge:
    now = node.clock()
    message = wallet_signatures.write_message(
        issuer=node.settings.issuer,
        address=address,
        chain_id=chain_id,
        statement=request.statement,
        issued_at=now,
        expires_at=now + LIFETIME,
    )
    signer = message.splitlines()[1].lower()  # EIP-4361 puts the address on the second line
    challenge = Challenge(
        method=Method.WALLET, address=signer, expected=message, context=request.context
    )
    _commit_challenge(db, challenge, request.binding, now)
    return challenge


def _commit_challenge(db: Session, challenge: Challenge, binding: Binding, now: datetime) -> None:
    challenge.binding, challenge.expires_at = binding.digest, now + LIFETIME
    db.add(challenge)
    db.commit()


def redeem_signature(
    node: Node, db: Session, challenge_id: str, binding: Binding, signature: str
) -> tuple[Proof, Challenge]:
    """Commit a try, then check the signature and mark it used, for the caller to commit."""
    now = node.clock()
    challenge = challenges.find_challenge(db, challenge_id, Method.WALLET, binding, now)
    challenges.count_try(db, Challenge.id == challenge.id, now)
    db.commit()
    identity = wallet_signatures.verify(
        challenge.expected, signature, node.chains, now, node.wallet_calls
    )
    challenges.spend(db, Challenge.id == challenge.id, now)
    return Proof(identity), challenge
