"""Sending a challenge and checking its answer, by email code or by wallet."""

import hmac
import secrets
from dataclasses import dataclass, field
from datetime import timedelta
from ipaddress import ip_network
from typing import Any

from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from authsrv.core.errors import Forbidden, RequestError, Unavailable
from authsrv.core.node import Node
from authsrv.core.rate_limits import RateLimit, Requester, subject_of
from authsrv.core.settings import SignInMethod
from authsrv.core.text import CODE_DIGITS
from authsrv.domain.accounts import challenges, wallet_signatures
from authsrv.domain.accounts.challenges import Binding, Purpose, commit_challenge
from authsrv.domain.accounts.models import Challenge, Method
from authsrv.domain.accounts.sessions import knows_browser
from authsrv.domain.accounts.users import Proof, parse_email, user_id_of, wallet_identities

# These limit the codes sent to one address, and so the guesses, from all networks together.
RATE_LIMITS = (
    RateLimit("codes for this address", 10, timedelta(hours=1)),
    RateLimit("codes for this address", 30, timedelta(days=1)),
)
# One network's share of those. It is at most half, as two of its windows can overlap one of theirs.
SHARES = (
    RateLimit("unused codes for this address", 5, timedelta(hours=1)),
    RateLimit("unused codes for this address", 10, timedelta(days=1)),
)


@dataclass(frozen=True)
class ChallengeRequest:
    """The purpose of a new challenge, and the text that explains it to the user."""

    binding: Binding
    subject: str
    statement: str  # a wallet message takes one line of ASCII, with no double quotes
    context: dict[str, Any] = field(default_factory=dict)


class SwitchChain(Exception):
    """The wallet should sign again, on the first of these chains that it can switch to."""

    def __init__(self, chain_ids: list[int]) -> None:
        self.chain_ids = chain_ids


def require_method(node: Node, method: SignInMethod) -> None:
    if not node.settings.allows(method):
        raise Forbidden(f"Signing in with a {method} is not offered here. Use another method.")


def send_code(
    node: Node,
    db: Session,
    request: ChallengeRequest,
    typed: str,
    rate_limit: RateLimit,
    requester: Requester,
    browser: str | None = None,
) -> Challenge:
    """Commit a challenge and mail its code. `rate_limit` caps all the codes for one `requester`."""
    # A code that confirms a session signs nobody in, so email need not be a sign-in method.
    if not (node.sends_codes if request.binding.purpose is Purpose.CONFIRM else node.offers_email):
        raise Forbidden("Email is not set up here. Use another method.")
    address, code, now = parse_email(typed), new_code(), node.clock()
    context = request.context
    charges: list[tuple[RateLimit, Requester]]
    if browser and knows_browser(db, browser, address):
        # A known browser has its own limits, so a stranger on its network cannot use them up.
        charges = [(one, f"{address} {browser}") for one in RATE_LIMITS]
    else:
        # Onboarding has counters of its own, since a relay may hide who is asking.
        whose = f"onboard {address}" if request.binding.purpose is Purpose.ONBOARD else address
        share = f"{whose} {_site_of(subject_of(requester))}"
        context = {**context, "share": share}
        charges = [(rate_limit, requester)]
        charges += [(one, share) for one in SHARES]
        charges += [(one, whose) for one in RATE_LIMITS]
    for one, charged in charges:
        one.spend(db, charged, now)
    sealed = seal_code(node.secret_key, address, code)
    columns = {"address": address, "expected": sealed, "context": context}
    challenge = commit_challenge(db, Method.EMAIL, request.binding, now, **columns)

    subject = f"{node.settings.service_name}: {request.subject}"
    if node.mailer is None:
        print(f"\n{subject}, for {address}: {code}\n", flush=True)
        return challenge
    body = (
        f"Your code is {code}\n\n{request.statement}\n\n"
        f"The code works once, for {challenges.MINUTES} minutes, at {node.settings.issuer}\n"
        "If you did not ask for it, ignore this email and give the code to nobody.\n"
    )
    try:
        node.mailer.send(address, subject, body)
    except RequestError as refusal:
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
    challenge = challenges.find_challenge(db, challenge_id, Method.EMAIL, binding, node.clock())
    which = Challenge.id == challenge.id
    if binding.holder:  # after "send again" either code works, and a try counts for both
        which = (Challenge.binding == binding.digest) & (Challenge.address == challenge.address)
    spend_code(node, db, which, challenge.address, typed, "the email")
    if share := challenge.context.get("share"):  # the address's owner asked, so refund them
        for rate_limit in SHARES:
            rate_limit.refund(db, share)
        challenge.context = {**challenge.context, "share": None}
    return Proof(f"email:{challenge.address}"), challenge


