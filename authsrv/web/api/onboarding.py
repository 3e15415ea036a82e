"""Getting a new agent and its key without a browser."""

from datetime import timedelta

from authsrv.core.errors import Forbidden
from authsrv.core.rate_limits import Payer, RateLimit
from authsrv.domain.accounts import verification
from authsrv.domain.accounts.challenges import LIFETIME, Challenge
from authsrv.domain.accounts.users import Proof
from authsrv.domain.connections.issue import BOOTSTRAP_LIFETIME
from authsrv.domain.keys import onboarding
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import all_resources, resolve_resource
from authsrv.web.api.endpoint import Body, Caller, endpoint
from authsrv.web.client_ip import payer, relayed
from authsrv.web.context import db, node, now

STARTS = RateLimit("onboarding requests", 60, timedelta(hours=1))
STARTS_BY_RESOURCE = RateLimit("onboarding requests", 60, timedelta(minutes=1))


class Start(Body):
    agent_name: str | None = None
    resource: str | None = None
    """The MCP server's URL. Needed only if several offer onboarding and no resource is calling."""
    caller_address: str | None = None
    """The IP address that a resource got this call from, for rate limits. Ignored from others."""


class EmailStart(Start):
    email: str


class WalletStart(Start):
    address: str
    chain_id: int


class Started(Body):
    challenge_id: str
    expires_in: int = int(LIFETIME.total_seconds())
    message: str | None = None
    """For a wallet: the text to sign with `personal_sign`."""


class EmailAnswer(Body):
    challenge_id: str
    code: str


class WalletAnswer(Body):
    challenge_id: str
    signature: str


class Onboarded(Body):
    agent_id: str
    agent_name: str
    agent_api_key: str
    """Given once."""
    scope: str
    bootstrap_token: str
    bootstrap_expires_in: int = int(BOOTSTRAP_LIFETIME.total_seconds())


@endpoint("POST", "/onboarding/email/start", Caller.ANYONE)
def start_email_onboarding(caller: Resource | None, body: EmailStart) -> Started:
    """Mail a code that says what it grants."""
    asked = _begin(caller, body)
    challenge = verification.send_code(node(), db(), asked, body.email, *_rate_limit(caller, body))
    return Started(challenge_id=challenge.id)


@endpoint("POST", "/onboarding/email/complete", Caller.ANYONE)
def complete_email_onboarding(caller: Resource | None, body: EmailAnswer) -> Onboarded:
    """Trade the code for a new agent, its key and a bootstrap token."""
    return _complete(
        *verification.check_code(node(), db(), body.challenge_id, onboarding.BINDING, body.code)
    )


@endpoint("POST", "/onboarding/wallet/start", Caller.ANYONE)
def start_wallet_onboarding(caller: Resource | None, body: WalletStart) -> Started:
    """Write a message that says what signing it grants."""
    asked = _begin(caller, body)
    rate_limit, charged = _rate_limit(caller, body)
    rate_limit.spend(db(), charged, now())
    challenge = verification.write_message(node(), db(), asked, body.address, body.chain_id)
    return Started(challenge_id=challenge.id, message=challenge.expected)


@endpoint("POST", "/onboarding/wallet/complete", Caller.ANYONE)
def complete_wallet_onboarding(caller: Resource | None, body: WalletAnswer) -> Onboarded:
    """Trade the signature for a new agent, its key and a bootstrap token."""
    return _complete(
        *verification.check_signature(
            node(), db(), body.challenge_id, onboarding.BINDING, body.signature
        )
    )


def _rate_limit(caller: Resource | None, body: Start) -> tuple[RateLimit, Payer]:
    if caller:  # it calls for all its users, from one address
        return STARTS_BY_RESOURCE, relayed(body.caller_address or "", caller.id)
    return STARTS, payer()


def _begin(caller: Resource | None, body: Start) -> verification.Request:
    offering = [
        one for one in ([caller] if caller else all_resources(db())) if one.onboarding_scope
    ]
    if not offering:
        raise Forbidden(onboarding.NOT_OFFERED)
    return onboarding.request_for(
        node(), resolve_resource(offering, body.resource), body.agent_name
    )


def _complete(proof: Proof, challenge: Challenge) -> Onboarded:
    made = onboarding.complete(node(), db(), proof, challenge)
    return Onboarded(
        agent_id=made.connection.agent_id,
        agent_name=made.connection.agent.name,
        agent_api_key=made.key,
        scope=made.connection.scope,
        bootstrap_token=made.bootstrap_token,
    )