def spend_code(
    node: Node, db: Session, which: ColumnElement[bool], sealed_for: str, typed: str, source: str
) -> None:
    """Spend the challenges if `typed` is the code of one. If not, commit the try and refuse."""
    now = node.clock()
    sealed = seal_code(node.secret_key, sealed_for, parse_code(typed, source))
    tried = challenges.count_try(db, which, now)
    if not any(hmac.compare_digest(sealed, one.expected) for one in tried):
        can_retry = not all(one.is_out_of_tries for one in tried)
        db.commit()
        advice = f"Check {source} and try again." if can_retry else "No tries are left for it."
        raise RequestError(f"That code is not right. {advice}", code="invalid_code")
    challenges.spend(db, which, now)


def write_message(
    node: Node, db: Session, request: ChallengeRequest, address: str, chain_id: int
) -> Challenge:
    require_method(node, "wallet")
    db.commit()  # the first message takes a second to import its library, so hold no lock meanwhile
    issuer, now = node.settings.issuer, node.clock()
    message = wallet_signatures.write_message(issuer, address, chain_id, request.statement, now)
    signer = message.splitlines()[1].lower()  # EIP-4361 puts the address on the second line
    columns = {"address": signer, "expected": message, "context": request.context}
    return commit_challenge(db, Method.WALLET, request.binding, now, **columns)


def redeem_signature(
    node: Node,
    db: Session,
    challenge_id: str,
    binding: Binding,
    signature: str,
    *,
    can_switch: bool = False,
) -> tuple[Proof, Challenge]:
    """Commit a try, then check the signature and mark it used, for the caller to commit.

    With `can_switch`, a smart wallet that had better sign on another chain gets `SwitchChain`.
    """
    now = node.clock()
    challenge = challenges.find_challenge(db, challenge_id, Method.WALLET, binding, now)
    challenges.count_try(db, Challenge.id == challenge.id, now)
    db.commit()
    registry_chain = node.settings.registry_chain
    try:
        identity = wallet_signatures.verify(
            challenge.expected, signature, node.chains, now, node.wallet_calls
        )
    except wallet_signatures.UnlistedChain:
        if can_switch and node.chains.ids:
            raise SwitchChain(sorted(node.chains.ids, key=lambda c: c != registry_chain)) from None
        raise
    # A smart wallet owns agents only as its identity on the registry's chain. One that already has
    # an account on its present chain stays there, or it would land in an empty account.
    owners = wallet_identities(challenge.address, registry_chain)
    if can_switch and registry_chain and identity not in owners and not user_id_of(db, identity):
        raise SwitchChain([registry_chain])
    challenges.spend(db, Challenge.id == challenge.id, now)
    return Proof(identity), challenge


def new_code() -> str:
    return str(secrets.randbelow(10**CODE_DIGITS)).zfill(CODE_DIGITS)


def parse_code(text: str, source: str) -> str:
    """Return the code in typed or pasted text, ignoring everything else in it."""
    digits = "".join(filter(str.isdecimal, text))
    if len(digits) != CODE_DIGITS:
        raise RequestError(f"Enter the {CODE_DIGITS} digits from {source}.", code="invalid_code")
    return str(int(digits)).zfill(CODE_DIGITS)


def seal_code(secret_key: str, address: str, code: str) -> str:
    """Return a code's keyed HMAC. A plain hash of so few digits could be reversed by guessing."""
    return hmac.new(secret_key.encode(), f"code/{address}/{code}".encode(), "sha256").hexdigest()
